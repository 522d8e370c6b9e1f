"""Binary cross entropy, from probabilities and from logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, either, given, setting
from refimpl.core.dtypes import Array
from refimpl.defining.references import reference
from refimpl.ops.activations import softplus
from refimpl.ops.mistakes import Compute, Variants, scaled

LOG_FLOOR = -100.0
DENOMINATOR_FLOOR = float(np.float32(1e-12))  # PyTorch's constant is a float32, whatever the dtype


class LossGradients(NamedTuple):
    input: Array
    target: Array


@reference
def binary_cross_entropy(input: Array, target: Array, weight: Array | None = None, *, reduction: str = "mean") -> Array:
    """Binary cross entropy of probabilities x against targets y, both in [0, 1].

        −w · (y · max(log x, −100) + (1 − y) · max(log(1 − x), −100))

    The mean divides by the number of elements, not by the weights' sum; that of nothing is NaN.

    >>> binary_cross_entropy([0.5, 0.0], [1.0, 1.0], reduction="none").round(4)
    array([  0.6931, 100.    ])
    """
    log_x, log_rest = np.maximum(np.log(input), LOG_FLOOR), np.maximum(np.log1p(-input), LOG_FLOOR)
    return reduce(-(target * log_x + (1 - target) * log_rest), weight, reduction)


@reference
def binary_cross_entropy_backward(
    grad_output: Array, input: Array, target: Array, weight: Array | None = None, *, reduction: str = "mean"
) -> LossGradients:
    """The gradients of `binary_cross_entropy`. As in PyTorch, neither knows of the forward's floor at −100.

        dx = g w (x − y) / max(x (1 − x), 1e-12),  dy = −g w logit(x)

    >>> binary_cross_entropy_backward(1.0, [0.5], [1.0]).input
    array([-2.])
    """
    g = per_element(grad_output, weight, reduction, input.size)
    return LossGradients(g * (input - target) / np.maximum(input * (1 - input), DENOMINATOR_FLOOR), -g * logit(input))


@reference
def binary_cross_entropy_with_logits(
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Array:
    """Binary cross entropy of σ(x) against y, with the positive term weighted by p. Nothing is clamped.

        w · (p y · softplus(−x) + (1 − y) · softplus(x))

    >>> float(binary_cross_entropy_with_logits([-40.0], [0.0]))  # doctest: +ELLIPSIS
    4.2483542552915...e-18
    """
    positive = target if pos_weight is None else pos_weight * target
    # Two terms of one sign: (1 − y) x + softplus(−x) would cancel when the prediction is confident and right.
    return reduce(positive * np.logaddexp(0.0, -input) + (1 - target) * np.logaddexp(0.0, input), weight, reduction)


@reference
def binary_cross_entropy_with_logits_backward(
    grad_output: Array,
    input: Array,
    target: Array,
    weight: Array | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> LossGradients:
    """The gradients of `binary_cross_entropy_with_logits`.

        dx = g w ((1 − y) σ(x) − p y σ(−x)),  dy = g w (p · softplus(−x) − softplus(x))

    >>> binary_cross_entropy_with_logits_backward(1.0, [0.0], [1.0]).input
    array([-0.5])
    """
    g, p = per_element(grad_output, weight, reduction, input.size), 1.0 if pos_weight is None else pos_weight
    dx = (1 - target) * expit(input) - p * target * expit(-input)
    # softplus(−x) − softplus(x) is −x exactly, and would cancel near 0 if it were computed.
    near_zero = (p - 1) * np.logaddexp(0.0, -input) - input
    dy = np.where(np.abs(input) < 1, near_zero, p * np.logaddexp(0.0, -input) - np.logaddexp(0.0, input))
    return LossGradients(g * dx, g * dy)


def reduce(losses: Array, weight: Array | None, reduction: str) -> Array:
    losses = np.asarray(losses if weight is None else weight * losses)
    return losses if reduction == "none" else np.asarray(losses.sum() / (losses.size if reduction == "mean" else 1))


def per_element(grad_output: Array, weight: Array | None, reduction: str, count: int) -> Array:
    """The upstream gradient of each unweighted loss."""
    g = grad_output / count if reduction == "mean" else grad_output
    return g if weight is None else g * weight


# Bounds for binary cross entropy: the widest over the formulas that kernels use.


def binary_cross_entropy_bound(
    model: Model, input: Operand, target: Operand, weight: Operand | None, reduction: str
) -> Inexact:
    y = given(model, target)
    log_x, log_rest = (np.maximum(log, LOG_FLOOR) for log in _logs(given(model, input)))
    return _reduce(-(y * log_x + (1 - y) * log_rest), weight, reduction)


def binary_cross_entropy_backward_bound(
    model: Model, grad_output: Operand, input: Operand, target: Operand, weight: Operand | None, reduction: str
) -> tuple[Inexact, Inexact]:
    x: Any = given(model, input)
    y = given(model, target)
    denominator = np.maximum(x * (1 - x), setting(model, DENOMINATOR_FLOOR))
    # Differentiating each logarithm on its own gives two terms, which cancel where x is near y.
    dx = either((x - y) / denominator, ((1 - y) * x - y * (1 - x)) / denominator)
    log_x, log_rest = _logs(x)
    dx, dy = (_upstream(slope, grad_output, weight, reduction) for slope in (dx, log_rest - log_x))
    # PyTorch gives ±inf at the ends, and the derivative of its own clamped loss is ±100.
    return dx, dy.except_at((x.value == 0) | (x.value == 1))


def _logs(x: Inexact) -> tuple[Any, Any]:
    """log(x) and log(1 − x), at their floor where they are infinite."""
    pairs = ((x == 0, x), (x == 1, 1 - x))
    log_x, log_rest = (np.where(end, LOG_FLOOR, np.log(np.where(end, 1.0, each))) for end, each in pairs)
    return log_x, log_rest


def binary_cross_entropy_with_logits_bound(
    model: Model, input: Operand, target: Operand, weight: Operand | None, reduction: str, pos_weight: Operand | None
) -> Inexact:
    x, y, p = _operands(model, input, target, pos_weight)
    two_tails = p * y * softplus(-x) + (1 - y) * softplus(x)
    one_tail = (1 - y) * x + (1 + (p - 1) * y) * softplus(-x)
    other_tail = (p * y + 1 - y) * softplus(x) - p * y * x
    return _reduce(either(two_tails, one_tail, other_tail), weight, reduction)


def binary_cross_entropy_with_logits_backward_bound(
    model: Model,
    grad_output: Operand,
    input: Operand,
    target: Operand,
    weight: Operand | None,
    reduction: str,
    pos_weight: Operand | None,
) -> tuple[Inexact, ...]:
    x, y, p = _operands(model, input, target, pos_weight)
    dx = either((p * y + 1 - y) * expit(x) - p * y, (1 - y) - (1 + (p - 1) * y) * expit(-x))
    dy = either(p * softplus(-x) - softplus(x), (p - 1) * softplus(-x) - x)
    return tuple(_upstream(slope, grad_output, weight, reduction) for slope in (dx, dy))


def _operands(model: Model, input: Operand, target: Operand, pos_weight: Operand | None) -> tuple[Any, Any, Any]:
    return given(model, input), given(model, target), 1.0 if pos_weight is None else given(model, pos_weight)


def _reduce(losses: Inexact, weight: Operand | None, reduction: str) -> Inexact:
    losses = losses if weight is None else losses * given(losses.model, weight)
    if reduction == "mean":  # dividing first keeps a narrow sum in range, as a kernel's wide accumulator does
        return _divided(losses, losses.value.size).sum()
    return losses.sum() if reduction == "sum" else losses


def _upstream(slope: Inexact, grad_output: Operand, weight: Operand | None, reduction: str) -> Inexact:
    g = given(slope.model, grad_output)
    g = _divided(g, slope.value.size) if reduction == "mean" else g
    return slope * (g if weight is None else g * given(slope.model, weight))


def _divided(x: Inexact, count: int) -> Inexact:
    return x / setting(x.model, count)


# What the losses' specs name.


def is_reduced(facts: Mapping[str, Any]) -> bool:
    return bool(facts["reduction"] != "none")


# Wrong binary cross entropies.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, weight, count = arguments["input"], arguments["weight"], arguments["input"].size
    if arguments["reduction"] == "mean" and count > 1:
        yield "a mean over n − 1", lambda: scaled(compute(), count / (count - 1))
        yield "the sum, not the mean", lambda: scaled(compute(), count)
        yield "a mean over the first axis only", lambda: scaled(compute(), count / len(x))
    if arguments["reduction"] == "mean" and weight is not None and count:
        total = np.broadcast_to(weight, x.shape).sum()
        yield "a mean that divides by the sum of the weights", lambda: scaled(compute(), count / total)
    if arguments.get("pos_weight") is not None:
        both = arguments["pos_weight"] * (1 if weight is None else weight)
        yield "pos_weight applied to both terms", lambda: compute(weight=both, pos_weight=None)
    if "logits" not in op:
        for eps in (1e-12, 1e-8, 1e-7, 1e-6):
            yield f"probabilities clamped to [{eps:g}, 1 − {eps:g}]", lambda e=eps: compute(input=x.clip(e, 1 - e))  # type: ignore[misc]
    yield "targets rounded to 0 or 1", lambda: compute(target=arguments["target"].round())

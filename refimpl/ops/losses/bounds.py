"""Bounds for binary cross entropy: the widest over the formulas that kernels use."""

from typing import Any

import numpy as np
from scipy.special import expit

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import either, given, setting
from refimpl.core.dtypes import Array
from refimpl.ops.activations.bounds import softplus
from refimpl.ops.losses.reference import DENOMINATOR_FLOOR, LOG_FLOOR


def binary_cross_entropy_bound(
    model: Model, input: Array, target: Array, weight: Array | None, reduction: str
) -> Inexact:
    y = given(model, target)
    log_x, log_rest = (np.maximum(log, LOG_FLOOR) for log in _logs(model, input))
    return _reduce(-(y * log_x + (1 - y) * log_rest), weight, reduction)


def binary_cross_entropy_backward_bound(
    model: Model, grad_output: Array, input: Array, target: Array, weight: Array | None, reduction: str
) -> tuple[Inexact, Inexact]:
    x: Any = given(model, input)
    y = given(model, target)
    denominator = np.maximum(x * (1 - x), setting(model, DENOMINATOR_FLOOR))  # type: ignore[call-overload]
    # Differentiating each logarithm on its own gives two terms, which cancel where x is near y.
    dx = either((x - y) / denominator, ((1 - y) * x - y * (1 - x)) / denominator)
    log_x, log_rest = _logs(model, input)
    dx, dy = (_upstream(slope, grad_output, weight, reduction) for slope in (dx, log_rest - log_x))
    # PyTorch gives ±inf at the ends, and the derivative of its own clamped loss is ±100.
    return dx, dy.except_at((x.value == 0) | (x.value == 1))


def _logs(model: Model, input: Array) -> tuple[Any, Any]:
    """log(x) and log(1 − x), at their floor where they are infinite."""
    x: Any = given(model, input)
    pairs = ((x == 0, x), (x == 1, 1 - x))
    log_x, log_rest = (np.where(end, LOG_FLOOR, np.log(np.where(end, 1.0, each))) for end, each in pairs)
    return log_x, log_rest


def binary_cross_entropy_with_logits_bound(
    model: Model, input: Array, target: Array, weight: Array | None, reduction: str, pos_weight: Array | None
) -> Inexact:
    x, y, p = _operands(model, input, target, pos_weight)
    two_tails = p * y * softplus(-x) + (1 - y) * softplus(x)
    one_tail = (1 - y) * x + (1 + (p - 1) * y) * softplus(-x)
    other_tail = (p * y + 1 - y) * softplus(x) - p * y * x
    return _reduce(either(two_tails, one_tail, other_tail), weight, reduction)


def binary_cross_entropy_with_logits_backward_bound(
    model: Model,
    grad_output: Array,
    input: Array,
    target: Array,
    weight: Array | None,
    reduction: str,
    pos_weight: Array | None,
) -> tuple[Inexact, ...]:
    x, y, p = _operands(model, input, target, pos_weight)
    dx = either((p * y + 1 - y) * expit(x) - p * y, (1 - y) - (1 + (p - 1) * y) * expit(-x))
    dy = either(p * softplus(-x) - softplus(x), (p - 1) * softplus(-x) - x)
    return tuple(_upstream(slope, grad_output, weight, reduction) for slope in (dx, dy))


def _operands(model: Model, input: Array, target: Array, pos_weight: Array | None) -> tuple[Any, Any, Any]:
    return given(model, input), given(model, target), 1.0 if pos_weight is None else given(model, pos_weight)


def _reduce(losses: Inexact, weight: Array | None, reduction: str) -> Inexact:
    losses = losses if weight is None else losses * given(losses.model, weight)
    if reduction == "mean":  # dividing first keeps a narrow sum in range, as a kernel's wide accumulator does
        return _divided(losses, losses.value.size).sum()
    return losses.sum() if reduction == "sum" else losses


def _upstream(slope: Inexact, grad_output: Array, weight: Array | None, reduction: str) -> Inexact:
    g = given(slope.model, grad_output)
    g = _divided(g, slope.value.size) if reduction == "mean" else g
    return slope * (g if weight is None else g * given(slope.model, weight))


def _divided(x: Inexact, count: int) -> Inexact:
    return x / setting(x.model, count)

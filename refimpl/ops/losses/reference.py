"""Binary cross entropy, from probabilities and from logits."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from refimpl.core.dtypes import Array
from refimpl.defining.references import reference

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
    return np.asarray(g if weight is None else g * weight)

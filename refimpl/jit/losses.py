"""Binary cross entropy as compiled loops. Sums stay with numpy, which adds pairwise."""

import numpy as np
from scipy.special import logit

from refimpl.dtypes import Array
from refimpl.jit.loops import compiled, elementwise, sigmoid, softplus
from refimpl.ops.losses import DENOMINATOR_FLOOR, LOG_FLOOR, LossGradients, per_element, reduce


def binary_cross_entropy(input: Array, target: Array, weight: Array | None, reduction: str) -> Array:
    return reduce(elementwise(_loss, [input, target])[0], weight, reduction)


def binary_cross_entropy_backward(
    grad_output: Array, input: Array, target: Array, weight: Array | None, reduction: str
) -> LossGradients:
    g = per_element(grad_output, weight, reduction, input.size)
    return LossGradients(elementwise(_loss_slope, [g, input, target])[0], -g * logit(input))


def binary_cross_entropy_with_logits(
    input: Array, target: Array, weight: Array | None, reduction: str, pos_weight: Array | None
) -> Array:
    losses = elementwise(_logit_loss, [input, target, 1.0 if pos_weight is None else pos_weight])[0]
    return reduce(losses, weight, reduction)


def binary_cross_entropy_with_logits_backward(
    grad_output: Array, input: Array, target: Array, weight: Array | None, reduction: str, pos_weight: Array | None
) -> LossGradients:
    g, p = per_element(grad_output, weight, reduction, input.size), 1.0 if pos_weight is None else pos_weight
    return LossGradients(*elementwise(_logit_slopes, [g, input, target, p], outputs=2))


@compiled
def _loss(xs: Array, y: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        out[i] = -(y[i] * max(np.log(x), LOG_FLOOR) + (1 - y[i]) * max(np.log1p(-x), LOG_FLOOR))


@compiled
def _loss_slope(g: Array, xs: Array, y: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        out[i] = g[i] * (x - y[i]) / max(x * (1 - x), DENOMINATOR_FLOOR)


@compiled
def _logit_loss(xs: Array, y: Array, p: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        out[i] = p[i] * y[i] * softplus(-x) + (1 - y[i]) * softplus(x)


@compiled
def _logit_slopes(g: Array, xs: Array, y: Array, p: Array, dx: Array, dy: Array) -> None:
    for i, x in enumerate(xs):
        dx[i] = g[i] * ((1 - y[i]) * sigmoid(x) - p[i] * y[i] * sigmoid(-x))
        dy[i] = g[i] * ((p[i] - 1) * softplus(-x) - x if abs(x) < 1 else p[i] * softplus(-x) - softplus(x))

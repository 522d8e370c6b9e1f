"""Binary cross entropy as compiled loops. Sums stay with numpy, which adds pairwise."""

import math

from refimpl._numba.elementary import at_least, log, log1p, sigmoid_pair, softplus_pair
from refimpl._numba.loops import compiled, elementwise, inlined
from refimpl.core.dtypes import Array
from refimpl.ops.losses import DENOMINATOR_FLOOR, LOG_FLOOR, LossGradients, per_element, reduce


def binary_cross_entropy(input: Array, target: Array, weight: Array | None, reduction: str) -> Array:
    return reduce(elementwise(_loss, [input, target])[0], weight, reduction)


def binary_cross_entropy_backward(
    grad_output: Array, input: Array, target: Array, weight: Array | None, reduction: str
) -> LossGradients:
    g = per_element(grad_output, weight, reduction, input.size)
    return LossGradients(*elementwise(_loss_slopes, [g, input, target], outputs=2))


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


@inlined
def _logit(x: float) -> float:
    """± log(1 + |1 − 2x| / min(x, 1 − x)), which does not cancel near ½."""
    least = 1 - x if x > 0.5 else x
    is_tiny = least < 2.0**-1000  # the quotient would overflow
    size = log1p(abs(1 - 2 * x) / (abs(least) * 2.0**64 if is_tiny else least)) + (64 * math.log(2) if is_tiny else 0.0)
    return -size if x < 0.5 else size


@compiled
def _loss(x: Array, y: Array, out: Array) -> None:
    for i in range(x.size):
        out[i] = y[i] * at_least(log(x[i]), LOG_FLOOR)
    for i in range(x.size):  # one loop for both would run out of registers
        out[i] = -(out[i] + (1 - y[i]) * at_least(log1p(-x[i]), LOG_FLOOR))


@compiled
def _loss_slopes(g: Array, x: Array, y: Array, dx: Array, dy: Array) -> None:
    for i in range(x.size):
        dx[i] = g[i] * (x[i] - y[i]) / at_least(x[i] * (1 - x[i]), DENOMINATOR_FLOOR)
        dy[i] = -g[i] * _logit(x[i])


@compiled
def _logit_loss(x: Array, y: Array, p: Array, out: Array) -> None:
    for i in range(x.size):
        up, down = softplus_pair(x[i])
        out[i] = p[i] * y[i] * down + (1 - y[i]) * up


@compiled
def _logit_slopes(g: Array, x: Array, y: Array, p: Array, dx: Array, dy: Array) -> None:
    for i in range(x.size):
        up, down = sigmoid_pair(x[i])
        dx[i] = g[i] * ((1 - y[i]) * up - p[i] * y[i] * down)
    for i in range(x.size):
        up, down = softplus_pair(x[i])
        dy[i] = g[i] * ((p[i] - 1) * down - x[i] if abs(x[i]) < 1 else p[i] * down - up)

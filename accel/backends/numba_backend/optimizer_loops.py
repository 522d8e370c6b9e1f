"""The optimizers' inner loops. `numbers` has the arrays' dtype, so that float32 is not promoted on the way."""

import numpy as np

from refimpl.dtypes import Array
from refimpl.jit.loops import compiled, inlined


@inlined
def _unscale(grad: Array, scale: float) -> None:
    for i in range(grad.size):
        grad[i] /= scale


@inlined
def _followed(grad: float, p: float, sign: float, decay: float) -> float:
    return sign * grad + decay * p if decay else sign * grad


@inlined
def _adam(numbers: Array, scaled: bool, p: Array, grad: Array, m: Array, v: Array, top: Array | None) -> None:
    """numba compiles the branch on `top` away."""
    scale, sign, decay, keep, beta1, rest1, beta2, rest2, rate, unbias, eps = numbers
    if scaled:
        _unscale(grad, scale)
    for i in range(p.size):
        old = p[i]
        g = _followed(grad[i], old, sign, decay)
        m[i] = mean = beta1 * m[i] + rest1 * g
        v[i] = square = beta2 * v[i] + rest2 * g * g
        if top is not None:
            top[i] = square = np.maximum(top[i], square)
        p[i] = old * keep - rate * mean / (np.sqrt(square) * unbias + eps)


@compiled
def adam(numbers: Array, scaled: bool, p: Array, grad: Array, m: Array, v: Array) -> None:
    _adam(numbers, scaled, p, grad, m, v, None)


@compiled
def amsgrad(numbers: Array, scaled: bool, p: Array, grad: Array, m: Array, v: Array, top: Array) -> None:
    _adam(numbers, scaled, p, grad, m, v, top)


@compiled
def adagrad(numbers: Array, scaled: bool, p: Array, grad: Array, total: Array) -> None:
    scale, sign, decay, rate, eps = numbers
    if scaled:
        _unscale(grad, scale)
    for i in range(p.size):
        g = _followed(grad[i], p[i], sign, decay)
        total[i] = square = total[i] + g * g
        p[i] -= rate * g / (np.sqrt(square) + eps)

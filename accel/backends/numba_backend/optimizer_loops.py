"""The optimizers' inner loops. `numbers` has the arrays' dtype, so that float32 is not promoted on the way."""

import numpy as np

from refimpl.dtypes import Array
from refimpl.jit.loops import compiled


@compiled
def _gradient(p: Array, grad: Array, i: int, scale: float, sign: float, decay: float, scaled: bool) -> float:
    if scaled:
        grad[i] /= scale
    return sign * grad[i] + decay * p[i] if decay else sign * grad[i]  # type: ignore[no-any-return]


@compiled
def adam(p: Array, grad: Array, m: Array, v: Array, top: Array, numbers: Array, scaled: bool, amsgrad: bool) -> None:
    scale, sign, decay, keep, beta1, rest1, beta2, rest2, rate, unbias, eps = numbers
    for i in range(p.size):
        g = _gradient(p, grad, i, scale, sign, decay, scaled)
        m[i] = mean = beta1 * m[i] + rest1 * g
        v[i] = square = beta2 * v[i] + rest2 * g * g
        if amsgrad:
            top[i] = square = np.maximum(top[i], square)
        p[i] = p[i] * keep - rate * mean / (np.sqrt(square) * unbias + eps)


@compiled
def adagrad(p: Array, grad: Array, total: Array, numbers: Array, scaled: bool) -> None:
    scale, sign, decay, rate, eps = numbers
    for i in range(p.size):
        g = _gradient(p, grad, i, scale, sign, decay, scaled)
        total[i] += g * g
        p[i] -= rate * g / (np.sqrt(total[i]) + eps)

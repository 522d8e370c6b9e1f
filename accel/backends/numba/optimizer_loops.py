"""The optimizers' loops. Every thread calls one with the same `table` and `cursor`, as `shares` describes them.

`numbers` has a row for each position. It has the arrays' dtype, so that float32 is not promoted on the way. A row
starts with the gradients' scale. The rest is copied to a tuple, which no store can change, so it stays in registers.
"""

from typing import Any

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from accel.backends.numba.shares import elements, next_run
from accel.backends.numba.streaming import streamed
from refimpl._numba.loops import compiled, inlined
from refimpl.core.dtypes import Array


@inlined
def _unscale(grad: Array, scale: float) -> None:
    for i in range(grad.size):
        grad[i] /= scale


@inlined
def _followed(grad: float, p: float, sign: float, decay: float) -> float:
    return sign * grad + decay * p if decay else sign * grad


@streamed
def _adam(i: int, numbers: tuple[float, ...], p: Array, grad: Array, m: Array, v: Array, top: Any = None) -> None:
    """numba compiles the branch on `top` away."""
    sign, decay, keep, beta1, rest1, beta2, rest2, rate, unbias, eps = numbers
    old = p[i]
    g = _followed(grad[i], old, sign, decay)
    m[i] = mean = beta1 * m[i] + rest1 * g
    v[i] = square = beta2 * v[i] + rest2 * g * g
    if top is not None:
        top[i] = square = np.maximum(top[i], square)
    p[i] = old * keep - rate * mean / (np.sqrt(square) * unbias + eps)


@streamed
def _adagrad(i: int, numbers: tuple[float, ...], p: Array, grad: Array, total: Array) -> None:
    sign, decay, rate, eps = numbers
    g = _followed(grad[i], p[i], sign, decay)
    total[i] = square = total[i] + g * g
    p[i] -= rate * g / (np.sqrt(square) + eps)


@compiled
def adam(numbers: Array, scaled: bool, table: Array, cursor: Array) -> None:
    run = next_run(table, cursor, (0, 0, 0))
    while run[1] < run[2]:
        p, grad = elements(table, 0, run, numbers), elements(table, 1, run, numbers)
        m, v = elements(table, 2, run, numbers), elements(table, 3, run, numbers)
        if scaled:
            _unscale(grad, numbers[run[0], 0])
        row = to_fixed_tuple(numbers[run[0], 1:], 10)
        if len(table) > 5:  # amsgrad
            _adam(row, (p, grad, m, v, elements(table, 4, run, numbers)))
        else:
            _adam(row, (p, grad, m, v))
        run = next_run(table, cursor, run)


@compiled
def adagrad(numbers: Array, scaled: bool, table: Array, cursor: Array) -> None:
    run = next_run(table, cursor, (0, 0, 0))
    while run[1] < run[2]:
        p, grad = elements(table, 0, run, numbers), elements(table, 1, run, numbers)
        if scaled:
            _unscale(grad, numbers[run[0], 0])
        _adagrad(to_fixed_tuple(numbers[run[0], 1:], 4), (p, grad, elements(table, 2, run, numbers)))
        run = next_run(table, cursor, run)

"""Softmax and its logarithm as compiled loops over bands of rows that stay in the cache.

Sums stay with numpy, which adds pairwise.
"""

from collections.abc import Callable

import numpy as np

from refimpl._numba.elementary import exp
from refimpl._numba.loops import compiled, frozen
from refimpl._numba.threads import on_all_cores
from refimpl.core.dtypes import Array
from refimpl.ops.softmaxes import as_rows, from_rows, row_sums, row_tops

_BAND = 1 << 15  # elements in a task, unless one row is longer


def softmax(input: Array, dim: int) -> Array:
    return _in_bands(_probabilities, dim, input)


def softmax_backward(grad_output: Array, input: Array, dim: int) -> Array:
    def band(out: Array, x: Array, g: Array) -> None:
        _probabilities(out, x)
        out *= g - row_sums(g * out)

    return _in_bands(band, dim, input, grad_output)


def log_softmax(input: Array, dim: int) -> Array:
    def band(out: Array, x: Array) -> None:
        tops, ties = row_tops(x), np.empty((len(x), 1))
        _exponentials(x, tops, 0.0, out, ties)
        log_total = np.log1p(row_sums(out) + (ties - 1))
        np.subtract(x, tops, out)
        out -= log_total

    return _in_bands(band, dim, input)


def log_softmax_backward(grad_output: Array, input: Array, dim: int) -> Array:
    def band(out: Array, x: Array, g: Array) -> None:
        _probabilities(out, x)
        out *= row_sums(g)
        np.subtract(g, out, out)

    return _in_bands(band, dim, input, grad_output)


def _probabilities(out: Array, x: Array) -> None:
    _exponentials(x, row_tops(x), 1.0, out, np.empty((len(x), 1)))
    out /= row_sums(out)


def _in_bands(band: Callable[..., None], dim: int, *arrays: Array) -> Array:
    """Run `band(out, *arrays)` on some rows at a time."""
    if not arrays[0].size:
        return np.empty(arrays[0].shape)
    rows = [as_rows(each, dim) for each in arrays]
    out, length = np.empty(rows[0].shape), rows[0].shape[-1]
    flat, height = [each.reshape(-1, length) for each in (out, *map(frozen, rows))], max(_BAND // length, 1)
    on_all_cores(lambda top: band(*(each[top : top + height] for each in flat)), range(0, len(flat[0]), height))
    return from_rows(out, arrays[0].shape, dim)


@compiled
def _exponentials(x: Array, tops: Array, at_top: float, out: Array, ties: Array) -> None:
    """exp(x − top), with `at_top` for each entry that equals its row's top. `ties` counts those."""
    for i in range(x.shape[0]):
        row, results, top, count = x[i], out[i], tops[i, 0], 0
        for j in range(row.size):
            shifted = row[j] - top
            weight = exp(shifted)
            results[j] = at_top if shifted == 0 else weight
            count += shifted == 0
        ties[i, 0] = count

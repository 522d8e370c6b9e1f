"""Softmax and its gradient over a block of scores, which is (heads, rows, keys). A row stays in the first cache."""

from typing import NamedTuple

import numpy as np

from refimpl._numba.elementary import exp
from refimpl._numba.instructions import add_to_sum, bits_of, from_bits, use_widest_vectors
from refimpl._numba.loops import compiled, frozen, inlined
from refimpl.core.dtypes import Array
from refimpl.ops.attention.blocks import Blocks

_ALL_BUT_SIGN = (1 << 63) - 1


class Bias(NamedTuple):
    """What is added to a block of scores: each row's begins somewhere in one flat array."""

    numbers: Array
    starts: Array  # (heads, rows)


def block_bias(blocks: Blocks, heads: slice, rows: slice) -> Bias:
    shape = (heads.stop - heads.start, rows.stop - rows.start)
    if blocks.rules.attn_mask is not None:
        starts = np.arange(shape[0] * shape[1]).reshape(shape) * blocks.keys
        return Bias(frozen(blocks.bias(heads, rows)).reshape(-1), starts)
    diagonals = blocks.rules.diagonals(blocks.queries, blocks.keys, rows)
    return Bias(frozen(diagonals), np.full(shape, np.arange(shape[1])[::-1]))


@inlined
def _in_order(bits: int) -> int:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 63) & _ALL_BUT_SIGN)


@inlined
def add_bias(row: Array, scale: float, bias: Array, out: Array) -> float:
    """Scale a row and add its bias. Returns what to subtract from it: its largest score, or 0 if all are hidden.

    The search is among integers, where it is vectorised. It may miss a NaN, which spoils the row's sum anyway.
    """
    use_widest_vectors()
    largest = _in_order(bits_of(-np.inf))
    for j in range(row.size):
        out[j] = score = scale * row[j] + bias[j]
        largest = max(largest, _in_order(bits_of(score)))
    top = float(from_bits(_in_order(largest)))
    return 0.0 if top == -np.inf else top


@inlined
def likeliest(p: Array) -> int:
    """The first of the largest probabilities. Their bits sort as they do, and a row with one NaN is all NaN."""
    use_widest_vectors()
    largest, first = 0, p.size - 1
    for j in range(p.size):
        largest = max(largest, bits_of(p[j]))
    for j in range(p.size):
        first = min(first, j if bits_of(p[j]) == largest else p.size)
    return first


@inlined
def exponentials(row: Array, top: float, out: Array) -> float:
    """exp(row − top), and its sum."""
    use_widest_vectors()
    total = 0.0
    for j in range(row.size):
        out[j] = weight = exp(row[j] - top)
        total = add_to_sum(total, weight)
    return total


@compiled
def softmax(s: Array, scale: float, bias: Bias, lse: Array) -> None:
    """Turn Q Kᵀ into probabilities in place, and fill in the lse."""
    use_widest_vectors()
    biased = np.empty(s.shape[2])
    for h, i in np.ndindex(s.shape[:2]):
        row = s[h, i]
        top = add_bias(row, scale, bias.numbers[bias.starts[h, i] :], biased)
        total = exponentials(biased, top, row)
        lse[h, i, 0] = top + np.log(total)
        inverse = 1.0 if total == 0 else 1 / total
        for j in range(row.size):
            row[j] *= inverse


@compiled
def softmax_backward(p: Array, dp: Array, scale: float) -> None:
    """Turn the probabilities' gradient into the scores', in place."""
    use_widest_vectors()
    for h, i in np.ndindex(p.shape[:2]):
        weights, row = p[h, i], dp[h, i]
        delta, pivot = 0.0, row[likeliest(weights)]
        for j in range(row.size):
            delta = add_to_sum(delta, weights[j] * (row[j] - pivot))
        for j in range(row.size):
            row[j] = weights[j] * (row[j] - pivot - delta) * scale

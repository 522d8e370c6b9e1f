"""Attention cut into blocks of whole rows, so that memory stays linear in the lengths."""

import math
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.arrays import sum_to_shape
from refimpl.core.dtypes import Array
from refimpl.ops.attention.reference import Rules

_BLOCK = 1 << 15  # scores in a block of short rows: a few such arrays fit in a core's cache
_ROWS = 256  # long rows come this many at once, or adding each block's share to dK and dV would outweigh the rest
_LARGEST_BLOCK, _FEWEST_ROWS = 1 << 20, 32  # and very long ones in fewer


class Strip(NamedTuple):
    """One thread's work: some heads, and the rows of each of their blocks."""

    heads: slice
    blocks: list[slice]


class Blocks:
    """Heads are numbered along one axis, which stands for all the leading ones."""

    def __init__(self, leading: tuple[int, ...], queries: int, keys: int, rules: Rules) -> None:
        self.leading, self.queries, self.keys, self.rules = leading, queries, keys, rules
        self.count, width = math.prod(leading), max(keys, 1)
        rows = max(_BLOCK // width, min(_ROWS, _LARGEST_BLOCK // width), _FEWEST_ROWS)
        self._rows = min(rows, max(queries, 1))
        self._heads = max(_BLOCK // (self._rows * width), 1)
        self.size = self._heads * self._rows * width

    def strips(self, threads: int = 1, *, even_empty: bool = False) -> list[Strip]:
        """If there are too few heads for the threads, a head's blocks are dealt out in turn, to even out a triangle."""
        groups, blocks = _cut(self.count if self.keys or even_empty else 0, self._heads), _cut(self.queries, self._rows)
        hands = min(threads // math.gcd(threads, len(groups)) if len(groups) < 2 * threads else 1, len(blocks))
        return [Strip(heads, blocks[hand::hands]) for heads in groups for hand in range(hands)]

    def part(self, mask: Array | None, heads: slice, rows: slice) -> Array | None:
        """A block of an array that broadcasts against the scores."""
        if mask is None:
            return None
        full = np.broadcast_to(mask, (1, *self.leading, self.queries, self.keys))
        places: Any = np.unravel_index(np.arange(heads.start, heads.stop), full.shape[:-2])
        return full[(*places, rows)]

    def bias(self, heads: slice, rows: slice) -> Array:
        return self.rules.bias(self.queries, self.keys, self.part(self.rules.attn_mask, heads, rows), rows)

    def sinks(self, heads: slice) -> Array | None:
        sinks = self.rules.sinks
        return None if sinks is None else sinks[np.arange(heads.start, heads.stop) % len(sinks)]

    def gather_sinks(self, by_row: Array) -> Array:
        """The sinks' gradient, from each row's share of it."""
        return sum_to_shape(by_row.sum((1, 2)).reshape(self.leading or 1), self.leading[-1:] or (1,))

    def add_to_mask(self, total: Array, heads: slice, rows: slice, block: Array) -> None:
        """Add a block to a dense array of the mask's shape, along whichever axes the mask is broadcast."""
        *leading, height, width = np.atleast_2d(total).shape
        owners = np.broadcast_to(np.arange(math.prod(leading)).reshape(leading), self.leading).ravel()
        shares = block.sum((1,) * (height == 1) + (2,) * (width == 1), keepdims=True)
        for owner, share in zip(owners[heads], shares):
            total.reshape(-1, height, width)[owner, slice(None) if height == 1 else rows] += share


def _cut(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]

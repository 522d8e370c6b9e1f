"""2:4 pruning as a compiled loop over the tiles."""

import numpy as np

from refimpl._numba.loops import compiled, inlined
from refimpl._numba.threads import on_all_cores
from refimpl.core.dtypes import Array
from refimpl.ops.sparsity import BY_MAGNITUDE, CAUSAL, COLUMN_QUOTA, TILE, Sparsified, row_quotas

_BAND = 1 << 16  # elements in a task


def sparsify_2_4(x: Array, algorithm: str, prefer: Array | None) -> Sparsified:
    rank = np.require(np.abs(x) if algorithm == BY_MAGNITUDE else x, requirements=["C", "W"])
    first = np.zeros(x.shape, bool) if prefer is None else np.require(prefer, requirements=["C", "W"])
    mask, quotas = np.zeros(x.shape, bool), row_quotas(algorithm)
    group, height = TILE if algorithm == CAUSAL else TILE * TILE, TILE * (1 + _BAND // (TILE * x.shape[1] + 1))
    bands = [slice(top, top + height) for top in range(0, len(x), height)]
    on_all_cores(lambda band: _select(rank[band], first[band], quotas, group, mask[band]), bands)
    return Sparsified(np.where(mask, x, 0.0), mask)


@inlined
def _precedes(a: float, a_is_first: bool, b: float, b_is_first: bool) -> bool:
    is_tie = (a == b) | ((a != a) & (b != b))
    return (a > b) | ((a == a) & (b != b)) | (is_tie & a_is_first & (not b_is_first))


@compiled
def _select(rank: Array, first: Array, quotas: Array, group: int, mask: Array) -> None:
    """A tile's places are sorted in groups: all 16 together, or a row at a time."""
    values, marks = np.empty(TILE * TILE), np.empty(TILE * TILE, np.bool_)
    order, counts = np.empty(TILE * TILE, np.int64), np.empty((2, TILE), np.int64)
    for top in range(0, rank.shape[0], TILE):
        for left in range(0, rank.shape[1], TILE):
            for place in range(TILE * TILE):
                at = top + place // TILE, left + place % TILE
                values[place], marks[place], slot = rank[at], first[at], place
                start = place & -group
                while slot > start and _precedes(rank[at], first[at], values[order[slot - 1]], marks[order[slot - 1]]):
                    order[slot] = order[slot - 1]
                    slot -= 1
                order[slot] = place
            counts[:] = 0
            for taken in order:
                row, column = taken // TILE, taken % TILE
                fits = (counts[0, row] < quotas[row]) & (counts[1, column] < COLUMN_QUOTA)
                mask[top + row, left + column] = fits
                counts[0, row] += fits
                counts[1, column] += fits

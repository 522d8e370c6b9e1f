"""What the spec of 2:4 sparsity names."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Dims, Draft
from refimpl.core.arrays import widen
from refimpl.core.dtypes import FORMATS, Array
from refimpl.ops.sparsity.reference import COLUMN_QUOTA, TILE, from_tiles, row_quotas, sparsify_2_4, to_tiles


def whole_tiles(R: int, C: int) -> bool:
    return R % TILE == 0 and C % TILE == 0


def mask_behind(arguments: Mapping[str, Any], results: Mapping[str, Array]) -> Array | None:
    """A mask that explains `dense`, if one does. Zeros that were kept do not show, but take room from negatives."""
    x, algorithm = widen(arguments["x"]), arguments["algorithm"]
    if "dense" not in results or results["dense"].shape != x.shape:
        return None
    tiles, kept = to_tiles(x), to_tiles(results["dense"] != 0).copy()

    def explains(which: Array, mask: Array) -> Array:
        pruned = sparsify_2_4(tiles[which].reshape(-1, TILE), algorithm, prefer=mask.reshape(-1, TILE)).dense
        return np.asarray(((to_tiles(pruned) != 0) == kept[which]).all(1))

    waiting = np.flatnonzero((tiles == 0).any(1))
    waiting = waiting[~explains(waiting, kept[waiting])]
    for mask in _full_masks(algorithm) if waiting.size else ():
        fitting = waiting[((mask & (tiles[waiting] != 0)) == kept[waiting]).all(1)]
        if fitting.size:
            explained = fitting[explains(fitting, np.tile(mask, (fitting.size, 1)))]
            kept[explained], waiting = mask, np.setdiff1d(waiting, explained)
    return np.asarray(from_tiles(kept, x.shape))


@functools.cache
def _full_masks(algorithm: str) -> Array:
    """Every mask of a tile that keeps the quotas and has room for no more."""
    masks = np.array(list(itertools.product([False, True], repeat=TILE * TILE))).reshape(-1, TILE, TILE)
    in_rows = row_quotas(algorithm)[:, None] - masks.sum(2, keepdims=True)
    room = np.minimum(in_rows, COLUMN_QUOTA - masks.sum(1, keepdims=True))
    return np.asarray(masks[((room == 0) | (masks & (room > 0))).all((1, 2))].reshape(-1, TILE * TILE))


def distinct(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Each tile has the magnitudes 1 to 16 in an order of its own, with random signs."""
    rows, columns = (-(-size // TILE) for size in shape)
    tiles = draft.rng.random((rows * columns, TILE * TILE)).argsort() + 1.0
    matrix = from_tiles(tiles * draft.rng.choice([-1, 1], tiles.shape), (rows * TILE, columns * TILE))
    return np.asarray(matrix[: shape[0], : shape[1]])


def neighbours(draft: Draft, shape: Dims, dtype: str) -> Array:
    """The first numbers above 1 that the dtype holds. A kernel that ranks in a coarser one takes them for equal."""
    return np.asarray(1 + 2 * FORMATS[dtype].unit * draft.rng.integers(32, size=shape))

"""2:4 sparsity by 4 × 4 tiles, and the bytes in which PyTorch keeps its masks."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.cases.distributions import Dims, Draft
from refimpl.core.arrays import as_numpy, widen
from refimpl.core.dtypes import FORMATS, Array, round_to
from refimpl.core.errors import InvalidInput
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants

TILE = 4
BLOCK = 8  # a mask's bytes are grouped by blocks of 2 × 2 tiles
COLUMN_QUOTA = 2
ALGORITHMS = GREEDY, BY_MAGNITUDE, CAUSAL = "largest_values_greedy", "largest_abs_values_greedy", "causal1122"
CAUSAL_QUOTAS = (1, 1, 2, 2)


class Sparsified(NamedTuple):
    dense: Array
    mask: Array


@reference
def sparsify_2_4(x: Array, algorithm: str = GREEDY, *, prefer: Array | None = None) -> Sparsified:
    """Prune a matrix so that every row and column of each 4 × 4 tile keeps at most two values.

    A tile's values are visited from the largest down, and one is kept if its row and its column still have room. So a
    tile may keep only seven. "largest_values_greedy" ranks signed values, and "largest_abs_values_greedy" magnitudes.
    "causal1122" ranks signed values a row at a time, and the rows have room for 1, 1, 2 and 2.

    Among equals, those that `prefer` marks go first, and then the earlier. NaN goes last. A kernel may take equals
    in any order. `expect` has no result to learn that order from, so a tile that ties decide has no bound there.

    >>> sparsify_2_4(np.arange(16.0).reshape(4, 4)).dense
    array([[ 0.,  1.,  0.,  0.],
           [ 4.,  5.,  0.,  0.],
           [ 0.,  0., 10., 11.],
           [ 0.,  0., 14., 15.]])
    """
    rank = to_tiles(np.abs(x) if algorithm == BY_MAGNITUDE else x)
    keys = [-rank] if prefer is None else [~to_tiles(prefer), -rank]
    keys += [np.broadcast_to(np.arange(TILE * TILE) // TILE, rank.shape)] * (algorithm == CAUSAL)
    tile, kept, quotas = np.arange(len(rank)), np.zeros(rank.shape, bool), row_quotas(algorithm)
    in_row, in_column = np.zeros((2, len(rank), TILE), np.int8)
    for place in np.lexsort(keys).T:  # by the last key first
        row, column = np.divmod(place, TILE)
        kept[tile, place] = fits = (in_row[tile, row] < quotas[row]) & (in_column[tile, column] < COLUMN_QUOTA)
        in_row[tile, row] += fits
        in_column[tile, column] += fits
    mask = from_tiles(kept, x.shape)
    return Sparsified(np.where(mask, x, 0.0), mask)


def row_quotas(algorithm: str) -> Array:
    return np.array(CAUSAL_QUOTAS if algorithm == CAUSAL else [COLUMN_QUOTA] * TILE)


def to_tiles(matrix: Any) -> Any:
    """(R, C) as (tiles, 16), both row-major. It serves tensors too."""
    rows, columns = (size // TILE for size in matrix.shape)
    return matrix.reshape(rows, TILE, columns, TILE).swapaxes(1, 2).reshape(rows * columns, TILE * TILE)


def from_tiles(tiles: Any, shape: tuple[int, ...]) -> Any:
    return tiles.reshape(shape[0] // TILE, shape[1] // TILE, TILE, TILE).swapaxes(1, 2).reshape(shape)


def pack_mask_2_4(mask: Any) -> Array:
    """A boolean mask as PyTorch's `threads_masks`: uint8 of shape (R / 8, C / 8, 8).

    The bytes of an 8 × 8 block hold its tiles at the top left, top right, bottom left and bottom right. Element (r, c)
    of a tile is bit 4r + c of its 16, and the low byte comes first.

    Args:
        mask: Of shape (R, C), both multiples of 8.

    Examples:
        >>> pack_mask_2_4(np.eye(8, dtype=bool))
        array([[[ 33, 132,   0,   0,   0,   0,  33, 132]]], dtype=uint8)
    """
    mask = as_numpy(mask, "mask")
    if mask.dtype != bool or mask.ndim != 2 or any(size % BLOCK for size in mask.shape):
        raise InvalidInput(
            f"mask is {mask.dtype} of shape {mask.shape}; it must be a bool matrix, its sizes multiples of {BLOCK}."
        )
    rows, columns = (size // BLOCK for size in mask.shape)
    blocks = mask.reshape(rows, 2, TILE, columns, 2, TILE).transpose(0, 3, 1, 4, 2, 5)
    return np.packbits(blocks.reshape(rows, columns, BLOCK * BLOCK), -1, "little")


def unpack_mask_2_4(packed: Any) -> Array:
    """The boolean mask that `pack_mask_2_4` was given.

    Args:
        packed: What that returned.

    Examples:
        >>> bool((unpack_mask_2_4(pack_mask_2_4(np.eye(8, dtype=bool))) == np.eye(8)).all())
        True
    """
    packed = as_numpy(packed, "packed")
    if packed.dtype != np.uint8 or packed.ndim != 3 or packed.shape[2] != BLOCK:
        raise InvalidInput(
            f"packed is {packed.dtype} of shape {packed.shape}; it must be uint8 of shape (R/8, C/8, 8)."
        )
    rows, columns, _ = packed.shape
    blocks = np.unpackbits(packed, -1, bitorder="little").reshape(rows, columns, 2, 2, TILE, TILE)
    return blocks.transpose(0, 2, 4, 1, 3, 5).reshape(rows * BLOCK, columns * BLOCK).astype(bool)


def apply_mask_2_4(x: Any, mask: Any) -> Array:
    """x in float64 where the mask keeps it, and +0 elsewhere, even for NaN.

    Args:
        x: A matrix.
        mask: A boolean mask of its shape, or one that is packed.

    Examples:
        >>> apply_mask_2_4([[1.0, np.nan, 3.0, -4.0]], [[True, False, True, False]])
        array([[1., 0., 3., 0.]])
    """
    x, mask = widen(as_numpy(x, "x")), as_numpy(mask, "mask")
    kept = unpack_mask_2_4(mask) if mask.dtype == np.uint8 and mask.ndim == 3 else mask
    if kept.dtype != bool or kept.shape != x.shape:
        raise InvalidInput(
            f"mask is {mask.dtype} of shape {mask.shape}; it must be bool of x's shape, {x.shape}, or that mask packed."
        )
    return np.where(kept, x, 0.0)


# 2:4 pruning rounds nothing, so there is no error to bound. What is left to say is which tiles have no one answer.


def sparsify_2_4_bound(model: Model, x: Array, algorithm: str, prefer: Array | None) -> tuple[Inexact, Inexact]:
    """NaN has no rank, so its tile is not judged. Nor is one that ties decide, unless `prefer` breaks them."""
    is_open = np.isnan(x)
    if prefer is None:
        # If putting the dropped values first among equals changes nothing, no order does.
        mask = sparsify_2_4(x, algorithm).mask
        is_open |= sparsify_2_4(x, algorithm, prefer=~mask).mask != mask
    tiles = to_tiles(is_open)
    exact = Inexact(model, x).except_at(from_tiles(np.broadcast_to(tiles.any(1, keepdims=True), tiles.shape), x.shape))
    return exact, exact


# What the spec of 2:4 sparsity names.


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
        return ((to_tiles(pruned) != 0) == kept[which]).all(1)

    waiting = np.flatnonzero((tiles == 0).any(1))
    waiting = waiting[~explains(waiting, kept[waiting])]
    for mask in _full_masks(algorithm) if waiting.size else ():
        fitting = waiting[((mask & (tiles[waiting] != 0)) == kept[waiting]).all(1)]
        if fitting.size:
            explained = fitting[explains(fitting, np.tile(mask, (fitting.size, 1)))]
            kept[explained], waiting = mask, np.setdiff1d(waiting, explained)
    return from_tiles(kept, x.shape)


@functools.cache
def _full_masks(algorithm: str) -> Array:
    """Every mask of a tile that keeps the quotas and has room for no more."""
    masks = np.array(list(itertools.product([False, True], repeat=TILE * TILE))).reshape(-1, TILE, TILE)
    in_rows = row_quotas(algorithm)[:, None] - masks.sum(2, keepdims=True)
    room = np.minimum(in_rows, COLUMN_QUOTA - masks.sum(1, keepdims=True))
    return masks[((room == 0) | (masks & (room > 0))).all((1, 2))].reshape(-1, TILE * TILE)


def distinct(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Each tile has the magnitudes 1 to 16 in an order of its own, with random signs."""
    rows, columns = (-(-size // TILE) for size in shape)
    tiles = draft.rng.random((rows * columns, TILE * TILE)).argsort() + 1.0
    matrix = from_tiles(tiles * draft.rng.choice([-1, 1], tiles.shape), (rows * TILE, columns * TILE))
    return matrix[: shape[0], : shape[1]]


def neighbours(draft: Draft, shape: Dims, dtype: str) -> Array:
    """The first numbers above 1 that the dtype holds. A kernel that ranks in a coarser one takes them for equal."""
    return 1 + 2 * FORMATS[dtype].unit * draft.rng.integers(32, size=shape)


# Wrong ways to prune to 2:4.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, algorithm, prefer = arguments["x"], arguments["algorithm"], arguments["prefer"]
    rank, first = np.abs(x) if algorithm == BY_MAGNITUDE else x, np.zeros(x.shape, bool) if prefer is None else prefer

    def keeping(mask: Array) -> tuple[Array, Array]:
        return np.where(mask, x, 0.0), mask

    if algorithm != BY_MAGNITUDE:
        yield "a ranking by magnitude, not by signed value", lambda: keeping(compute(x=np.abs(x)).mask)
    yield "the smallest values kept", lambda: keeping(compute(x=-rank, algorithm=_signed(algorithm)).mask)
    yield "the best two of every four in a row, whatever the columns hold", lambda: keeping(_by_rows(rank, first))
    yield "the best two of every four in a column, whatever the rows hold", lambda: keeping(_by_rows(rank.T, first.T).T)
    yield "a mask that is True where values are dropped", lambda: (compute().dense, ~compute().mask)
    yield "a mask that leaves out the zeros that were kept", lambda: keeping(compute().dense != 0)
    yield "each tile's mask transposed", lambda: keeping(_turned(compute(prefer=_turned(first)).mask))
    for dtype in ("float32", "float16", "bfloat16"):
        coarse = round_to(x, dtype).astype(np.float64)
        yield f"a ranking of the values rounded to {dtype}", lambda coarse=coarse: keeping(compute(x=coarse).mask)  # type: ignore[misc]


def _signed(algorithm: str) -> str:
    return CAUSAL if algorithm == CAUSAL else GREEDY


def _by_rows(rank: Array, first: Array) -> Array:
    order = np.lexsort([~first.reshape(-1, TILE), -rank.reshape(-1, TILE)])
    return np.asarray(order.argsort() < 2).reshape(rank.shape)


def _turned(mask: Array) -> Array:
    return from_tiles(to_tiles(mask).reshape(-1, TILE, TILE).swapaxes(1, 2), mask.shape)

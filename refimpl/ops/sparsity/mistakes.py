"""Wrong ways to prune to 2:4."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.dtypes import Array, round_to
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.sparsity.reference import BY_MAGNITUDE, CAUSAL, GREEDY, TILE, from_tiles, to_tiles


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
    return np.asarray(from_tiles(to_tiles(mask).reshape(-1, TILE, TILE).swapaxes(1, 2), mask.shape))

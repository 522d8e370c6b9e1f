"""2:4 pruning rounds nothing, so there is no error to bound. What is left to say is which tiles have no one answer."""

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.core.dtypes import Array
from refimpl.ops.sparsity.reference import from_tiles, to_tiles
from refimpl.ops.sparsity.reference import sparsify_2_4 as pruned


def sparsify_2_4_bound(model: Model, x: Array, algorithm: str, prefer: Array | None) -> tuple[Inexact, Inexact]:
    """NaN has no rank, so its tile is not judged. Nor is one that ties decide, unless `prefer` breaks them."""
    is_open = np.isnan(x)
    if prefer is None:
        # If putting the dropped values first among equals changes nothing, no order does.
        mask = pruned(x, algorithm).mask
        is_open |= pruned(x, algorithm, prefer=~mask).mask != mask
    tiles = to_tiles(is_open)
    exact = Inexact(model, x).except_at(from_tiles(np.broadcast_to(tiles.any(1, keepdims=True), tiles.shape), x.shape))
    return exact, exact

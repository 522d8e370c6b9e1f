"""2:4 pruning. torch's own kernel is for CUDA, 16 bits and whole blocks alone, so the rest is written out."""

import sys

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.traced import is_traced
from accel.dispatch.registry import register
from refimpl.ops.sparsity import (
    BY_MAGNITUDE,
    CAUSAL,
    CAUSAL_QUOTAS,
    COLUMN_QUOTA,
    GREEDY,
    TILE,
    from_tiles,
    to_tiles,
)

WARP_ROWS, WARP_COLUMNS = 32, 64  # torch's kernels read and write whole blocks of this size, without checking
_MOST_BLOCKS = 65535  # along a row: CUDA's limit on a grid's second dimension
_BAND = 1 << 26  # elements at a time. Sorting takes some 30 bytes for each, and torch's kernel counts them in 32 bits
_HAS_KERNEL = (
    torch.version.hip is None
    and sys.platform != "win32"
    and private_torch.sparse_tile
    and private_torch.sparse_apply_dense
)


@register("sparsify_2_4", backend="torch", priority=0)
def sparsify_2_4(x: Tensor, algorithm: str = GREEDY) -> tuple[Tensor, Tensor]:
    """`dense` carries the gradient of what is kept."""
    if x.numel() <= _BAND:
        mask = _mask(x.detach(), algorithm)
    else:
        height = WARP_ROWS * max(_BAND // (WARP_ROWS * x.shape[1]), 1)
        mask = torch.cat([_mask(band, algorithm) for band in x.detach().split(height)])
    return torch.where(mask, x, 0), mask


def _mask(x: Tensor, algorithm: str) -> Tensor:
    if suits_kernel(x):
        aligned = x.clone(memory_format=torch.contiguous_format)
        packed = private_torch.sparse_tile(aligned, algorithm)[4]
        return private_torch.sparse_apply_dense(aligned.fill_(1), packed).bool()  # type: ignore[no-any-return]
    rank = to_tiles(x.abs() if algorithm == BY_MAGNITUDE else x)
    mask: Tensor = from_tiles(_causal(rank) if algorithm == CAUSAL else _greedy(rank), x.shape)
    return mask


def suits_kernel(x: Tensor) -> bool:
    if not (x.is_cuda and _HAS_KERNEL and x.dtype in (torch.float16, torch.bfloat16)) or is_traced(x):
        return False
    rows, columns = x.shape
    return rows > 0 and rows % WARP_ROWS == 0 and columns % WARP_COLUMNS == 0 < columns // WARP_COLUMNS <= _MOST_BLOCKS


def _greedy(rank: Tensor) -> Tensor:
    """A tile's counts lie in one integer: two bits for each row, then for each column. The higher is set at 2."""
    order = rank.argsort(dim=1, descending=True, stable=True)
    places = torch.arange(TILE * TILE, dtype=torch.int32, device=rank.device)
    steps = ((1 << 2 * (places // TILE)) | (1 << 2 * (TILE + places % TILE)))[order.T.contiguous()]
    counts, kept = torch.zeros_like(steps[0]), []
    for step in steps:
        kept.append((counts & (step << 1)) == 0)
        counts = counts + step * kept[-1]
    return torch.zeros_like(rank, dtype=torch.bool).scatter(1, order, torch.stack(kept, 1))


def _causal(rank: Tensor) -> Tensor:
    orders = rank.unflatten(1, (TILE, TILE)).argsort(dim=2, descending=True, stable=True)
    in_column, rows = torch.zeros_like(orders[:, 0]), []
    for order, quota in zip(orders.unbind(1), CAUSAL_QUOTAS):
        has_room = in_column.gather(1, order) < COLUMN_QUOTA
        rows.append(torch.zeros_like(has_room).scatter(1, order, has_room & (has_room.cumsum(1) <= quota)))
        in_column = in_column + rows[-1]
    return torch.cat(rows, 1)

"""The last stage of a deterministic reduction: adding up the programs' partial sums in a fixed order."""

# mypy: disable-error-code="untyped-decorator"
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.triton.launching import Launch, planned
from accel.backends.triton.overlapping import starting_early, wait_for_previous

# Rows, columns and warps. Blocks are tall, so that a usual sum waits for memory only once.
_ONE_COLUMN = (16384, 1, 16)
_MANY_COLUMNS = (256, 32, 8)
_FEW_ROWS = (8, 128, 4)


@triton.jit(do_not_specialize=["height", "width"])
def _add_rows(
    PARTIAL: tl.tensor, OUT: tl.tensor, height: tl.int64, width: tl.int64,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous()
    if COLUMNS == 1:
        width = 1
    rows, columns = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    while height > 0:
        inside = (rows < tl.minimum(height, ROWS).to(tl.int32)) & (columns < width)
        acc += tl.load(PARTIAL + rows * width + columns, inside, 0.0)
        PARTIAL += ROWS * width
        height -= ROWS
    tl.store(OUT + columns, tl.sum(acc, 0, keep_dims=True), columns < width)


def column_sums(partial: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of a contiguous float32 tensor over its first axis, rounded once to `dtype`."""
    out = partial.new_empty(partial.shape[1:], dtype=dtype)
    plan_column_sums(partial, dtype)(partial, out)
    return out


@planned
def plan_column_sums(partial: Tensor, dtype: torch.dtype) -> Launch:
    width = math.prod(partial.shape[1:])
    rows, columns, warps = _ONE_COLUMN if width == 1 else _FEW_ROWS if len(partial) <= _FEW_ROWS[0] else _MANY_COLUMNS
    fixed = len(partial), width, rows, columns
    return Launch(_add_rows, triton.cdiv(width, columns), *fixed, num_warps=warps, **starting_early(partial))

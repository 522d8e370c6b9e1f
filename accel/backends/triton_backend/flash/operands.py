"""The one form of attention that the kernels take: (B, H, length, E) operands whose rows are 16-byte aligned."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.triton_backend.launching import ALIGNED


class Pattern(NamedTuple):
    """Query i sees key j when first ≤ j − i ≤ last. When sequences are packed, this describes the longest possible."""

    queries: int
    keys: int
    first: int
    last: int
    scale: float
    cap: float = 0.0  # none. It needs an additive mask

    @property
    def is_banded(self) -> bool:
        return self.first > 1 - self.queries or self.last < self.keys - 1


class Sequences(NamedTuple):
    """Where packed sequences lie, as contiguous int32. The operands then have a batch of 1, or of pages."""

    starts_q: Tensor | None = None
    starts_k: Tensor | None = None
    used: Tensor | None = None
    table: Tensor | None = None


def layout(x: Tensor | None) -> tuple[int, int, int, int]:
    """Three strides and the row's length, in bytes. The stride of an axis of size 1 can be anything, so it is 0."""
    if x is None:
        return 0, 0, 0, 0
    b, h, row = (step * x.element_size() * (size > 1) for size, step in zip(x.shape[:3], x.stride()))
    return b, h, row, x.shape[3] * x.element_size()


def sums_layout(sums: Tensor) -> tuple[int, int, int, int]:
    """For (planes, B, H, L) numbers about each row: three strides, and the step to the second plane."""
    return *layout(sums[0, ..., None])[:2], sums.element_size(), sums.stride(0) * sums.element_size()


def is_readable(x: Tensor) -> bool:
    return x.stride(3) == 1 and not any(each % ALIGNED for each in (x.data_ptr(), *layout(x)))


def readable(x: Tensor) -> Tensor:
    """A copy if need be, padded with zeros."""
    if x.shape[3] and is_readable(x):
        return x
    multiple = ALIGNED // x.element_size()
    if not x.shape[3] or x.shape[3] % multiple:
        x = F.pad(x, (0, multiple - x.shape[3] % multiple))
    return x if is_readable(x) else x.clone(memory_format=torch.contiguous_format)


def readable_mask(mask: Tensor, keys: int) -> Tensor:
    """A 4-D mask with rows of a multiple of 16 elements. Its other axes may still have to broadcast."""
    if mask.shape[3] != keys or keys % ALIGNED:
        mask = F.pad(mask.expand(*mask.shape[:3], keys), (0, -keys % ALIGNED))
    return mask if is_readable(mask) else mask.clone(memory_format=torch.contiguous_format)


def result_like(x: Tensor, size: int) -> Tensor:
    """A dense result without memory, with heads and rows in x's order."""
    batch, heads, length, _ = x.shape
    if heads > 1 and length > 1 and 0 < x.stride(1) < x.stride(2):
        return torch.empty(batch, length, heads, size, dtype=x.dtype, device="meta").transpose(1, 2)
    return torch.empty(batch, heads, length, size, dtype=x.dtype, device="meta")


def sums_for(q: Tensor, planes: int) -> Tensor:
    """Without memory: float32 numbers about each of q's rows, each head's beginning on a 16-byte boundary."""
    return torch.empty(planes, *q.shape[:2], -(-q.shape[2] // 4) * 4, dtype=torch.float32, device="meta")


def head_size(q: Tensor, v: Tensor) -> int:
    """The width of the kernels' tiles."""
    return 1 << (max(q.shape[3], v.shape[3], 16) - 1).bit_length()


def is_additive(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype != torch.bool

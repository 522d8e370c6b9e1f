"""The one form of attention that the kernels take: (B, H, length, E) operands whose rows are 16-byte aligned."""

import math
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


class Form(NamedTuple):
    """A tensor that is still to be made. Where a plan reads only the form, it stands for one."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def dense(cls, dtype: torch.dtype, *shape: int) -> "Form":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def new(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


Formed = Tensor | Form


def layout(x: Formed | None) -> tuple[int, int, int, int]:
    """Three strides and the row's length, in bytes. The stride of an axis of size 1 can be anything, so it is 0."""
    if x is None:
        return 0, 0, 0, 0
    (batch, heads, length, size), (b, h, row, _), width = x.shape, x.stride(), x.dtype.itemsize
    return b * width * (batch > 1), h * width * (heads > 1), row * width * (length > 1), size * width


def sums_layout(sums: Formed) -> tuple[int, int, int, int]:
    """For (planes, B, H, L) numbers about each row: three strides, and the step to the second plane."""
    (plane, b, h, _), width = sums.stride(), sums.dtype.itemsize
    return b * width * (sums.shape[1] > 1), h * width, width, plane * width


def is_readable(x: Tensor) -> bool:
    b, h, row, size = layout(x)
    return x.stride(3) == 1 and (x.data_ptr() | b | h | row | size) % ALIGNED == 0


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


def result_like(x: Tensor, size: int) -> Form:
    """Dense, with heads and rows in x's order."""
    batch, heads, length, _ = x.shape
    if heads > 1 and length > 1 and 0 < x.stride(1) < x.stride(2):
        return Form((batch, heads, length, size), (length * heads * size, size, heads * size, 1), x.dtype)
    return Form.dense(x.dtype, batch, heads, length, size)


def sums_for(q: Formed, planes: int) -> Form:
    """float32 numbers about each of q's rows, each head's beginning on a 16-byte boundary."""
    return Form.dense(torch.float32, planes, *q.shape[:2], -(-q.shape[2] // 4) * 4)


def head_size(q: Formed, v: Formed) -> int:
    """The width of the kernels' tiles."""
    return 1 << (max(q.shape[3], v.shape[3], 16) - 1).bit_length()


def is_additive(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype != torch.bool

"""The one form of attention that the kernels take: (B, H, length, E) operands whose rows are 16-byte aligned."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel.backends.triton.flash.tiles import WORDS_PADDING
from accel.backends.triton.launching import ALIGNED

HIDING = torch.int8  # a boolean mask that is viewed as this is true where it hides


class Pattern(NamedTuple):
    """Query i sees key j when first ≤ j − i ≤ last. When sequences are packed, this describes the longest possible."""

    queries: int
    keys: int
    first: int
    last: int
    scale: float
    cap: float = 0.0  # none. It needs an additive mask
    dropout: float = 0.0

    @classmethod
    def of(cls, band: Sequence[int], numbers: Sequence[float]) -> "Pattern":
        return cls._make((*band, *numbers))

    @property
    def keeping(self) -> tuple[int, float]:
        """The least product of two words that dropout keeps, and the gain on what it keeps."""
        return min(round(self.dropout * 2**32), 2**32 - 1) - 2**31, 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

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


def _is_aligned(x: Tensor) -> bool:
    b, h, row, size = layout(x)
    return x.stride(3) == 1 and (x.data_ptr() | b | h | row | size) % ALIGNED == 0


def is_readable(x: Tensor) -> bool:
    return x.shape[3] > 0 and _is_aligned(x)


def readable(x: Tensor) -> Tensor:
    """A copy if need be, padded with zeros."""
    multiple = ALIGNED // x.element_size()
    return x if is_readable(x) else _padded(x, max(x.shape[3] + -x.shape[3] % multiple, multiple))


def is_readable_mask(mask: Tensor | None, keys: int) -> bool:
    """Its rows must be padded to a multiple of 16 elements. Its other axes may broadcast."""
    return mask is None or not keys or (mask.shape[3] == keys + -keys % ALIGNED and _is_aligned(mask))


def readable_mask(mask: Tensor | None, keys: int) -> Tensor | None:
    """What is broadcast is copied only once."""
    if mask is None or is_readable_mask(mask, keys):
        return mask
    once = unbroadcast(mask)
    return _padded(once.expand(*once.shape[:3], keys), keys + -keys % ALIGNED)


def unbroadcast(x: Tensor) -> Tensor:
    return x[tuple(slice(None if step else 1) for step in x.stride())]


def _padded(x: Tensor, size: int) -> Tensor:
    copy = (x.new_empty if size == x.shape[3] else x.new_zeros)((*x.shape[:3], size))
    copy[..., : x.shape[3]] = x
    return copy


def result_like(x: Tensor, size: int) -> Form:
    """Dense, with heads and rows in x's order."""
    batch, heads, length, _ = x.shape
    if heads > 1 and length > 1 and 0 < x.stride(1) < x.stride(2):
        return Form((batch, heads, length, size), (length * heads * size, size, heads * size, 1), x.dtype)
    return Form.dense(x.dtype, batch, heads, length, size)


def sums_for(q: Formed, planes: int) -> Form:
    """float32 numbers about each of q's rows, each head's beginning on a 16-byte boundary.

    There is always a gap, so that a compiler has no two cases to tell apart.
    """
    padded = Form.dense(torch.float32, planes, *q.shape[:2], q.shape[2] // 4 * 4 + 4)
    return padded._replace(shape=(planes, *q.shape[:3]))


def draw_words(q: Tensor, keys: int) -> Tensor:
    """For dropout, from torch's generator. `tiles` explains them."""
    count = (q.shape[2] // WORDS_PADDING.value + keys // WORDS_PADDING.value + 2) * WORDS_PADDING.value
    return torch.randint(-(2**31), 2**31, (*q.shape[:2], count), dtype=torch.int32, device=q.device)


def head_size(q: Formed, v: Formed) -> int:
    """The width of the kernels' tiles."""
    return 1 << (max(q.shape[3], v.shape[3], 16) - 1).bit_length()


def is_additive(mask: Tensor | None) -> bool:
    return mask is not None and mask.is_floating_point()

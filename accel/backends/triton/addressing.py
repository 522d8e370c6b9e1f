"""Describing strided memory to a kernel without compiling it again for each shape.

Triton compiles a variant for each pattern of arguments that are 1, are multiples of 16, or need 64 bits. Kernels here
switch that off, and are told what they may assume by a few constants instead.
"""

# mypy: disable-error-code="untyped-decorator"
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from accel.backends.triton.launching import ALIGNED

WIDE_FROM = 2**30  # indices this large get 64 bits, which leaves room for a block past the end

_MARK = (1 << 62) + 1
_KERNEL_MARK = tl.constexpr(_MARK)


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


def coalesced(shape: Sequence[int], strides: Sequence[Sequence[int]], lead: int = 0) -> list[Axis]:
    """The fewest axes that visit every operand's elements in step, with the `lead` operand's fastest axis first."""
    real = [Axis(size, tuple(each)) for size, *each in zip(shape, *strides) if size != 1]
    axes: list[Axis] = []
    for axis in sorted(real, key=lambda axis: (axis.strides[lead] == 0, axis.strides[lead], axis.strides)):
        if axes and axis.strides == tuple(axes[-1].size * stride for stride in axes[-1].strides):
            axes[-1] = Axis(axes[-1].size * axis.size, axes[-1].strides)
        else:
            axes.append(axis)
    return axes or [Axis(1, (1,) * len(strides))]


def vector_length(tensor: Tensor) -> int:
    """The elements in the widest load."""
    return ALIGNED // tensor.element_size()


def has_vectors(tensor: Tensor, strides: Sequence[int], axis: int, length: int) -> bool:
    """Whether a tensor with these strides is made of aligned runs of `length` elements along `axis`."""
    others = (stride for i, stride in enumerate(strides) if i != axis)
    is_aligned = tensor.data_ptr() % (length * tensor.element_size()) == 0
    return strides[axis] == 1 and is_aligned and all(stride % length == 0 for stride in others)


def hidden(numbers: Iterable[int]) -> tuple[int, ...]:
    """Numbers as odd 64-bit ones, which Triton tells nothing from: `do_not_specialize` does not reach into tuples."""
    # The top bits of an address only repeat the one below them.
    return tuple([(2 * number + _MARK) & 0x7FFF_FFFF_FFFF_FFFF for number in numbers])


@triton.jit
def revealed(number: tl.tensor, WIDE: tl.constexpr = True) -> tl.tensor:
    """Undoes `hidden`. Unless `WIDE`, the number must fit in 32 bits."""
    return ((number - _KERNEL_MARK) >> 1).to(tl.int64 if WIDE else tl.int32)


@triton.jit
def aligned(POINTER: tl.tensor) -> tl.tensor:
    """A pointer that is a multiple of 16, in a form that lets the compiler see so."""
    # The hint needs an operation to hang on, and one that is not simplified away.
    return tl.multiple_of((POINTER.to(tl.int64) & -16).to(POINTER.dtype), 16)

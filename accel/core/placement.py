"""Putting a case's arrays on a device, with the case's strides."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.devices import usable_device
from refimpl.core.arrays import as_numpy, map_slots
from refimpl.core.case import Case
from refimpl.core.dtypes import AS_BITS, FLOAT8, Array, name_of
from refimpl.core.errors import InvalidInput
from refimpl.core.layouts import View
from refimpl.core.operators import Operator


def tensors(case: Case, device: Any = "cpu") -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A case's arguments as fresh tensors, with its strides and aliasing. Gaps hold NaN.

    Args:
        case: One from `refimpl.strategies.cases`, or a finding's.
        device: Where to put them.

    Returns:
        `(args, kwargs)`, to call a kernel with.
    """
    if not isinstance(case, Case):
        raise InvalidInput(f"case is a {type(case).__name__}; it must be a refimpl.Case.")
    place = usable_device(device)

    def placed(slot: str, array: Array) -> Tensor:
        view = case.view(slot, array.shape)
        buffer = torch.empty(view.span(array.shape), dtype=torch_dtype(array), device=place)
        tensor = view_of(fill(buffer, math.nan), array.shape, view)
        write(tensor, from_numpy(array))
        return made_lazy(tensor) if slot == case.lazy else tensor

    return case.split(with_torch_dtypes(case.operator, case.aliased(map_slots(case.values, placed))))


def fill(buffer: Tensor, poison: float) -> Tensor:
    """For NaN, whole numbers get every bit set, which is NaN as a scale's byte. Booleans are True only then."""
    if buffer.is_complex():
        return buffer.fill_(complex(poison, poison))
    if name_of(buffer.dtype) in FLOAT8:  # their ranges differ too much for one number to fit all
        return fill(buffer.view(torch.uint8), poison).view(buffer.dtype)
    if buffer.is_floating_point():
        return buffer.fill_(poison)
    if buffer.dtype == torch.bool:
        return buffer.fill_(math.isnan(poison))
    largest = torch.iinfo(buffer.dtype).max
    return buffer.fill_((-1 if buffer.is_signed() else largest) if math.isnan(poison) else min(poison, largest // 2))


def made_lazy(tensor: Tensor) -> Tensor:
    """The same values, from memory that now holds their conjugates or, if they are real, their negatives."""
    write(tensor, tensor.conj().resolve_conj() if tensor.is_complex() else -tensor)
    return (tensor.conj() if tensor.is_complex() else private_torch.lazily_negated(tensor)).detach()


def torch_dtype(array: Array) -> torch.dtype:
    return getattr(torch, name_of(array.dtype))  # type: ignore[no-any-return]


def view_of(buffer: Tensor, shape: tuple[int, ...], view: View, start: int = 0) -> Tensor:
    """A tensor in the buffer's memory that autograd does not know to be a view."""
    return buffer.new_empty(0).set_(buffer.untyped_storage(), start + view.offset, shape, view.strides)


def write(tensor: Tensor, values: Tensor) -> None:
    """Like `copy_`, but along a stride of 0 only once."""
    if 0 in tensor.stride():
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor, values = tensor[once], values[once]
    tensor.copy_(values)


def from_numpy(array: Array) -> Tensor:
    array = np.require(array, requirements=["C", "W"])
    if bits := AS_BITS.get(name_of(array.dtype)):
        return torch.from_numpy(array.view(bits)).view(torch_dtype(array))
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> Array:
    """A copy on the host."""
    return as_numpy(tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))


def with_torch_dtypes(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Cases and checked calls hold an option that is a dtype by its name."""
    named = (name for name, option in operator.spec.options.items() if option.type == "dtype")
    return {**arguments, **{n: getattr(torch, arguments[n]) for n in named if isinstance(arguments.get(n), str)}}


def is_inexact(x: Tensor) -> bool:
    """Whether it holds floats or complex numbers."""
    return x.is_floating_point() or x.is_complex()

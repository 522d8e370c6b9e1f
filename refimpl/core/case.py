"""A case: one call's inputs, and how they lie in memory."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.arrays import is_complex, map_slots, slots
from refimpl.core.dtypes import Array
from refimpl.core.layouts import ALIGNMENT, View, dense_strides
from refimpl.core.operators import Operator, find_operator


class Tiling(NamedTuple):
    """A case too large to hold: its operands are repeated along their first dimension, on the device."""

    operands: tuple[str, ...]
    times: int


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """One call of an operator. `accel.tensors` makes tensors of it.

    Attributes:
        op: The operator's name.
        args: The required arguments, as numpy arrays with the case's strides.
        kwargs: The options and optional arrays that the case sets.
    """

    op: str
    values: Mapping[str, Any]  # dense arrays and options, by name; also the upstream gradient, if there is one
    views: Mapping[str, View] = field(default_factory=dict)  # by slot, for those that are not contiguous
    same: tuple[str, ...] = ()  # operands that are one tensor
    requires_grad: tuple[str, ...] = ()
    no_grad: bool = False
    seed: int = 0  # for the kernel's own random numbers
    offset: bool = True  # whether a guard zone precedes each operand, which gives it a storage offset
    tiling: Tiling | None = None
    invalid: str | None = None  # why the call should raise
    earlier: tuple["Case", ...] = ()  # calls to make first, in the same process
    lazy: str | None = None  # the operand that torch conjugates as it is read or, if it is real, negates

    @property
    def args(self) -> tuple[Any, ...]:
        """The required arguments: numpy arrays with the case's strides."""
        return self.split(self._strided)[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        """The options that the case sets."""
        return self.split(self._strided)[1]

    @property
    def operator(self) -> Operator:
        return find_operator(self.op)

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument of the operator, defaults filled in."""
        return self.operator.bind(*self.split(self.values))

    def split(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        operator = self.operator
        options = {name: values[name] for name in operator.defaults if name in values}
        return tuple(values[name] for name in operator.required), options

    def view(self, slot: str, shape: tuple[int, ...]) -> View:
        return self.views.get(slot) or View(dense_strides(shape))

    @functools.cached_property
    def _strided(self) -> dict[str, Any]:
        values = map_slots(self.values, lambda slot, array: _placed(array, self.view(slot, array.shape)))
        return self.aliased(values)

    def aliased(self, values: dict[str, Any]) -> dict[str, Any]:
        """With the operands that are one tensor made one object."""
        return values | dict.fromkeys(self.same, values[self.same[0]]) if self.same else values

    def describe(self) -> str:
        """The call in words, leaving out what is usual."""
        parts = [self._describe_array(slot, array) for slot, array in slots(self.values)]
        parts = parts if len(parts) <= _MOST_DESCRIBED else [*parts[:_MOST_DESCRIBED], "…"]
        defaults = self.operator.defaults
        options = ((name, value) for name, value in self.values.items() if name in self.operator.spec.options)
        parts += [f"{name}={value!r}" for name, value in options if repr(value) != repr(defaults.get(name, ...))]
        parts += [" is ".join(self.same)] * bool(self.same) + ["under no_grad"] * self.no_grad
        parts += [f"repeated {self.tiling.times:,} times along the first dimension"] if self.tiling else []
        parts += [f"after {len(self.earlier)} earlier call{'s' * (len(self.earlier) > 1)}"] if self.earlier else []
        return "; ".join(parts)

    def _describe_array(self, slot: str, array: Array) -> str:
        view, first = self.view(slot, array.shape), next(slots(self.values))[1]
        words = [f"{slot} of shape {array.shape}"] + [str(array.dtype)] * (array.dtype != first.dtype)
        words += [f"strides {view.strides}"] * (view.strides != dense_strides(array.shape))
        words += [f"offset {view.offset}"] * bool(view.offset) + ["requires grad"] * (slot in self.requires_grad)
        if slot == self.lazy:
            words.append(f"lazily {'conjugated' if is_complex(array) else 'negated'}")
        return ", ".join(words)

    def __repr__(self) -> str:
        dtype = next((str(array.dtype) for _, array in slots(self.values)), "")
        return f"<Case {self.op}, {dtype}: {self.describe()}>"


_MOST_DESCRIBED = 10


def _placed(array: Array, view: View) -> Array:
    size = view.span(array.shape) * array.itemsize
    raw = np.full(size + ALIGNMENT, 0xFF if array.dtype != bool else 1, np.uint8)  # NaN in every float type
    start = -raw.ctypes.data % ALIGNMENT + view.offset * array.itemsize
    placed: Array = np.ndarray(
        array.shape, array.dtype, raw, start, [stride * array.itemsize for stride in view.strides]
    )
    placed[...] = array
    return placed

"""Refusing a result that lies in an input's memory, where the kernel may have overwritten what it was given."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from refimpl.core.arrays import as_numpy, is_complex, is_float, map_slots, slots, widen
from refimpl.core.calls import Call
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import widened
from refimpl.core.results import flatten
from refimpl.defining.references import evaluate


def refuse_overwritten_inputs(call: Call, given: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    """`given` are the arguments as the caller holds them, and `parts` the result's arrays by slot."""
    operands = {
        name: list(x) if isinstance(x, tuple) else x for name, x in given.items() if name in call.operator.operands
    }
    for slot, argument in _overlapping(parts, dict(slots(operands))):
        if call.operator.spec.in_place or not _is_handed_on(call, slot, parts[slot]):
            raise InvalidInput(
                f"{call.operator.name}: the result's {slot} shares memory with the argument {argument}, so the values "
                "from before the call may be lost. Pass copies that were made before the kernel ran."
            )


def _is_handed_on(call: Call, slot: str, part: Any) -> bool:
    """Whether the result is by right a view of an argument, as an addend's gradient is of the upstream gradient.

    Then it follows any change of all the arguments' values, such as x → −x − 1. And torch has seen no write to it.
    """
    result = as_numpy(part)
    is_written = hasattr(part, "is_inference") and not part.is_inference() and part._version > 0
    if is_written or not (is_float(result) or is_complex(result)):
        return False
    changed = map_slots(widened(call), lambda _, x: -np.nan_to_num(x) - 1 if x.dtype.kind in "fc" else x)
    moved = flatten(call.operator, evaluate(call, changed)).get(slot)
    return moved is not None and np.array_equal(moved, -np.nan_to_num(widen(result)) - 1)


def _overlapping(firsts: Mapping[str, Any], seconds: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The pairs of slots whose arrays have an element in common. Lists are long, so extents are compared first."""
    ours, theirs = ({s: found for s, x in each.items() if (found := _memory(x))} for each in (firsts, seconds))
    names = list(theirs)
    lows, highs = np.array([_extent(theirs[name][1]) for name in names], np.uint64).reshape(-1, 2).T
    for slot, (space, memory) in ours.items():
        low, high = _extent(memory)
        for other in (names[i] for i in np.flatnonzero((lows < high) & (highs > low))):
            if theirs[other][0] == space and np.shares_memory(np.asarray(memory), np.asarray(theirs[other][1])):
                yield slot, other


def _extent(memory: Any) -> tuple[int, int]:
    return np.lib.array_utils.byte_bounds(np.asarray(memory))


def _memory(x: Any) -> tuple[str, Any] | None:
    """The device that an array is on, and its addresses for numpy to compare. None if nothing can overwrite it."""
    if isinstance(x, np.ndarray | memoryview):
        return ("cpu", x) if x.nbytes else None
    if not (hasattr(x, "data_ptr") and x.numel() and x.data_ptr()):
        return None
    size = x.element_size()
    layout = {"shape": tuple(x.shape), "strides": tuple(step * size for step in x.stride()), "typestr": f"|V{size}"}
    # An address on Apple's GPUs is a buffer's handle plus an offset, so there it is compared within one buffer only.
    space = f"{x.device} {x.untyped_storage().data_ptr()}" if x.device.type == "mps" else str(x.device)
    return space, SimpleNamespace(__array_interface__={"version": 3, "data": (x.data_ptr(), True), **layout})

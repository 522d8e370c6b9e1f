"""Refusing a case that is too large, before it takes the machine's memory."""

import contextlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refimpl.core.arrays import owner, slots
from refimpl.core.calls import inspect_call, work
from refimpl.core.case import Case
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator
from refimpl.core.spec import Shape

LARGEST_COST = 1 << 32
# Bytes for each number of the operands and outputs: copies of it, and in float64 its truth, bound and error. Of a large
# case with a matrix of scores, only some heads have those.
BYTES, _BYTES_IF_SAMPLED = 48, 12


def machine_memory() -> float:
    """In bytes; a container's limit, if that is less."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)


def footprint(operator: Operator, sizes: Mapping[str, Any]) -> int:
    """Roughly the bytes that it takes to judge a call with these sizes."""
    spec = operator.spec
    shapes = [each.shape for name, each in spec.operands.items() if name in operator.required]
    numbers = sum(_size(shape, sizes) for shape in (*shapes, *(each.shape for each in spec.outputs.values())))
    return numbers * (_BYTES_IF_SAMPLED if spec.work else BYTES)


def _size(shape: Shape, sizes: Mapping[str, Any]) -> int:
    axes = [shape.star, *(axis for term in shape.terms for axis in term.axes)]
    return math.prod(sizes.get(axis) or 0 if axis in sizes else 1 for axis in axes if axis)


def check_memory(needed: int, what: str) -> None:
    if needed > (limit := machine_memory()):
        raise InvalidInput(
            f"{what} needs about {needed / 2**30:,.0f} GiB; the limit is this machine's {limit / 2**30:,.1f} GiB."
        )


def check_case(case: Case, device: str, name: str) -> None:
    """A small file can ask for a great deal: an outer product, long attention, or operands repeated many times."""
    for each in (*case.earlier, case):
        needed = 0
        if each.tiling and device.startswith("cpu"):
            tiled = (array.nbytes for slot, array in slots(each.values) if owner(slot) in each.tiling.operands)
            needed = 2 * sum(tiled) * each.tiling.times  # with its result
        if not each.invalid:
            facts = inspect_call(each.operator, each.arguments).facts
            if work(each.operator.spec, facts) > LARGEST_COST:
                raise InvalidInput(f"{name} has more than the {LARGEST_COST:,} numbers that the oracle takes on.")
            needed += footprint(each.operator, facts)
        check_memory(needed, name)

"""The units of work that a run consists of. A case that is too large is refused before it takes the memory."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel.core.devices import memory_of
from accel.dispatch.registry import Kernel
from accel.validation.kernel_run import KernelRun
from accel.validation.search import Aims
from accel.validation.settings import Settings
from accel.validation.units import Unit
from refimpl.cases.build import largest_output
from refimpl.cases.constraints import cost
from refimpl.cases.plan import Planned, plan
from refimpl.cases.random_cases import draw_recipes
from refimpl.cases.space import Recipe, Space
from refimpl.core.arrays import owner, slots
from refimpl.core.calls import inspect_call, work
from refimpl.core.case import Case
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, all_operators
from refimpl.core.spec import Shape
from refimpl.defining.api import install

LARGEST_COST = 1 << 32
_FULL_SEARCHES = 4  # without a budget, a run of more kernels and dtypes shares out the effort of this many
_MEMORY_FOR_HUGE = 30 << 30  # 2³¹ float32 numbers take 8 GiB, and a call has several such tensors
# Bytes for each number of the operands and outputs: copies of it, and in float64 its truth, bound and error. Of a large
# case with a matrix of scores, only some heads have those.
BYTES, _BYTES_IF_SAMPLED = 48, 12


def plan_runs(kernels: Sequence[tuple[Kernel, str]], asked: Settings) -> list[KernelRun]:
    for kernel, _ in kernels:
        claim_name(kernel)
    spaces = [[Space(kernel.operator, kernel.limits, dtype) for dtype in kernel.dtypes] for kernel, _ in kernels]
    has_core, every = "core" in asked.suites, [space for own in spaces for space in own]
    # With a reference's sizes given, random and crossed cases would add only other seeds.
    has_core &= bool(asked.budget) or not all(space.is_fixed for space in every)
    drawn = iter(draw_recipes(every, asked.examples * has_core, asked.seed))
    share = min(_FULL_SEARCHES / max(len(every), 1), 1.0)
    aims = Aims(asked.seed, has_core and not asked.quick, share, "extreme" in asked.suites, asked.known is not None)
    runs = []
    for (kernel, device), own in zip(kernels, spaces):
        has_room = asked.may_add_huge and memory_of(device) >= _MEMORY_FOR_HUGE
        settings = replace(asked, suites=(*asked.suites, "huge")) if has_room else asked
        units = [_unit(kernel, space, device, settings, aims, next(drawn)) for space in own]
        if "core" in settings.suites and not any(unit.cases for unit in units):
            named = ", ".join([*(f"axes[{a!r}]" for a in kernel.limits.axes), *(c.name for c in kernel.limits.where)])
            raise InvalidInput(
                f"no call of {kernel.operator.name} was found that meets the limits: check {named or 'options'}."
            )
        runs.append(KernelRun(kernel, device, units, settings))
    return runs


def claim_name(kernel: Kernel) -> None:
    """Another torch reference of the same name may have been given since the kernel's was."""
    if kernel.operator.oracle:
        install(kernel.operator)


def _for_given_sizes(cases: Sequence[Planned]) -> list[Planned]:
    """Without those that differ only in their seeds. A large call has time for few, so the values come first."""
    distinct: dict[str, Planned] = {}
    for each in sorted(cases, key=lambda each: each.purpose != "values"):
        distinct.setdefault(repr(each.recipe | {"seed": 0}), each)
    values = [each for each in distinct.values() if each.purpose == "values"]
    first = {each.recipe["values"]: each for each in reversed(values)}
    return sorted(
        distinct.values(), key=lambda each: (first.get(each.recipe["values"]) is not each, each.suite != "core")
    )


def _unit(kernel: Kernel, space: Space, device: str, settings: Settings, aims: Aims, drawn: Sequence[Recipe]) -> Unit:
    return Unit(space, constructed_cases(space, device, settings, drawn), aims, may_refuse=kernel.backend is None)


def constructed_cases(space: Space, device: str, settings: Settings, drawn: Sequence[Recipe] = ()) -> list[Planned]:
    """And then those that were `drawn` at random."""
    cases = plan(space, settings.suites, settings.seed, on_accelerator=not device.startswith("cpu"))
    if cases:
        _check_size(space, max((each.recipe for each in cases), key=lambda each: cost(space, each)), settings)
    if (
        any(type(x) is int for values in space.limits.options.values() for x in values)
        and space.operator.forward in all_operators()
    ):
        _check_outputs(space, [each.recipe for each in cases if not each.recipe["invalid"]])
    cases += [Planned(recipe, "core", "random") for recipe in drawn]
    return _for_given_sizes(cases) if space.is_fixed else cases


def _check_size(space: Space, largest: Recipe, settings: Settings) -> None:
    sizes = ", ".join(f"{axis}={largest[axis]}" for axis in space.free_axes)
    if cost(space, largest) > LARGEST_COST:
        raise InvalidInput(
            f"the limits on axes ask for a case with {sizes}: more than the {LARGEST_COST:,} numbers that the "
            "oracle takes on. Give a range, whose far end need not be tried."
        )
    if not settings.scheduler:
        check_memory(footprint(space.operator, space.spec.with_products(largest)), f"the case with {sizes}")


def _check_outputs(space: Space, recipes: Sequence[Recipe]) -> None:
    size = max((largest_output(space, recipe) for recipe in recipes), default=0)
    check_memory(size * BYTES, f"a result of {size:,} numbers, which the options ask for,")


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

"""Copying as much of a real call to the host as the oracle is to judge."""

import functools
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from accel.core.placement import to_numpy
from accel.models.intercepting import Passed
from refimpl.cases.derived import batched_operands
from refimpl.core.arrays import map_slots, owner, slots
from refimpl.core.calls import Call, inspect_call
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.core.layouts import ALIGNMENT, View, dense_strides
from refimpl.core.operators import UPSTREAM
from refimpl.verdict.sampling import Cut, Sample, independent_dimensions, sampled_cuts

_USUAL_WORK = 1 << 19  # in a sample, if the call can be cut that small
_WHOLE_BATCH = 1 << 22  # up to this a defined operator is judged whole, and so with its weights' gradients
_MOST_WORK = 1 << 27
_MEMBERS = 4  # of each list


@dataclass(frozen=True)
class HostSample:
    """A sample's operands, copied from the device with the strides of the whole."""

    case: Case
    cuts: tuple[Cut, ...] = ()
    positions: tuple[int, ...] = ()  # in the lists
    rows: slice | None = None  # of the batch, for a defined operator whose spec names no independent axes

    def of(self, results: Mapping[str, Any]) -> dict[str, Array]:
        """Its part of some results, which may be lists."""
        parts = Sample(self.case, self.cuts).of(dict(slots(_members(results, self.positions))))
        if self.rows:
            operands, batched = self.case.operator.spec.operands, batched_operands(self.case)
            summed = {each.gradient for name, each in operands.items() if name not in batched}
            parts = {slot: x[self.rows] for slot, x in parts.items() if slot not in summed}
        return {slot: to_numpy(x) for slot, x in parts.items()}

    def with_upstream(self, upstream: Sequence[Tensor], wanted: tuple[str, ...]) -> Case:
        """The case of the backward. A gradient that adds up over what was cut away is left out."""
        parts: list[Any] = [functools.reduce(lambda x, cut: cut.of(x), self.cuts, each) for each in upstream]  # type: ignore[arg-type,return-value]
        if self.rows:
            parts = [x[self.rows] for x in parts]
            wanted = tuple(name for name in wanted if name in batched_operands(self.case))
        given = {UPSTREAM: parts if len(parts) > 1 else parts[0]}
        return replace(
            self.case,
            values={**self.case.values, **map_slots(given, lambda _, x: to_numpy(x))},
            views={**self.case.views, **views_of(given)},
            requires_grad=Sample(self.case, self.cuts).gradients(wanted),
        )


def sample(call: Call, rng: random.Random, *, is_whole: bool) -> HostSample:
    """Half of all samples are from the end, where tiles run over."""
    operator, first = call.operator, call.arguments[call.operator.spec.first]
    values = {name: x for name, x in call.arguments.items() if x is not operator.defaults.get(name, ...)}
    values = map_slots(values, lambda slot, x: x.detach())
    positions = (
        tuple(sorted(rng.sample(range(len(first)), min(len(first), _MEMBERS)))) if isinstance(first, list) else ()
    )
    whole = Case(operator.name, _members(values, positions))
    dimensions = [] if is_whole or positions else list(independent_dimensions(whole))
    cuts = sampled_cuts(dimensions, call.work, _USUAL_WORK, rng.choice([1.0, rng.random()]))
    part, rows = Sample(whole, cuts).case, None if is_whole or dimensions else _rows(whole, _size(call), rng)
    if rows:
        batched = {name: whole.values[name][rows] for name in batched_operands(whole) if whole.values[name] is not None}
        part = replace(whole, values={**whole.values, **batched})
    if _size(inspect_call(operator, part.arguments)) > _MOST_WORK:
        raise Passed(f"it cannot be cut down to {_MOST_WORK:,} numbers")
    arrays = map_slots(part.values, lambda slot, x: to_numpy(x) if owner(slot) in operator.operands else x.item())
    case = Case(operator.name, arrays, views_of({name: part.values.get(name) for name in operator.operands}))
    return HostSample(case, cuts, positions, rows)


def _rows(case: Case, size: int, rng: random.Random) -> slice | None:
    """`define` has found that rows are computed alone under certain options, and no others are trusted."""
    operator, spec = case.operator, case.operator.spec
    if size <= _WHOLE_BATCH or not operator.origin or "along" not in spec.huge or spec.in_place:
        return None
    options, first = operator.defaults | dict(spec.huge), case.values[spec.first]
    if any(type(x) is not float and x != options[name] for name, x in case.values.items() if name in spec.options):
        return None
    batched = (case.values[name] for name in batched_operands(case) if case.values[name] is not None)
    if first.ndim < 2 or any(x.shape[:1] != first.shape[:1] for x in batched):
        return None
    width = max(len(first) * _USUAL_WORK // size, 1)
    start = round(rng.choice([1.0, rng.random()]) * (len(first) - width))
    return slice(start, start + width) if width < len(first) else None


def _size(call: Call) -> int:
    """Its work, or its largest result if that is more: thin factors can have a vast product."""
    shapes = [output.shape for output in call.operator.outputs.values()]
    known = [each.terms for each in shapes if all(axis in call.facts for term in each.terms for axis in term.axes)]
    return max([call.work, *(math.prod(term.size(call.facts) for term in terms) for terms in known)])


def _members(values: Mapping[str, Any], positions: tuple[int, ...]) -> dict[str, Any]:
    """Of each list, the tensors at these positions. Lists are updated element by element, so the last rows will do."""

    def end(x: Tensor) -> Tensor:
        return x[-max(len(x) * _USUAL_WORK // (x.numel() * _MEMBERS), 1) :] if x.ndim and x.numel() else x

    return {name: [end(x[i]) for i in positions] if isinstance(x, list) and x else x for name, x in values.items()}


def views_of(values: Mapping[str, Any]) -> dict[str, View]:
    views = {slot: View(x.stride(), x.data_ptr() % ALIGNMENT // x.element_size()) for slot, x in slots(values)}
    return {slot: views[slot] for slot, x in slots(values) if views[slot] != View(dense_strides(x.shape))}

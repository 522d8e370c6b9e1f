"""What a pass says nothing about, in words."""

from collections.abc import Collection, Iterator

from accel.reports.report import Cell
from refimpl.cases.plan import SUITES
from refimpl.cases.space import Space
from refimpl.core.errors import listing
from refimpl.core.layouts import LAYOUTS
from refimpl.core.limits import describe

_SUITES = {
    "core": "the core suite (sizes, layouts, options and finite values)",
    "extreme": "the extreme suite (NaN, infinity, overflow and invalid calls)",
    "huge": "the huge suite (offsets past 2³¹)",
}


def held_options(space: Space) -> list[str]:
    """The options that kept one value, each with that value."""
    knobs = space.knobs
    return [f"{name}={knobs[name][0]!r}" for name in space.operator.kernel_options if len(knobs[name]) == 1]


def left_out(space: Space, dtypes: Collection[str], device: str, suites: Collection[str]) -> Iterator[str]:
    """The rest of what the run's settings and the kernel's limits kept from being tried."""
    operator, spec, limits = space.operator, space.spec, space.limits
    yield from (_SUITES[suite] for suite in SUITES if suite not in suites)
    yield from (dtype for dtype in spec.dtypes if dtype not in dtypes)
    if not (operator.upstream or spec.in_place):
        yield "gradients, which the operator does not define"
    elif operator.upstream and not operator.is_backward and not space.has_gradients:
        yield "gradients"
    if limits.layouts is not None and (others := [name for name in LAYOUTS if name not in limits.layouts]):
        yield f"{listing(others)} layouts"
    yield from (f"{axis} other than {describe(sizes)}" for axis, sizes in space.listed.items())
    for name, values in limits.options.items():
        if len(values) > 1:
            yield f"{name} other than {listing(map(repr, values), 'or')}"
    yield from (f"calls that {rule.name} rules out" for rule in limits.where)
    if "core" in suites and device.startswith("cpu") and any(x.accelerators_only for x in spec.regressions.values()):
        yield "the large regression cases, which run on accelerators only"


def never_taken(space: Space, cell: Cell) -> Iterator[str]:
    """What an unregistered kernel refused every time, in a dtype in which it passed other cases."""
    if not (cell.refused and cell.evidence):
        return
    if space.has_gradients and not cell.with_gradients:
        yield "gradients, which it refused"
    missed = {knob: values - cell.tried.get(knob, set()) for knob, values in cell.refused_values.items()}
    for knob in (knob for knob in space.knobs if missed.get(knob)):
        if knob.startswith("layout:"):
            kinds = sorted({variant.partition(":")[0] for variant in missed[knob]})
            yield f"some {listing(kinds)} layouts of {knob.partition(':')[2]}, which it refused"
        elif knob in space.operator.kernel_options:
            yield f"{knob}={listing(sorted(map(repr, missed[knob])), 'or')}, which it refused"

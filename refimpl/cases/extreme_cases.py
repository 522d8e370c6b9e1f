"""The constructed cases of the `extreme` and `huge` suites."""

import itertools
from collections.abc import Iterator

from refimpl.cases.planner import Planner
from refimpl.cases.space import LAZY, Recipe
from refimpl.core.dtypes import COMPLEX
from refimpl.core.spec import Named

_LOOPED = 4099  # a row that one block does not hold often has a kernel of its own


def extremes(p: Planner) -> Iterator[Recipe | None]:
    for axis in p.space.free_axes:
        sizes = () if axis in p.space.limits.axes else p.spec.axes[axis].extreme
        yield from (p.quiet({axis: size}, tied=False) for size in sizes)
    for name in (name for name, values in p.spec.values.items() if values.suite == "extreme"):
        masks = [each for each in p.spec.values[name].draws if each in p.optional_operands]
        pins = {"values": name} | {each: p.space.knobs[each][-1] for each in masks}
        yield p.quiet(pins)
        looped = (axis for axis in p.space.free_axes if p.spec.axes[axis].tiles and max(p.space.edges(axis)) > _LOOPED)
        yield from (p.quiet(pins | {axis: p.space.nearest(axis, _LOOPED)}, tied=False) for axis in looped)
        yield from (p.quiet({flag: p.space.knobs[flag][-1]} | pins) for flag in p.flags[:3] if not masks)


def rare_forms(p: Planner) -> Iterator[Recipe | None]:
    """Lazily negated operands, and both zeros for an option that usually has neither."""
    yield from (p.quiet({LAZY: name}) for name in p.space.lazy_operands if p.space.dtype not in COMPLEX)
    for name in (name for name in p.numbers if p.spec.options[name].may_be_zero and 0 not in p.space.knobs[name]):
        yield from (p.quiet({name: zero}) for zero in (0.0, -0.0))


def specials(p: Planner) -> Iterator[Recipe | None]:
    """One NaN or infinity in each operand, in the body of a vector loop and in its tail."""
    for name in p.space.spoilable_operands:
        for word, place in itertools.product(("nan", "inf", "-inf"), ("body", "tail")):
            yield p.quiet({"special": (name, word, place)})
        # A spec aims at the numbers that switch an operand off, such as beta = 0. A torch reference has no aims.
        numbers = {name: p.space.knobs[name] for name in p.spec.options if p.space.operator.oracle}
        for flag, values in (p.switches | numbers).items():
            others = (value for value in values if value != p.space.plain[flag])
            yield from (p.quiet({"special": (name, "nan", "body"), flag: value}) for value in others)


def invalid(p: Planner) -> Iterator[Recipe | None]:
    if p.space.operator.oracle:  # torch code does not say which calls must be refused
        return
    forward = {"grad": ()}
    for name, constraint in p.spec.constraints.items():
        pins = next(p.combinations(Named({knob: (value,) for knob, value in constraint.broken_by.items()})))
        unlisted = p.spec.axes.keys() - p.space.listed.keys()  # their sizes may be invalid on purpose
        if all(knob in unlisted or p.space.allows(knob, value) for knob, value in pins.items()):
            yield p.quiet(pins | forward | {"invalid": ("constraint", name)})
    for name, option in p.spec.options.items():
        if option.choices and len(p.space.knobs[name]) > 1:
            yield p.quiet(forward | {"invalid": ("option", name, "no such choice")})
    for name, operand in list(p.spec.operands.items())[1:]:
        if name in p.space.operator.required and not (operand.control or operand.when):
            dimensions = range(-len(operand.shape.terms) - bool(operand.shape.star), 0)
            yield from (p.quiet(forward | {"invalid": ("size", name, each)}) for each in dimensions)


def huge(p: Planner) -> Iterator[Recipe | None]:
    pins = {name: value for name, value in p.spec.huge.items() if name != "along"}
    pins = {name: p.space.nearest(name, value) if name in p.spec.axes else value for name, value in pins.items()}
    pins = {name: value for name, value in pins.items() if p.space.allows(name, value)} | {"offset": False}
    for name in p.space.operator.operands:
        if "sliced" in p.space.knobs.get(f"layout:{name}", ()) and p.space.is_present(name, p.space.plain):
            yield from (p.quiet(pins | {"huge": ("strided", 2**32, name, each)}, fit=False) for each in range(3))
    if "along" in p.spec.huge and not _limits_size(p, p.spec.huge["along"]):
        yield p.quiet(pins | {"huge": ("repeated", 2**31)}, fit=False)
        yield p.quiet(pins | {"huge": ("repeated", 2**32), "grad": ()}, fit=False)


def _limits_size(p: Planner, axis: str) -> bool:
    """Whether repeating along an axis might take a case outside the limits."""
    read = [*p.space.listed, *(name for rule in p.space.limits.where for name in rule.reads)]
    return any(axis in p.spec.factors(name) for name in read if name in p.spec.axes)

"""Reading the sizes of named axes from a call's shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from refimpl.core.errors import InvalidInput
from refimpl.core.spec import Shape, Spec, Term

Dims = tuple[int, ...]


@dataclass
class Reading:
    """Shapes on their way to axes. A family's `measure` function may first put them in the spec's form."""

    shapes: dict[str, Dims]
    axes: dict[str, Any] = field(default_factory=dict)  # and the spec's measured choices
    stretched: set[str] = field(default_factory=set)  # operands that broadcast without saying so
    mixed: set[int] = field(default_factory=set)  # the result's dimensions that an option makes its elements mix along
    leading: Dims | None = None  # the dimensions that the starred axis stands for
    sources: dict[str, str] = field(default_factory=dict)  # where each axis got its size

    def state(self, axis: str, size: int | str, source: str) -> None:
        self.axes[axis], self.sources[axis] = size, source


def solve(spec: Spec, reading: Reading, given: Mapping[str, Dims]) -> None:
    """Find every axis, or raise the first disagreement. `given` has the shapes as the caller wrote them."""
    equations: list[tuple[Term, int, str]] = []
    for name, dims in reading.shapes.items():
        if not spec.operands[name].broadcasts:
            equations += _equations(spec, reading, name, dims, f"{name} has shape {given[name]}")
    products = {name: axis.product for name, axis in spec.axes.items() if axis.product}
    while equations or products:
        ready = [each for each in equations if len(set(each[0].axes) - reading.axes.keys()) <= 1]
        for name in [name for name in products if name in reading.axes and not ready]:
            ready.append((products.pop(name), reading.axes[name], f"{name} is {reading.axes[name]}"))
        if not ready:
            break
        for equation in ready:
            _apply(reading, *equation)
        equations = [each for each in equations if each not in ready]
    reading.axes = spec.with_products(reading.axes)
    _check_ranges(spec, reading)
    for name, dims in reading.shapes.items():
        if spec.operands[name].broadcasts:
            _check_broadcast(name, dims, spec.operands[name].shape, reading)


def _equations(spec: Spec, reading: Reading, name: str, dims: Dims, seen: str) -> list[tuple[Term, int, str]]:
    shape = spec.operands[name].shape
    named, seen = len(shape.terms), f"{seen}, read as {shape}"
    if shape.star is None:
        if len(dims) != named:
            raise InvalidInput(f"{seen}; it must have {named} dimensions.")
    elif reading.leading is None:
        reading.leading = dims[: max(len(dims) - named, 0)]
        reading.state("ndim", len(dims), name)
        reading.state(shape.star, math.prod(reading.leading), name)
    elif (
        len(dims) != len(reading.leading) + min(named, reading.axes["ndim"])
        or dims[: len(reading.leading)] != reading.leading
    ):
        other = reading.sources["ndim"]
        raise InvalidInput(f"{seen}; it must agree with {other}, whose shape is {reading.shapes[other]}.")
    padded = (1,) * named + dims
    return [(term, size, seen) for term, size in zip(shape.terms, padded[len(padded) - named :])]


def _apply(reading: Reading, term: Term, size: int, seen: str) -> None:
    missing = [axis for axis in term.axes if axis not in reading.axes]
    known = term.size(reading.axes | dict.fromkeys(missing, 1))
    start = term.size(reading.axes | dict.fromkeys(missing, 0))  # which is 0 unless the size is a sum
    step = known - start
    if missing and ((size - start) % step == 0 if step else size == start):
        reading.state(missing[0], (size - start) // step if step else 1, seen.split()[0])
    elif missing or known != size:
        facts = [
            f"{axis} is {reading.axes[axis]} in {reading.sources[axis]}" for axis in term.axes if axis not in missing
        ]
        because = f", since {' and '.join(facts)}" if facts else ""
        wanted = f"{f'{start} more than ' * bool(start)}a multiple of {step}" if missing else known
        raise InvalidInput(f"{seen}; {term} is {size} but must be {wanted}{because}.")


def _check_ranges(spec: Spec, reading: Reading) -> None:
    for name, size in reading.axes.items():
        if name in spec.axes and size < spec.axes[name].least:
            source = reading.sources.get(name, "the call")
            raise InvalidInput(f"{name} is {size} in {source}; it must be at least {spec.axes[name].least}.")
    for each in spec.sums:
        if reading.axes.keys() >= {*each.axes} and not each.is_valid(reading.axes):
            raise InvalidInput(f"{each} is {each.size(reading.axes)}; it must be at least {each.least}.")


def _check_broadcast(name: str, dims: Dims, shape: Shape, reading: Reading) -> None:
    full = shape.sizes(reading.axes, reading.leading or ())
    if len(dims) > len(full) or any(size not in (1, wanted) for size, wanted in zip(dims[::-1], full[::-1])):
        raise InvalidInput(f"{name} has shape {dims}; it must broadcast to {shape} = {full}.")

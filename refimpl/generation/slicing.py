"""Parts of a case that can be judged alone: one head of attention, or one element of an activation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from refimpl.arrays import map_slots, owner, slots
from refimpl.case import Case
from refimpl.dtypes import Array


@dataclass(frozen=True)
class Cut:
    """Units `start` to `stop` of the `units` along one dimension, counted from the left."""

    dimension: int
    units: int
    start: int
    stop: int

    def of(self, array: Array, dimension: int | None = None) -> Array:
        dimension = self.dimension if dimension is None else dimension
        size = array.shape[dimension] // self.units  # with groups of heads, several rows make a unit
        return array[(slice(None),) * dimension + (slice(self.start * size, self.stop * size),)]


def independent_dimensions(case: Case) -> Iterator[tuple[int, int]]:
    """Each dimension along which results do not mix, with its number of units."""
    spec = case._operator.spec
    shape, first = spec.operands[spec.first].shape, case._values[spec.first]
    if not spec.independent or case._tiling or case._invalid:
        return
    names = [spec.factors(term.axes[0])[0] for term in shape.terms][max(len(shape.terms) - first.ndim, 0) :]
    full = [array for slot, array in slots(case._values) if not case._operator.operands[owner(slot)].broadcasts]
    for dimension, name in enumerate([shape.star or ""] * (first.ndim - len(names)) + names):
        units = math.gcd(*(array.shape[dimension] for array in full))
        if name in spec.independent and units > 1 and all(array.size for array in full):
            yield dimension, units


def sampled_cuts(dimensions: Sequence[tuple[int, int]], work: int, most: int, place: float) -> tuple[Cut, ...]:
    """Cuts that leave about `most` of a call's work, at a place from 0 (the start) to 1 (the end)."""
    cuts = []
    for dimension, units in dimensions:
        if work > most:
            width = max(units * most // work, 1)
            start = round(place * (units - width))
            cuts.append(Cut(dimension, units, start, start + width))
            work = work * width // units
    return tuple(cuts)


def cut_case(case: Case, cut: Cut) -> Case:
    """The case's part. Its operands keep their strides."""
    ndim = case._values[case._operator.spec.first].ndim

    def part(slot: str, array: Array) -> Array:
        dimension = cut.dimension - (ndim - array.ndim)
        return array if dimension < 0 or array.shape[dimension] == 1 else cut.of(array, dimension)

    return replace(case, _values=map_slots(case._values, part), _earlier=())


def cut_results(case: Case, results: Mapping[str, Array], cut: Cut) -> dict[str, Array]:
    """The results' part. The gradient of an operand that broadcasts, such as a mask, is left out."""
    shared = {operand.gradient for operand in case._operator.spec.operands.values() if operand.broadcasts}
    return {
        slot: cut.of(array) if array.ndim > cut.dimension else array
        for slot, array in results.items()
        if slot not in shared
    }

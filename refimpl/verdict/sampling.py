"""Parts of a case that can be judged alone: one head of attention, or one element of an activation."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.core.arrays import map_slots, owner, slots
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.core.spec import Shape

_SAMPLED_FROM = 1 << 23  # the work above which the validator judges only some heads
_STRIPS_FROM, _STRIP = 1 << 20, 1 << 15  # without heads: the elements above which it judges strips, and each one's
_FEWEST_RESULTS = 300  # in a strip, so that a long sum still gets the spread test
_FEW = 8  # strips along a dimension with no more units than this would be most of the case


@dataclass(frozen=True)
class Cut:
    """Units `start` to `stop` of the `units` along one dimension of the result, counted from the left."""

    dimension: int
    units: int
    start: int
    stop: int

    def of(self, array: Array, dimension: int | None = None) -> Array:
        dimension = self.dimension if dimension is None else dimension
        size = array.shape[dimension] // self.units  # with groups of heads, several rows make a unit
        return array[(slice(None),) * dimension + (slice(self.start * size, self.stop * size),)]


@dataclass(frozen=True)
class Sample:
    """The part of a call that some cuts leave. It is a call itself. With no cuts it is the whole."""

    whole: Case
    cuts: tuple[Cut, ...] = ()

    @functools.cached_property
    def case(self) -> Case:
        part = functools.reduce(cut_case, self.cuts, self.whole)
        return replace(part, requires_grad=self.gradients(part.requires_grad)) if self.cuts else part

    def gradients(self, operands: Sequence[str]) -> tuple[str, ...]:
        """Those whose gradient the part decides."""
        return tuple(name for name in operands if all(_is_cut(self.whole, name, cut) for cut in self.cuts))

    def of(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Its part of the whole call's results, which may be arrays or tensors."""
        return functools.reduce(lambda each, cut: _cut_results(self.whole, each, cut), self.cuts, dict(results))

    def place_in(self, result: Array) -> str:
        """Where it lies in one of the whole call's results, as an index."""
        spans = [":"] * result.ndim
        for cut in (each for each in self.cuts if each.dimension < result.ndim):
            size = result.shape[cut.dimension] // cut.units
            spans[cut.dimension] = f"{cut.start * size}:{cut.stop * size}"
        return f"[{', '.join(spans)}]"


def samples_to_judge(case: Case) -> list[Sample]:
    """The case itself or, if it is large, its first, last and one other head, or such strips along each dimension."""
    spec, sizes = case.operator.spec, [array.size for _, array in slots(case.values)]
    # No result, and no matrix of scores, is larger than the outer product of two operands.
    if not spec.independent or math.prod(sorted(sizes)[-2:]) <= (_SAMPLED_FROM if spec.work else _STRIPS_FROM):
        return [Sample(case)]
    call = inspect_call(case.operator, case.arguments)
    size = call.work if spec.work else _elements(case, call.facts)
    if size <= (_SAMPLED_FROM if spec.work else _STRIPS_FROM) or not (dimensions := list(independent_dimensions(case))):
        return [Sample(case)]
    rng = np.random.default_rng(case.seed)
    if not spec.work:
        orders = [[each, *(other for other in dimensions if other != each)] for each in dimensions if each[1] > _FEW]
        result = math.prod(term.size(call.facts) for term in _result_shape(case)[0].terms)
        strip = _STRIP if _result_shape(case)[0].star else max(_STRIP, size * _FEWEST_RESULTS // max(result, 1))
        if _FEW * strip > size:
            return [Sample(case)]
        strips = (
            sampled_cuts(order, size, strip, place)
            for order in orders or [dimensions]
            for place in (0, 1, rng.random())
        )
        return [Sample(case, cuts) for cuts in dict.fromkeys(strips)]
    picks = [
        [Cut(dim, units, at, at + 1) for at in (0, units - 1, int(rng.integers(units)))] for dim, units in dimensions
    ]
    return [Sample(case, cuts) for cuts in dict.fromkeys(zip(*picks))]


def _elements(case: Case, facts: Mapping[str, Any]) -> int:
    """Of the largest operand, or of the result."""
    shape, _ = _result_shape(case)
    return max(math.prod(term.size(facts) for term in shape.terms), *(array.size for _, array in slots(case.values)))


def suspect_sample(case: Case, calls: Sequence[Mapping[str, Array]]) -> Sample | None:
    """Where a large result is not finite, or differs between two calls. The usual samples would miss a small patch."""
    first, last = (each.get(next(iter(case.operator.outputs))) for each in (calls[0], calls[-1]))
    if first is None or last is None or first.shape != last.shape or first.ndim != _result_shape(case)[1]:
        return None
    wide = first.astype(np.promote_types(first.dtype, np.float32))
    if not (odd := ~np.isfinite(wide) | (wide != last.astype(wide.dtype))).any():
        return None
    index = np.unravel_index(odd.argmax(), odd.shape)
    places = ((dim, units, int(index[dim]) * units // odd.shape[dim]) for dim, units in independent_dimensions(case))
    return Sample(case, tuple(Cut(dim, units, at, at + 1) for dim, units, at in places))


def independent_dimensions(case: Case) -> Iterator[tuple[int, int]]:
    """Each dimension of the result along which its elements do not mix, with its number of units."""
    operator, spec = case.operator, case.operator.spec
    if not spec.independent or case.tiling or case.invalid:
        return
    shape, ndim = _result_shape(case)
    names = [spec.factors(term.axes[0])[0] for term in shape.terms][max(len(shape.terms) - ndim, 0) :]
    full = {slot: array for slot, array in slots(case.values) if not operator.operands[owner(slot)].broadcasts}
    mixed = inspect_call(operator, case.arguments).readings[0].mixed if operator.function("measure") else ()
    for dimension, name in enumerate([shape.star or ""] * (ndim - len(names)) + names):
        if name in spec.independent and dimension not in mixed and all(array.size for array in full.values()):
            places = {slot: _place(case, slot, array, dimension) for slot, array in full.items()}
            units = math.gcd(*(full[slot].shape[place] for slot, place in places.items() if place is not None))
            if units > 1 and len({places[name] for name in case.same}) <= 1:
                yield dimension, units


def _result_shape(case: Case) -> tuple[Shape, int]:
    """The shape that cuts refer to, and its number of dimensions. Leading dimensions are the first operand's."""
    spec = case.operator.spec
    shape = spec.operands[spec.first].shape
    if shape.star:
        return shape, case.values[spec.first].ndim
    shape = next(iter(spec.outputs.values())).shape
    return shape, len(shape.terms)


def _place(case: Case, slot: str, array: Array, dimension: int) -> int | None:
    """Where an operand has one of the result's dimensions, if it has it."""
    shape, ndim = _result_shape(case)
    own = case.operator.operands[owner(slot)].shape
    if shape.star and not own.star and dimension < ndim - len(shape.terms):
        return None  # a weight, which all rows share
    if not (shape.star and own.star) and (term := shape.terms[dimension - ndim]) in own.terms:
        dimension, ndim = own.terms.index(term), len(own.terms)
    elif not shape.star:
        return None
    place = dimension - (ndim - array.ndim)
    return place if place >= 0 else None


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

    def part(slot: str, array: Array) -> Array:
        place = _place(case, slot, array, cut.dimension)
        return array if place is None or array.shape[place] == 1 else cut.of(array, place)

    return replace(case, values=map_slots(case.values, part), earlier=())


def _is_cut(case: Case, name: str, cut: Cut) -> bool:
    """Whether an operand has the cut's dimension. If not, its gradient adds up over what was cut away."""
    operand, shape = case.operator.spec.operands[name], _result_shape(case)[0]
    if shape.star:
        return not operand.broadcasts and bool(operand.shape.star)
    return not operand.broadcasts and shape.terms[cut.dimension] in operand.shape.terms


def _cut_results(case: Case, results: Mapping[str, Array], cut: Cut) -> dict[str, Array]:
    """The results' part. The gradient of an operand that the cut leaves whole, such as a mask, is left out."""
    shared = {x.gradient for name, x in case.operator.spec.operands.items() if not _is_cut(case, name, cut)}
    return {
        slot: cut.of(array) if array.ndim > cut.dimension else array
        for slot, array in results.items()
        if slot not in shared
    }

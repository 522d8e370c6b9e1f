"""Choosing the slices of a large result to judge, from nothing but the spec."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from accel.benchmarks.judging import Part
from accel.benchmarks.running import Run
from refimpl.core.case import Case
from refimpl.verdict.sampling import Sample, independent_dimensions, sampled_cuts

MOST_WORK = 1 << 16  # in a slice


def by_spec(run: Run) -> Iterator[Part]:
    """Slices along the axes that the spec calls independent. With none, the whole result is judged."""
    return along(run, list(independent_dimensions(Case(run.operator.name, run.values))))


def along(run: Run, dimensions: Sequence[tuple[int, int]]) -> Iterator[Part]:
    """The first slice, the last and one other, given dimensions and their numbers of units."""
    places = 0, run.rng.random(), 1
    for cuts in dict.fromkeys(sampled_cuts(dimensions, run.operands.call.work, MOST_WORK, each) for each in places):
        sample = Sample(Case(run.operator.name, run.values), cuts)
        part = run.part(dict(sample.case.values), sample.of(run.results))
        yield Part(replace(part.case, requires_grad=sample.gradients(part.case.requires_grad)), part.results)


def last_and_another(run: Run, count: int) -> list[int]:
    return [count - 1, int(run.rng.integers(count - 1))] if count > 1 else list(range(count))

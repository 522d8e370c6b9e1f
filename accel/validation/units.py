"""A unit of work: one kernel's cases in one dtype on one device, run in a fresh worker.

A unit depends on no other and writes nothing, so it can run anywhere, or again, and give the same records.
"""

import functools
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from accel.runtime.interpreter import TOO_SLOW
from accel.runtime.messages import BOTH_POISONS, Activity, Poison
from accel.runtime.runner import IsolatedRunner
from accel.validation.budget import Budget, Meter, seconds_of_sampling
from accel.validation.outcome import Outcome
from accel.validation.pace import Overruns, Pace
from accel.validation.paths import Line
from accel.validation.search import AWAITED, SEARCHED, Aims, Search
from accel.validation.steering import PURPOSE as STEERED
from accel.validation.steering import Steering
from accel.validation.trial import Examiner
from refimpl.cases.constraints import cost
from refimpl.cases.coverage import Reached
from refimpl.cases.plan import Planned
from refimpl.cases.space import Space
from refimpl.core.case import Case
from refimpl.verdict.recall import Recall

_MOST_LOST = 45.0  # seconds that may go to hangs and restarts, beyond one time-out, before the rest are dropped
_DROPPED = "cases dropped after repeated crashes or hangs"


class Record(NamedTuple):
    """What came of one case."""

    planned: Planned
    outcome: Outcome | None  # None if the recipe makes no case
    earlier: int  # how many cases the same worker had run before it
    is_first_pass: bool
    pace: Pace

    def light(self) -> "Record":
        """Without what no report needs."""
        if (outcome := self.outcome) is None:
            return self
        case = outcome.case if outcome.status == "fail" or outcome.cautions else Case(outcome.case.op, {})
        return self._replace(outcome=replace(outcome, case=case, key=None, results={}, activity=Activity()))


class Summary(NamedTuple):
    """What a unit's search came to. It follows the last record."""

    coverage: Reached
    paths: int
    path_changes: list[tuple[str, int]]
    lines: set[Line]
    reached: set[Line]
    untested: Counter[str]  # constructed cases that were not run, by the reason
    ended_early: str | None  # why the search did

    def light(self) -> "Summary":
        return self


@dataclass(frozen=True, eq=False)
class Unit:
    space: Space
    cases: Sequence[Planned]  # the constructed ones, and Hypothesis's
    aims: Aims
    may_refuse: bool = False  # a registered kernel has declared its limits, so it may not

    @functools.cached_property
    def thinnest(self) -> int:
        """How many axes the limits keep below two elements. A case with more of those is too small to be evidence."""
        return min((self.space.thin_axes(each.recipe) for each in self.cases), default=0)

    def run(
        self, examiner: Examiner, budget: Budget | None = None, *, isolate: bool = True
    ) -> Iterator[Record | Summary]:
        examiner.restart()
        examiner.is_tracing, examiner.recall = self.aims.searches, Recall()
        try:
            yield from _Running(self, examiner, budget, isolate).records()
        finally:
            examiner.is_tracing, examiner.recall = False, None


class _Running:
    def __init__(self, unit: Unit, examiner: Examiner, budget: Budget | None, isolate: bool) -> None:
        self.unit, self.space, self.examiner, self.isolate = unit, unit.space, examiner, isolate
        oracle, sizes_vary = unit.space.operator.oracle, bool(unit.space.free_axes)
        self.meter = Meter(budget, seconds_of_sampling(oracle.preparation, sizes_vary) if oracle else math.inf)
        self.search = Search(
            unit.space, unit.aims, self.meter, Steering(unit.space, unit.thinnest) if unit.may_refuse else None
        )
        self.stream, self.upcoming = self.search.cases(unit.cases), list[Planned]()
        self.lost, self.overruns = -examiner.timeout, Overruns(unit.space)

    def records(self) -> Iterator[Record | Summary]:
        left, untested, stopped = len(self.unit.cases), Counter[str](), None
        while planned := (self.upcoming.pop() if self.upcoming else next(self.stream, None)):
            if stopped := _DROPPED if self.lost > _MOST_LOST else self.meter.why_to_stop():
                break
            is_constructed = planned.purpose not in (*SEARCHED, STEERED)
            left -= is_constructed
            if reason := self._why_not(planned):
                untested[reason] += is_constructed
                self.search.note(planned, None)
            else:
                yield self._record(planned)
        if stopped:
            untested[stopped if stopped == _DROPPED else f"constructed cases, since {stopped}"] += left
        search, paths = self.search, self.search.paths
        ended_early = None if self.meter.budget and stopped != _DROPPED else stopped or search.ended_early
        seen = len(paths.distinct), paths.changes, paths.lines, paths.reached
        yield Summary(search.coverage.reached(), *seen, +untested, ended_early if self.unit.aims.searches else None)

    def _sizes(self, planned: Planned) -> tuple[int, ...]:
        return tuple(planned.recipe[axis] for axis in self.space.free_axes)

    def _why_not(self, planned: Planned) -> str | None:
        if self.overruns.foretell(planned.recipe):
            return TOO_SLOW
        if self.meter.keeps_sizes and self._sizes(planned) not in self.meter.sizes:
            return f"constructed cases, since {self.meter.why_no_new_sizes()}"
        if self.meter.is_too_dear(cost(self.space, planned.recipe)):
            return "large constructed cases, since the kernel is slow"
        return None

    def _record(self, planned: Planned) -> Record:
        examiner, recipe = self.examiner, planned.recipe
        started, waited, was_fresh = time.monotonic(), examiner.waited, examiner.runner.is_fresh
        meanwhile = None if planned.purpose in AWAITED else self._look_ahead
        outcome = examiner.run(self.space, recipe, self._poisons(planned), meanwhile)
        if outcome and self.isolate and (was_fresh or examiner.runner.is_fresh):
            self.lost += time.monotonic() - started
        if outcome and outcome.is_too_slow:
            self.overruns.note(recipe, examiner.passing.get(self.space))
        if outcome:
            seconds = [] if recipe["huge"] else outcome.activity.seconds
            self.meter.note(self._sizes(planned), cost(self.space, recipe), seconds, examiner.waited - waited)
        self.search.note(planned, outcome)
        earlier, is_first_pass = max(len(examiner.history) - 1, 0), examiner.passing.get(self.space) is recipe
        if outcome and outcome.symptom == "accepted":  # it may have spoilt its own memory
            examiner.restart()
        return Record(planned, outcome, earlier, is_first_pass, examiner.pace)

    def _poisons(self, planned: Planned) -> tuple[Poison, ...]:
        """On a CPU, where the kernel and the oracle share the cores, the search's calls take the poisons in turns."""
        is_on_cpu = self.examiner.runner.setup.device.startswith("cpu")
        if planned.purpose not in SEARCHED or not is_on_cpu or self.meter.does_compile:
            return BOTH_POISONS
        return (BOTH_POISONS[self.meter.cases % 3 // 2],)

    def _look_ahead(self) -> None:
        """Choose and build the next case while the kernel works on this one."""
        if not self.upcoming and (planned := next(self.stream, None)):
            self.upcoming.append(planned)
            self.examiner.prepare(self.space, planned.recipe)


@dataclass(frozen=True, eq=False)
class Assignment:
    """A unit, with all that another process needs to run it."""

    unit: Unit
    worker: IsolatedRunner  # not yet started
    timeout: float
    budget: Budget | None

    def run(self, device: str | None) -> Iterator[Record | Summary]:
        """On `device`, which is of the type that the unit was planned for, or else on that one."""
        self.worker.setup = replace(self.worker.setup, device=device or self.worker.setup.device)
        try:
            examiner = Examiner(self.unit.space, self.worker, self.timeout)
            yield from (each.light() for each in self.unit.run(examiner, self.budget))
        finally:
            self.worker.stop()

"""A unit of work: one kernel's planned cases in one dtype on one device, run in a fresh worker.

A unit depends on no other and writes nothing, so it can run anywhere, or again, and give the same records.
"""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from accel.runtime.interpreter import TOO_SLOW
from accel.runtime.runner import IsolatedRunner
from accel.validation.steering import Steering
from accel.validation.trial import Examiner, Outcome, Pace
from refimpl.cases.constraints import cost
from refimpl.cases.plan import SUITES, Planned
from refimpl.cases.space import Space
from refimpl.core.case import Case

_MOST_LOST = 45.0  # seconds that may go to hangs and restarts, beyond one time-out, before the rest are dropped


class Record(NamedTuple):
    """What came of one case."""

    planned: Planned
    outcome: Outcome | None  # None if the recipe makes no case
    earlier: int | None  # how many cases the same worker had run before it; None if it was not run
    is_first_pass: bool
    pace: Pace

    def light(self) -> "Record":
        """Without the arrays that no report needs."""
        if (outcome := self.outcome) is None:
            return self
        case = outcome.case if outcome.status == "fail" or outcome.unsteady else Case(outcome.case.op, {})
        return self._replace(outcome=replace(outcome, case=case, key=None, results={}))


@dataclass(frozen=True, eq=False)
class Unit:
    space: Space
    cases: Sequence[Planned]
    may_refuse: bool = False  # a registered kernel has declared its limits, so it may not

    @classmethod
    def of(cls, space: Space, cases: Sequence[Planned], *, may_refuse: bool) -> "Unit":
        """Invalid calls go last: a kernel that accepts one may spoil its own memory."""
        ordered = sorted(cases, key=lambda each: (each.recipe["invalid"] is not None, SUITES.index(each.suite)))
        return cls(space, ordered, may_refuse)

    @functools.cached_property
    def thinnest(self) -> int:
        """How many axes the limits keep below two elements. A case with more of those is too small to be evidence."""
        return min((self.space.thin_axes(each.recipe) for each in self.cases), default=0)

    def run(self, examiner: Examiner, *, isolate: bool = True) -> Iterator[Record]:
        """A record for each planned case, in order, and for those that refusals lead to."""
        examiner.restart()
        steering, lost, too_slow = Steering(self.space, self.thinnest), -examiner.timeout, math.inf
        valid = [each for each in self.cases if not each.recipe["invalid"]]
        for planned in itertools.chain(valid, steering.cases() if self.may_refuse else (), self.cases[len(valid) :]):
            if lost > _MOST_LOST or cost(self.space, planned.recipe) >= too_slow:
                why = TOO_SLOW if too_slow < math.inf else "cases dropped after repeated crashes or hangs"
                outcome: Outcome | None = Outcome("untested", Case(self.space.operator.name, {}), text=why)
                yield Record(planned, outcome, None, False, examiner.pace)
                continue
            started, was_fresh = time.monotonic(), examiner.runner.is_fresh
            outcome = examiner.run(self.space, planned.recipe)
            if outcome and isolate and (was_fresh or examiner.runner.is_fresh):
                lost += time.monotonic() - started
            if outcome and outcome.is_too_slow:
                too_slow = cost(self.space, planned.recipe)
            steering.note(planned, outcome)
            is_first_pass = examiner.passing.get(self.space) is planned.recipe
            yield Record(planned, outcome, max(len(examiner.history) - 1, 0), is_first_pass, examiner.pace)


@dataclass(frozen=True, eq=False)
class Assignment:
    """A unit, with all that another process needs to run it."""

    unit: Unit
    worker: IsolatedRunner  # not yet started
    timeout: float

    def run(self, device: str | None) -> Iterator[Record]:
        """On `device`, which is of the type that the unit was planned for, or else on that one."""
        self.worker.setup = replace(self.worker.setup, device=device or self.worker.setup.device)
        try:
            yield from (
                record.light() for record in self.unit.run(Examiner(self.unit.space, self.worker, self.timeout))
            )
        finally:
            self.worker.stop()

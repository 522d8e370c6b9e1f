"""Explaining one kernel's failures, here or on another machine."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from accel.dispatch.registry import Kernel
from accel.runtime.payload import Payload
from accel.runtime.serialization import wrap
from accel.validation.diagnosis.experiments import Failure
from accel.validation.diagnosis.grouping import Fault, Grouper
from accel.validation.diagnosis.heat_maps import illustrate
from accel.validation.outcome import Outcome
from accel.validation.trial import Examiner
from refimpl.cases.plan import plan
from refimpl.cases.space import Space
from refimpl.core.limits import Limits


class Triage:
    def __init__(self, kernel: Kernel, examiner: Examiner, save: Callable[[Outcome], object], draws: bool) -> None:
        self.kernel, self.examiner, self.draws = kernel, examiner, draws
        self.grouper = Grouper(examiner, save)
        self.refusals: list[Failure] = []

    @property
    def is_needed(self) -> bool:
        return bool(self.grouper.pending or self.refusals)

    def add(self, failure: Failure) -> None:
        is_declined = failure.outcome.symptom == "refusal" and self.kernel.backend is None
        (self.refusals if is_declined else self.grouper.pending).append(failure)

    def explain(self) -> None:
        self.examiner.restart()
        self.grouper.group()
        self.grouper.faults += self._wrong_declarations()
        for fault in self.grouper.faults if self.draws else ():
            fault.heat_map = illustrate(self.examiner, fault, self.grouper.faults)
        self.examiner.runner.stop()

    def portable(self) -> "Triage":
        """A copy that saves nothing, and leaves the kernel's code to its worker."""
        copy = Triage(replace(self.kernel, function=id), self.examiner, id, self.draws)
        copy.grouper.pending, copy.refusals = self.grouper.pending, self.refusals
        return copy

    def run(self, device: str | None) -> Iterator[Payload]:
        """As a job's task. The one answer is for `adopt`."""
        self.explain()
        yield wrap(self.grouper.faults)

    def adopt(self, faults: Payload) -> None:
        self.grouper.faults, self.grouper.pending = faults.open(), []

    def _wrong_declarations(self) -> list[Fault]:
        """The refusals of an unregistered kernel that are about nothing but limits that were declared."""
        declared = _declared(self.kernel.declared)
        if self.kernel.is_native or not (self.refusals and declared):
            return []
        grouper = Grouper(self.examiner, lambda outcome: None)
        grouper.pending = [each for each in self.refusals if each.suite == "core"]
        grouper.group()
        wrong = []
        for fault in (each for each in grouper.faults if each.claims):
            about = {cause.limit for cause in fault.causes if cause.holds} or {
                "dtypes" if self._takes_another_dtype(fault) else None
            }
            if about <= declared:
                wrong.append(fault)
        return wrong

    def _takes_another_dtype(self, fault: Fault) -> bool:
        """Whether the dtype is what the kernel refuses: it takes no call in this one, but some in another."""
        if fault.first.space in self.examiner.passing:
            return False
        operator, limits = self.kernel.operator, replace(self.kernel.limits, dtypes={})
        others = [each for each in operator.spec.dtypes if each not in (fault.first.space.dtype, *limits.absent)]
        for space in (Space(operator, limits, dtype) for dtype in others):
            for planned in plan(space, ["core"], 0)[:1]:
                outcome = self.examiner.run(space, planned.recipe)
                if outcome and outcome.symptom != "refusal":
                    return True
        return False


def _declared(limits: Limits) -> set[str | None]:
    words = {"dtypes": limits.dtypes, "layouts": limits.layouts, "where": limits.where, "grad": limits.grad}
    named = {f"axes:{name}" for name in limits.axes} | {f"options:{name}" for name in limits.options}
    return {*(word for word, value in words.items() if value), *named}

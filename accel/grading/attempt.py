"""One candidate's way through the exam, up to its first failure."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accel.dispatch.registry import Kernel
from accel.grading.exam import Exam, Question
from accel.grading.explaining import causes_of
from accel.grading.grade import Grade
from accel.grading.seats import Sitting, Unresponsive
from accel.reports.report import Cell
from accel.runtime.messages import BOTH_POISONS
from accel.validation.outcome import Outcome
from accel.validation.trial import Examiner
from refimpl.cases.space import Space
from refimpl.core.errors import listing
from refimpl.verdict.recall import Recall

_UNSTEADY = 2.0  # the median time over the shortest


class _Failed(Exception):
    """Carries a question and its outcome."""


class Attempt:
    def __init__(self, exam: Exam, kernel: Kernel, sitting: Sitting, recall: Recall, require_own: bool) -> None:
        self.exam, self.sitting, self.require_own = exam, sitting, require_own
        self.examiner = Examiner(kernel, sitting, sitting.timeout)
        self.examiner.recall = recall
        self.left_to_torch = 0  # arithmetic, at the sizes that are timed
        self.doubts: list[str] = []  # about its time
        self._torch_calls: dict[str, None] = {}
        self._cells: dict[Space, Cell] = {}

    def graded(self, blank: Grade) -> Grade:
        try:
            fields = self._passed()
        except Unresponsive as error:
            fields = {"symptom": error.args[0], "summary": error.args[1]}
        except _Failed as failed:
            fields = self._failure(*failed.args)
        finally:
            self.sitting.leave()
        return replace(blank, cases=self._count, torch_calls=tuple(self._torch_calls), **fields)

    def only_timed(self) -> float | None:
        """For the reference, whose results need no verdict. None if it does not run."""
        try:
            assert self.exam.rehearsal.case
            self.examiner.examine(self.exam.rehearsal.case)
            self.left_to_torch = self.sitting.readings.left_to_torch.total()
            return self._time(is_judged=False)
        except Unresponsive:
            return None
        finally:
            self.sitting.leave()

    @property
    def _count(self) -> int:
        return sum(cell.passed for cell in self._cells.values())

    def _passed(self) -> dict[str, Any]:
        for question in self.exam.questions():
            if question.case:
                self._note(question, self._answer(question))
        self.left_to_torch = self.sitting.readings.left_to_torch.total()
        if lacking := [cell for cell in self._cells.values() if not cell.evidence]:
            why = next(iter(lacking[0].untested), "its results have too little resolution")
            return {"status": "inconclusive", "summary": f"no case in {lacking[0].dtype} gave evidence: {why}"}
        resolution, seconds = max(cell.resolution for cell in self._cells.values()), self._time(is_judged=True)
        return {"status": "pass", "resolution": resolution, "times": {} if seconds is None else {"candidate": seconds}}

    def _answer(self, question: Question) -> Outcome | None:
        self.examiner.prepare(question.space, question.planned.recipe, question.case)
        return self.examiner.run(question.space, question.planned.recipe)

    def _time(self, *, is_judged: bool) -> float | None:
        """The median of calls on values that it has never seen, each of which must be right."""
        self.sitting.seats.settle()
        self.sitting.is_timed, times = True, []
        for question in self.exam.timings:
            case = self.exam.after_a_warm_up(question)
            self.examiner.foresee(case)  # or the truth would be computed during the call
            outcome = self.examiner.examine(case, BOTH_POISONS[:1])
            if is_judged:
                self._note(question, outcome)
            if outcome.results and (seconds := self.sitting.readings.seconds):
                times.append(seconds)
        if times:
            self.doubts += _doubts(times, self.sitting.seats.device, is_interpreted=self.examiner.is_interpreted)
        return statistics.median(times) if times else None

    def _note(self, question: Question, outcome: Outcome | None) -> None:
        assert outcome
        self._torch_calls |= dict.fromkeys(self.sitting.readings.left_to_torch)
        if outcome.status == "fail" or (outcome := self._misconduct(outcome)).status == "fail":
            raise _Failed(question, outcome)
        space = question.space
        cell = self._cells.setdefault(space, Cell(space.operator.name, "", "", space.dtype))
        cell.count(space, question.planned, outcome, is_thin=False)

    def _misconduct(self, outcome: Outcome) -> Outcome:
        """A failure for what right values do not excuse, or else the outcome as it is."""
        readings, case = self.sitting.readings, outcome.case
        if outcome.is_too_slow:
            return Outcome("fail", case, "timeout", f"no result after {self.sitting.timeout:.3g} s")
        if readings.replaced:
            return Outcome("fail", case, "tampering", f"it has replaced {listing(readings.replaced)}")
        if readings.has_overwritten:
            return Outcome("fail", case, "memory", "it overwrote an input", "clobber")
        if self.require_own and readings.left_to_torch:
            return Outcome("fail", case, "fallback", f"it leaves {listing(readings.left_to_torch)} to torch")
        return outcome

    def _failure(self, question: Question, outcome: Outcome) -> dict[str, Any]:
        question.rejected += 1
        causes = causes_of(outcome, question, self.examiner.allow, self._count, self.sitting.readings.kept)
        wrong, case = tuple(each.slot for each in outcome.wrong), outcome.case.describe()
        return {"symptom": outcome.symptom, "summary": outcome.text, "case": case, "wrong": wrong, "causes": causes}


def _doubts(times: list[float], device: str, *, is_interpreted: bool) -> Iterator[str]:
    if is_interpreted:
        yield "it ran in Triton's interpreter"
    if statistics.median(times) > _UNSTEADY * min(times):
        yield "the times of the calls differ widely"
    if device.startswith("cpu") and os.getloadavg()[0] > (os.cpu_count() or 1):
        yield "the machine is overloaded"

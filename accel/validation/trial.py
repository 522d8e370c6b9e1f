"""One case against one kernel: call it, judge what came back, and sum that up."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from accel.runtime.interpreter import MISCOMPUTED, TOO_SLOW, TRUNCATED, TRUNCATION, Interpretation
from accel.runtime.messages import BOTH_POISONS, Poison, Problem, Request, Response
from accel.runtime.runner import Runner
from accel.validation.invariance import held_to_its_rows
from accel.validation.outcome import DECLINING, UNRECORDED_WRITE, UNSTEADY, Outcome
from accel.validation.pace import Pace, outgrown
from refimpl.cases.build import build, next_step
from refimpl.cases.probing import Probe, Untestable, Wrong
from refimpl.cases.space import Recipe, Space
from refimpl.core.arrays import slots, widen
from refimpl.core.case import Case
from refimpl.core.dtypes import Array, format_of, name_of
from refimpl.core.limits import Limits
from refimpl.verdict.answer_key import NO_GRADIENT, AnswerKey, saved_outputs
from refimpl.verdict.recall import Recall
from refimpl.verdict.sampling import Sample, samples_to_judge, suspect_sample
from refimpl.verdict.verdict import Verdict

_UNRECORDED = (
    "the kernel overwrote `{}` without raising its version counter, so a backward that has saved that tensor goes "
    "wrong in silence. Call torch.autograd.graph.increment_version on it"
)
_LARGEST_REPEATED = 1 << 27  # elements spanned; a larger case is called once


class Limited(Protocol):
    """A kernel or, in a process that has not loaded it, a space of its cases."""

    @property
    def limits(self) -> Limits: ...


class Examiner:
    def __init__(self, kernel: Limited, runner: Runner, timeout: float) -> None:
        self.runner, self.limits, self.allow, self.timeout = runner, kernel.limits, kernel.limits.allow, timeout
        self.is_tracing = False
        self.recall: Recall | None = None  # for a unit's many cases
        self._prepared: tuple[Recipe | None, Case | None] = None, None
        self.history: list[tuple[Space, Recipe]] = []  # what the present worker has run
        self.passing: dict[Space, Recipe] = {}  # the first recipe that passed with something to judge
        self.pace = Pace()
        self.is_interpreted = False
        self.waited = 0.0  # seconds in which there was nothing to do but wait for the kernel
        self._response = Response()  # the last case's
        self._was_refused = False  # the last case. The next may well be, so its truth is not computed ahead

    def restart(self) -> None:
        if not self.runner.is_fresh:
            self.runner.stop()

    def prepare(self, space: Space, recipe: Recipe, built: Case | None = None) -> None:
        """Build the case that is likely to be run next."""
        self._prepared = recipe, built or build(space, recipe)

    def foresee(self, case: Case) -> None:
        """Compute a case's truths now, for `recall` to keep."""
        with contextlib.suppress(Untestable):
            for sample in [] if case.operator.spec.learned else samples_to_judge(case):
                AnswerKey(sample.case, {}, self.recall).truths(self.allow)

    def run(
        self,
        space: Space,
        recipe: Recipe,
        poisons: tuple[Poison, ...] = BOTH_POISONS,
        meanwhile: Callable[[], None] | None = None,
    ) -> Outcome | None:
        """A recipe's outcome; of several steps, the first that fails. None if the recipe makes no case.

        `meanwhile` is called once the truth is known, before the kernel's answer is waited for.
        """
        case = self._prepared[1] if self._prepared[0] is recipe else build(space, recipe)
        if case is None:
            return None
        if self.runner.is_fresh:
            self.history = []
        self.history.append((space, recipe))
        outcome = self.examine(case, poisons, meanwhile)
        activity = outcome.activity
        for _ in range(recipe["steps"] - 1):
            if outcome.status not in ("pass", "inconclusive") or not outcome.results:
                break
            later = next_step(outcome.case, dict(outcome.results))
            # The earlier steps were just made in this worker, so they are not made again.
            step = replace(self.examine(replace(later, earlier=()), poisons), case=later)
            step.activity = activity = activity.followed_by(step.activity)
            outcome = (
                step
                if step.status == "fail"
                else replace(step, verdict=Verdict(outcome.verdict.outputs + step.verdict.outputs))
            )
        if outcome.is_too_slow and space in self.passing and not outgrown(space, recipe, self.passing[space]):
            return Outcome("fail", case, "timeout", "no result, though a case as large had one in good time")
        if outcome.status == "pass" and not case.invalid and all(recipe[axis] for axis in space.free_axes):
            self.passing.setdefault(space, recipe)
        return outcome

    def examine(
        self, case: Case, poisons: tuple[Poison, ...] = BOTH_POISONS, meanwhile: Callable[[], None] | None = None
    ) -> Outcome:
        self._response = Response()
        try:
            outcome = self._outcome(case, poisons, meanwhile)
        except Untestable as error:
            outcome = Outcome("untested", case, text=str(error))
        oracle = case.operator.oracle if outcome.status == "fail" else None
        if oracle and (reason := oracle.why_not(case, has_raised=outcome.symptom == "exception")):
            outcome = Outcome("untested", case, text=reason)
        response = self._response
        outcome.activity = response.activity
        if outcome.status != "pass" or case.invalid:
            return outcome
        if name := response.unrecorded_write:
            outcome.cautions[UNRECORDED_WRITE] = _UNRECORDED.format(name)
        if self.limits.batch_invariant:
            outcome = held_to_its_rows(outcome, response.results[0], self.limits, self._alone)
        return outcome

    def _alone(self, case: Case) -> Outcome:
        return self._outcome(case, BOTH_POISONS[:1], is_traced=False)

    def _outcome(
        self,
        case: Case,
        poisons: tuple[Poison, ...],
        meanwhile: Callable[[], None] | None = None,
        *,
        is_traced: bool = True,
    ) -> Outcome:
        try:
            learned = {} if case.invalid else self._probe(case)
        except Wrong as error:
            return Outcome("fail", case, "wrong", str(error))
        except _ProbeFailed as failed:
            return self._failed(case, failed.args[0], failed.args[1])
        saved = {} if case.invalid else saved_outputs(case, self.runner.setup.convention.saved)
        is_traced &= self.is_tracing
        self._send(Request(case, poisons[: 1 if _is_huge(case) or case.invalid else None], saved, is_traced))
        samples = [] if case.invalid else [Sample(case)] if learned else samples_to_judge(case)
        keys = [(AnswerKey(sample.case, learned, self.recall), sample) for sample in samples]
        try:
            for key, _ in [] if case.operator.spec.learned or self._was_refused else keys:
                key.truths(self.allow)
        except Untestable:
            self._receive()
            raise
        if meanwhile:
            meanwhile()
        self._response = response = self._receive()
        self._was_refused = response.problem is not None and response.problem.symptom in DECLINING
        if response.problem and case.lazy and response.problem.symptom in ("exception", "refusal"):
            return Outcome("untested", case, text="lazily negated or conjugated tensors, at which it raises")
        if response.problem:
            return self._failed(case, response.problem, response.interpretation)
        if case.invalid:
            return Outcome("fail", case, "accepted", f"accepted a call that should raise: {case.invalid}", "invalid")
        if samples[0].cuts and (suspect := suspect_sample(case, response.results)):
            keys.append((AnswerKey(suspect.case), suspect))
        if response.backward_problem:
            keys = [(key.forward_only(), sample) for key, sample in keys]
        outcomes = [(self._judged(case, key, list(map(sample.of, response.results))), sample) for key, sample in keys]
        worst, sample = max(outcomes, key=lambda each: (each[0].status == "fail", each[0].verdict.usage))
        if sample.cuts and worst.symptom == "wrong" and (slot := worst.wrong[0].slot) in response.results[0]:
            worst.text = f"within {slot}{sample.place_in(response.results[0][slot])}, which was sampled, {worst.text}"
        outcome = _without_interpreters_faults(worst, response.interpretation)
        if response.backward_problem and outcome.status != "fail" and not case.lazy:
            return self._failed(case, response.backward_problem, response.interpretation)
        return outcome

    def _send(self, request: Request) -> None:
        began = time.monotonic()
        self.runner.send(request)
        self._started = time.monotonic()
        self.waited += self._started - began

    def _receive(self) -> Response:
        began = time.monotonic()
        response = self.runner.receive(self.pace.patience(self.timeout, is_interpreted=self.is_interpreted))
        self.waited += time.monotonic() - began
        self.is_interpreted |= response.interpretation.ran
        if response.problem and response.problem.symptom == "timeout":
            self.pace = self.pace.joined(Pace(has_hung=True))
        else:
            self.pace = self.pace.joined(Pace.of_call(time.monotonic() - self._started))
        return response

    def _failed(self, case: Case, problem: Problem, interpretation: Interpretation) -> Outcome:
        if problem.symptom == "timeout" and interpretation.ran:
            return Outcome("untested", case, text=TOO_SLOW, is_too_slow=True)
        if case.invalid and problem.symptom in ("exception", "refusal"):
            return Outcome("pass", case)
        if case.invalid:
            return Outcome(
                "fail", case, "accepted", f"{problem.text}, on a call that should raise: {case.invalid}", "invalid"
            )
        if (problem.symptom == "out of memory" or problem.was_killed) and _is_huge(case):
            return Outcome("untested", case, text="huge cases that do not fit in the device's memory")
        return Outcome("fail", case, problem.symptom, problem.text, problem.tag, problem.operand, problem.signature)

    def _judged(self, case: Case, key: AnswerKey, calls: list[Mapping[str, Array]]) -> Outcome:
        key = key.knowing(calls[0])
        distinct = [calls[0], *(each for each in calls[1:] if _differences(calls[0], each))]
        verdicts = [key.judge(results, self.allow) for results in distinct]
        verdict, results = max(zip(verdicts, distinct), key=lambda pair: (pair[0].status == "fail", pair[0].usage))
        key = key.knowing(results)
        unreturned = tuple(slot for slot in key.expectations[0].values if slot not in results)
        outcome = Outcome(verdict.status, case, verdict=verdict, key=key, results=results, unreturned=unreturned)
        if outcome.status == "fail":
            outcome.text = outcome.wrong[0].text
            outcome.symptom = NO_GRADIENT if outcome.wrong[0].is_missing_gradient else "wrong"
        elif len(distinct) > 1 and not case.tiling and (text := self._unsteadiness(key, *distinct[:2])):
            outcome.cautions[UNSTEADY] = text
        return outcome

    def _unsteadiness(self, key: AnswerKey, first: Mapping[str, Array], second: Mapping[str, Array]) -> str:
        truths = key.truths(self.allow)
        for slot in _differences(first, second):
            if slot in truths and slot in first and slot in second:
                a, b = widen(first[slot]), widen(second[slot])
                judged = np.isfinite(truths[slot].bound(format_of(key.dtypes[slot])))
                if count := int((judged & (a != b) & np.isfinite(a) & np.isfinite(b)).sum()):
                    share = f"{count:,} of {a.size:,} elements"
                    return f"{slot} differs between two identical calls in {share}, inside the bound"
        return ""

    def _probe(self, case: Case) -> dict[str, Any]:
        """What the oracle has to learn from the kernel, such as a dropout mask."""
        operator = case.operator
        probe = operator.function("probe")
        if probe is None or not any(name in case.values for name in operator.random_options):
            return {}
        if operator.is_backward:
            raise Untestable(f"{', '.join(operator.random_options)} in a backward kernel alone")

        def call(changes: Mapping[str, Array]) -> Array:
            self._send(Request(replace(case, values={**case.values, **changes}, earlier=()), BOTH_POISONS[:1]))
            response = self._receive()
            output = None if response.problem else response.results[0].get(next(iter(operator.outputs)))
            if output is None:
                problem = response.problem or Problem("bad result", "the kernel returned no output")
                raise _ProbeFailed(problem, response.interpretation)
            return output

        try:
            return probe(Probe(case.arguments, call))  # type: ignore[no-any-return]
        except ValueError as error:  # numpy's word for shapes that do not fit
            raise Wrong(f"the output does not have the shape that the call asks for ({error})") from None


class _ProbeFailed(Exception):
    """Carries a Problem out of a probe."""


def _without_interpreters_faults(outcome: Outcome, interpretation: Interpretation) -> Outcome:
    """A wrong result that Triton's interpreter may have caused says nothing of the kernel."""
    outcome.is_doubtful = interpretation.computed_in_bfloat16
    if outcome.symptom != "wrong" or not interpretation.ran:
        return outcome
    if outcome.is_doubtful:
        return Outcome("untested", outcome.case, text=MISCOMPUTED, is_doubtful=True)
    is_narrow = any(name_of(x.dtype) == "bfloat16" for x in outcome.results.values())
    return (
        Outcome("untested", outcome.case, text=TRUNCATED)
        if is_narrow and outcome.verdict.usage <= TRUNCATION
        else outcome
    )


def _is_huge(case: Case) -> bool:
    spans = (case.view(slot, array.shape).span(array.shape) for slot, array in slots(case.values))
    return case.tiling is not None or max(spans, default=0) > _LARGEST_REPEATED


def _differences(first: Mapping[str, Array], second: Mapping[str, Array]) -> list[str]:
    """The slots that are not the same to the bit."""
    both = first.keys() & second.keys()
    changed = (
        slot
        for slot in both
        if first[slot].shape != second[slot].shape or first[slot].tobytes() != second[slot].tobytes()
    )
    return sorted([*(first.keys() ^ second.keys()), *changed])

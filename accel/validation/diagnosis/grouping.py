"""From many failing cases to few faults. Each is shrunk and explained once, and claims the failures it explains."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from accel.reports.heat_map import HeatMap
from accel.validation.diagnosis.causes import HUGE, Cause
from accel.validation.diagnosis.diagnose import diagnose, retested
from accel.validation.diagnosis.experiments import CLEAR, Experiments, Failure
from accel.validation.diagnosis.shrinking import shrink, smallest_case, towards, with_history
from accel.validation.outcome import DECLINING, Outcome
from accel.validation.trial import Examiner
from refimpl.cases.constraints import cost
from refimpl.cases.space import Recipe, Space

_MOST_STUDIED = 12  # failures shrunk and explained, for one kernel. Exceptions have as many again
_MOST_RECHECKS = 30  # failures that one fault claims only after its cure has been seen to pass them
# Kinds of identity: those that settle it whatever the symptom, those that unrelated faults often share, and those that
# do more than enlarge an error.
_ANY_SYMPTOM = {"layout", "alignment", "history"}
_COMMON = {"option", "shape", "residue", "grad"}
_STRUCTURAL = {*_ANY_SYMPTOM, "alias", "empty", "one", "ndim", "unequal", "nonfinite", "huge", "beyond", "members"}
_SHRINK, _DIAGNOSE, _SHOW = (500, 20.0), (700, 20.0), (150, 5.0)  # budgets: runs of the usual cost, and seconds


@dataclass
class Fault:
    first: Failure
    shown: Outcome
    causes: list[Cause] = field(default_factory=list)
    claims: list[list[Cause]] = field(default_factory=list)  # the causes of each failure that was studied
    failures: list[Failure] = field(default_factory=list)
    note: str = ""
    rechecks: int = 0
    heat_map: HeatMap | None = None

    @property
    def identities(self) -> set[str]:
        return {cause.identity for causes in self.claims for cause in causes if cause.identity}

    def may_take(self, failure: Failure) -> bool:
        """A warning must not make an error of a dtype that has none, and an error must not become a warning."""
        if (failure.suite == "extreme") == (self.first.suite == "extreme"):
            return True
        return failure.suite == "extreme" and any(each.space.dtype == failure.space.dtype for each in self.failures)

    def claim(self, space: Space, recipe: Recipe, outcome: Outcome | None) -> list[Cause] | None:
        """The conditions by which this fault would fail a recipe, if it would."""
        for causes in self.claims:
            conditions = [cause for cause in causes if cause.holds]
            is_alike = outcome is not None and outcome.kind == self.first.outcome.kind
            # A backward that raises is no reason for a wrong forward in the same call.
            is_specific = any(cause.identity and (outcome is None or cause.limit != "grad") for cause in conditions)
            if (is_alike or is_specific) and all(cause.holds(space, recipe) for cause in conditions if cause.holds):
                return conditions
        return None


class Grouper:
    def __init__(self, examiner: Examiner, save: Callable[[Outcome], object]) -> None:
        self.examiner, self.save = examiner, save
        self.faults: list[Fault] = []
        self.pending: list[Failure] = []
        self._studied = Counter[bool]()

    def group(self) -> None:
        """Work through `pending`, clear and plain failures first, so that general faults are found first."""
        self.pending.sort(key=_oddness)
        while self.pending:
            failure = self.pending[0]
            if not self._claimed(failure):
                self._study(failure)
            del self.pending[0]

    def give_up(self, note: str) -> None:
        """Report what is still pending as it is."""
        for failure in sorted(self.pending, key=_oddness):
            self._unstudied(failure, note)
        self.pending.clear()

    def _claimed(self, failure: Failure) -> bool:
        for fault in (each for each in self.faults if each.may_take(failure)):
            conditions = fault.claim(failure.space, failure.recipe, failure.outcome)
            if conditions is not None:
                fault.failures.append(failure)
                self._recheck(fault, failure, conditions)
                return True
        return False

    def _recheck(self, fault: Fault, failure: Failure, conditions: list[Cause]) -> None:
        """A case that still fails without the fault's cause holds a second fault."""
        cause = next((each for each in conditions if each.cure and each.identity), None)
        if cause is None or cause.cure is None or fault.rechecks >= _MOST_RECHECKS or not failure.counted:
            return
        if any(each.tag == "history" for each in fault.causes):
            return
        fault.rechecks += 1
        lab = Experiments(self.examiner, failure)
        lab.allot(1, 60)
        cured = lab.vary(failure.recipe, cause.cure(failure.space, failure.recipe))
        outcome = (
            lab.run(cured)
            if cured and cost(failure.space, cured) <= 4 * cost(failure.space, failure.recipe) + 50_000
            else None
        )
        if cured and outcome and outcome.status == "fail" and outcome.symptom != "refusal":
            self.pending.append(Failure(failure.space, cured, failure.suite, outcome, counted=False))

    def _study(self, failure: Failure) -> None:
        is_declined = failure.outcome.symptom in DECLINING
        if self._studied[is_declined] >= _MOST_STUDIED or failure.outcome.symptom == "accepted":
            return self._unstudied(
                failure,
                "" if failure.outcome.symptom == "accepted" else "not shrunk: the run's budget for that was spent",
            )
        self._studied[is_declined] += 1
        self.save(failure.outcome)
        fault = self._explain(failure, afresh=False) or self._explain(failure, afresh=True)
        if fault is None:
            note = "did not repeat in a new process, even after the same earlier calls"
            fault = Fault(failure, failure.outcome, [Cause(note, "unrepeatable", "unrepeatable")])
        fault.claims.append(fault.causes)
        same = next((each for each in self.faults if each.may_take(failure) and _are_one(each, fault)), None)
        if same:
            same.claims += fault.claims
        else:
            self.faults.append(fault)
        (same or fault).failures.append(failure)
        return None

    def _unstudied(self, failure: Failure, note: str) -> None:
        same = (each for each in self.faults if not each.claims and each.first.suite == failure.suite)
        fault = next((each for each in same if each.first.outcome.symptom == failure.outcome.symptom), None)
        if fault is None:
            causes = [Cause("", failure.outcome.tag)] if failure.outcome.tag else []
            self.faults.append(fault := Fault(failure, failure.outcome, causes, note=note))
        fault.failures.append(failure)

    def _explain(self, failure: Failure, *, afresh: bool) -> Fault | None:
        """None if it does not repeat in a new process. `afresh` is for kernels that remember earlier calls."""
        lab = Experiments(self.examiner, failure, afresh=afresh)
        lab.allot(*_SHRINK)
        if failure.recipe["huge"] and lab.passes(lab.vary(failure.recipe, {"huge": None})):
            return Fault(failure, failure.outcome, [HUGE])  # it cannot be small, and each try takes gigabytes
        self.examiner.restart()
        if afresh:
            recipe = with_history(lab, failure)
        else:
            recipe = failure.recipe | {"earlier": ()}
            recipe = recipe if lab.is_same_failure(lab.run(recipe)) else None
        if recipe is None:
            return None

        def avoid(each: Recipe) -> bool:
            return any(
                fault.claim(failure.space, each, None) is not None for fault in self.faults if fault.may_take(failure)
            )

        original, recipe = recipe, shrink(lab, recipe, avoid)
        lab.allot(*_SHOW)
        smallest, shown = smallest_case(lab, recipe, avoid) or (failure.recipe, failure.outcome)
        self.examiner.restart()
        if not lab.is_same_failure(self.examiner.examine(shown.case)):
            return (
                Fault(failure, failure.outcome, note="not shrunk: the smaller cases did not repeat") if afresh else None
            )
        lab.allot(*_DIAGNOSE)
        causes = diagnose(lab, recipe, shown)
        if not any(cause.identity for cause in causes) and (passing := self.examiner.passing.get(failure.space)):
            lab.allot(*_DIAGNOSE)
            nearest = towards(lab, original, passing)
            outcome, others = lab.run(nearest), diagnose(lab, nearest, shown)
            if outcome and any(cause.identity for cause in others):
                causes, recipe = others, nearest
                smallest, shown = (smallest, shown) if shown.symptom == "wrong" else (nearest, outcome)
        lab.allot(*_SHOW)
        causes, shown = retested(lab, causes, recipe, smallest, shown)
        return Fault(replace(failure, history=()), shown, causes)


def _oddness(failure: Failure) -> tuple[int, ...]:
    space, recipe = failure.space, failure.recipe
    odd = sum(recipe[knob] != value for knob, value in space.plain.items() if knob != "seed")
    is_marginal = bool(failure.outcome.wrong) and failure.outcome.verdict.usage < 4 * CLEAR
    return failure.suite == "extreme", failure.suite != "core", is_marginal, odd, cost(space, recipe) // 10_000


def _are_one(first: Fault, second: Fault) -> bool:
    ours, theirs = first.identities, second.identities
    theirs |= ours & {each for cause in second.causes for each in cause.alternatives}
    shared = {identity.partition(":")[0] for identity in ours & theirs}
    if shared & _ANY_SYMPTOM or ("history" in ours and "unrepeatable" in theirs):
        return True
    if not first.claims or first.first.outcome.kind != second.first.outcome.kind:
        return False
    if shared:
        options = [{each for each in side if each.startswith("option:")} for side in (ours, theirs)]
        return bool(shared - _COMMON) or ours <= theirs or theirs <= ours or options[0] == options[1] != set()
    # A marginal failure shows only under circumstances that enlarge it, and those do not make it another fault.
    if any(identity.partition(":")[0] in _STRUCTURAL for identity in ours):
        return False
    return not theirs or (not ours and theirs == {"allowance"})

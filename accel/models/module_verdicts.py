"""The verdict on one call of a module. Nothing is sampled where the model gives the reference's very numbers."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from accel.core import private_modules
from accel.core.placement import is_inexact, to_numpy
from accel.models.excerpts import Excerpts
from accel.models.module_calls import ModuleCall
from accel.models.namesakes import holding, some
from accel.models.nests import are_identical, distance
from accel.models.pairs import Pair
from accel.models.trials import GRADIENT, STATE, Bench, Trial, common_results
from accel.reference.sampling import Sampled, storage_type
from accel.reference.tape import UnusableReference
from refimpl.cases.probing import Untestable
from refimpl.verdict.verdict import Verdict

_MANY = 1 << 18  # elements in the parameters' gradients, above which those wait for the verdict on the other results
_GROSS = 1 / 16


@dataclass
class Finding:
    status: Literal["identical", "pass", "undecided", "fail", "dependent"]  # the last: it must be judged in its caller
    verdict: Verdict = field(default_factory=lambda: Verdict(()))
    reason: str = ""
    notes: list[str] = field(default_factory=list)


class Outcome:
    """A trial, run once by each side in its own dtypes."""

    def __init__(self, trial: Trial) -> None:
        self.trial, pair = trial, trial.pair
        with _blamed("the reference's"):
            theirs = trial.run(trial.inputs, is_model=False)
        if not trial.cuts:
            slots = {name: name + GRADIENT for name in pair.shared.values() if not name.is_in_object}
            pair.gradients = {name: theirs.results[slot] for name, slot in slots.items() if slot in theirs.results}
        with _blamed("the model's"):
            ours = trial.run(trial.inputs, is_model=True)
        if not trial.cuts and (overwritten := ours.overwritten()):
            pair.overwritten = [name for name in overwritten if name not in theirs.overwritten()]
        self.missing = [slot for slot in theirs.results if slot.endswith(GRADIENT) and slot not in ours.results]
        self.ours, self.theirs = common_results(ours, theirs)
        self.differing = [slot for slot, x in self.ours.items() if not are_identical(x, self.theirs[slot])]
        self.dtype = pair.theirs.autocast or storage_type([*trial.inputs.values(), *self.theirs.values()])

    def distance(self, slots: Sequence[str]) -> float:
        return max((distance(self.ours[slot], self.theirs[slot]) for slot in slots), default=0.0)

    def is_far(self) -> bool:
        """Whether half of a result's digits differ. That is a reason to look, and no verdict."""
        return self.distance(self.differing) > math.sqrt(torch.finfo(self.dtype).eps)


class NoVerdict(Exception):
    pass


@contextlib.contextmanager
def _blamed(whose: str) -> Iterator[None]:
    """A module that has run in its model is not at fault if it cannot be run alone."""
    try:
        yield
    except UnusableReference as error:
        raise NoVerdict(f"the reference gives no truth, since {str(error).rstrip('.')}") from None
    except Untestable as error:
        raise NoVerdict(f"there is no truth for {error}") from None
    except (torch.OutOfMemoryError, MemoryError):
        raise NoVerdict("it does not fit in memory. Give a smaller batch") from None
    except Exception as error:
        text = str(error).strip().partition("\n")[0]
        raise NoVerdict(f"{whose} raised {type(error).__name__} when it was run alone: {text}") from error


class Examiner:
    def __init__(self, bench: Bench, pairs: Sequence[Pair], allow: frozenset[str]) -> None:
        self.bench, self.allow = bench, allow
        self.pairs = {call: pair for pair in pairs for call in (pair.ours, pair.theirs)}
        self.wrong: set[str] = set()
        self.undecided: set[str] = set()
        self.dependent: set[str] = set()
        self.remarks: set[str] = set()
        self._searched: set[tuple[type, tuple[str, ...]]] = set()

    def examine(self, pair: Pair) -> Finding:
        """The calls that it makes have been examined."""
        try:
            finding = self._examine(pair)
        except NoVerdict as error:
            finding = Finding("dependent" if pair.name and pair.gradients is None else "undecided", reason=str(error))
        if finding.status == "fail":
            finding = self._excuse(pair) or finding
        sets = {"fail": self.wrong, "undecided": self.undecided, "dependent": self.dependent}
        sets.get(finding.status, set()).add(pair.name)
        return finding

    def _examine(self, pair: Pair) -> Finding:
        inside = {call.name for call in pair.ours.within()} - {pair.name}
        repaired = sorted(inside & self.wrong)
        whole = Outcome(Trial(self.bench, pair, repaired=repaired))
        if pair.name in self.wrong:  # it was run for the gradients, which its caller's trial needs
            return Finding("identical")
        cuts = self._cuts(pair) if whole.differing else []
        finding = self._own_code(whole, cuts) if cuts else self._judged(whole)
        if finding.status in ("fail", "undecided"):
            return finding
        if private_modules.is_compiled(pair.model):
            if repaired:
                return Finding("undecided", reason="its compiled code holds a module that is wrong")
            trial = Trial(self.bench, pair)
            trial.is_compiled = True
            compiled = self._judged(Outcome(trial))
            compiled.notes.append("it is right when run eagerly, and wrong when compiled")
            return finding if compiled.status == "identical" else compiled
        if cuts and not inside & (self.wrong | self.undecided) and whole.is_far():
            return self._together(whole, cuts) or finding
        return finding

    def _cuts(self, pair: Pair) -> list[Pair]:
        """The outermost calls within it that have had a verdict of their own, and that both sides make."""

        def outermost(call: ModuleCall, names: set[str]) -> Iterator[Pair]:
            for each in call.inner:
                yield from [self.pairs[each]] if each.name in names else outermost(each, names)

        calls = [*pair.ours.within(), *pair.theirs.within()]
        unready = {call.name for call in calls if call not in self.pairs or self.pairs[call].gradients is None}
        names = {call.name for call in calls} - unready - self.dependent - {pair.name}
        while True:
            ours, theirs = set(outermost(pair.ours, names)), list(outermost(pair.theirs, names))
            if not (odd := {each.name for each in ours.symmetric_difference(theirs)}):
                return theirs
            names -= odd

    def _own_code(self, whole: Outcome, cuts: list[Pair]) -> Finding:
        try:
            own = Outcome(Trial(self.bench, whole.trial.pair, cuts, whole.trial.repaired))
        except NoVerdict:  # it relies on more of its children than their results
            return self._judged(whole)
        finding = self._judged(own)
        if finding.status != "fail":
            return finding
        # Two right modules may share the work with their children differently, as by scaling before one or after it.
        wrong = [each.slot for each in finding.verdict.outputs if each.status == "fail"]
        if own.distance(wrong) > _GROSS and whole.distance(whole.differing) < own.distance(wrong) / 2:
            with contextlib.suppress(NoVerdict):
                if (together := self._judged(whole)).status == "pass":
                    return together
        finding.notes.append("the fault is in its own code: its children were replaced by the reference's results")
        return finding

    def _together(self, whole: Outcome, cuts: list[Pair]) -> Finding | None:
        """Parts that are right may be wrong together, when one overwrites what another still needs."""
        try:
            finding = self._judged(whole)
        except NoVerdict as error:
            finding = Finding("undecided", reason=str(error))
        name = whole.trial.pair.name or "the model"
        if finding.status == "undecided":
            apart = f"{min(whole.distance(whole.differing), 1):.0%}"
            self.remarks.add(f"{name} passes part by part. As a whole it differs by up to {apart}, and has no verdict.")
        if finding.status != "fail":
            return None
        finding.notes.append("its children and its own code are each right alone, and wrong together")
        finding.notes += [f"{cut.name} overwrites {some(cut.overwritten)}" for cut in cuts if cut.overwritten]
        return finding

    def _excuse(self, pair: Pair) -> Finding | None:
        """A module is not at fault for how it was called, or for the mode that it was put in."""
        if pair.unlike and pair.name:
            alike = replace(pair, ours=replace(pair.theirs, result=pair.ours.result, inner=pair.ours.inner))
            with contextlib.suppress(NoVerdict):
                if self._examine(alike).status in ("identical", "pass"):
                    return Finding("dependent", reason=f"the two are called with different {some(pair.unlike)}")
        ours, theirs = self.bench.model.modules, self.bench.reference.modules
        inside = [name for name in ours if name in theirs and f"{name}.".startswith(f"{pair.name}.".lstrip("."))]
        if odd := [name for name in inside if ours[name].training != theirs[name].training]:
            with contextlib.suppress(NoVerdict), holding(pair.model, {}):
                for name in odd:
                    ours[name].training = theirs[name].training
                if self._examine(pair).status != "fail":
                    return Finding("undecided", reason="only one of the two is in training mode")
        return None

    def _judged(self, outcome: Outcome) -> Finding:
        if not outcome.differing:
            shown = [x for x in outcome.theirs.values() if x.numel()]
            if shown and all(is_inexact(x) and x.isnan().all() for x in shown):
                return Finding("undecided", reason="the reference's results are all NaN")
            return Finding("identical")
        late = [slot for slot in outcome.differing if slot.startswith(STATE) and slot.endswith(GRADIENT)]
        late = late if sum(outcome.ours[slot].numel() for slot in late) > _MANY else []
        verdict = Verdict(())
        for slots in filter(None, ([slot for slot in outcome.differing if slot not in late], late)):
            with _blamed("the reference's"):
                more = self._sampled(outcome, slots)
            verdict = Verdict((*verdict.outputs, *more.outputs), more.note)
            if verdict.status == "fail":
                lost = [x.slot for x in verdict.outputs if x.status == "fail" and x.slot in outcome.missing]
                advice = "If it has no backward, compare under torch.no_grad()"
                return Finding("fail", verdict, notes=[f"autograd gave no {some(lost)}. {advice}"] if lost else [])
        if verdict.ok:
            return Finding("pass", verdict)
        return Finding("undecided", verdict, verdict.outputs[0].text or "its results are no evidence")

    def _sampled(self, outcome: Outcome, slots: list[str]) -> Verdict:
        trial = outcome.trial
        theirs = {slot: outcome.theirs[slot] for slot in slots}
        excerpts = Excerpts.of(theirs, outcome.ours)

        def program(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            found = trial.run(tensors, is_model=False).results
            return excerpts.take(
                {slot: found[slot] if slot in found else torch.zeros_like(theirs[slot]) for slot in slots}
            )

        inputs = {name: x.detach() for name, x in trial.inputs.items()}
        sampled = Sampled(lambda _: excerpts.take(theirs), inputs, outcome.dtype, program)
        sampled.check_usable()
        arrays = {slot: to_numpy(x) for slot, x in excerpts.take({s: outcome.ours[s] for s in slots}).items()}
        verdict = sampled.judge(arrays, self.allow)
        self.remarks |= {f"{sampled.remark}."} if sampled.remark else set()
        # The search for an allowance samples again for each, so it is made for the first layer only.
        kind = type(trial.pair.model), tuple(each.slot for each in verdict.outputs if each.status == "fail")
        note = ""
        if verdict.status == "fail" and kind not in self._searched:
            self._searched.add(kind)
            note = sampled.allowance_for(arrays, self.allow)
        return Verdict(tuple(map(excerpts.placed, verdict.outputs)), note)

"""Why a candidate failed, from that one case. Nothing is run again."""

from collections.abc import Iterator

import numpy as np

from accel.grading.exam import Question
from accel.grading.grade import Cause
from accel.reference.sampling import is_near
from accel.validation.diagnosis.value_causes import variant_cause
from accel.validation.outcome import Outcome
from refimpl.core.allowances import ALLOWANCES
from refimpl.core.arrays import widen
from refimpl.core.errors import listing
from refimpl.verdict.check import curing_allowance, is_of_roundings_size

_NEAR = 2.0**14  # bounds. TF32 and 16-bit arithmetic stay within so many of float32's


def causes_of(
    outcome: Outcome, question: Question, allow: frozenset[str], passed: int, kept: list[str]
) -> tuple[Cause, ...]:
    """`kept` are the tensors that only the candidate's module holds."""
    causes = list(_of_values(outcome, allow))
    if kept and outcome.symptom == "wrong" and not causes and _may_be_stale(outcome):
        advice = "Parameters and inputs change from call to call, so `forward` must not use a copy or an earlier result"
        causes.append(Cause("kept", f"it keeps {listing(f'`{name}`' for name in kept)}. {advice}"))
    return (*causes, *(_of_circumstances(question) if passed else ()))


def _of_values(outcome: Outcome, allow: frozenset[str]) -> Iterator[Cause]:
    if outcome.symptom != "wrong" or (key := outcome.key) is None:
        return
    if variant := variant_cause([outcome]):
        yield Cause(variant.tag, variant.text)
        return
    wrong = {each.slot: outcome.results[each.slot] for each in outcome.wrong if each.slot in outcome.results}
    is_small = outcome.verdict.usage < _NEAR or _is_slightly_off(outcome)  # behind a ReLU, a bound can be 0
    name = is_small and curing_allowance(lambda more: key.judge(outcome.results, more), allow)
    if name and is_of_roundings_size(name, key.expectations[0], wrong, key.truths(allow)):
        text = f"this case's error is small enough for allow=[{name!r}] ({ALLOWANCES[name]}). "
        yield Cause(f"allow:{name}", f"{text}If it does not round so, look for a short constant or an approximation")


def _may_be_stale(outcome: Outcome) -> bool:
    """Old parameters give other numbers altogether, but no NaN."""
    return not (_is_slightly_off(outcome) or any(np.isnan(widen(x)).any() for x in outcome.results.values()))


def _is_slightly_off(outcome: Outcome) -> bool:
    truths = outcome.key.merged([each.values for each in outcome.key.expectations], np.add) if outcome.key else {}
    slots = [each.slot for each in outcome.wrong]
    return all(s in truths and s in outcome.results and is_near(widen(outcome.results[s]), truths[s]) for s in slots)


def _of_circumstances(question: Question) -> Iterator[Cause]:
    """How the case differs from the plain one, which has passed."""
    space, recipe = question.space, question.planned.recipe
    if question.planned.purpose == "timed":
        yield Cause("late", "the earlier cases passed, and this has new values at the sizes that are timed")
        return
    if (name := recipe["values"]) != space.plain["values"] and name in space.spec.values:
        yield Cause(f"values:{name}", f"ordinary values passed, and this case has {space.spec.values[name].about}")
    if recipe["earlier"]:
        yield Cause("history", "this call followed another one, with its operands at the same addresses")

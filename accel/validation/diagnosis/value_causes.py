"""What a wrong result looks like: a known wrong formula, a coarser rounding, or memory that was never written."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from accel.runtime.messages import BOTH_POISONS, Poison
from accel.validation.diagnosis.causes import Cause
from accel.validation.diagnosis.experiments import Experiments
from accel.validation.outcome import Outcome
from refimpl.cases.space import Recipe
from refimpl.core.arrays import owner, widen
from refimpl.core.errors import listing
from refimpl.core.operators import Operator
from refimpl.core.results import flatten
from refimpl.verdict.answer_key import AnswerKey
from refimpl.verdict.check import allowance_note, curing_allowance, is_of_roundings_size
from refimpl.verdict.expected import Expectation, Truth

_FEWEST_TO_FIT = 8
_SLACK = 4  # a variant is held to the truth's bound, which fits it only roughly


def variant_cause(outcomes: list[Outcome]) -> Cause | None:
    """The first known wrong variant that every one of these results matches."""
    if untouched := _untouched(outcomes):
        return untouched
    matches = [dict(_matching(each)) for each in outcomes]
    if texts := [text for text in matches[0] if all(text in each for each in matches)]:
        first, *others = (f"variant:{text}" for text in texts)
        tags = (matches[0][texts[0]],)
        return Cause(f"matches {texts[0]}", "variant", first, extra_tags=tags, alternatives=tuple(others))
    return _multiple(outcomes[-1])


def _multiple(outcome: Outcome) -> Cause | None:
    """Whether a wrong output is the truth times one number, as when a scale is lost or applied twice."""
    if not (outcome.key and outcome.wrong and outcome.wrong[0].worst is not None):
        return None
    slot = outcome.wrong[0].slot
    truth, result = outcome.key.truths(frozenset())[slot], outcome.results[slot]
    if (
        truth.value.dtype == bool
        or truth.choice
        or np.count_nonzero(truth.value) < _FEWEST_TO_FIT
        or not np.isfinite(truth.value).all()
    ):
        return None
    with np.errstate(all="ignore"):
        factor = float(np.sum(widen(result) * truth.value.conj()).real / np.sum(np.abs(truth.value) ** 2))
    if not (math.isfinite(factor) and _is_multiple(outcome, slot, factor)):
        return None
    if _is_within_slack(outcome.key, outcome, {slot: truth}, {slot}):
        return None
    times = f"{factor:.4g}" if abs(factor - 1) > 1e-2 else f"(1 {'+' if factor > 1 else '−'} {abs(factor - 1):.2g})"
    text = f"{slot} is " + (f"{times} × the truth" if factor else "all zeros")
    return Cause(text, "variant", "multiple", factor=(slot, factor))


def _is_multiple(outcome: Outcome, slot: str, factor: float) -> bool:
    if outcome.key is None or slot not in outcome.results:
        return False
    truth = outcome.key.truths(frozenset())[slot]
    with np.errstate(all="ignore"):
        like = {slot: _around(replace(truth, error=truth.error * abs(factor)), truth.value * factor)}
    return outcome.key.judge({slot: outcome.results[slot]}, frozenset(), like).status != "fail"


def _untouched(outcomes: list[Outcome]) -> Cause | None:
    """Whether each wrong element of an in-place output still holds what it held before the call."""
    for outcome in outcomes:
        truths = outcome.key.truths(frozenset()) if outcome.key else {}
        for each in outcome.wrong:
            before = truths[each.slot].before if each.slot in truths else None
            if before is None or each.wrong is None or (widen(outcome.results[each.slot]) != before)[each.wrong].any():
                return None
    names = listing(f"`{name}`" for name in sorted(outcomes[-1].wrong_names))
    return Cause(f"the wrong elements of {names} were never updated", "unwritten", "unwritten") if names else None


def _matching(outcome: Outcome) -> Iterator[tuple[str, str]]:
    key = outcome.key
    judgements = [each for each in outcome.wrong if not each.is_missing_gradient]  # that is a fault of its own
    if key is None or not judgements or any(x.slot not in outcome.results or x.worst is None for x in judgements):
        return
    wrong = {each.slot for each in judgements}
    wrong = wrong & key.expectations[0].values.keys() or wrong  # the gradients of a wrong output tell nothing more
    is_nan = all(np.isnan(widen(outcome.results[each.slot])[each.wrong]).all() for each in judgements)
    listed = [list(_variants(each.operator, each.arguments)) for each in key.expectations]
    truths = key.truths(frozenset())
    for position, (text, tag, _) in enumerate(listed[0]):
        namesakes = [[make for words, _, make in each if words == text] for each in listed[1:]]
        makers = [listed[0][position][2], *(each[0] if each else None for each in namesakes)]
        values = _values(key, makers, wrong)
        if values and all(slot in values and values[slot].shape == truths[slot].value.shape for slot in wrong):
            if any((np.isinf(widen(outcome.results[slot])) & np.isfinite(values[slot])).any() for slot in wrong):
                continue  # an overflow would match any large number
            like = {slot: _around(truths[slot], values[slot]) for slot in wrong}
            verdict = key.judge({slot: outcome.results[slot] for slot in wrong}, frozenset(), like)
            if verdict.status == "fail" or _is_within_slack(key, outcome, truths, wrong):
                continue
            if not (is_nan and _matches_by_nan_alone(key.expectations[0], text)):
                yield text, tag


def _matches_by_nan_alone(expectation: Expectation, text: str) -> bool:
    """Whether the operands hold a NaN, and the variant differs from the truth even without it.

    Any formula that reads the NaN gives one, so such a result says nothing of which formula the kernel follows.
    """
    operator, given = expectation.operator, expectation.arguments
    finite = {name: np.nan_to_num(x) for name, x in given.items() if isinstance(x, np.ndarray) and np.isnan(x).any()}
    make = next((make for words, _, make in _variants(operator, given | finite) if words == text), None)
    if not (finite and make):
        return False
    with np.errstate(all="ignore"):
        truth, variant = flatten(operator, operator.formula(**given | finite)), flatten(operator, make())
    return any(not np.array_equal(value, truth[slot], equal_nan=True) for slot, value in variant.items())


def _is_within_slack(key: AnswerKey, outcome: Outcome, truths: dict[str, Truth], wrong: set[str]) -> bool:
    """Whether the result is so nearly right that it would match almost anything near the truth."""
    like = {slot: _around(truths[slot], truths[slot].value) for slot in wrong}
    return key.judge({slot: outcome.results[slot] for slot in wrong}, frozenset(), like).status != "fail"


def _around(truth: Truth, value: Any) -> Truth:
    if truth.choice:
        return replace(truth, value=value, choice=truth.choice.only(value))
    with np.errstate(all="ignore"):
        share = np.nan_to_num(np.median(truth.error / np.abs(truth.value)), posinf=0.0) if truth.value.size else 0.0
        error = _SLACK * np.maximum(truth.error, min(share, 1e-2) * np.nan_to_num(np.abs(value)))
    return replace(truth, value=value, error=error, variance=None)


def _values(key: AnswerKey, makers: list[Callable[[], Any] | None], wrong: set[str]) -> dict[str, Any] | None:
    """A variant's outputs and gradients, or None if it does not apply to this case."""
    parts = []
    for expectation, make in zip(key.expectations, makers):
        if not any(slot in expectation.values for slot in wrong):
            parts.append(expectation.values)
            continue
        try:
            with np.errstate(all="ignore"):
                made = flatten(expectation.operator, make()) if make else expectation.values
        except (ValueError, IndexError, ZeroDivisionError):
            return None
        truths = expectation.values
        parts.append({slot: np.asarray(made.get(slot, value), value.dtype) for slot, value in truths.items()})
    return key.merged(parts, np.add)


def _variants(operator: Operator, arguments: dict[str, Any]) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    def compute(**changes: Any) -> Any:
        return operator.formula(**arguments | changes)

    mistakes = operator.override("mistakes")
    for text, make in mistakes(operator.name, arguments, compute) if mistakes else ():
        yield text, "variant", make
    for name, default in operator.defaults.items():
        value = arguments[name]
        if name in operator.kernel_options and (hasattr(value, "shape") or value != default):
            text = f"the result with {name}={default!r}, so the kernel ignores `{name}`"
            yield text, f"option:{name}", lambda name=name, default=default: compute(**{name: default})  # type: ignore[misc]


def allowance_cause(lab: Experiments, outcomes: list[Outcome]) -> Cause | None:
    """An allowance that passes these failures, and the one that they were shrunk from."""
    allowed = lab.examiner.allow
    judged = [(each.key, each.results) for each in outcomes if each.key]
    if not judged:
        return None
    name = curing_allowance(lambda allow: judged[0][0].judge(judged[0][1], allow), allowed)
    if original := lab.run(lab.failure.recipe):
        judged += [(original.key, original.results)] if original.key else []
    if name is None or any(key.judge(results, allowed | {name}).status == "fail" for key, results in judged):
        return None
    return Cause(allowance_note(name), f"allow:{name}", "allowance")


def fits_its_values(lab: Experiments, cause: Cause, shown: Outcome) -> bool:
    """Whether what a cause says about wrong values is true of these. An allowance is offered for small errors only."""
    if cause.factor:
        return _is_multiple(shown, *cause.factor)
    kind, _, name = (cause.identity or "").partition(":")
    if shown.key is None or kind not in ("allowance", "variant"):
        return True
    if kind == "variant":  # a result that is nearly right is matched to nothing, and refutes nothing
        wrong, truths = {each.slot for each in shown.wrong}, shown.key.truths(frozenset())
        return name in dict(_matching(shown)) or _is_within_slack(
            shown.key, shown, truths, wrong & shown.results.keys()
        )
    name, allowed = cause.tag.partition(":")[2], lab.examiner.allow
    wrong_results = {each.slot: shown.results[each.slot] for each in shown.wrong if each.slot in shown.results}
    is_small = is_of_roundings_size(name, shown.key.expectations[0], wrong_results, shown.key.truths(allowed))
    return is_small and shown.key.judge(shown.results, allowed | {name}).status != "fail"


def memory_cause(lab: Experiments, recipe: Recipe, is_misplaced: bool) -> Cause | None:
    """Whether the wrong elements change with what lies around the operands, or with what fresh memory holds."""
    calm = Poison(3.0, 5.0)
    base, wrong = lab.run(recipe, (calm,)), lab.run(recipe)

    def changes_with(*poisons: Poison) -> bool:
        others = (lab.run(recipe, (each,)) for each in poisons)
        return any(base and wrong and other and _differ(base, other, wrong) for other in others)

    if (again := lab.run(recipe, (calm, calm))) and base and wrong and _differ(base, again, wrong):
        return None  # it changes anyway
    if changes_with(*(calm._replace(fresh=each.fresh) for each in BOTH_POISONS)):
        text = "the result changes with what `torch.empty` hands out, so some of it is never written"
        return Cause(text, "unwritten", "unwritten")
    if not is_misplaced and changes_with(*(calm._replace(guards=each.guards) for each in BOTH_POISONS)):
        text = "the result changes with what lies outside the operands, so the kernel reads out of bounds"
        return Cause(text, "overread", "overread")
    return None


def _differ(first: Outcome, second: Outcome, failure: Outcome) -> bool:
    slots = [slot for slot in first.results if slot in second.results and owner(slot) in failure.wrong_names]
    return any(first.results[slot].tobytes() != second.results[slot].tobytes() for slot in slots)

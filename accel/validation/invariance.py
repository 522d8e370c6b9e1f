"""The claim `batch_invariant`: a row's bits do not depend on the rest of its batch."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from accel.validation.outcome import BATCH_VARIANCE, Outcome
from refimpl.cases.derived import Part, parts_of_batch
from refimpl.core.arrays import widen
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.limits import Limits


def held_to_its_rows(
    whole: Outcome, results: dict[str, Array], limits: Limits, run: Callable[[Case], Outcome]
) -> Outcome:
    """A passing outcome, unless some of its rows come out otherwise when they are a call of their own."""
    case = whole.case
    if case.tiling or any(name in case.values for name in case.operator.random_options):
        return whole
    part = next((each for each in parts_of_batch(case) if _is_taken(each.case, limits)), None)
    if (
        part is None
        or (alone := run(part.case)).status != "pass"
        or alone.key is None
        or alone.key.case is not part.case
    ):
        return whole
    try:
        within = {slot: results[slot][place] for slot, place in part.places.items() if slot in alone.results}
    except (IndexError, KeyError):  # a result without a batch, such as a mean
        return whole
    truths = {slot: truth for slot, truth in alone.key.truths(limits.allow).items() if slot in within}
    if alone.key.judge(within, limits.allow, truths).status != "pass":  # the operator itself mixes these rows
        return whole
    for slot, rows in within.items():
        a, b = widen(rows), widen(alone.results[slot])
        if (differs := (a != b) & ~(np.isnan(a) & np.isnan(b))).any():
            return replace(whole, status="fail", symptom=BATCH_VARIANCE, text=_words(slot, part, differs), tag="batch")
    return replace(whole, is_compared=True)


def _is_taken(case: Case, limits: Limits) -> bool:
    try:
        return not limits.reasons(inspect_call(case.operator, case.arguments), {}, bool(case.requires_grad))
    except InvalidInput:
        return False


def _words(slot: str, part: Part, differs: Array) -> str:
    share = f"{differs.sum():,} of {differs.size:,} elements"
    return f"{slot} is not batch invariant: {part.name} alone and in the batch differ in {share}, inside the bound"

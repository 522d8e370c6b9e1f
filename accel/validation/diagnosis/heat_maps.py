"""Finding a case that shows a fault's pattern. The smallest case seldom does: it has a few elements."""

import math
from collections.abc import Sequence

import numpy as np

from accel.reports.heat_map import HeatMap
from accel.validation.diagnosis.experiments import Experiments
from accel.validation.diagnosis.grouping import Fault
from accel.validation.outcome import Outcome
from accel.validation.trial import Examiner
from refimpl.core.arrays import widen
from refimpl.core.dtypes import format_of, name_of
from refimpl.verdict.judge import error_ratio
from refimpl.verdict.verdict import Judgement

_SIZES = (100, 64)  # several tiles and a tail; and none, where a tail would bring in another fault
_BUDGET = (300, 15.0)


def illustrate(examiner: Examiner, fault: Fault, faults: Sequence[Fault]) -> HeatMap | None:
    """None if the fault is not about values. Nothing that is run here changes a finding."""
    if fault.shown.symptom != "wrong" or not (wrong := _drawable(fault.shown)):
        return None
    others = [each for each in faults if each is not fault]
    enlarged = _enlarged(examiner, fault, others)
    outcome = max(filter(None, [fault.shown, enlarged]), key=lambda each: (each.key is not None, _area(each)))
    if outcome.key is None:  # it came from another job, and has not been seen again
        if wrong.wrong is None:
            return None
        caption = "The case above. Only which elements are wrong is known, and each is drawn as the worst."
        return HeatMap.of(wrong.slot, np.where(wrong.wrong, wrong.usage, 0.0), caption)
    slot = (_drawable(outcome) or wrong).slot
    result, truth = outcome.results[slot], outcome.key.truths(examiner.allow)[slot]
    storage = format_of(name_of(result.dtype))
    with np.errstate(all="ignore"):
        ratio = np.asarray(error_ratio(widen(result), truth, truth.bound(storage), storage))
    which = "The smallest case" if outcome is fault.shown else "A larger case with the same fault"
    return HeatMap.of(slot, ratio, f"{which}: {outcome.key.case.describe()}.")


def _enlarged(examiner: Examiner, fault: Fault, others: Sequence[Fault]) -> Outcome | None:
    """Grow one axis at a time, for as long as the picture grows and the fault stays the same one."""
    space, recipe = fault.first.space, fault.first.recipe
    if recipe["huge"]:
        return None
    lab = Experiments(examiner, fault.first)
    lab.allot(*_BUDGET)
    examiner.restart()
    if not lab.is_same_failure(best := lab.run(recipe)):
        return None
    for axis in space.free_axes:
        for size in [2] if axis == "ndim" else [space.nearest(axis, each) for each in _SIZES]:
            larger = lab.vary(recipe, {axis: size}) if size > recipe[axis] else None
            if larger is None or any(each.claim(space, larger, None) is not None for each in others):
                continue
            is_ours = not fault.claims or fault.claim(space, larger, fault.first.outcome) is not None
            if is_ours and lab.is_same_failure(outcome := lab.run(larger)) and _area(outcome) > _area(best):
                recipe, best = larger, outcome
                break
    return best if best and _drawable(best) else None


def _drawable(outcome: Outcome) -> Judgement | None:
    """The first wrong output whose values were compared."""
    return next((each for each in outcome.wrong if each.wrong is not None or each.spread is not None), None)


def _area(outcome: Outcome | None) -> int:
    wrong = outcome and _drawable(outcome)
    if not (outcome and wrong and wrong.slot in outcome.results):
        return 0
    return math.prod(min(size, _SIZES[0]) for size in outcome.results[wrong.slot].shape[-2:])

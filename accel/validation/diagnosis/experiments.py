"""Running variations of a failing recipe, within a budget."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accel.runtime.messages import BOTH_POISONS, Poison
from accel.validation.outcome import BATCH_VARIANCE, Outcome
from accel.validation.trial import Examiner
from refimpl.cases.constraints import USUAL_COST, cost, settle
from refimpl.cases.space import Recipe, Space

CLEAR = 8.0  # an error of this many times the bound is no accident of rounding
_SEEDS = 3  # a small case can fail or pass by the luck of its values


@dataclass
class Failure:
    space: Space
    recipe: Recipe
    suite: str
    outcome: Outcome
    history: tuple[tuple[Space, Recipe], ...] = ()  # what the worker had run before it
    counted: bool = True  # False for a variation that was made while explaining another failure


class Experiments:
    """Counts runs rather than seconds, so that a seed gives the same findings on any machine that is fast enough."""

    def __init__(self, examiner: Examiner, failure: Failure, *, afresh: bool = False) -> None:
        self.examiner, self.space, self.failure = examiner, failure.space, failure
        self.afresh = afresh  # whether every run needs a new worker, because the kernel keeps state
        self.depends_on_values = failure.outcome.symptom in ("wrong", BATCH_VARIANCE) and not afresh
        self.seeds = _SEEDS if self.depends_on_values else 1
        self.is_steady = True  # whether it fails whatever the seed
        self._dearest = max(2 * cost(self.space, failure.recipe), 10 * USUAL_COST)
        self._known: dict[str, Outcome | None] = {}
        self.allot(0, 0)

    def allot(self, runs: int, seconds: float) -> None:
        self._runs, self._deadline = float(runs), time.monotonic() + seconds

    @property
    def is_spent(self) -> bool:
        return self._runs <= 0 or time.monotonic() > self._deadline

    def vary(self, recipe: Recipe, changes: Mapping[str, Any]) -> Recipe | None:
        """The recipe with these changes, and whatever else they force. None if the limits rule them out."""
        if not all(self.space.allows(*change) for change in changes.items()):
            return None
        return settle(self.space, recipe, changes, fit=False)

    def run(self, recipe: Recipe | None, poisons: tuple[Poison, ...] = BOTH_POISONS) -> Outcome | None:
        """None if there is no such case, or no budget left."""
        key = repr((recipe, poisons))
        if recipe is None or (key not in self._known and self.is_spent) or cost(self.space, recipe) > self._dearest:
            return None
        if key not in self._known:
            if self.afresh:
                self.examiner.restart()
            self._runs -= 1 + cost(self.space, recipe) / USUAL_COST
            self._known[key] = self.examiner.run(self.space, recipe, poisons)
        return self._known[key]

    def reseeded(self, recipe: Recipe, count: int | None = None) -> list[Recipe]:
        count = count or (self.seeds if cost(self.space, recipe) < USUAL_COST // 4 else 1)
        return [recipe | {"seed": recipe["seed"] + i} for i in range(count)]

    def is_same_failure(self, outcome: Outcome | None) -> bool:
        return outcome is not None and outcome.status == "fail" and outcome.kind == self.failure.outcome.kind

    def fails(self, recipe: Recipe | None) -> bool:
        """Whether it fails as the original did, with each of several seeds."""
        return recipe is not None and all(self.is_same_failure(self.run(each)) for each in self.reseeded(recipe))

    def is_as_clear(self, outcome: Outcome | None) -> bool:
        """Whether it is the same failure, and not one that has been shrunk to the very edge of the bound."""
        usage = self.failure.outcome.verdict.usage
        needed = min(usage / 4, CLEAR) if math.isfinite(usage) else CLEAR
        return (
            outcome is not None
            and self.is_same_failure(outcome)
            and (not outcome.wrong or outcome.verdict.usage >= needed)
        )

    def passes(self, recipe: Recipe | None) -> bool:
        """Whether it passes with each of several seeds, and not for want of evidence about what was wrong."""
        return recipe is not None and all(self._is_cured(self.run(each)) for each in self.reseeded(recipe))

    def _is_cured(self, outcome: Outcome | None) -> bool:
        if outcome is None or outcome.status in ("fail", "untested"):
            return False
        wrong = {each.slot for each in self.failure.outcome.wrong}
        evidence = [x.status == "pass" or x.is_only_coarse for x in outcome.verdict.outputs if x.slot in wrong]
        return any(evidence) or not evidence

"""The cases that every candidate for one task meets, in the order in which they are most likely to fail."""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from accel.dispatch.registry import Kernel
from accel.validation.planning import constructed_cases
from accel.validation.settings import Settings
from refimpl.cases.build import build
from refimpl.cases.constraints import cost, settle
from refimpl.cases.plan import Planned
from refimpl.cases.space import Recipe, Space
from refimpl.core.case import Case
from refimpl.core.errors import InvalidInput

_TIMINGS = 7
_FAR = 1 << 40  # beyond the seeds of all other cases
_STEP = (5**0.5 - 1) / 2  # multiples of the golden ratio fill an interval evenly


@dataclass(eq=False)
class Question:
    space: Space
    planned: Planned
    rejected: int = 0  # candidates

    @functools.cached_property
    def case(self) -> Case | None:
        return build(self.space, self.planned.recipe)


class Exam:
    """The `rehearsal` has the sizes that are timed, and ordinary values. Each of the `timings` has other values."""

    def __init__(self, kernel: Kernel, device: str, settings: Settings, most: int) -> None:
        spaces = [Space(kernel.operator, kernel.limits, dtype) for dtype in kernel.dtypes]
        by_purpose: dict[Any, list[Question]] = defaultdict(list)
        for space in spaces:
            for planned in constructed_cases(space, device, settings):
                by_purpose[space, planned.purpose].append(Question(space, planned))
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*map(_spread, by_purpose.values())))
        self._questions = list(itertools.islice(filter(None, in_turns), most))
        if not self._questions:
            raise InvalidInput(f"the limits leave no case of {kernel.operator.name}.")
        recipe = _timed_recipe(spaces[0], [x.planned.recipe for x in self._questions if x.space is spaces[0]])
        self.rehearsal, *self.timings = (
            Question(spaces[0], Planned(recipe | {"seed": seed}, "core", "timed"))
            for seed in range(settings.seed + _FAR, settings.seed + _FAR + _TIMINGS + 1)
        )

    def questions(self) -> list[Question]:
        """The plainest comes first, and then those that have rejected the most candidates."""
        first, *others = self._questions
        return [first, *sorted(others, key=lambda each: -each.rejected), self.rehearsal]

    def after_a_warm_up(self, timing: Question) -> Case:
        """A call on the rehearsal's values goes first, at the same addresses. So nothing timed has been seen before."""
        assert timing.case and self.rehearsal.case
        return replace(timing.case, earlier=(self.rehearsal.case,))


def _spread(questions: list[Question]) -> list[Question]:
    """In an order of which any beginning samples the whole list."""
    return [questions[i] for i in sorted(range(len(questions)), key=lambda i: i * _STEP % 1)]


def _timed_recipe(space: Space, planned: list[Recipe]) -> Recipe:
    """The example's sizes, or else those of the costliest case."""
    if example := space.spec.aims.get("the example"):
        sizes = {axis: size for axis, (size,) in example.settings.items() if space.allows(axis, size)}
    else:
        largest = max(planned, key=lambda each: cost(space, each))
        sizes = {axis: largest[axis] for axis in space.free_axes}
    plain = space.plain | {"grad": (), "offset": False}
    return settle(space, plain, sizes, fit=False) or settle(space, plain, {}, fit=False) or plain

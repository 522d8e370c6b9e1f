"""Following the kernel: its rare paths, the sizes at which its path changes, and the lines that no case reached."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator

from accel.runtime.messages import Activity
from refimpl.cases.constraints import cost, settle
from refimpl.cases.crossing import DEAREST, Crossing
from refimpl.cases.plan import Planned
from refimpl.cases.space import RESTING, Recipe

Path = frozenset[int]
Line = tuple[str, int]

_RARE = 0.2  # a step that a larger share of the cases take needs no help
_MOST_HELD, _RECKON_EVERY, _MOST_CHANGES = 6, 8, 12
_KNOBS_TURNED = (1, 1, 2, 2, 3, 4)
_NAMED_SIZE, _GROWING = 0.3, 0.15  # how often a size is one that the code names, and how often a case may grow far


class Paths:
    def __init__(self, crossing: Crossing, rng: random.Random) -> None:
        self.crossing, self.space, self.rng = crossing, crossing.space, rng
        self.distinct: set[int] = set()  # the paths' hashes
        self.lines: set[Line] = set()  # of the functions that were entered
        self.reached: set[Line] = set()
        self.changes: list[tuple[str, int]] = []  # an axis, and its first size on another path
        self._numbers: set[int] = set()
        self._cases, self._taken, self._aimed = 0, Counter[int](), Counter[int]()
        self._takers: dict[int, list[Recipe]] = {}  # for each step, some passing recipes that took it
        self._sweeps: dict[str, dict[int, tuple[Recipe, Path]]] = defaultdict(dict)
        self._last: Path = frozenset()

    def note(self, planned: Planned, activity: Activity, *, has_passed: bool) -> None:
        self.reached.update(activity.new_steps.values())
        for code in activity.new_code:
            self.lines.update((code.file, line) for line in code.lines)
            self._numbers |= code.numbers
        recipe, self._last = planned.recipe, activity.path
        if not (has_passed and activity.path and planned.suite == "core" and all(recipe[a] for a in self._axes)):
            return
        self.distinct.add(hash(activity.path))
        self._cases += 1
        self._taken.update(activity.path)
        rare = max(_RARE * self._cases, _MOST_HELD)
        for step in [step for step in activity.path if self._taken[step] <= rare]:
            takers = self._takers.setdefault(step, [])
            takers[:] = [*takers[:1], *takers[1:][2 - _MOST_HELD :], recipe]
        if planned.purpose == "sizes" and recipe["values"] == self.space.plain["values"]:
            swept = max(
                self._axes,
                key=lambda axis: (recipe[axis] > self.space.plain[axis], recipe[axis] != self.space.plain[axis]),
            )
            for axis in (swept, *(each for each in self.space.partners(swept) if recipe[each] == recipe[swept])):
                self._sweeps[axis].setdefault(recipe[axis], (recipe, activity.path))

    @property
    def _axes(self) -> list[str]:
        return [axis for axis in self.space.free_axes if axis != "ndim"]

    def boundaries(self) -> Iterator[Recipe]:
        """Cases that close in on each size at which the path changes for good. Each must be noted before the next."""
        for axis, sweep in list(self._sweeps.items()):
            sizes = sorted(size for size in sweep if size > 1)
            paths = [sweep[size][1] for size in sizes]
            for i in range(1, len(sizes)):
                if len(self.changes) < _MOST_CHANGES and (step := _dividing_step(paths[:i], paths[i:])):
                    yield from self._bisected(axis, sweep[sizes[i]][0], sizes[i - 1], step, step in paths[i])

    def _bisected(self, axis: str, recipe: Recipe, low: int, step: int, is_above: bool) -> Iterator[Recipe]:
        high, middle, is_sure = recipe[axis], low, False  # the sweep's lower case may have differed in other axes too
        while not is_sure or low < (middle := self.space.nearest(axis, (low + high) // 2)) < high:
            if (trial := settle(self.space, recipe, {axis: middle}, fit=False)) is None:
                return
            yield trial
            if (step in self._last) != is_above:
                low, is_sure = middle, True
            elif is_sure:
                high = middle
            else:
                return
        self.changes.append((axis, high))

    def recipes(self) -> Iterator[Recipe | None]:
        """Without end: a case that took a rare step, with a few knobs turned. None while no step is rare."""
        while True:
            # Steps that the same cases took are one branch, however long it is.
            rare = (step for step in self._takers if self._taken[step] <= _RARE * self._cases)
            branches = list({(id(self._takers[step][0]), self._taken[step]): step for step in sorted(rare)}.values())
            if not branches:
                yield None
                continue
            weights = [(self._taken[step] + self._aimed[step]) ** -1.5 for step in branches]
            for step in self.rng.choices(branches, weights, k=_RECKON_EVERY):
                self._aimed[step] += 1
                yield self._near(
                    min(self.rng.choices(self._takers[step], k=2), key=lambda each: cost(self.space, each))
                )

    def _near(self, recipe: Recipe) -> Recipe | None:
        rng, crossing, space = self.rng, self.crossing, self.space
        axes = [axis for axis in self._axes if axis in crossing.factors]
        knobs = rng.choices([*crossing.factors, *axes * 2], k=rng.choice(_KNOBS_TURNED)) if crossing.factors else []
        pins = {knob: crossing.any_value(knob) for knob in knobs}
        if axes and (self._numbers or self.changes) and rng.random() < _NAMED_SIZE:
            named = [(rng.choice(axes), rng.choice(sorted(self._numbers)))] if self._numbers else []
            axis, size = rng.choice([*named, *rng.sample(self.changes, min(len(self.changes), 1))])
            pins[axis] = space.nearest(axis, rng.choice((size - 1, size, size, size + 1, 2 * size + 1)))
        for axis in [each for each in axes if each in pins]:
            equals = (each for each in space.partners(axis) if recipe[each] == recipe[axis] and rng.random() < 0.7)
            pins = {each: space.nearest(each, pins[axis]) for each in equals} | pins
        cap = max(2 * cost(space, recipe), DEAREST if rng.random() < _GROWING else DEAREST // 10)
        pins = crossing.planner.with_needs(pins)
        found = crossing.finished(recipe | {"earlier": RESTING["earlier"]} | pins, pins, cap)
        return found if found and cost(space, found) <= 2 * cap else None


def _dividing_step(below: list[Path], above: list[Path]) -> int | None:
    """One that every path on one side takes, and none on the other."""
    for ones, others in ((above, below), (below, above)):
        if steps := (above[0] ^ below[-1]).intersection(*ones).difference(*others):
            return min(steps)
    return None

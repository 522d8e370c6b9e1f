"""Cases of the sizes that models have: a spec's workloads, crossed with every other feature."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from refimpl.cases.constraints import cost
from refimpl.cases.coverage import Coverage
from refimpl.cases.crossing import Crossing
from refimpl.cases.factors import Factor, Level, grouped
from refimpl.cases.planner import Planner
from refimpl.cases.space import Recipe
from refimpl.core.spec import Named

LARGEST = 20_000_000  # of a case's cost. Limits on other axes may make a workload larger than it is written
_STIRS = (0.25, 0.6, 1.0)
_ROUND = 256  # a size from this on stands for itself, and for a little more that ends inside a tile
_TAILS = (0, 0, 1, 8, 37, 64, 127)


class Workload:
    def __init__(self, planner: Planner, general: Sequence[Factor], named: Named) -> None:
        self.planner, self.space, self.rng = planner, planner.space, planner.rng
        own = [self._factor(knob, values) for knob, values in named.settings.items()]
        self.own = [each for each in own if each.members]
        # Axes that it does not name are not what it is about, unless they usually equal one that it names.
        followers = {
            partner for axis in self.space.free_axes if axis in named.settings for partner in self.space.partners(axis)
        }
        others = [
            x
            for x in general
            if x.knob not in named.settings and (x.knob not in self.space.free_axes or x.knob in followers)
        ]
        self.followers = followers - named.settings.keys()
        self.coverage = Coverage(self.space, [*self.own, *others])
        self.crossing = Crossing(planner, self.coverage)
        self.crossing.has_all_pairs = True

    def _factor(self, knob: str, values: Sequence[Any]) -> Factor:
        space = self.space
        if knob not in space.free_axes:
            listed = (pins[knob] for pins in self.planner.combinations(Named({knob: tuple(values)})))
            return grouped(knob, (each for each in listed if space.allows(knob, each)), lambda value: value, 0.0)
        sizes = {
            space.nearest(knob, size + tail): size
            for size in values
            for tail in _TAILS[::-1]
            if size >= _ROUND or not tail
        }
        whole = [space.nearest(knob, size) for size in values]
        return grouped(knob, [*sizes, *whole], sizes.get, 0.0)

    def recipes(self) -> Iterator[Recipe | None]:
        """First its own settings and their pairs with all else plain, as a fast path wants it. Then without end."""
        varied = [each for each in self.own if len(each.members) > 1]
        pairs = [pair for a, b in itertools.combinations(varied, 2) for pair in itertools.product(a.members, b.members)]
        # A run may afford only a few of these cases, so the first ones share out every setting, the largest first.
        for turn in range(max((len(each.members) for each in varied), default=0)):
            columns = [list(each.members)[::-1] for each in varied]
            yield self._aimed([levels[turn] for levels in columns if turn < len(levels)], 0.0)
        for pair in self.rng.sample(pairs, len(pairs)):
            if not self.coverage.has(pair):
                yield self._aimed(pair, 0.0)
        while True:
            yield self._aimed(self.crossing.unmet(2), self.rng.choice(_STIRS))

    def _aimed(self, levels: Sequence[Level], stir: float) -> Recipe | None:
        crossing = self.crossing
        pins = self.planner.with_needs({level[0]: crossing.value_of(level) for level in levels})
        pins |= crossing.draft(levels, pins, stir, always=[each.knob for each in self.own])
        kept = {each.knob for each in self.own} | {knob for knob, _ in levels}
        for axis in sorted(self.followers - kept):
            if not stir or self.rng.random() < 0.8:
                pins[axis] = self.space.nearest(axis, pins[next(a for a in self.space.partners(axis) if a in kept)])
        recipe = crossing.finished(pins, {knob: value for knob, value in pins.items() if knob in kept}, LARGEST)
        return recipe if recipe and cost(self.space, recipe) <= LARGEST else None

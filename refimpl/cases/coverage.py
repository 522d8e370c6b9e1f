"""Which levels of different factors have met in one case."""

import functools
import itertools
import operator
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from refimpl.cases.factors import Factor, Level
from refimpl.cases.space import Recipe, Space

_SAMPLES = 2000  # triples and quadruples are too many to list, and this many give their share to about 2%


class Reached(NamedTuple):
    pairs: int
    possible_pairs: int
    triples: float  # as shares
    quadruples: float


class Coverage:
    def __init__(self, space: Space, factors: Sequence[Factor]) -> None:
        self.space, self.factors = space, factors
        self.cases = {level: 0 for factor in factors for level in factor.members}  # a bit for each case that had it
        self._clashes = {level: set[Level]() for level in self.cases}  # no valid call of bearable size has both
        self.tried, self.passed = Counter[Level](), Counter[Level]()
        self._bit = 1

    def levels_of(self, recipe: Recipe) -> list[Level]:
        found = (each.level_of(recipe[each.knob]) for each in self.factors if self.space.is_active(each.knob, recipe))
        return [level for level in found if level in self.cases]

    def add(self, recipe: Recipe, *, is_judged: bool, has_passed: bool) -> None:
        if not all(recipe[axis] for axis in self.space.free_axes if axis != "ndim"):
            return
        levels = self.levels_of(recipe)
        self.tried.update(levels)
        self.passed.update(levels if has_passed else ())
        if is_judged:
            for level in levels:
                self.cases[level] |= self._bit
            self._bit <<= 1

    def has(self, levels: Iterable[Level]) -> bool:
        return bool(functools.reduce(operator.and_, map(self.cases.__getitem__, levels)))

    def is_possible(self, levels: Iterable[Level]) -> bool:
        return not any(b in self._clashes[a] for a, b in itertools.combinations(levels, 2))

    def rule_out(self, first: Level, second: Level) -> None:
        self._clashes[first].add(second)
        self._clashes[second].add(first)

    def new_pairs(self, level: Level, others: Sequence[Level]) -> int:
        """With how many of the others it has not met. 0 if it cannot be in one call with them."""
        cases, own = self.cases, self.cases[level]
        return [own & cases[each] for each in others].count(0) if self._clashes[level].isdisjoint(others) else 0

    def pairs(self) -> Iterator[tuple[Level, Level]]:
        for first, second in itertools.combinations(self.factors, 2):
            yield from itertools.product(first.members, second.members)

    def reached(self) -> Reached:
        met = [self.has(pair) for pair in self.pairs() if self.has(pair) or self.is_possible(pair)]
        return Reached(sum(met), len(met), self._share(3), self._share(4))

    def _share(self, order: int) -> float:
        rng, levels, order = random.Random(0), list(self.cases), min(order, len(self.factors))
        drawn = (rng.sample(levels, order) for _ in range(20 * _SAMPLES if order else 0))
        usable = (each for each in drawn if len({knob for knob, _ in each}) == order and self.is_possible(each))
        met = [self.has(each) for each in itertools.islice(usable, _SAMPLES)]
        return sum(met) / len(met) if met else 1.0

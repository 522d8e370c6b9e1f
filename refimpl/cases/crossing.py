"""Cases that cross the features: every pair of levels, and then ever more triples and quadruples.

Each case is aimed at some levels that have not yet met. Its other factors are drawn as callers might set them, with a
preference for levels that are new beside those chosen so far.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from refimpl.cases.constraints import cost, settle, tie
from refimpl.cases.coverage import Coverage
from refimpl.cases.factors import Factor, Level
from refimpl.cases.planner import Planner
from refimpl.cases.space import Recipe

# Most cases are small, so that there can be many: the costs that a case is cut down to, and how often each is.
_CAPS, _CAP_WEIGHTS = (8_000, 32_000, 130_000, 600_000), (60, 28, 10, 2)
DEAREST = 1_200_000
_STIRS = (
    0.35,
    1.0,
    1.0,
    1.5,
)  # each case multiplies the chance of every factor's leaving its plain value by one of these
_ALL_IN_ONE_LAYOUT, _TWO_AXES_EQUAL = 0.15, 0.06
_TIED_LENGTHS, _TIED_OTHERS = 0.3, 0.75  # how often an axis equals the one that it `usually` does
_NEW_PAIR, _NEW_TRIPLE = 3.0, 2.0  # what each adds to a level's weight, as a multiple of it
_TRIES, _DRAWS, _RECKON_EVERY = 4, 12, 32
_SHUNNED = 0.02  # a level with less promise than this is not aimed at


class Crossing:
    def __init__(self, planner: Planner, coverage: Coverage) -> None:
        self.planner, self.space, self.rng, self.coverage = planner, planner.space, planner.rng, coverage
        self.factors = {each.knob: each for each in coverage.factors}
        self.has_all_pairs = False
        self._plain = {knob: each.level_of(self.space.plain[knob]) for knob, each in self.factors.items()}
        self._lengths = {axis for term in self.space.spec.work for axis in term.axes}
        self._promise: dict[Level, float] = {}
        self._below: dict[tuple[str, int, int], dict[Level, list[int]]] = {}
        self._drafts = 0
        self._reckon()

    def _reckon(self) -> None:
        """A level at which the kernel seldom passes has shown what it can, and would hide any other fault."""
        tried, passed = self.coverage.tried, self.coverage.passed
        for factor in self.factors.values():
            rates = {level: (passed[level] + 1) / (tried[level] + 1) for level in factor.members}
            best = max((rate for level, rate in rates.items() if passed[level]), default=1.0)
            self._promise |= {level: min(rate / best, 1.0) ** 2 for level, rate in rates.items()}
        self._weights = {
            level: factor.weight(level) * self._promise[level]
            for factor in self.factors.values()
            for level in factor.members
        }

    def recipes(self) -> Iterator[Recipe | None]:
        """Without end. None where the levels that were aimed at make no case."""
        pairs = sorted(
            self.coverage.pairs(), key=lambda pair: self.rng.random() / math.prod(map(self._weights.__getitem__, pair))
        )
        for pair in pairs * 2:  # a case may be refused, or lose a level as it is built
            if self._is_wanted(pair):
                recipe = next(filter(None, (self.aimed(pair) for _ in range(_TRIES))), None)
                self.coverage.impossible |= set() if recipe else {frozenset(pair)}
                yield recipe
        self.has_all_pairs = True
        while True:
            yield self.aimed(self.unmet(3) or self.unmet(4))

    def _is_wanted(self, levels: Sequence[Level]) -> bool:
        if self.coverage.has(levels) or min(map(self._promise.__getitem__, levels)) < _SHUNNED:
            return False
        return self.coverage.is_possible(levels)

    def unmet(self, order: int) -> list[Level]:
        """Levels of so many factors that have not met, or none if a few draws find no such."""
        factors = list(self.factors.values())
        for _ in range(_DRAWS if len(factors) >= order else 0):
            levels = [self._drawn(each, list(each.members)) for each in self.rng.sample(factors, order)]
            if self._is_wanted(levels):
                return levels
        return []

    def _drawn(self, factor: Factor, levels: Sequence[Level]) -> Level:
        return self.rng.choices(levels, [self._weights[each] for each in levels])[0]

    def value_of(self, level: Level) -> Any:
        return self.rng.choice(self.factors[level[0]].members[level])

    def any_value(self, knob: str) -> Any:
        return self.value_of(self._drawn(self.factors[knob], list(self.factors[knob].members)))

    def aimed(self, levels: Sequence[Level]) -> Recipe | None:
        pins = self.planner.with_needs({level[0]: self.value_of(level) for level in levels})
        draft = self.draft(levels, pins, self.rng.choice(_STIRS))
        recipe = self.finished(draft, pins, self.rng.choices(_CAPS, _CAP_WEIGHTS)[0])
        is_active = recipe and all(self.space.is_active(knob, recipe) for knob, _ in levels)
        return recipe if recipe and is_active and cost(self.space, recipe) <= DEAREST else None

    def draft(
        self, levels: Sequence[Level], pins: Mapping[str, Any], stir: float, always: Collection[str] = ()
    ) -> Recipe:
        """The pins, on a background that need not be valid. The knobs in `always` take any of their levels alike."""
        self._drafts += 1
        if self._drafts % _RECKON_EVERY == 0:
            self._reckon()
        rng, draft, chosen = self.rng, dict(self.space.plain), [self.coverage.cases[each] for each in levels]
        for factor in rng.sample(list(self.factors.values()), len(self.factors)):
            leaving = (1 - factor.resting) * (stir if factor.knob not in self.space.free_axes else min(2 * stir, 1))
            staying = (1 - min(leaving, 1)) * self._promise.get(self._plain[factor.knob], 1.0)
            if factor.knob not in pins and (factor.knob in always or rng.random() >= staying):
                level = self._newest(factor, chosen, may_rest=factor.knob in (*always, *self.space.free_axes))
                draft[factor.knob] = self.value_of(level)
                chosen.append(self.coverage.cases[level])
        if rng.random() < _ALL_IN_ONE_LAYOUT * stir:
            draft |= self._one_layout()
        axes = [axis for axis in self.space.free_axes if axis != "ndim"]
        if len(axes) > 1 and not always and rng.random() < _TWO_AXES_EQUAL * stir:
            first, second = rng.sample(axes, 2)
            draft[first] = self.space.nearest(first, draft[second])
        tied = [axis for axis in axes if rng.random() < (_TIED_LENGTHS if axis in self._lengths else _TIED_OTHERS)]
        return tie(self.space, draft, pins, () if always else tied)

    def _newest(self, factor: Factor, chosen: Sequence[int], *, may_rest: bool) -> Level:
        """`chosen` has the cases of each level that the draft has so far."""
        cases = self.coverage.cases
        levels = [level for level in factor.members if may_rest or level != self._plain[factor.knob]]
        if self.has_all_pairs:
            both = [a & b for a, b in zip(chosen[-3:], chosen)]
            gains = [_NEW_TRIPLE * sum(not each & cases[level] for each in both) for level in levels]
        else:
            gains = [_NEW_PAIR * sum(not each & cases[level] for each in chosen) for level in levels]
        weights = [self._weights[level] * (1 + gain) for level, gain in zip(levels, gains)]
        # Where the kernel passes at none of them, the plain level stays likelier than any.
        if self._plain[factor.knob] in factor.members and not may_rest:
            weights.append(1 - max(self._promise[level] for level in levels))
            levels.append(self._plain[factor.knob])
        return self.rng.choices(levels, weights)[0]

    def _one_layout(self) -> Recipe:
        """The tensors of a model have often been through the same transposition."""
        knobs = [knob for knob in self.factors if knob.startswith("layout:")]
        variant = self.any_value(knobs[0]) if knobs else None
        return {knob: variant for knob in knobs if variant in self.space.knobs[knob]}

    def finished(self, draft: Recipe, pins: Mapping[str, Any], cap: int) -> Recipe | None:
        """A valid recipe with a seed of its own, whose free axes are cut until it costs about `cap`."""
        recipe = settle(self.space, self._cut(draft, pins, cap) | {"seed": self.rng.getrandbits(31)}, pins, fit=False)
        if recipe and cost(self.space, recipe) > 2 * cap:  # a constraint has grown it
            recipe = settle(self.space, self._cut(recipe, pins, cap), pins, fit=False)
        return recipe

    def _cut(self, draft: Recipe, pinned: Collection[str], cap: int) -> Recipe:
        """Any axis may be the one that is cut, so that a long one can stay beside short ones."""
        draft, axes = dict(draft), [a for a in self.space.free_axes if a in self.factors and a not in (*pinned, "ndim")]
        for least, most in ((2, cap), (1, _CAPS[-1])):
            while cost(self.space, draft) > max(most, cap) and (
                open_ := [a for a in axes if self._smaller(a, draft, least)]
            ):
                axis = self.rng.choices(open_, [math.log(draft[each]) for each in open_])[0]
                smaller = self._smaller(axis, draft, least)
                level = self._drawn(self.factors[axis], list(smaller))
                equals = [each for each in self.space.partners(axis) if draft[each] == draft[axis] and each in axes]
                size = self.rng.choice(smaller[level])
                draft |= {each: self.space.nearest(each, size) for each in (axis, *equals)}
        return draft

    def _smaller(self, axis: str, draft: Recipe, least: int) -> dict[Level, list[int]]:
        if (key := (axis, draft[axis], least)) not in self._below:
            sizes = self.factors[axis].members.items()
            self._below[key] = {
                level: below for level, each in sizes if (below := [n for n in each if least <= n < key[1]])
            }
        return self._below[key]

"""Cases that cross the features: every pair of levels, and then ever more triples and quadruples.

Each case is aimed at some levels that have not yet met. Its other factors are drawn as callers might set them, with a
preference for levels that are new beside those chosen so far.

A factor is an axis, an option, an operand's layout, the kind of values, the set of gradients, or ties between operands.
Levels at which the kernel always fails or raises are drawn less, so that one fault does not hide another. Pairs that no
valid call of up to about a million numbers has are not counted.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from refimpl.cases.constraints import cost, is_valid, settle, tie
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
_NEW_TRIPLE = 2.0  # what each adds to a level's weight, as a multiple of it
_OTHER_LAYOUTS, _SMALL = 2, 32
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
        self._smallest = {axis: self.space.simplest[axis] for axis in self.space.free_axes}
        self._drafts, self._newly_paired = 0, set[str]()  # the knobs that the last draft set for their new pairs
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
        for pair in (pair for pair in pairs if self._is_wanted(pair) and self._may_clash(pair)):
            if not any(self.aimed(pair, is_alone=True) for _ in range(_TRIES)):
                self.coverage.rule_out(*pair)
        for pair in pairs * 2:  # a case may be refused, or lose a level as it is built
            if self._is_wanted(pair):
                tries = (self.aimed(pair, is_alone=i > 0) for i in range(1 + _TRIES))
                if (recipe := next(filter(None, tries), None)) is None:
                    self.coverage.rule_out(*pair)
                yield recipe
        self.has_all_pairs = True
        while True:
            yield self.aimed(self.unmet(3) or self.unmet(4))

    def _may_clash(self, pair: Sequence[Level]) -> bool:
        """A quick look, which passes most pairs."""
        pins = {level[0]: self.factors[level[0]].members[level][0] for level in pair}
        recipe = self.space.plain | self.planner.with_needs(pins)
        return not (is_valid(self.space, recipe) and all(self.space.is_active(knob, recipe) for knob in pins))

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
        """Of a class of sizes, the smaller are likelier."""
        members = self.factors[level[0]].members[level]
        is_size, power = level[0] in self.space.free_axes and members[-1] >= _SMALL, 0.7 if self.has_all_pairs else 2
        return self.rng.choices(members, [size**-power for size in members] if is_size else None)[0]

    def any_value(self, knob: str) -> Any:
        return self.value_of(self._drawn(self.factors[knob], list(self.factors[knob].members)))

    def aimed(self, levels: Sequence[Level], *, is_alone: bool = False) -> Recipe | None:
        pins = self.planner.with_needs({level[0]: self.value_of(level) for level in levels})
        self._newly_paired = set()
        draft = self.space.plain | pins if is_alone else self.draft(levels, pins, self.rng.choice(_STIRS))
        cap = self.rng.choices(_CAPS, _CAP_WEIGHTS)[0] if self.has_all_pairs else _CAPS[0]
        recipe = self.finished(draft, pins, cap, self._newly_paired)
        has_them = recipe and set(levels) <= set(self.coverage.levels_of(recipe))
        return recipe if recipe and has_them and cost(self.space, recipe) <= DEAREST else None

    def draft(
        self, levels: Sequence[Level], pins: Mapping[str, Any], stir: float, always: Collection[str] = ()
    ) -> Recipe:
        """The pins, on a background that need not be valid. The knobs in `always` take any of their levels alike."""
        self._drafts += 1
        if self._drafts % _RECKON_EVERY == 0:
            self._reckon()
        rng, draft, taken = self.rng, self.space.plain | dict(pins), list(levels)
        for factor in rng.sample(list(self.factors.values()), len(self.factors)):
            leaving = (1 - factor.resting) * (stir if factor.knob not in self.space.free_axes else min(2 * stir, 1))
            staying = (1 - min(leaving, 1)) * self._promise.get(self._plain[factor.knob], 1.0)
            if factor.knob in pins:
                continue
            level = None if self.has_all_pairs else self._with_most_new_pairs(factor, taken, draft)
            self._newly_paired |= {factor.knob} if level else set()
            if level is None and (factor.knob in always or rng.random() >= staying):
                level = self._newest(factor, taken, may_rest=factor.knob in (*always, *self.space.free_axes))
            if level:
                draft[factor.knob] = self.value_of(level)
                taken.append(level)
        if not self.has_all_pairs:
            return draft
        if rng.random() < _ALL_IN_ONE_LAYOUT * stir:
            draft |= self._one_layout()
        axes = [axis for axis in self.space.free_axes if axis != "ndim"]
        if len(axes) > 1 and not always and rng.random() < _TWO_AXES_EQUAL * stir:
            first, second = rng.sample(axes, 2)
            draft[first] = self.space.nearest(first, draft[second])
        tied = [axis for axis in axes if rng.random() < (_TIED_LENGTHS if axis in self._lengths else _TIED_OTHERS)]
        return tie(self.space, draft, pins, () if always else tied)

    def _with_most_new_pairs(self, factor: Factor, taken: Sequence[Level], draft: Recipe) -> Level | None:
        """None if no level is new beside those taken. A size must leave the case small, if the other axes are."""
        if not self.space.is_active(factor.knob, draft):
            return None
        hopeful = (level for level in factor.members if self._promise[level] >= _SHUNNED)
        gains = {level: self.coverage.new_pairs(level, taken) for level in hopeful}
        if factor.knob in self.space.free_axes:
            least = self._smallest | {knob: draft[knob] for knob, _ in taken}
            most = max(cost(self.space, least), _CAPS[1])
            sizes = ((level, least | {factor.knob: factor.members[level][0]}) for level in gains if gains[level])
            gains = {level: gains[level] for level, each in sizes if cost(self.space, each) <= most}
        best = max(gains.values(), default=0)
        return self._drawn(factor, [level for level in gains if gains[level] == best]) if best else None

    def _newest(self, factor: Factor, taken: Sequence[Level], *, may_rest: bool) -> Level:
        """One that is likely to make new triples with the levels that the draft has so far."""
        cases = self.coverage.cases
        levels = [level for level in factor.members if may_rest or level != self._plain[factor.knob]]
        both = [cases[a] & cases[b] for a, b in zip(taken[-3:], taken)]
        gains = [_NEW_TRIPLE * sum(not each & cases[level] for each in both) for level in levels]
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

    def other_forms(self, recipe: Recipe) -> Iterator[Recipe]:
        """The same numbers as a fast path wants them, and then in other layouts. They cost the oracle nothing more."""
        space, rng = self.space, self.rng
        if any(recipe[name] != space.simplest[name] for name in space.operator.random_options):
            return
        # A stride of 0 repeats the values, so it stays where it is.
        layouts = [knob for knob in self.factors if knob.startswith("layout:") and "broadcast" not in recipe[knob]]
        layouts = [knob for knob in layouts if space.is_active(knob, recipe)]
        contiguous: Recipe = dict.fromkeys(layouts, "contiguous")
        has_gradients = space.facts(recipe)["grad"]
        forms = [contiguous | {"grad": () if has_gradients and rng.random() < 0.5 else recipe["grad"]}]
        for _ in range((_OTHER_LAYOUTS if cost(space, recipe) <= _CAPS[2] else 1) if layouts else 0):
            some = {knob: self._strided(knob) for knob in rng.sample(layouts, rng.choice((1, 1, len(layouts))))}
            alike = {knob: x for x in list(some.values())[:1] for knob in layouts if x in space.knobs[knob]}
            forms.append(contiguous | (alike if rng.random() < 0.3 else some))
            forms[-1] |= {"grad": self.any_value("grad")} if has_gradients and "grad" in self.factors else {}
        seen = [recipe]
        for form in forms:
            if (other := recipe | form | {"earlier": ()}) not in seen and is_valid(space, other):
                seen.append(other)
                yield other

    def _strided(self, knob: str) -> str:
        drawn = (self.any_value(knob) for _ in range(_DRAWS))
        return next((each for each in drawn if each != "contiguous" and "broadcast" not in each), "contiguous")

    def finished(self, draft: Recipe, pins: Mapping[str, Any], cap: int, spared: Collection[str] = ()) -> Recipe | None:
        """A valid recipe with a seed of its own, whose free axes are cut until it costs about `cap`."""
        recipe = settle(
            self.space, self._cut(draft, [*pins, *spared], cap) | {"seed": self.rng.getrandbits(31)}, pins, fit=False
        )
        if recipe and cost(self.space, recipe) > 2 * cap:  # a constraint has grown it
            recipe = settle(self.space, self._cut(recipe, pins, cap), pins, fit=False)
        return recipe

    def _cut(self, draft: Recipe, pinned: Collection[str], cap: int) -> Recipe:
        """Any axis may be the one that is cut, so that a long one can stay beside short ones."""
        draft, axes = dict(draft), [a for a in self.space.free_axes if a in self.factors and a not in (*pinned, "ndim")]
        for least, most in ((2, cap), (1, 4 * cap)):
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

"""The order of a unit's cases. The seed and the kernel's answers fix it, so a longer run extends a shorter one.

The constructed cases come first, with their purposes mixed and crossed cases among them, so that a run which is cut
short has seen something of everything. Then crossed cases, corners, workloads and rare paths take turns.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from accel.validation.budget import Meter
from accel.validation.outcome import Outcome
from accel.validation.paths import Paths
from accel.validation.steering import PURPOSE as STEERED
from accel.validation.steering import Steering
from refimpl.cases.constraints import cost, settle
from refimpl.cases.corners import corners, partial_tiles
from refimpl.cases.coverage import Coverage
from refimpl.cases.crossing import Crossing
from refimpl.cases.factors import factors_of
from refimpl.cases.plan import Planned
from refimpl.cases.planner import Planner
from refimpl.cases.space import Recipe, Space
from refimpl.cases.workloads import Workload

SEARCHED = ("crossed", "corners", "workloads", "rare paths", "path changes")
CROSSED, CORNERS, WORKLOADS, RARE_PATHS, PATH_CHANGES = SEARCHED
AWAITED = (STEERED, PATH_CHANGES)  # the case after one of these depends on its outcome

# Effort is about a millisecond of the oracle's. It is reckoned, not measured, so a seed gives the same cases anywhere.
_EFFORT_PER_LEVEL, _MOST_EFFORT = 70.0, 7000.0  # for the crossed cases of a default run
_CORNERS, _WORKLOADS, _PATHS = 0.25, 0.7, 0.2  # beside that
_ONCE_WRONG = 0.25  # of it all, for a kernel that has already given a wrong result
_CONSTRUCTED_IN_A_ROW, _LEADING = 3, 3
_AFTER_ANOTHER_CALL, _EMPTY, _EXTREME = 0.06, 0.03, 0.06  # shares of the crossed cases
_MOST_IDLE = 200  # tries in a row that make no case


@dataclass(eq=False)
class _Source:
    purpose: str
    recipes: Iterator[Recipe | None]
    share: float
    coverage: Coverage | None = None  # its own, beside the run's
    spent: float = 0.0
    idle: int = 0


@dataclass(frozen=True)
class Aims:
    """What a unit is to do beyond its constructed cases."""

    seed: int
    searches: bool
    share: float = 1.0  # of the usual effort, if there is no budget
    has_extremes: bool = False
    has_known_failures: bool = False


class Search:
    def __init__(self, space: Space, aims: Aims, meter: Meter, steering: Steering | None) -> None:
        self.space, self.aims, self.meter, self.steering = space, aims, meter, steering
        factors = factors_of(self._planner("factors"))
        self.coverage = Coverage(space, factors)
        self.crossing = Crossing(self._planner(CROSSED), self.coverage)
        nearby = Crossing(self._planner(RARE_PATHS), self.coverage)
        self.paths = Paths(nearby, nearby.rng)
        self.ended_early: str | None = None
        self._crossed = _Source(CROSSED, self.crossing.recipes(), 1.0)
        self._sources = [self._crossed, _Source(RARE_PATHS, self.paths.recipes(), _PATHS)]
        self._sources += [
            _Source(CORNERS, make(self._planner(make.__name__)), _CORNERS) for make in (corners, partial_tiles)
        ]
        for name, named in space.spec.workloads.items() if aims.searches else ():
            workload = Workload(self._planner(f"workload {name}"), factors, named)
            self._sources.append(
                _Source(WORKLOADS, workload.recipes(), _WORKLOADS / len(space.spec.workloads), workload.coverage)
            )
        self._effort = aims.share * min(_EFFORT_PER_LEVEL * len(self.coverage.cases), _MOST_EFFORT)
        self._origins: dict[int, _Source] = {}  # of the recipes that have not been noted yet, by their ids
        self._is_wrong = False
        self._extreme_values = [name for name, each in space.spec.values.items() if each.suite == "extreme"]

    def _planner(self, name: str) -> Planner:
        """Each source has its own random numbers."""
        space = self.space
        return Planner(space, random.Random(f"{self.aims.seed} {space.operator.name} {space.dtype} {name}"), False)

    def cases(self, constructed: Sequence[Planned]) -> Iterator[Planned]:
        """An invalid call may spoil the kernel's memory, and a huge one takes long, so those follow the others."""
        last = [each for each in constructed if each.recipe["invalid"] or each.recipe["huge"]]
        first = (each for each in constructed if not (each.recipe["invalid"] or each.recipe["huge"]))
        mixed = first if self.space.is_fixed else _evidence_first(self.space, _mixed(first, self._planner("order").rng))
        dear = []
        for count, planned in enumerate(mixed):
            if self.meter.is_too_dear(cost(self.space, planned.recipe)):
                dear.append(planned)
            else:
                yield planned
            if self.aims.searches and count and count % _CONSTRUCTED_IN_A_ROW == 0:
                yield from self._from(self._crossed)
        yield from self.steering.cases() if self.steering else ()
        yield from sorted(dear, key=lambda each: cost(self.space, each.recipe))
        yield from sorted(last, key=lambda each: each.recipe["invalid"] is not None)
        if self.aims.searches:
            yield from (Planned(recipe, "core", PATH_CHANGES) for recipe in self.paths.boundaries())
            yield from self._searched()

    def _searched(self) -> Iterator[Planned]:
        while self._sources and (self.meter.budget or not self._has_done_enough()):
            if reason := self.meter.why_not_to_search():
                self.ended_early = reason
                return
            source = min(self._sources, key=lambda each: each.spent / each.share)
            yield from self._from(source)
            if source.idle > _MOST_IDLE:
                self._sources.remove(source)

    def _has_done_enough(self) -> bool:
        if self._crossed not in self._sources:
            return True
        if self._is_wrong and not self.aims.has_known_failures:
            return self._crossed.spent >= _ONCE_WRONG * self._effort
        return self._crossed.spent >= self._effort and (self.crossing.has_all_pairs or self.aims.share < 1)

    def _from(self, source: _Source) -> Iterator[Planned]:
        recipe = next(source.recipes, None)
        if recipe and self.meter.keeps_sizes:
            sizes = dict(zip(self.space.free_axes, self.crossing.rng.choice(list(self.meter.sizes))))
            recipe = settle(self.space, recipe, sizes, fit=False)
        if recipe is None or self.meter.is_too_dear(cost(self.space, recipe)):
            source.spent, source.idle = source.spent + 1, source.idle + 1
            return
        recipe = self._varied(recipe) if source is self._crossed else recipe
        source.idle = 0
        is_extreme = bool(recipe["special"]) or recipe["values"] in self._extreme_values
        has_forms = not is_extreme and (self.crossing.has_all_pairs or source is not self._crossed)
        forms = self.crossing.other_forms(recipe) if has_forms and source.purpose != CORNERS else ()
        for each in (recipe, *forms):
            source.spent += _effort(self.space, each, has_truth=each is not recipe)
            self._origins[id(each)] = source
            yield Planned(each, "extreme" if is_extreme else "core", source.purpose)

    def _varied(self, recipe: Recipe) -> Recipe:
        """Now and then a crossed case follows a call that differs in one way, is empty, or has extreme values."""
        crossing, rng, space = self.crossing, self.crossing.rng, self.space
        chance = rng.random() if crossing.has_all_pairs and crossing.factors else 1.0
        if chance < _AFTER_ANOTHER_CALL:
            knob = rng.choice(list(crossing.factors))
            change = {knob: crossing.any_value(knob), "seed": rng.getrandbits(31)}
            earlier = settle(space, recipe, change, fit=False)
            return (
                recipe | {"earlier": (change,)}
                if earlier and cost(space, earlier) <= 8 * cost(space, recipe)
                else recipe
            )
        if chance < _AFTER_ANOTHER_CALL + _EMPTY:
            axes = [axis for axis in space.free_axes if 0 in space.knobs[axis]]
            return (axes and settle(space, recipe, {rng.choice(axes): 0}, fit=False)) or recipe
        if chance < _AFTER_ANOTHER_CALL + _EMPTY + _EXTREME and self.aims.has_extremes:
            if self._extreme_values and rng.random() < 0.3:
                return recipe | {"values": rng.choice(self._extreme_values)}
            names = [name for name in space.spoilable_operands if space.is_present(name, recipe)]
            special = names and (rng.choice(names), rng.choice(("nan", "inf", "-inf")), rng.choice(("body", "tail")))
            return recipe | {"special": special or None}
        return recipe

    def note(self, planned: Planned, outcome: Outcome | None) -> None:
        if self.steering and planned.purpose not in SEARCHED:
            self.steering.note(planned, outcome)
        source = self._origins.pop(id(planned.recipe), None) if planned.purpose in SEARCHED else None
        if outcome is None:
            return
        has_passed = outcome.status in ("pass", "inconclusive")
        self.paths.note(planned, outcome.activity, has_passed=has_passed)
        if planned.suite == "core" and outcome.status != "untested":
            self._is_wrong |= outcome.symptom == "wrong"
            for coverage in filter(None, [self.coverage, source.coverage if source else None]):
                coverage.add(planned.recipe, is_judged=outcome.symptom != "refusal", has_passed=has_passed)


def _mixed(cases: Iterable[Planned], rng: random.Random) -> list[Planned]:
    """The plain cases, and then the purposes in turn. One with four times the cases has twice the turns."""
    purposes = defaultdict(list)
    for each in cases:
        purposes[each.purpose].append(each)
    plain = purposes.pop("plain", [])
    turns = [rng.sample(each, len(each)) for each in purposes.values()]
    spaced = sorted(((i + 1) / len(each) ** 0.5, n, i) for n, each in enumerate(turns) for i in range(len(each)))
    return [*plain, *(turns[n][i] for _, n, i in spaced)]


def _evidence_first(space: Space, cases: list[Planned]) -> list[Planned]:
    """Limits can leave the plain cases too thin to be evidence. Then a few others lead, so a short run has some."""
    thin = [space.thin_axes(each.recipe) for each in cases]
    fewest = min(thin, default=0)
    broad = [i for i, each in enumerate(cases) if thin[i] == fewest and each.suite == "core"][:_LEADING]
    if any(cases[i].purpose == "plain" for i in broad):
        return cases
    return [cases[i] for i in broad] + [each for i, each in enumerate(cases) if i not in broad]


def _effort(space: Space, recipe: Recipe, *, has_truth: bool) -> float:
    facts, size = space.facts(recipe), cost(space, recipe)
    calls = recipe["steps"] * (3 if facts["grad"] or space.operator.is_backward else 1)
    calls *= 2 if space.spec.work else 1  # a matrix of scores takes many more steps
    return float(1 + calls * (0.3 + size / 80_000 if has_truth else 0.7 + size / 16_000))

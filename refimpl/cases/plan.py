"""The constructed cases: everything that is known to expose faults, whatever the seed.

The seed decides only the values, and the backgrounds against which some features are tried a second time.
"""

import random
from collections.abc import Collection
from dataclasses import dataclass

from refimpl.cases import core_cases, extreme_cases, option_cases
from refimpl.cases.planner import Planner
from refimpl.cases.space import Recipe, Space

_PARTS = {
    "core": {
        "plain": core_cases.plain,
        "sizes": core_cases.sizes,
        "layouts": core_cases.layouts,
        "options": option_cases.options,
        "option pairs": option_cases.option_pairs,
        "gradient subsets": core_cases.gradients,
        "values": core_cases.values,
        "exact values": core_cases.exact_values,
        "aimed": core_cases.aimed,
        "call sequences": core_cases.sequences,
        "regressions": core_cases.regressions,
    },
    "extreme": {
        "extreme values": extreme_cases.extremes,
        "rare forms": extreme_cases.rare_forms,
        "non-finite values": extreme_cases.specials,
        "invalid calls": extreme_cases.invalid,
    },
    "huge": {"huge offsets": extreme_cases.huge},
}
SUITES = tuple(_PARTS)


@dataclass(frozen=True)
class Planned:
    recipe: Recipe
    suite: str
    purpose: str


def plan(space: Space, suites: Collection[str], seed: int, *, on_accelerator: bool = False) -> list[Planned]:
    planner = Planner(space, random.Random(f"{seed} {space.operator.name} {space.dtype}"), on_accelerator)
    return [
        Planned(recipe, suite, purpose)
        for suite in SUITES
        if suite in suites
        for purpose, make in _PARTS[suite].items()
        for recipe in make(planner)
        if recipe
    ]

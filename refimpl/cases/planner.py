"""Making a recipe from a few *pins*: the settings that a constructed case is about."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

from refimpl.cases.constraints import settle, tie
from refimpl.cases.random_cases import busy_draft
from refimpl.cases.space import LAZY, Recipe, Space
from refimpl.core.operators import UPSTREAM
from refimpl.core.spec import Named


class Planner:
    def __init__(self, space: Space, rng: random.Random, on_accelerator: bool) -> None:
        self.space, self.spec, self.rng, self.on_accelerator = space, space.spec, rng, on_accelerator

    def quiet(self, pins: Mapping[str, Any], *, tied: bool = True, fit: bool = True) -> Recipe | None:
        """The pins on the plain background."""
        pins = self.with_needs(pins)
        draft = self.space.plain | {"seed": self.rng.getrandbits(31)}
        return settle(self.space, tie(self.space, draft, pins) if tied else draft, pins, fit=fit)

    def one_seed(self) -> Recipe:
        """A pin for cases that differ only in what leaves the truth alone, so that it is computed once."""
        return {"seed": self.rng.getrandbits(31)}

    def busy(self, pins: Mapping[str, Any]) -> Recipe | None:
        """The pins on a random background."""
        draft = busy_draft(self.space, self.rng) | {"same": ()}
        return settle(self.space, draft, self.with_needs(pins))

    def with_needs(self, pins: Mapping[str, Any]) -> Recipe:
        """The pins, and whatever makes them take effect: a mask's layout needs a mask."""
        needed: Recipe = {}
        for knob, value in pins.items():
            choice = self.spec.choices.get(knob)
            name = self.space.operand_of(knob, value)
            if name == UPSTREAM:
                needed["grad"] = self.space.plain["grad"]
            elif name and self.spec.operands[name].when:
                needed[self.spec.operands[name].when or ""] = self.space.knobs[self.spec.operands[name].when or ""][-1]
            elif name in self.space.operator.defaults:
                present = [dtype for dtype in self.space.knobs[name] if dtype] or [None]
                floats = [dtype for dtype in present if dtype != "bool"] or present
                needed[name] = self.rng.choice(floats if knob in ("special", LAZY) or choice else present)
        return needed | dict(pins)

    @property
    def optional_operands(self) -> list[str]:
        return [
            name for name in self.spec.operands if name in self.space.operator.defaults and name in self.space.knobs
        ]

    @property
    def flags(self) -> list[str]:
        return [name for name in self.space.operator.defaults if name in self.space.knobs]

    @property
    def numbers(self) -> list[str]:
        """The options that are floats, and whose values the kernel has left open."""
        options = self.spec.options.items()
        return [name for name, each in options if each.type == "float" and name not in self.space.limits.options]

    @property
    def switches(self) -> dict[str, tuple[Any, ...]]:
        """The options that choose between code paths, rather than give a number."""
        options = self.spec.options.items()
        return {name: self.space.knobs[name] for name, each in options if each.type in ("bool", "string")}

    def combinations(self, named: Named) -> Iterator[Recipe]:
        words = {"none": None, self.spec.first: self.space.dtype}
        for values in itertools.product(*named.settings.values()):
            pins = dict(zip(named.settings, values))
            optional = (name for name in pins if self.space.operator.defaults.get(name, ...) is None)
            yield pins | {name: words.get(pins[name], pins[name]) for name in optional}

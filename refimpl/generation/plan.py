"""The constructed cases: everything that is known to expose faults, whatever the seed.

The seed decides only the values, and the backgrounds against which some features are tried a second time.
"""

import itertools
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from refimpl.generation.chance import busy_draft
from refimpl.generation.settling import settle, tie
from refimpl.generation.space import Recipe, Space
from refimpl.operators import UPSTREAM
from refimpl.spec import Named

SUITES = ("core", "extreme", "huge")
_TRIES_FOR_PAIRS = 6


@dataclass(frozen=True)
class Planned:
    recipe: Recipe
    suite: str
    purpose: str


def plan(space: Space, suites: Collection[str], seed: int, *, on_accelerator: bool = False) -> list[Planned]:
    planner = _Planner(space, random.Random(f"{seed} {space.operator.name} {space.dtype}"), on_accelerator)
    parts = {
        "core": {
            "plain": planner.plain,
            "sizes": planner.sizes,
            "layouts": planner.layouts,
            "options": planner.options,
            "option pairs": planner.option_pairs,
            "gradient subsets": planner.gradients,
            "values": planner.values,
            "aimed": planner.aimed,
            "call sequences": planner.sequences,
            "regressions": planner.regressions,
        },
        "extreme": {
            "extreme values": planner.extremes,
            "non-finite values": planner.specials,
            "invalid calls": planner.invalid,
        },
        "huge": {"huge offsets": planner.huge},
    }
    return [
        Planned(recipe, suite, purpose)
        for suite in SUITES
        if suite in suites
        for purpose, make in parts[suite].items()
        for recipe in make()
        if recipe
    ]


class _Planner:
    def __init__(self, space: Space, rng: random.Random, on_accelerator: bool) -> None:
        self.space, self.spec, self.rng, self.on_accelerator = space, space.spec, rng, on_accelerator

    def quiet(self, pins: Mapping[str, Any], *, tied: bool = True, fit: bool = True) -> Recipe | None:
        """The pins on the plain background."""
        pins = self._with_needs(pins)
        draft = self.space.plain | {"seed": self.rng.getrandbits(31)}
        return settle(self.space, tie(self.space, draft, pins) if tied else draft, pins, fit=fit)

    def busy(self, pins: Mapping[str, Any]) -> Recipe | None:
        """The pins on a random background."""
        draft = busy_draft(self.space, self.rng) | {"same": ()}
        return settle(self.space, draft, self._with_needs(pins))

    def _with_needs(self, pins: Mapping[str, Any]) -> Recipe:
        """The pins, and whatever makes them take effect: a mask's layout needs a mask."""
        needed: Recipe = {}
        for knob, value in pins.items():
            choice = self.spec.choices.get(knob)
            name = value[0] if knob == "special" else choice.needs if choice else knob.partition(":")[2]
            if name == UPSTREAM:
                needed["grad"] = self.space.plain["grad"]
            elif name and self.spec.operands[name].when:
                needed[self.spec.operands[name].when or ""] = self.space.knobs[self.spec.operands[name].when or ""][-1]
            elif name in self.space.operator.defaults:
                present = [dtype for dtype in self.space.knobs[name] if dtype] or [None]
                floats = [dtype for dtype in present if dtype != "bool"] or present
                needed[name] = self.rng.choice(floats if knob == "special" or choice else present)
        return needed | dict(pins)

    def plain(self) -> Iterator[Recipe | None]:
        yield self.quiet({"grad": ()})
        yield self.quiet({})
        yield settle(self.space, self.space.simplest | {"offset": True, "seed": self.rng.getrandbits(31)}, {})

    def sizes(self) -> Iterator[Recipe | None]:
        """0, 1, both sides of every tile, long lengths, and whatever the limits list."""
        for axis in dict.fromkeys([*self.space.free_axes, *self.space.limits.axes]):
            for size in self.space.edges(axis):
                yield self.quiet({axis: size}, tied=axis not in self._lengths or (size <= 130 and size % 2 == 0))
                if size <= 1:
                    yield self.busy({axis: size})
        for name, each in self.spec.axes.items():
            if each.product and each.tiles:  # a kernel that flattens its input has tiles along the product
                *outer, inner = self.spec.factors(name)
                ones = {axis: self.space.nearest(axis, 1) for axis in outer}
                yield from (
                    self.quiet(ones | {inner: n}) for n in self.space.edges(name) if self.space.allows(inner, n)
                )
        for pattern in self.space.knobs["members"][1:]:
            count = self.spec.operands[self.spec.first].count or ""
            yield self.quiet(
                {"members": pattern, count: self.space.nearest(count, 3), "steps": self.space.knobs["steps"][-1]}
            )

    @property
    def _lengths(self) -> set[str]:
        """The axes whose product is the work, so that tying two long ones would be dear."""
        return {axis for term in self.spec.work for axis in term.axes}

    def layouts(self) -> Iterator[Recipe | None]:
        """Each operand alone in each layout, all of them together, broadcast shapes, and shared tensors."""
        knobs = {knob: values for knob, values in self.space.knobs.items() if knob.startswith(("layout:", "shape:"))}
        roomy = {"ndim": self.space.nearest("ndim", 4)} if "ndim" in self.space.knobs else {}
        for knob, values in knobs.items():
            for value in values[1:]:
                yield self.quiet({knob: value, **roomy}) or self.quiet({knob: value})
        always = [knob for knob in knobs if self.space.is_active(knob, self.space.plain) and knob.startswith("layout:")]
        for variant in knobs.get(f"layout:{self.spec.first}", ())[1:]:
            yield self.quiet({knob: variant for knob in always if variant in knobs[knob]})
        for group in self.space.knobs["same"][1:]:
            yield from (
                self.quiet({"same": group, "grad": grad})
                for grad in dict.fromkeys([*self.space.knobs["grad"][:2], self.space.plain["grad"]])
            )
            for name in self._optional_operands:
                yield from (
                    self.quiet({"same": group, name: dtype, "grad": "no_grad"}) for dtype in self.space.knobs[name][1:]
                )

    @property
    def _optional_operands(self) -> list[str]:
        return [
            name for name in self.spec.operands if name in self.space.operator.defaults and name in self.space.knobs
        ]

    def options(self) -> Iterator[Recipe | None]:
        """Each value alone, and PyTorch's own two at a time. More at once would often miss a kernel's fast path."""
        gradients = list(dict.fromkeys([self.space.plain["grad"], (), self.space.knobs["grad"][-1]]))
        changes = [
            (name, value)
            for name, values in self._settings.items()
            for value in values
            if value != self.space.plain[name]
        ]
        for name, value in changes:
            wanted = (
                gradients
                if name in self.spec.operands
                else gradients[-1:]
                if name in self.spec.choices
                else gradients[:2]
            )
            yield from (self.quiet({name: value, "grad": each}) for each in wanted)
        own = [change for change in changes if change[0] in self.space.operator.torch_options]
        yield from (self.quiet(dict(pair)) for pair in itertools.combinations(own, 2) if pair[0][0] != pair[1][0])

    @property
    def _settings(self) -> dict[str, tuple[Any, ...]]:
        names = (name for name in (*self.spec.options, *self.spec.operands, *self.spec.choices) if self._can_act(name))
        return {name: self.space.knobs[name] for name in names if len(self.space.knobs.get(name, ())) > 1}

    def option_pairs(self) -> Iterator[Recipe | None]:
        """Every pair of values of options, optional tensors and the family's choices, many pairs to a case."""
        knobs, steps = self._settings, {"steps": self.space.knobs["steps"][-1]}
        settings = [(name, value) for name, values in knobs.items() for value in values]
        uncovered = dict.fromkeys(pair for pair in itertools.combinations(settings, 2) if pair[0][0] != pair[1][0])
        while uncovered:
            pair = next(iter(uncovered))
            del uncovered[pair]
            tries = [recipe for _ in range(_TRIES_FOR_PAIRS) if (recipe := self._completed(dict(pair) | steps, knobs))]
            if tries:
                best = max(tries, key=lambda recipe: sum(each in uncovered for each in self._pairs(recipe, knobs)))
                for each in self._pairs(best, knobs):
                    uncovered.pop(each, None)
                yield best

    def _can_act(self, name: str) -> bool:
        needed = self.spec.choices[name].needs if name in self.spec.choices else None
        return needed is None or any(self.space.knobs[needed])

    def _completed(self, pins: Recipe, knobs: Mapping[str, tuple[Any, ...]]) -> Recipe | None:
        draft = self.space.plain | {name: self.rng.choice(values) for name, values in knobs.items()}
        for name in self.space.free_axes:  # unequal, and none of them 1, so that the options have something to act on
            sizes = [size for size in self.space.knobs[name] if 1 < size <= 2 * self.space.plain[name]]
            draft[name] = (
                self.rng.choice(sizes) if sizes and name != "ndim" and self.rng.random() < 0.5 else draft[name]
            )
        draft["grad"] = self.rng.choice([draft["grad"], self.space.knobs["grad"][-1]])
        return settle(self.space, draft | {"seed": self.rng.getrandbits(31)}, self._with_needs(pins))

    def _pairs(self, recipe: Recipe, knobs: Mapping[str, Any]) -> Iterator[Any]:
        return itertools.combinations([(name, recipe[name]) for name in knobs if self.space.is_active(name, recipe)], 2)

    def gradients(self) -> Iterator[Recipe | None]:
        for subset in dict.fromkeys(self.space.knobs["grad"]):
            optional = [name for name in subset if name in self._optional_operands]
            floats = {name: next(d for d in self.space.knobs[name] if d not in (None, "bool")) for name in optional}
            yield self.quiet({"grad": subset, **floats})

    def values(self) -> Iterator[Recipe | None]:
        """Each kind of values, with each option off and on."""
        settings = {name: self.space.knobs[name][:2] for name in self._flags} | self._switches
        flips = [
            {name: value} for name, values in settings.items() for value in values if value != self.space.plain[name]
        ]
        for name in self.space.knobs["values"]:
            yield self.quiet({"values": name})
            yield self.busy({"values": name})
            yield from (
                self.quiet({"values": name, **flip})
                for flip in flips
                if len(flips) <= 4 or self.rng.random() < 3 / len(flips)
            )

    @property
    def _flags(self) -> list[str]:
        return [name for name in self.space.operator.defaults if name in self.space.knobs]

    def aimed(self) -> Iterator[Recipe | None]:
        """The spec's aims. Sizes move to the nearest that the limits allow; other settings stay or drop the case."""
        seen = []
        for named in self.spec.aims.values():
            for pins in self._combinations(named):
                pins |= {name: self.space.nearest(name, size) for name, size in pins.items() if name in self.spec.axes}
                if pins not in seen and all(self.space.allows(*each) for each in pins.items()):
                    seen.append(pins)
                    longest = max((name for name in pins if name in self.spec.axes), key=pins.__getitem__, default=None)
                    loose = {
                        name: value for name, value in pins.items() if name not in self.spec.axes or name == longest
                    }
                    yield self.quiet(pins) or (self.quiet(loose) if pins.get(longest or "", 0) <= 1100 else None)

    def regressions(self) -> Iterator[Recipe | None]:
        """The spec's named cases, exactly as they stand, wherever the limits admit them."""
        for named in self.spec.regressions.values():
            for pins in self._combinations(named) if self.on_accelerator or not named.accelerators_only else ():
                if pins.pop("dtype", self.space.dtype) == self.space.dtype:
                    pins |= {} if self.space.has_gradients or pins.get("grad") in (None, "no_grad") else {"grad": ()}
                    if all(self.space.allows(*each) for each in pins.items()):
                        yield self.quiet(pins, fit=False)

    def _combinations(self, named: Named) -> Iterator[Recipe]:
        words = {"none": None, self.spec.first: self.space.dtype}
        for values in itertools.product(*named.settings.values()):
            pins = dict(zip(named.settings, values))
            optional = (name for name in pins if self.space.operator.defaults.get(name, ...) is None)
            yield pins | {name: words.get(pins[name], pins[name]) for name in optional}

    def sequences(self) -> Iterator[Recipe | None]:
        """A call after one that differs in a single way, as a cache with an incomplete key would miss."""
        base = self.quiet({})
        if base is None:
            return
        changes: list[Recipe] = [{}]
        for knob in (*self._flags, *self.space.free_axes):
            others = [value for value in self.space.knobs.get(knob, ()) if value not in (base[knob], 0)]
            changes += [{knob: others[-1 if knob in self.space.free_axes and others[-1] < 8 else 0]}] if others else []
        for change in changes:
            yield self.quiet({"earlier": ({**change, "seed": self.rng.getrandbits(31)},)})
        for knob in (
            knob for knob in self.space.knobs if knob.startswith("layout:") and self.space.is_active(knob, base)
        ):
            for variant in self.space.knobs[knob][1:3]:
                yield self.quiet({knob: variant, "earlier": ({knob: "contiguous"},)})
        yield from self._reshapes()

    def _reshapes(self) -> Iterator[Recipe | None]:
        """Shapes that differ only by where a dimension of 1 stands."""
        axes = [axis for axis in self.space.free_axes if axis != "ndim" and self.space.allows(axis, 1)]
        for a, b in itertools.pairwise(axes):
            size = self.space.nearest(a, 6)
            if self.space.allows(b, size):
                yield self.quiet({a: 1, b: size, "earlier": ({a: size, b: 1},)}, tied=False)
        if "ndim" in self.space.knobs and self.space.allows("ndim", self.space.plain["ndim"] + 1):
            star = self.spec.operands[self.spec.first].shape.star or ""
            yield self.quiet({star: self.space.nearest(star, 1), "earlier": ({"ndim": self.space.plain["ndim"] + 1},)})

    def extremes(self) -> Iterator[Recipe | None]:
        for axis in self.space.free_axes:
            sizes = () if axis in self.space.limits.axes else self.spec.axes[axis].extreme
            yield from (self.quiet({axis: size}, tied=False) for size in sizes)
        for name in (name for name, values in self.spec.values.items() if values.suite == "extreme"):
            masks = [each for each in self.spec.values[name].draws if each in self._optional_operands]
            pins = {"values": name} | {each: self.space.knobs[each][-1] for each in masks}
            yield self.quiet(pins)
            yield from (self.quiet({flag: self.space.knobs[flag][-1]} | pins) for flag in self._flags[:3] if not masks)

    def specials(self) -> Iterator[Recipe | None]:
        """One NaN or infinity in each operand, in the body of a vector loop and in its tail."""
        for name, operand in self.space.operator.operands.items():
            if f"layout:{name}" in self.space.knobs and not (operand.control or operand.domain):
                for word, place in itertools.product(("nan", "inf", "-inf"), ("body", "tail")):
                    yield self.quiet({"special": (name, word, place)})
                for flag, values in self._switches.items():
                    others = (value for value in values if value != self.space.plain[flag])
                    yield from (self.quiet({"special": (name, "nan", "body"), flag: value}) for value in others)

    @property
    def _switches(self) -> dict[str, tuple[Any, ...]]:
        """The options that choose between code paths, rather than give a number."""
        options = self.spec.options.items()
        return {name: self.space.knobs[name] for name, each in options if each.type in ("bool", "string")}

    def invalid(self) -> Iterator[Recipe | None]:
        forward = {"grad": ()}
        for name, constraint in self.spec.constraints.items():
            pins = next(self._combinations(Named({knob: (value,) for knob, value in constraint.broken_by.items()})))
            if all(self.space.allows(*each) for each in pins.items()):
                yield self.quiet(pins | forward | {"invalid": ("constraint", name)})
        for name, option in self.spec.options.items():
            if option.choices and len(self.space.knobs[name]) > 1:
                yield self.quiet(forward | {"invalid": ("option", name, "no such choice")})
        for name, operand in list(self.spec.operands.items())[1:]:
            if name in self.space.operator.required and not (operand.control or operand.when):
                dimensions = range(-len(operand.shape.terms) - bool(operand.shape.star), 0)
                yield from (self.quiet(forward | {"invalid": ("size", name, each)}) for each in dimensions)

    def huge(self) -> Iterator[Recipe | None]:
        pins = {name: value for name, value in self.spec.huge.items() if name != "along"}
        pins = {
            name: self.space.nearest(name, value) if name in self.spec.axes else value for name, value in pins.items()
        }
        pins = {name: value for name, value in pins.items() if self.space.allows(name, value)} | {"offset": False}
        for name in self.space.operator.operands:
            if "sliced" in self.space.knobs.get(f"layout:{name}", ()) and self.space.is_present(name, self.space.plain):
                yield from (self.quiet(pins | {"huge": ("strided", 2**32, name, each)}, fit=False) for each in range(3))
        if "along" in self.spec.huge and not self._limits_size(self.spec.huge["along"]):
            yield self.quiet(pins | {"huge": ("repeated", 2**31)}, fit=False)
            yield self.quiet(pins | {"huge": ("repeated", 2**32), "grad": ()}, fit=False)

    def _limits_size(self, axis: str) -> bool:
        """Whether repeating along an axis might take a case outside the limits."""
        read = [*self.space.limits.axes, *(name for rule in self.space.limits.where for name in rule.reads)]
        return any(axis in self.spec.factors(name) for name in read if name in self.spec.axes)

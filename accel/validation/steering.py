"""Moving the cases that a kernel refuses, or raises at, to nearby ones that it takes.

A kernel that takes only whole tiles, and has not said so, refuses nearly every planned case. So a plain call that it
accepts is found, and each refused case is tried again with what that call needed.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accel.validation.outcome import DECLINING, Outcome
from refimpl.cases.constraints import USUAL_COST, cost, settle, tie
from refimpl.cases.plan import Planned
from refimpl.cases.space import RESTING, Recipe, Space

PURPOSE = "steered by refusals"

_USUAL_SIZES = (64, 16, 32, 128, 8, 256, 4, 2)  # that kernels are written for
_MOST_GUESSES = 300
_DEAREST = 50 * USUAL_COST


class Steering:
    """`cases` chooses each case from the outcomes so far, so each must be noted before the next is asked for."""

    def __init__(self, space: Space, thinnest: int) -> None:
        self.space, self.thinnest = space, thinnest
        self._accepted: list[Recipe] = []
        self._refused: list[Planned] = []
        self._verdicts: dict[str, bool] = {}  # whether the kernel took each recipe so far, whatever its seed

    def note(self, planned: Planned, outcome: Outcome | None) -> None:
        if outcome is None or outcome.status == "untested" or planned.recipe["invalid"] or planned.recipe["huge"]:
            return
        is_accepted = self._verdicts[_key(planned.recipe)] = outcome.symptom not in DECLINING
        if is_accepted:
            self._accepted.append(planned.recipe)
        elif planned.purpose != PURPOSE:
            self._refused.append(planned)

    def cases(self) -> Iterator[Planned]:
        if not self._refused:
            return
        suite = self._refused[0].suite
        guesses = itertools.takewhile(
            lambda _: self._anchor() is None, itertools.islice(self._guesses(), _MOST_GUESSES)
        )
        yield from (Planned(recipe, suite, PURPOSE) for recipe in guesses)
        if (anchor := self._anchor()) is None:
            return
        for knob in _odd(self.space, anchor):  # leave in it only what the kernel needs
            if plainer := self._settled(anchor | {knob: self.space.plain[knob]}, {knob: self.space.plain[knob]}):
                yield from [Planned(plainer, suite, PURPOSE)] if _key(plainer) not in self._verdicts else []
                anchor = plainer if self._verdicts.get(_key(plainer)) else anchor
        waiting = [(each, max(_DEAREST, cost(self.space, each.recipe))) for each in self._refused]
        for move in (self._on_anchor, self._to_tiles, self._to_equal_axes, self._to_multiples, self._to_accepted):
            still_refused = []
            for planned, dearest in waiting:
                recipe = self._affordable(move(planned.recipe, anchor), anchor, dearest) or planned.recipe
                if _key(recipe) not in self._verdicts and cost(self.space, recipe) <= dearest:
                    yield Planned(recipe, planned.suite, PURPOSE)
                if not self._verdicts.get(_key(recipe)):
                    still_refused.append((replace(planned, recipe=recipe), dearest))
            waiting = still_refused

    def _affordable(self, draft: Recipe, anchor: Recipe, dearest: int) -> Recipe | None:
        """If the case has grown too dear, the axes that neither it nor the kernel cares about are cut."""
        recipe = self._settled(draft, {})
        if recipe is None or cost(self.space, recipe) <= dearest:
            return recipe
        return settle(
            self.space, recipe, {knob: recipe[knob] for each in (recipe, anchor) for knob in _odd(self.space, each)}
        )

    def _settled(self, draft: Recipe, pins: Recipe) -> Recipe | None:
        sizes = {axis: self.space.nearest(axis, draft[axis]) for axis in self.space.free_axes}
        return settle(self.space, draft | sizes, pins, fit=False)

    def _anchor(self) -> Recipe | None:
        """The plainest accepted call with several elements along each axis."""
        broad = (each for each in self._accepted if self.space.thin_axes(each) <= self.thinnest)
        found = min(broad, key=lambda each: (len(_odd(self.space, each)), cost(self.space, each)), default=None)
        return found and found | {knob: rest for knob, rest in RESTING.items() if knob not in ("seed", "offset")}

    def _guesses(self) -> Iterator[Recipe]:
        """Powers of two along every axis that has tiles; then with one option or one axis changed as well."""
        space = self.space
        tiled = [
            axis
            for axis in space.free_axes
            if any(space.spec.axes[a].tiles >= _USUAL_SIZES[0] for a in (axis, *space.partners(axis)))
        ]
        others = {a: 1 << (space.plain[a] - 1).bit_length() for a in space.free_axes if a not in ("ndim", *tiled)}
        background = space.plain | {"grad": (), "offset": False, "seed": self._refused[0].recipe["seed"]}
        changes: list[Recipe] = [{}, others]
        flags = [name for name in ("ndim", *space.operator.defaults) if name in space.knobs]
        changes += [{name: x} for name in flags for x in space.knobs[name][:6] if x != background[name]]
        changes += [{axis: size} for size in _USUAL_SIZES for axis in tiled]
        seen = set(self._verdicts)
        trials = itertools.chain(
            itertools.product(_USUAL_SIZES, changes[:2]), itertools.product(_USUAL_SIZES, changes[2:])
        )
        for size, change in trials:
            draft = tie(space, background | dict.fromkeys(tiled, size), change)
            recipe = self._settled(draft, {name: change[name] for name in change if name not in space.free_axes})
            if recipe and _key(recipe) not in seen and cost(space, recipe) <= _DEAREST:
                seen.add(_key(recipe))
                yield recipe

    def _on_anchor(self, recipe: Recipe, anchor: Recipe) -> Recipe:
        """What the case is about stays, and its background becomes the anchor."""
        return anchor | {knob: recipe[knob] for knob in (*_odd(self.space, recipe), "seed")}

    def _to_tiles(self, recipe: Recipe, anchor: Recipe) -> Recipe:
        """Each size is rounded up to a multiple of what all the accepted ones share."""
        return _rounded_up(recipe, {axis: math.gcd(*self._values(axis)) for axis in self.space.free_axes})

    def _to_equal_axes(self, recipe: Recipe, anchor: Recipe) -> Recipe:
        """An axis that differs from the anchor takes along those that usually equal it."""
        moved = sorted((axis for axis in self.space.free_axes if recipe[axis] != anchor[axis]), key=recipe.__getitem__)
        return recipe | {other: recipe[axis] for axis in moved for other in (axis, *self.space.partners(axis))}

    def _to_multiples(self, recipe: Recipe, anchor: Recipe) -> Recipe:
        """The anchor's own sizes may be the tiles, as when a product of axes must be a multiple of one."""
        return _rounded_up(
            recipe, {axis: anchor[axis] for axis in _odd(self.space, anchor) if axis in self.space.free_axes}
        )

    def _to_accepted(self, recipe: Recipe, anchor: Recipe) -> Recipe:
        moved = dict(recipe)
        for knob in (*self.space.knobs, "offset"):
            if recipe[knob] not in (taken := self._values(knob)):
                is_size = knob in self.space.free_axes
                moved[knob] = (
                    min(taken, key=lambda size: (size < 2, abs(size - recipe[knob]))) if is_size else anchor[knob]
                )
        return moved

    def _values(self, knob: str) -> list[Any]:
        return list(dict.fromkeys(each[knob] for each in self._accepted))


def _rounded_up(recipe: Recipe, tiles: dict[str, int]) -> Recipe:
    return recipe | {axis: -(-recipe[axis] // n) * n for axis, n in tiles.items() if n and axis != "ndim"}


def _odd(space: Space, recipe: Recipe) -> list[str]:
    """The knobs that are not as in the plain call."""
    return [knob for knob, value in space.plain.items() if knob != "seed" and recipe[knob] != value]


def _key(recipe: Recipe) -> str:
    return repr(sorted(each for each in recipe.items() if each[0] != "seed"))

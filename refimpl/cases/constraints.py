"""Turning any set of knobs into a valid recipe of bounded cost, by changing as little as it can.

Valid cases are constructed rather than filtered, so a narrow `where` costs no coverage.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from refimpl.cases.space import NO_GRAD, Recipe, Space
from refimpl.core.calls import work
from refimpl.core.predicates import Condition, constraints

USUAL_COST = 40_000  # the oracle takes about ten milliseconds for this much
_HIGH_COST = 400_000
_MOST_REPAIRS = 12
_MOST_PAIRS = 400


def settle(space: Space, draft: Mapping[str, Any], pins: Mapping[str, Any], *, fit: bool = True) -> Recipe | None:
    """The draft with the pinned knobs as given and the others adjusted to suit, or None if that cannot be done."""
    products = {name: size for name, size in pins.items() if name in space.spec.axes and name not in space.free_axes}
    recipe = {**draft, **{name: value for name, value in pins.items() if name not in products}}
    conditions = [*_conditions(space, recipe), *(_equals(name, size) for name, size in products.items())]
    repaired = _repair(space, recipe, conditions, pins.keys())
    if repaired is None:
        return None
    for cap, floor in ((USUAL_COST, 2), (_HIGH_COST, 1)) if fit else ():
        repaired = _fit(space, repaired, conditions, pins.keys(), cap, floor)
    if adjust := space.operator.function("settle"):
        adjust(space, repaired, pins.keys())
    return repaired if _broken(space, repaired, conditions) == [] else None


def is_valid(space: Space, recipe: Recipe) -> bool:
    sizes_fit = all(space.allows(axis, recipe[axis]) for axis in space.free_axes)
    return sizes_fit and not _broken(space, recipe, _conditions(space, recipe))


def cost(space: Space, recipe: Mapping[str, Any]) -> int:
    """Roughly what the oracle spends on a recipe's case."""
    sizes = space.spec.with_products(recipe)
    elements = sum(term.size(sizes) for term in space.spec.elements)
    for name, operand in space.spec.operands.items():
        if name in space.operator.required and not operand.control:
            axes = [operand.shape.star, operand.count, *(axis for term in operand.shape.terms for axis in term.axes)]
            elements += math.prod(max(sizes.get(axis, 1), 1) for axis in axes if axis)
    # Beside a matrix of scores, each of which takes dozens of operations, an operand's element is cheap.
    return work(space.spec, sizes) + (elements // 4 if space.spec.work else elements)


def _conditions(space: Space, recipe: Mapping[str, Any]) -> list[Condition]:
    broken_on_purpose = recipe["invalid"][1] if recipe["invalid"] else None
    standing = [each for each in _standing(space) if each.name != broken_on_purpose]
    return standing + _one_tensor(space, recipe["same"])


@functools.lru_cache(maxsize=64)
def _standing(space: Space) -> tuple[Condition, ...]:
    spec, found = space.spec, [*constraints(space.operator), *space.limits.where]
    for name, sizes in space.limits.axes.items():
        if name not in space.free_axes:
            found.append(Condition(name, (name,), functools.partial(_is_among, name, sizes)))
    found += [Condition(str(each), each.axes, each.is_valid) for each in spec.sums]
    if (shape := spec.starred).star:  # the axes that a low rank leaves out must be 1
        outer = [(shape.star,), *(term.axes for term in shape.terms)]
        for needed, axes in zip(range(len(outer), 0, -1), outer):
            for axis in (factor for each in axes for factor in spec.factors(each)):
                found.append(Condition("rank", (axis, "ndim"), functools.partial(_has_room, axis, needed)))
    return tuple(found)


def _is_among(name: str, sizes: Collection[int], facts: Mapping[str, Any]) -> bool:
    return facts[name] in sizes


def _has_room(axis: str, ndim: int, facts: Mapping[str, Any]) -> bool:
    return bool(facts["ndim"] >= ndim or facts[axis] == 1)


def _equals(name: str, size: int) -> Condition:
    return Condition(name, (name,), functools.partial(_is_among, name, (size,)))


def _one_tensor(space: Space, names: tuple[str, ...]) -> list[Condition]:
    """Operands that are one tensor have one shape."""
    pairs = {
        (first, term)
        for name in names[1:]
        for first, term in zip(space.spec.operands[names[0]].shape.terms, space.spec.operands[name].shape.terms)
        if first != term
    }
    return [
        Condition("same", (*b.axes, *a.axes), lambda facts, a=a, b=b: a.size(facts) == b.size(facts))  # type: ignore[misc]
        for a, b in sorted(pairs, key=str)
    ]


def _broken(space: Space, recipe: Recipe, conditions: list[Condition]) -> list[Condition]:
    facts = space.facts(recipe)
    return [each for each in conditions if not each.holds(facts)]


def _repair(space: Space, recipe: Recipe, conditions: list[Condition], pinned: Collection[str]) -> Recipe | None:
    """Mend one broken condition at a time, by the change that breaks the fewest others."""
    seen = []
    for _ in range(_MOST_REPAIRS):
        broken = _broken(space, recipe, conditions)
        if not broken:
            return recipe
        seen.append(recipe)
        best = None
        for change in _changes(space, recipe, broken[0], pinned):
            changed = recipe | change
            if changed not in seen and broken[0].holds(space.facts(changed)):
                left = len(_broken(space, changed, conditions))
                best = best if best and best[0] <= left else (left, changed)
                if left < len(broken):
                    break
        if best is None:
            return None
        recipe = best[1]
    return None


def _changes(space: Space, recipe: Recipe, rule: Condition, pinned: Collection[str]) -> Iterator[Recipe]:
    """Changes to the knobs that a condition reads: single ones first, then pairs, and sizes of 0 last."""
    spec = space.spec
    read = [spec.options[name].axis or name if name in spec.options else name for name in rule.reads]
    knobs = [knob for name in read for knob in (spec.factors(name) if name in spec.axes else (name,))]
    free = [knob for knob in dict.fromkeys(knobs) if knob in space.knobs and knob not in pinned]
    options = {knob: _alternatives(space, recipe, knob, read) for knob in free}
    yield from ({knob: value} for knob in free for value in options[knob])
    pairs = ({a: x, b: y} for a, b in itertools.combinations(free, 2) for x in options[a][:20] for y in options[b][:20])
    yield from itertools.islice(pairs, _MOST_PAIRS)
    axes = [knob for knob in free if knob in spec.axes]
    for size in dict.fromkeys(size for axis in axes for size in options[axis]):
        yield {axis: size for axis in axes if space.allows(axis, size)}
    yield from ({axis: 0} for axis in axes if space.allows(axis, 0) and 0 in space.knobs[axis])


def _alternatives(space: Space, recipe: Recipe, knob: str, read: list[str]) -> list[Any]:
    if knob not in space.spec.axes:
        return [value for value in space.knobs[knob] if value != recipe[knob] and value != NO_GRAD]
    facts, sizes = space.facts(recipe), []
    for name in (name for name in read if name in space.spec.axes):
        rest = math.prod(facts[each] for each in space.spec.factors(name) if each != knob)
        if knob in space.spec.factors(name) and name != knob and rest:  # make the product come out right
            wanted = [space.nearest(name, facts[name]), *space.edges(name)]
            sizes += [size // rest for size in wanted if size % rest == 0]
        elif name != "ndim" and knob != "ndim":
            sizes.append(facts[name])
    sizes += sorted(space.edges(knob), key=lambda size: abs(math.log((size + 1) / (recipe[knob] + 1))))
    usable = (
        size for size in sizes if size != recipe[knob] and (size or 0 in space.knobs[knob]) and space.allows(knob, size)
    )
    return [size for size in dict.fromkeys(usable) if size or any(facts.get(name) == 0 for name in read)]


def _fit(
    space: Space, recipe: Recipe, conditions: list[Condition], pinned: Collection[str], cap: int, floor: int
) -> Recipe:
    """Cut the largest free axis, again and again, until the cost is under the cap or nothing more can go."""
    while (before := cost(space, recipe)) > cap:
        free = sorted((a for a in space.free_axes if a not in pinned and a != "ndim"), key=lambda a: -recipe[a])
        for axis in free:
            smaller = sorted({size for size in space.knobs[axis] if floor <= size < recipe[axis]}, reverse=True)
            equals = [
                other for other in free if recipe[other] == recipe[axis] and other in (axis, *space.partners(axis))
            ]
            cuts = (
                recipe | dict.fromkeys(group, size)
                for size in smaller
                for group in (equals, [axis])
                if all(space.allows(each, size) for each in group)
            )
            cut = next((c for c in cuts if cost(space, c) < before and not _broken(space, c, conditions)), None)
            if cut:
                recipe = cut
                break
        else:
            break
    return recipe


def tie(
    space: Space, recipe: Mapping[str, Any], pins: Mapping[str, Any], axes: Collection[str] | None = None
) -> Recipe:
    """The recipe, with each axis that usually equals another made equal to it, where the pins leave that open."""
    tied = {**recipe, **pins}
    for name in space.free_axes if axes is None else axes:
        if other := space.spec.axes[name].usually:
            follower, leader = (other, name) if name in pins else (name, other)
            if follower not in pins and space.allows(follower, tied[leader]):
                tied[follower] = tied[leader]
    return {name: tied[name] for name in recipe}

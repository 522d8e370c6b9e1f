"""Meetings that chance seldom brings about: options over several tiles and at the longest lengths, and each value aim
in each kind of partial tile."""

import itertools
from collections.abc import Iterator

from refimpl.cases.constraints import cost
from refimpl.cases.planner import Planner
from refimpl.cases.space import Recipe

_SEVERAL_TILES = 150  # more than one tile of any usual size, and a multiple of none
_SIGNED_16_BITS, _PAST_16_BITS = 32_768, 66_001  # a GPU's grid also ends at 65,535 along two of its axes
_ONE_TILE = 16  # with less along another axis, a call often takes a simpler kernel
_HEAD_SIZE = 64  # for an axis that is never long
_HALF_TILES = (1, 8, 16, 32, 64)  # an odd multiple of one fills whole tiles of that size, and half of a larger one
_DEAREST = 3_000_000


def corners(p: Planner) -> Iterator[Recipe | None]:
    space, changes, gradients = p.space, _changes(p, p.flags), {"grad": p.space.knobs["grad"][-1]}
    tiled = [axis for axis in space.free_axes if space.spec.axes[axis].tiles]
    longest = [{axis: space.nearest(axis, _PAST_16_BITS)} for axis in tiled if max(space.edges(axis)) > _SIGNED_16_BITS]
    one_tile = {axis: space.nearest(axis, _ONE_TILE) for axis in tiled}
    several = {each: space.nearest(each, _HEAD_SIZE) for axis in tiled for each in (axis, *space.partners(axis))}
    several |= {axis: space.nearest(axis, _SEVERAL_TILES) for axis in _lengths(p)}
    for group in (
        [several | a | b | gradients for a, b in itertools.combinations([{}, *changes], 2)],
        [one_tile | each | {"grad": ()} for each in longest],
        [each | change | gradients for each in longest for change in ({}, *changes)],
    ):
        for pins in p.rng.sample(group, len(group)):
            if (recipe := p.quiet(pins, tied=False)) and cost(space, recipe) <= _DEAREST:
                yield recipe


def partial_tiles(p: Planner) -> Iterator[Recipe | None]:
    """With every gradient, and with each optional tensor and one other option in turn."""
    space, rng, lengths = p.space, p.rng, _lengths(p)
    others = _changes(
        p, [name for name in p.flags if name not in (*p.optional_operands, *space.operator.random_options)]
    )
    meetings = [
        (half, {"values": values, "grad": space.knobs["grad"][-1]} | change)
        for half, values in itertools.product(_HALF_TILES if lengths else (), space.knobs["values"])
        for change in (*_changes(p, p.optional_operands), rng.choice([{}, *others]))
    ]
    for half, pins in rng.sample(meetings, len(meetings)):
        sizes = {axis: half * (rng.choice((1, 1, 3)) if half > 1 else rng.randrange(9, 70, 2)) for axis in lengths}
        yield p.quiet(pins | {axis: space.nearest(axis, size) for axis, size in sizes.items()}, tied=False)


def _lengths(p: Planner) -> list[str]:
    return [axis for axis in p.space.free_axes if p.spec.axes[axis].tiles > _SEVERAL_TILES]


def _changes(p: Planner, names: list[str]) -> list[Recipe]:
    """Each of these knobs at its first value that is not the plain one."""
    turned = ((name, [x for x in p.space.knobs[name] if x != p.space.plain[name]]) for name in names)
    return [{name: values[0]} for name, values in turned if values]

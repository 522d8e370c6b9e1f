"""Options at sizes that random crossing seldom gives them: in pairs over several tiles, and at the longest lengths."""

import itertools
from collections.abc import Iterator

from refimpl.cases.constraints import cost
from refimpl.cases.planner import Planner
from refimpl.cases.space import Recipe

_SEVERAL_TILES = 150  # more than one tile of any usual size, and a multiple of none
_SIGNED_16_BITS, _PAST_16_BITS = 32_768, 66_001  # a GPU's grid also ends at 65,535 along two of its axes
_ONE_TILE = 16  # with less along another axis, a call often takes a simpler kernel
_HEAD_SIZE = 64  # for an axis that is never long
_DEAREST = 3_000_000


def corners(p: Planner) -> Iterator[Recipe | None]:
    space = p.space
    changes = [
        {name: next(each for each in values if each != space.plain[name])}
        for name in p.flags
        if len(set(values := space.knobs[name])) > 1
    ]
    tiled = [axis for axis in space.free_axes if space.spec.axes[axis].tiles]
    longest = [{axis: space.nearest(axis, _PAST_16_BITS)} for axis in tiled if max(space.edges(axis)) > _SIGNED_16_BITS]
    several = {
        axis: space.nearest(axis, _SEVERAL_TILES) for axis in tiled if space.spec.axes[axis].tiles > _SEVERAL_TILES
    }
    one_tile, gradients = {axis: space.nearest(axis, _ONE_TILE) for axis in tiled}, {"grad": space.knobs["grad"][-1]}
    heads = {axis: space.nearest(axis, _HEAD_SIZE) for axis in tiled if axis not in several}
    heads |= {each: space.nearest(each, size) for axis, size in heads.items() for each in space.partners(axis)}
    for group in (
        [heads | several | a | b | gradients for a, b in itertools.combinations([{}, *changes], 2)],
        [one_tile | each | {"grad": ()} for each in longest],
        [each | change | gradients for each in longest for change in ({}, *changes)],
    ):
        for pins in p.rng.sample(group, len(group)):
            if (recipe := p.quiet(pins, tied=False)) and cost(space, recipe) <= _DEAREST:
                yield recipe

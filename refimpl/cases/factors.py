"""A case's features as factors, each with a few levels: classes of size, an option's values, kinds of layout."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from refimpl.cases.planner import Planner
from refimpl.cases.space import LAZY, NO_GRAD, TIED, Space
from refimpl.core.dtypes import COMPLEX
from refimpl.core.layouts import needs

Level = tuple[str, Hashable]  # a knob, and the name of a class of its values

_OWN, _MOST_OWN = (2, 3, 4, 8), 12  # these sizes of an axis without tiles, and all of a short list, have a level each
_LARGE, _LONG = 100, 1600
# How often a level is drawn beside the others of its factor. These follow what callers do, and where faults have been.
_WEIGHTS: dict[Hashable, float] = {
    "one": 1.3,
    "a few": 1.3,
    "long": 0.4,
    "many": 0.5,
    "under a tile": 0.7,
    "whole tiles": 1.6,
    "large under a tile": 0.5,
    "large whole tiles": 1.3,
    "row_strided": 1.5,
    "permuted": 1.5,
    "transposed": 1.5,
    "no gradient": 3.0,
}
# How often each kind of factor stays as in the plain case. A fast path needs most of them there.
_AXIS, _RANK, _SWITCH, _OPTION, _LAYOUT, _VALUES, _GRADIENTS, _RARE = 0.15, 0.65, 0.6, 0.7, 0.85, 0.45, 0.35, 0.92


@dataclass(frozen=True)
class Factor:
    knob: str
    members: dict[Level, list[Any]]  # the values that stand for each level
    name_of: Callable[[Any], Hashable]
    resting: float  # how often it keeps its plain value

    def level_of(self, value: Any) -> Level:
        return self.knob, self.name_of(value)

    def weight(self, level: Level) -> float:
        return _WEIGHTS.get(level[1], 1.0)


def grouped(knob: str, values: Iterable[Any], name_of: Callable[[Any], Hashable], resting: float) -> Factor:
    members: dict[Level, list[Any]] = {}
    for value in values:
        members.setdefault((knob, name_of(value)), []).append(value)
    return Factor(knob, members, name_of, resting)


def factors_of(planner: Planner) -> list[Factor]:
    """Those that the limits leave more than one level. An empty axis is none, since it leaves nothing to cross."""
    space, found = planner.space, []
    knobs = space.knobs | {TIED: (None, *space.tie_pairs)}
    knobs |= {LAZY: (None, *space.lazy_operands)} if space.dtype in COMPLEX else {}
    for knob, listed in knobs.items():
        is_axis = knob in space.free_axes
        values: Sequence[Any] = _sizes(space, knob) if is_axis else tuple(dict.fromkeys(listed))
        values = [size for size in values if size or knob == "ndim"] if is_axis else values
        usable = [each for each in values if planner.quiet({knob: each}, tied=False, fit=False)]
        name_of = _size_names(space, knob) if is_axis else _value_names(space, knob)
        found.append(grouped(knob, usable, name_of, _resting(space, knob)))
    return [each for each in found if len(each.members) > 1]


def _sizes(space: Space, name: str) -> Sequence[int]:
    """Those that the constructed cases have, and more around each power of two up to the longest."""
    axis, edges = space.spec.axes[name], space.edges(name)
    if isinstance(space.listed.get(name), tuple) or not (axis.tiles or axis.long):
        return edges
    tiles = [8 << i for i in range(14) if 8 << i <= max(edges)]
    near = (size for t in tiles for size in (t - 1, t, t + 1, t + t // 2, t + t // 4 + 2, 2 * t + t // 2))
    return sorted({*edges, *(space.nearest(name, size) for size in (4, 5, 6, *near) if size <= max(edges))})


def size_class(size: int) -> str:
    """
    >>> [size_class(size) for size in (3, 63, 64, 129, 192, 4096)]
    ['a few', 'under a tile', 'whole tiles', 'large over a tile', 'large half tiles', 'long']
    """
    if size < 7 or size > _LONG:
        return "long" if size > _LONG else "a few" if size > 1 else "one" if size else "empty"
    residues = {7: "under a tile", 1: "over a tile", 0: "half tiles" if size & (size - 1) else "whole tiles"}
    return "large " * (size >= _LARGE) + residues.get(size % 8, "ragged")


def _count_class(size: int) -> Hashable:
    if size < 2 or size > _LONG:
        return size_class(size)
    return size if size in _OWN else "several" if size < _LARGE else "many"


def _size_names(space: Space, name: str) -> Callable[[int], Hashable]:
    listed = space.listed.get(name)
    if name == "ndim" or (isinstance(listed, tuple) and len(listed) <= _MOST_OWN):
        return lambda size: size
    axis, lengths = space.spec.axes[name], {each for term in space.spec.work for each in term.axes}
    if axis.usually and lengths and name not in lengths:  # its classes are crossed where it equals the other
        return lambda size: "many" if size >= _LARGE else "several" if size > 6 else size_class(size)
    return size_class if axis.tiles else _count_class


def _value_names(space: Space, knob: str) -> Callable[[Any], Hashable]:
    if knob.startswith("layout:"):
        return lambda variant: min(needs(variant), key=lambda kind: (kind == "row_strided", kind))
    if knob != "grad":
        return lambda value: value
    own = {NO_GRAD, space.plain["grad"], space.knobs["grad"][-1]}
    return lambda names: "no gradient" if not names else names if names in own or len(names) == 1 else "several"


def _resting(space: Space, knob: str) -> float:
    if knob in space.free_axes:
        return _RANK if knob == "ndim" else _AXIS
    if knob in space.operator.random_options:  # each such case takes several calls, and few fast paths take any
        return _RARE
    if knob in space.spec.options or knob in space.spec.operands:
        return _SWITCH if len(space.knobs[knob]) == 2 or knob in space.spec.operands else _OPTION
    if knob.startswith("layout:"):
        return _LAYOUT
    return {"values": _VALUES, "grad": _GRADIENTS, "same": _RARE, TIED: _RARE, LAZY: _RARE}.get(knob, _VALUES)

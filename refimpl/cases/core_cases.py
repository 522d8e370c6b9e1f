"""The constructed cases of the `core` suite, but for those of the options."""

import itertools
from collections.abc import Iterator

from refimpl.cases.constraints import settle
from refimpl.cases.planner import Planner
from refimpl.cases.space import LAZY, TIED, Recipe
from refimpl.core.dtypes import COMPLEX


def plain(p: Planner) -> Iterator[Recipe | None]:
    yield p.quiet({"grad": ()})
    yield p.quiet({})
    yield settle(p.space, p.space.simplest | {"offset": True, "seed": p.rng.getrandbits(31)}, {})


def sizes(p: Planner) -> Iterator[Recipe | None]:
    """0, 1, both sides of every tile, long lengths, and whatever the limits list."""
    for axis in dict.fromkeys([*p.space.free_axes, *p.space.listed]):
        for size in p.space.edges(axis):
            yield p.quiet({axis: size}, tied=axis not in _lengths(p) or (size <= 130 and size % 2 == 0))
            if size <= 1:
                yield p.busy({axis: size})
    for name, each in p.spec.axes.items():
        if each.product and each.tiles:  # a kernel that flattens its input has tiles along the product
            *outer, inner = p.spec.factors(name)
            ones = {axis: p.space.nearest(axis, 1) for axis in outer}
            yield from (p.quiet(ones | {inner: n}) for n in p.space.edges(name) if p.space.allows(inner, n))
    for pattern in p.space.knobs["members"][1:]:
        count = p.spec.operands[p.spec.first].count or ""
        yield p.quiet({"members": pattern, count: p.space.nearest(count, 3), "steps": p.space.knobs["steps"][-1]})
        if pattern == "empty inside":  # a launch takes a fixed number of tensors, and an empty one may be its last
            yield p.quiet({"members": pattern, count: p.space.edges(count)[-1]})


def _lengths(p: Planner) -> set[str]:
    """The axes whose product is the work, so that tying two long ones would be dear."""
    return {axis for term in p.spec.work for axis in term.axes}


def layouts(p: Planner) -> Iterator[Recipe | None]:
    """Each operand alone in each layout; all together, also with an axis of 1; broadcast shapes; shared tensors."""
    knobs = {knob: values for knob, values in p.space.knobs.items() if knob.startswith(("layout:", "shape:"))}
    roomy = {"ndim": p.space.nearest("ndim", 4)} if "ndim" in p.space.knobs else {}
    seed = p.one_seed()
    for knob, values in knobs.items():
        for value in values[1:]:
            yield p.quiet({knob: value} | roomy | seed) or p.quiet({knob: value} | seed)
    always = [knob for knob in knobs if p.space.is_active(knob, p.space.plain) and knob.startswith("layout:")]
    for variant in knobs.get(f"layout:{p.spec.first}", ())[1:]:
        yield p.quiet({knob: variant for knob in always if variant in knobs[knob]} | seed)
    for axis in (axis for axis in p.space.free_axes if axis != "ndim" and p.space.allows(axis, 1)):
        for variant in ("sliced:step", "transposed"):  # a single row or query often has a path of its own
            if strided := {knob: variant for knob in always if variant in knobs[knob]}:
                yield p.quiet(strided | {axis: 1} | seed, tied=False)
    for group in p.space.knobs["same"][1:]:
        yield from (
            p.quiet({"same": group, "grad": grad})
            for grad in dict.fromkeys([*p.space.knobs["grad"][:2], p.space.plain["grad"]])
        )
        for name in p.optional_operands:
            yield from (p.quiet({"same": group, name: dtype, "grad": "no_grad"}) for dtype in p.space.knobs[name][1:])


def gradients(p: Planner) -> Iterator[Recipe | None]:
    seed = p.one_seed()
    for subset in dict.fromkeys(p.space.knobs["grad"]):
        optional = [name for name in subset if name in p.optional_operands]
        floats = {name: next(d for d in p.space.knobs[name] if d not in (None, "bool")) for name in optional}
        yield p.quiet({"grad": subset} | floats | seed)


def values(p: Planner) -> Iterator[Recipe | None]:
    """Each kind of values, with each option off and on."""
    settings = {name: p.space.knobs[name][:2] for name in p.flags} | p.switches
    flips = [{name: value} for name, values in settings.items() for value in values if value != p.space.plain[name]]
    for name in p.space.knobs["values"]:
        yield p.quiet({"values": name})
        yield p.busy({"values": name})
        yield from (
            p.quiet({"values": name, **flip}) for flip in flips if len(flips) <= 4 or p.rng.random() < 3 / len(flips)
        )


def exact_values(p: Planner) -> Iterator[Recipe | None]:
    """Ties between operands, −0.0 for an option that takes 0, and lazily conjugated operands."""
    for pair in p.space.tie_pairs:
        present = {
            name: p.space.knobs[name][1] for name in pair if name in p.optional_operands and p.space.knobs[name][1:]
        }
        yield from (p.quiet({TIED: pair, "grad": grad} | present) for grad in ((), p.space.knobs["grad"][-1]))
    yield from (p.quiet({name: -0.0}) for name in p.numbers if 0 in p.space.knobs[name])
    yield from (p.quiet({LAZY: name}) for name in p.space.lazy_operands if p.space.dtype in COMPLEX)


def aimed(p: Planner) -> Iterator[Recipe | None]:
    """The spec's aims. Sizes move to the nearest that the limits allow; other settings stay or drop the case."""
    seen = []
    for named in p.spec.aims.values():
        for pins in p.combinations(named):
            pins |= {name: p.space.nearest(name, size) for name, size in pins.items() if name in p.spec.axes}
            if pins not in seen and all(p.space.allows(*each) for each in pins.items()):
                seen.append(pins)
                longest = max((name for name in pins if name in p.spec.axes), key=pins.__getitem__, default=None)
                loose = {name: value for name, value in pins.items() if name not in p.spec.axes or name == longest}
                yield p.quiet(pins) or (p.quiet(loose) if pins.get(longest or "", 0) <= 1100 else None)


def regressions(p: Planner) -> Iterator[Recipe | None]:
    """The spec's named cases, exactly as they stand, wherever the limits admit them."""
    for named in p.spec.regressions.values():
        for pins in p.combinations(named) if p.on_accelerator or not named.accelerators_only else ():
            if pins.pop("dtype", p.space.dtype) == p.space.dtype:
                pins |= {} if p.space.has_gradients or pins.get("grad") in (None, "no_grad") else {"grad": ()}
                if all(p.space.allows(*each) for each in pins.items()):
                    yield p.quiet(pins, fit=False)


def sequences(p: Planner) -> Iterator[Recipe | None]:
    """A call after one that differs in a single way, as a cache with an incomplete key would miss."""
    base = p.quiet(seed := p.one_seed())
    if base is None:
        return
    changes: list[Recipe] = [{}]
    for knob in (*p.flags, *p.space.free_axes):
        others = [value for value in p.space.knobs.get(knob, ()) if value not in (base[knob], 0)]
        changes += [{knob: others[-1 if knob in p.space.free_axes and others[-1] < 8 else 0]}] if others else []
    for change in changes:
        yield p.quiet({"earlier": ({**change, "seed": p.rng.getrandbits(31)},)} | seed)
    for knob in (knob for knob in p.space.knobs if knob.startswith("layout:") and p.space.is_active(knob, base)):
        for variant in p.space.knobs[knob][1:3]:
            yield p.quiet({knob: variant, "earlier": ({knob: "contiguous"},)} | seed)
    yield from _reshapes(p)
    yield from _after_larger(p)


def _after_larger(p: Planner) -> Iterator[Recipe | None]:
    """A workspace that is kept then holds the earlier call's numbers. Whole-number options may be what sizes it."""
    whole = [name for name, option in p.spec.options.items() if option.type == "int" and name in p.flags]
    for pins in ({}, *({name: value} for name in whole for value in p.space.knobs[name][1:3])):
        for axis in (axis for axis in p.space.free_axes if axis != "ndim"):
            if (larger := p.space.nearest(axis, p.space.plain[axis] + 1)) > p.space.plain[axis]:
                yield p.quiet(pins | {"earlier": ({axis: larger},)})


def _reshapes(p: Planner) -> Iterator[Recipe | None]:
    """Shapes that differ only by where a dimension of 1 stands."""
    axes = [axis for axis in p.space.free_axes if axis != "ndim" and p.space.allows(axis, 1)]
    for a, b in itertools.pairwise(axes):
        size = p.space.nearest(a, 6)
        if p.space.allows(b, size):
            yield p.quiet({a: 1, b: size, "earlier": ({a: size, b: 1},)}, tied=False)
    if "ndim" in p.space.knobs and p.space.allows("ndim", p.space.plain["ndim"] + 1):
        star = p.spec.starred.star or ""
        yield p.quiet({star: p.space.nearest(star, 1), "earlier": ({"ndim": p.space.plain["ndim"] + 1},)})

"""From a recipe to a case. The same recipe always gives the same case."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.cases.constraints import USUAL_COST, cost, is_valid, settle
from refimpl.cases.derived import enlarged, invalidated
from refimpl.cases.distributions import DISTRIBUTIONS, Dims, Draft
from refimpl.cases.space import BROADCAST_FORMS, LAZY, NO_GRAD, TIED, Recipe, Space
from refimpl.core.arrays import map_slots, owner, slots
from refimpl.core.calls import output_shape, upstream_shapes
from refimpl.core.case import Case
from refimpl.core.dtypes import COMPLEX, FLOAT8, FLOATING, FORMATS, Array, format_of, name_of, round_to
from refimpl.core.layouts import View, dense_strides, make_view
from refimpl.core.operators import UPSTREAM
from refimpl.core.results import result_dtype
from refimpl.core.spec import Draw, Values


def build(space: Space, recipe: Recipe) -> Case | None:
    """The recipe's case. None only if it was meant to be invalid or huge, and cannot be made so."""
    draft = _draft(space, recipe)
    _fill(space, draft)
    values = map_slots(draft.values, lambda slot, array: _stored(array, draft.dtypes[owner(slot)]))
    views = {slot: _view(draft.recipe, slot, array) for slot, array in slots(values)}
    values = map_slots(values, lambda slot, array: _repeated(array, views[slot]))
    for name in recipe["same"][1:]:
        values[name], views[name] = values[recipe["same"][0]], views[recipe["same"][0]]
    arrays = dict(slots(values))
    case = Case(
        space.operator.name,
        values | _options(space, draft),
        {slot: view for slot, view in views.items() if view != View(dense_strides(arrays[slot].shape))},
        recipe["same"],
        _requiring_grad(space, draft),
        recipe["grad"] == NO_GRAD,
        recipe["seed"],
        recipe["offset"],
        earlier=tuple(filter(None, (_earlier_call(space, recipe, change) for change in recipe["earlier"]))),
    )
    if UPSTREAM in values and not (space.operator.is_backward or case.requires_grad):
        case = replace(case, values={name: value for name, value in case.values.items() if name != UPSTREAM})
        case = replace(case, views={slot: view for slot, view in case.views.items() if owner(slot) != UPSTREAM})
    if _can_be_lazy(space, case, recipe[LAZY]):
        case = replace(case, lazy=recipe[LAZY])
    if recipe["invalid"]:
        return invalidated(case, *recipe["invalid"])
    return enlarged(case, *recipe["huge"]) if recipe["huge"] else case


def _can_be_lazy(space: Space, case: Case, name: str | None) -> bool:
    dtype = name_of(getattr(case.values.get(name or ""), "dtype", None))
    return dtype in (COMPLEX if space.dtype in COMPLEX else FORMATS) and name not in case.same


def _earlier_call(space: Space, recipe: Recipe, change: Recipe) -> Case | None:
    """An earlier call is given by how it differs, so that shrinking the recipe shrinks it too."""
    pins = dict(change)
    if "dtype" in pins:
        space = Space(space.operator, space.limits, pins.pop("dtype"))
    settled = settle(space, recipe | {"earlier": ()}, pins, fit=False)
    return build(space, settled) if settled else None


def next_step(case: Case, results: dict[str, Array]) -> Case:
    """The call that follows one in place: it starts from the state that the kernel left."""
    values = map_slots(case.values, lambda slot, array: results.get(slot, array))
    advance = case.operator.function("advance")
    assert advance is not None
    advance(values, np.random.default_rng([case.seed, len(case.earlier)]))
    return replace(case, values=values, earlier=(*case.earlier, replace(case, earlier=())))


def _draft(space: Space, recipe: Recipe) -> Draft:
    """The shapes and dtypes."""
    draft = Draft(dict(recipe), space.facts(recipe), np.random.default_rng(recipe["seed"]))
    members = [space.facts(each) for each in _members(space, recipe, draft.rng)]
    for name, operand in space.operator.operands.items():
        if not space.is_present(name, recipe) or operand.oracle_only:
            continue
        chosen = recipe.get(name) or space.limits.dtypes_for(space.operator, name, draft.dtypes)[0]
        draft.dtypes[name] = space.dtype if name == space.spec.first else chosen
        slot, output = next(iter(space.operator.upstream.items())) if name == UPSTREAM else ("", None)
        if output and output.complex:
            draft.dtypes[name] = result_dtype(space.operator.forward, slot, draft.dtypes, draft.facts)
        if (output and output.shaped_by) or all(a in draft.facts for term in operand.shape.terms for a in term.axes):
            if name == UPSTREAM:
                shapes = upstream_shapes(space.operator, draft.facts, _leading(space, draft.facts))
            else:
                shapes = [operand.shape.sizes(facts, _leading(space, facts)) for facts in members]
            is_list = operand.count or (name == UPSTREAM and len(shapes) > 1)
            draft.shapes[name] = (
                shapes if is_list else _broadcast(shapes[0] if shapes else (), recipe.get(f"shape:{name}"))
            )
    if shape := space.operator.function("shape"):
        shape(draft)
    return draft


def _members(space: Space, recipe: Recipe, rng: np.random.Generator) -> list[Recipe]:
    """The sizes at each position of the lists. One position always has the recipe's own."""
    first = space.spec.operands[space.spec.first]
    count, pattern = recipe[first.count] if first.count else 1, recipe["members"]
    members = [recipe] * count
    if pattern == "same" or count < 2:
        return members
    axes = [*([first.shape.star, "ndim"] if first.shape.star else []), *(a for t in first.shape.terms for a in t.axes)]
    for i in range(1, count):
        other = recipe | {axis: int(rng.choice([size for size in space.knobs[axis] if size] or [0])) for axis in axes}
        settled = settle(space, other, {name: recipe[name] for name in recipe if name not in axes}, fit=False)
        members[i] = settled if settled and cost(space, settled) <= 2 * USUAL_COST else recipe
    empty = recipe | {axes[-1]: 0}
    if pattern == "mixed" or not is_valid(space, empty):
        return members
    if pattern == "empty inside":
        return [recipe, *[empty] * (count - 2), recipe]
    members = members[:-1]
    members.insert({"empty first": 0, "empty middle": count // 2, "empty last": count}[pattern], empty)
    return members


def _leading(space: Space, facts: dict[str, Any]) -> Dims:
    """Dimensions whose product is the starred axis, with as few as possible equal to 1."""
    shape = space.spec.starred
    dims = [1] * (facts["ndim"] - len(shape.terms) if shape.star else 0)
    rest, prime, position = facts[shape.star] if shape.star else 1, 2, 0
    if dims and rest == 0:
        return (*[2] * (len(dims) - 1), 0)[:: 1 if facts["seed"] % 2 else -1]
    while dims and rest > 1:
        prime = prime if prime * prime <= rest else rest
        while rest % prime == 0:
            dims[position % len(dims)] *= prime
            rest, position = rest // prime, position + 1
        prime += 1
    return tuple(dims)


def largest_output(space: Space, recipe: Recipe) -> int:
    """The elements of the largest output. An option may set its length, as a transform's `n` does."""
    facts, forward = space.facts(recipe), space.operator.forward
    shaped = (output for output in forward.outputs.values() if output.shaped_by)
    return max((math.prod(output_shape(forward, each, facts, _leading(space, facts))) for each in shaped), default=0)


def _broadcast(shape: Dims, form: str | None) -> Dims:
    kept, ones = BROADCAST_FORMS[form or "full"]
    shape = tuple(1 if i - len(shape) in ones else size for i, size in enumerate(shape))
    return shape if kept is None else shape[max(len(shape) - kept, 0) :]


def _fill(space: Space, draft: Draft) -> None:
    """The values. Each operand has its own stream of random numbers, so changing one leaves the others alone."""
    recipe, scenario = draft.recipe, space.spec.values.get(draft.recipe["values"], Values(""))
    for name, shape in draft.shapes.items():
        if name not in draft.values:
            draft.rng = np.random.default_rng([recipe["seed"], zlib.crc32(name.encode())])
            draw = scenario.draws.get(name, space.operator.operands[name].draw)
            function = DISTRIBUTIONS.get(draw.name) or space.operator.functions[draw.name]
            drawn = [_drawn(function, draw, draft, each, draft.dtypes[name]) for each in _listed(shape)]
            draft.values[name] = drawn if isinstance(shape, list) else drawn[0]
    draft.rng = np.random.default_rng([recipe["seed"], 0])  # whichever operands there are
    if scenario.adjust:
        space.operator.functions[scenario.adjust.name](draft, **scenario.adjust.parameters)
    if recipe[TIED]:
        _tie(space, draft, *recipe[TIED])
    if recipe["special"] and recipe["special"][0] in draft.values:
        name, word, place = recipe["special"]
        for array in _listed(draft.values[name])[:1]:
            if array.size and draft.dtypes[name] in (*FLOATING, *FLOAT8):
                array.flat[array.size // 3 if place == "body" else -1] = float(word)
    if fill := space.operator.function("fill"):
        fill(draft)
    absent: dict[str, Any] = {name: [] if operand.count else None for name, operand in space.spec.operands.items()}
    order = [name for name in space.operator.operands if name in draft.values or name in space.operator.required]
    draft.values = {name: draft.values.get(name, absent.get(name)) for name in order}


def _tie(space: Space, draft: Draft, first: str, second: str) -> None:
    """About half of the second operand's elements take the first one's values."""
    if draft.shapes.get(first, ()) == draft.shapes.get(second):
        source, (low, high) = draft.values[first], space.spec.operands[second].domain or (-math.inf, math.inf)
        chosen = (draft.rng.random(source.shape) < 0.5) & (low <= source.real) & (source.real <= high)
        draft.values[second] = np.where(chosen, source, draft.values[second])


def _drawn(function: Callable[..., Array], draw: Draw, draft: Draft, shape: Dims, dtype: str) -> Array:
    """The parts of complex values are drawn one after the other."""
    if dtype not in COMPLEX:
        return function(draft, shape, dtype, **draw.parameters)
    values = np.empty(shape, np.complex128)
    values.real, values.imag = (function(draft, shape, COMPLEX[dtype], **draw.parameters) for _ in range(2))
    return values


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _stored(array: Any, dtype: str) -> Array:
    """Rounded to the dtype, where finite values stay finite."""
    array = np.asarray(array)
    if dtype == "float16" or dtype in FLOAT8:
        largest = format_of(dtype).largest
        array = np.where(np.isfinite(array), np.clip(array, -largest, largest), array)
    return round_to(array, dtype)


def _view(recipe: Recipe, slot: str, array: Array) -> View:
    variant = recipe.get(f"layout:{owner(slot)}", "contiguous")
    return make_view(variant if math.prod(array.shape) else "contiguous", array.shape, array.itemsize)


def _repeated(array: Array, view: View) -> Array:
    """Along a stride of 0 there is only one value."""
    if 0 not in view.strides:
        return array
    return np.broadcast_to(array[tuple(slice(None if stride else 1) for stride in view.strides)], array.shape).copy()


def _options(space: Space, draft: Draft) -> dict[str, Any]:
    """Those that differ from the default, as −0.0 does from 0.0. Where PyTorch has no defaults, all of them."""
    operator = space.operator
    return {
        name: draft.facts[name]
        for name in space.spec.options
        if repr(draft.facts[name]) != repr(operator.defaults.get(name, ...)) or space.spec.send_defaults
    }


def _requiring_grad(space: Space, draft: Draft) -> tuple[str, ...]:
    wanted = draft.recipe["grad"]
    if wanted == NO_GRAD:
        wanted = space.spec.differentiable[:1] if space.has_gradients else ()
    same = draft.recipe["same"]
    wanted = {*wanted, *same} if set(wanted) & set(same) else wanted
    return tuple(name for name in space.spec.differentiable if name in wanted and draft.dtypes.get(name) in FLOATING)

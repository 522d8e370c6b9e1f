"""Cases that are made from another: an invalid one, a huge one, and some rows of its batch alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.arrays import map_slots, owner, slots
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case, Tiling
from refimpl.core.errors import InvalidInput
from refimpl.core.layouts import View, dense_strides
from refimpl.core.operators import UPSTREAM

_STRIDE_MULTIPLE = 128  # keeps the rows of a stretched operand aligned
_MOST_UNEQUAL = 4  # a much smaller operand stays short of the reach, or the largest would not fit in memory


def invalidated(case: Case, kind: str, name: str, detail: Any = None) -> Case | None:
    """The case with an operand one longer in a dimension, or an option misspelt. None if the call is still valid.

    A recipe that breaks a constraint is invalid already.
    """
    values = dict(case.values)
    if kind == "size":
        array = values[name][0] if isinstance(values[name], list) else values[name]
        if array.ndim < -detail or array.shape[detail] < 2:
            return None
        longer = np.concatenate([array, np.take(array, [0], detail)], detail)
        values[name] = [longer, *values[name][1:]] if isinstance(values[name], list) else longer
    elif kind == "option":
        values[name] = detail
    views = {slot: view for slot, view in case.views.items() if owner(slot) != name}
    changed = replace(case, values=values, views=views)
    try:
        inspect_call(changed.operator, changed.arguments)
    except InvalidInput as error:
        return replace(changed, invalid=error.reason)
    return None


def enlarged(case: Case, kind: str, reach: int, name: str | None = None, dimension: int = 0) -> Case | None:
    """The case with offsets past `reach`: by repeating its operands, or by one huge stride in one of them."""
    arrays = dict(slots(case.values))
    if kind == "repeated":
        names = batched_operands(case)
        sizes = [array.size for slot, array in arrays.items() if owner(slot) in names]
        size = min(each for each in sizes if _MOST_UNEQUAL * each >= max(sizes))
        gradients = tuple(each for each in case.requires_grad if each in names)
        return replace(case, tiling=Tiling(names, reach // size + 2), requires_grad=gradients) if size else None
    slot = next((slot for slot in arrays if owner(slot) == name), None)
    if slot is None or dimension >= arrays[slot].ndim - 1 or arrays[slot].shape[dimension] < 4:
        return None
    shape = arrays[slot].shape
    # Each stride fits in 32 bits, so a kernel is handed it as such, but its product with the last index does not.
    strides = list(dense_strides([1 if i == dimension else size for i, size in enumerate(shape)]))
    strides[dimension] = (reach // (shape[dimension] - 1) // _STRIDE_MULTIPLE + 1) * _STRIDE_MULTIPLE
    return replace(case, views={**case.views, slot: View(tuple(strides))})


def batched_operands(case: Case) -> tuple[str, ...]:
    """Those whose first dimension is the batch."""
    along = case.operator.spec.huge["along"]
    shapes = {name: operand.shape for name, operand in case.operator.operands.items() if name in case.values}
    return tuple(
        name for name, shape in shapes.items() if name == UPSTREAM or along in (shape.star, *map(str, shape.terms[:1]))
    )


class Part(NamedTuple):
    """Some of a batch as a call of its own."""

    case: Case
    places: dict[str, Any]  # for each of its results, the index that gives it from the whole call's
    name: str


def parts_of_batch(case: Case) -> Iterator[Part]:
    """One row, then two, four and so on, for a kernel that does not take fewer. A part need not be a valid call."""
    operator, rng = case.operator, np.random.default_rng(case.seed)
    case = replace(case, earlier=())
    if alone := operator.function("alone"):
        yield from alone(case, rng)
        return
    first = case.values[operator.spec.first]
    names = [
        name
        for name in batched_operands(case)
        if not operator.operands[name].broadcasts or ((x := case.values[name]).ndim == first.ndim > 0 and len(x) > 1)
    ]
    batched = {name: case.values[name] for name in names}
    counts = {len(x) if x.ndim else 0 for _, x in slots(batched)}
    # Rows keep their layout only where the batch is outermost.
    if len(counts) != 1 or any(
        max(case.views[x].strides) != case.views[x].strides[0] for x in names if x in case.views
    ):
        return
    gradients = [operator.spec.operands[name].gradient for name in names if name != UPSTREAM]
    count, width = counts.pop(), 1
    while width < count:
        start = int(rng.integers(count - width + 1))
        rows = slice(start, start + width)
        part = replace(case, values={**case.values, **map_slots(batched, lambda _, x, rows=rows: x[rows])})
        places = dict.fromkeys(filter(None, [*operator.forward.outputs, *gradients]), rows)
        yield Part(part, places, f"row {start}" if width == 1 else f"rows {start} to {start + width - 1}")
        width *= 2

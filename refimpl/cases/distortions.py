"""Cases made out of ordinary ones: calls that should raise, and calls whose offsets pass 2³¹."""

from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.core.arrays import owner, slots
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case, Tiling
from refimpl.core.errors import InvalidInput
from refimpl.core.layouts import View, dense_strides

_STRIDE_MULTIPLE = 128  # keeps the rows of a stretched operand aligned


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
    operator, arrays = case.operator, dict(slots(case.values))
    if kind == "repeated":
        along = operator.spec.huge["along"]
        shapes = {each: operand.shape for each, operand in operator.operands.items() if each in case.values}
        names = tuple(each for each, shape in shapes.items() if along in (shape.star, *map(str, shape.terms[:1])))
        smallest = min(array.size for slot, array in arrays.items() if owner(slot) in names)
        gradients = tuple(each for each in case.requires_grad if each in names)
        return replace(case, tiling=Tiling(names, reach // smallest + 2), requires_grad=gradients) if smallest else None
    slot = next((slot for slot in arrays if owner(slot) == name), None)
    if slot is None or dimension >= arrays[slot].ndim - 1 or arrays[slot].shape[dimension] < 4:
        return None
    shape = arrays[slot].shape
    # Each stride fits in 32 bits, so a kernel is handed it as such, but its product with the last index does not.
    strides = list(dense_strides([1 if i == dimension else size for i, size in enumerate(shape)]))
    strides[dimension] = (reach // (shape[dimension] - 1) // _STRIDE_MULTIPLE + 1) * _STRIDE_MULTIPLE
    return replace(case, views={**case.views, slot: View(tuple(strides))})

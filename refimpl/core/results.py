"""Results by name. A result is an array, or a tuple in the order of the operator's outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.arrays import owner, widen
from refimpl.core.calls import inspect_call, output_shape
from refimpl.core.dtypes import Array, name_of, real_dtype
from refimpl.core.errors import InvalidInput, listing
from refimpl.core.operators import Operator


def flatten(operator: Operator, result: Any) -> dict[str, Any]:
    """Each array of a result, by slot. What is None or left off the end is not there."""
    names = list(operator.outputs)
    is_sequence = isinstance(result, tuple) or (
        isinstance(result, list) and len(names) > 1 and all(_is_part(operator, part) for part in result)
    )
    parts = result if is_sequence else (result,)
    if len(parts) > len(names):
        raise InvalidInput(f"the result has {len(parts)} parts; {operator.name} returns {listing(names)}.")
    flat = {}
    for name, part in zip(names, parts):
        if part is None:
            continue
        if not is_list(operator, name):
            flat[name] = part
        elif isinstance(part, list | tuple):
            flat |= {f"{name}[{i}]": member for i, member in enumerate(part) if member is not None}
        else:
            raise InvalidInput(f"the result's {name} is a {type(part).__name__}; it must be a list of arrays.")
    return flat


def _is_part(operator: Operator, part: Any) -> bool:
    return part is None or hasattr(part, "shape") or bool(operator.spec.in_place)


def is_list(operator: Operator, output: str) -> bool:
    return output in operator.spec.in_place and operator.spec.operands[output].count is not None


def refill(operator: Operator, template: Any, flat: Mapping[str, Any]) -> Any:
    """Arrays by slot, arranged as the result `template` is."""
    if not isinstance(template, tuple):
        return flat[next(iter(operator.outputs))]
    parts = [
        [flat[slot] for slot in flat if owner(slot) == name] if is_list(operator, name) else flat.get(name)
        for name, _ in zip(operator.outputs, template)
    ]
    return getattr(template, "_make", tuple)(parts)


def learned(operator: Operator, arguments: Mapping[str, Any], results: Mapping[str, Array]) -> dict[str, Array]:
    """What the oracle takes from a result, such as its order among ties. A malformed output teaches it nothing."""
    spec = operator.spec
    if not spec.learned:
        return {}
    call = inspect_call(operator, arguments, spec.operands)
    leading = call.readings[0].leading or ()
    found = {name: results.get(slot) for name, slot in spec.learned.items()}
    for name in found:
        if found[name] is None and (function := spec.operands[name].inferred_by):
            found[name] = operator.functions[function](arguments, results)
    return {
        name: array
        for name, array in found.items()
        if array is not None
        and array.shape == output_shape(operator, spec.outputs[spec.learned[name]], call.facts, leading)
        and name_of(array.dtype) in spec.operands[name].dtypes
        and np.isfinite(widen(array)).all()
    }


def result_dtype(operator: Operator, slot: str, dtypes: Mapping[str, str], facts: Mapping[str, Any]) -> str:
    """The dtype that an output has in PyTorch, given the operands' dtypes and the options."""
    name = owner(slot)
    output = operator.outputs[name]
    if output.typed_by:
        return str(operator.functions[output.typed_by](facts))
    if output.dtypes:
        return output.dtypes[0]
    if output.boolean:
        return "bool"
    if output.complex:
        parts = {real_dtype(dtypes[each]) for each in operator.spec.operands if each in dtypes}
        return "complex128" if "float64" in parts else "complex64"
    dtype = dtypes.get(output.like or name) or dtypes[operator.spec.first]
    return "float32" if output.wide and dtype != "float64" else dtype

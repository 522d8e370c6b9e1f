"""Reading a call for the oracle: its operands as numpy arrays, checked down to their values, and then widened."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.arrays import as_numpy, is_complex, is_float, map_slots, owner, slots, widen
from refimpl.core.calls import Call, inspect_call
from refimpl.core.dtypes import COMPLEX, FLOAT8, INTEGERS, parse_dtype, round_to
from refimpl.core.errors import InvalidCall, InvalidInput, listing
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.core.spec import Operand


def read_call(operator: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    """A call with numpy arrays in their own dtypes, checked down to the values."""
    cast = cast_dtype(operator, kwargs)
    arguments = operator.bind(args, {k: x for k, x in kwargs.items() if not (operator.spec.casts and k == "dtype")})
    if cast:
        first = as_numpy(arguments[operator.spec.first], operator.spec.first)
        arguments[operator.spec.first] = first if is_complex(first) else round_to(widen(first), cast)
    given = {name: arguments[name] for name in operator.operands if arguments.get(name) is not None}
    for name, value in given.items():
        many = operator.operands[name].count or (name == UPSTREAM and len(operator.upstream) > 1)
        if many and not isinstance(value, list | tuple):
            raise InvalidCall(operator.name, f"{name} is a {type(value).__name__}; it must be a list of arrays.")
        arguments[name] = [as_numpy(each, name) for each in value] if many else as_numpy(value, name)
    untyped = {
        UPSTREAM,
        *(n for n in given.keys() - {UPSTREAM} if _is_untyped(operator.operands[n], given[n], arguments[n])),
        *(n for n in given if _are_widened_codes(operator, n, arguments[n])),
    }
    for name in untyped & {name for name in given if "int32" in operator.operands[name].dtypes}:
        arguments[name] = arguments[name].astype(np.int64)  # an empty list would be float64
    for slot, array in slots({name: arguments[name] for name in untyped & given.keys()}):
        if is_complex(array) and not _may_be_complex(operator, owner(slot)):
            raise InvalidCall(operator.name, f"{slot} holds complex numbers; it must hold real ones.")
    call = inspect_call(operator, arguments, untyped)
    _check_values(call)
    return call


def cast_dtype(operator: Operator, kwargs: Mapping[str, Any]) -> str | None:
    """What the call's `dtype=` casts the first operand to, if the operator takes one."""
    if not operator.spec.casts or kwargs.get("dtype") is None:
        return None
    if (dtype := parse_dtype(kwargs["dtype"])) not in operator.spec.dtypes:
        raise InvalidCall(operator.name, f"dtype={dtype}; it must be {listing(operator.spec.dtypes, 'or')}.")
    return dtype


def widened(call: Call) -> dict[str, Any]:
    """The arguments, with all but masks and indices in float64, or complex128.

    A family may `complete` the options whose defaults depend on a dtype, which its formulas cannot see.
    """

    def change(slot: str, array: Any) -> Any:
        operand = call.operator.operands.get(owner(slot))
        if operand is None:
            return float(array)
        if operand.dtypes and set(operand.dtypes) <= set(INTEGERS):
            return array.astype(np.int64)
        return array if array.dtype == bool and "bool" in operand.dtypes else widen(array)

    arguments, complete = map_slots(call.arguments, change), call.operator.function("complete")
    return arguments | complete(call.facts) if complete else arguments


def _is_untyped(operand: Operand, given: Any, array: Any) -> bool:
    """Python numbers have no dtype to disagree about, and whole numbers widen exactly."""
    if operand.count:
        given, array = (given[0], array[0]) if array else (0.0, np.zeros(()))
    if "int32" in operand.dtypes:
        return not hasattr(given, "dtype") and (array.dtype.kind == "i" or not array.size)
    if "bool" in operand.dtypes:
        return not hasattr(given, "dtype") and array.dtype.kind != "i"  # 0 and 1 could mean either kind of mask
    return operand.control or not hasattr(given, "dtype") or array.dtype.kind in "iu"


def _are_widened_codes(operator: Operator, name: str, array: Any) -> bool:
    """A reference returns 8-bit floats and their scales in float64, and another takes them so."""
    words = (*operator.spec.dtypes, *operator.operands[name].dtypes)
    return getattr(array, "dtype", None) == np.float64 and any(word in FLOAT8 for word in words)


def _may_be_complex(operator: Operator, name: str) -> bool:
    spec = operator.spec
    if name == UPSTREAM:
        return any(output.complex for output in operator.upstream.values())
    words = spec.operands[name].dtypes or (spec.first,)
    return any(dtype in COMPLEX for word in words for dtype in (spec.dtypes if word in spec.operands else (word,)))


def _check_values(call: Call) -> None:
    operator = call.operator
    for slot, array in slots(call.arguments):
        operand = operator.spec.operands.get(owner(slot))
        if operand and operand.domain:
            low, high = operand.domain
            values = widen(array) if is_float(array) else array
            if values.size and not low <= values.min() <= values.max() <= high:
                outside = values[~((values >= low) & (values <= high))]
                raise InvalidCall(operator.name, f"{slot} holds {outside[0]:g}; it must lie in [{low:g}, {high:g}].")
    if check := operator.function("check"):
        try:
            check(call.arguments, call.facts)
        except InvalidInput as error:
            raise InvalidCall(operator.name, error) from None

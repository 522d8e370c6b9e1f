"""What stands between a caller and a formula: input checks, widening, and the choice of numpy or numba."""

import contextvars
import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.operands import refuse_computed, setting, value_of
from refimpl.bounds.rules.elementwise import unbounded
from refimpl.bounds.table import check_dtype
from refimpl.core.arrays import map_slots, slots
from refimpl.core.calls import Call
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import cast_dtype, read_call, widened
from refimpl.core.operators import Function, Operator, find_operator
from refimpl.core.results import flatten, refill
from refimpl.defining.derived_bounds import errors_of

Result = TypeVar("Result")

LARGE = 1 << 21  # work from which numba is used: numpy does less long before numba has loaded
_COMPILED = contextvars.ContextVar("compiled", default=False)  # the operators that such a call is made of use it too


def reference(formula: Callable[..., Result]) -> Callable[..., Result]:
    """Make a built-in formula public. It is then called with checked float64 arguments, all of them by keyword."""

    @functools.wraps(formula)
    def checked(*args: Any, **kwargs: Any) -> Any:
        return call_operator(find_operator(formula.__name__), args, kwargs)

    return checked


def call_operator(operator: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if carried := [each for each in (*args, *kwargs.values()) if isinstance(each, Inexact)]:
        return _from_formula(operator, carried[0].model, args, kwargs)
    call = read_call(operator, args, kwargs)
    return evaluate(call, widened(call))


def evaluate(call: Call, arguments: Mapping[str, Any], *, compiled: bool = False) -> Any:
    """The truth for widened arguments shaped like the call's. NaN and infinity are results here, not accidents."""
    compiled = compiled or _COMPILED.get() or call.work >= LARGE
    function = (compiled and numba_version(call.operator)) or call.operator.formula
    token = _COMPILED.set(compiled)
    try:
        with np.errstate(all="ignore"):
            return _as_arrays(function(**arguments))
    finally:
        _COMPILED.reset(token)


def numba_version(operator: Operator) -> Function | None:
    """From the `jit.py` in a built-in family's folder, or the `_jit.py` beside its file."""
    if operator.origin:
        return None
    family = importlib.import_module(f"refimpl.ops.{operator.spec.family}")
    name = family.__name__ + (".jit" if hasattr(family, "__path__") else "_jit")
    return getattr(importlib.import_module(name), operator.name, None) if importlib.util.find_spec(name) else None


def _as_arrays(result: Any) -> Any:
    """numpy's scalars come back as 0-d arrays."""
    if isinstance(result, list):
        return [_as_arrays(each) for each in result]
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(_as_arrays(each) for each in result)
    return None if result is None else np.asarray(result)


def _from_formula(operator: Operator, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """A call that another formula makes on the error-carrying array: the operator's own truth, with its own bound."""
    if operator.spec.in_place or any(each.complex or each.boolean for each in operator.spec.outputs.values()):
        raise InvalidInput(f"{operator.name} has results other than real arrays, so a formula cannot call it")
    check_dtype(cast_dtype(operator, kwargs))
    given = operator.bind(args, {name: x for name, x in kwargs.items() if name != "dtype"})
    given = {name: list(x) if isinstance(x, tuple) and name in operator.operands else x for name, x in given.items()}
    call = read_call(operator, (), map_slots(given, lambda _, x: value_of(x)))
    plain = widened(call)
    computed = {
        slot: x for slot, each in slots(given) if isinstance(each, Inexact) and not (x := each.snapshot()).is_exact
    }
    refuse_computed(**{slot: x for slot, x in computed.items() if x.dtype == bool})
    options = {name: computed[name] for name in operator.spec.options if name in computed}
    if operator.override(f"{operator.name}_bound"):  # which counts one rounding of each option by itself
        refuse_computed(**{name: x for name, x in options.items() if x.bound > setting(model, x.value).bound})
        options = {}
    errors = flatten(operator, errors_of(operator, model, map_slots(plain, computed.get) | options))
    truth = evaluate(call, plain)

    def result(slot: str, value: Any) -> Inexact:
        x: Inexact = errors[slot]
        bound = x.bound if x.undefined is False else np.where(x.undefined, np.inf, x.bound)
        carried = replace(x, model=model, value=value, bound=unbounded(bound), undefined=False, is_truth=False)
        return carried if carried.is_exact else carried.as_intermediate()

    return refill(operator, truth, {slot: result(slot, value) for slot, value in flatten(operator, truth).items()})

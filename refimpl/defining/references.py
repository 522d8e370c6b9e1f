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
from refimpl.bounds.depth import note_sum
from refimpl.bounds.operands import refuse_computed, setting, value_of
from refimpl.bounds.rules.elementwise import unbounded
from refimpl.bounds.sampled import steps
from refimpl.bounds.sampled.array import TAPE, Noisy, lift, operand
from refimpl.bounds.sampled.noise import Noise, Tape
from refimpl.bounds.table import check_dtype
from refimpl.core.arrays import map_slots, slots, widen
from refimpl.core.calls import Call
from refimpl.core.dtypes import round_to
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import cast_dtype, read_call, widened
from refimpl.core.operators import Function, Operator, built_in
from refimpl.core.results import flatten, refill
from refimpl.defining.derived_bounds import errors_of
from refimpl.defining.sampled_bounds import stages_of

Result = TypeVar("Result")

LARGE = 1 << 21  # work from which numba is used: numpy does less long before numba has loaded
_OF_PRODUCTS = (
    "products",
    "linear",
    "grouped",
    "quantized",
    "varlen",
)  # families whose operands are fed to a matrix unit
_COMPILED = contextvars.ContextVar("compiled", default=False)  # the operators that such a call is made of use it too


def reference(formula: Callable[..., Result]) -> Callable[..., Result]:
    """Make a built-in formula public. It is then called with checked float64 arguments, all of them by keyword."""

    @functools.wraps(formula)
    def checked(*args: Any, **kwargs: Any) -> Any:
        return call_operator(built_in(formula.__name__), args, kwargs)

    return checked


def call_operator(operator: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if carried := [each for each in (*args, *kwargs.values()) if isinstance(each, Inexact)]:
        if tape := TAPE.get():
            return _from_noisy_formula(operator, tape, args, kwargs)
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
    given, call = _read(operator, args, kwargs)
    plain = widened(call)
    computed = {
        slot: x for slot, each in slots(given) if isinstance(each, Inexact) and not (x := each.snapshot()).is_exact
    }
    refuse_computed(**{slot: x for slot, x in computed.items() if x.dtype == bool})
    options = {name: computed[name] for name in operator.spec.options if name in computed}
    if operator.override(f"{operator.name}_bound"):  # which counts one rounding of each option by itself
        refuse_computed(**{name: x for name, x in options.items() if x.bound > setting(model, x.value).bound})
        options = {}
    if operator.spec.work:  # attention, whose sums are not made by the rules
        note_sum(is_exact=not computed, product_terms=max(x.shape[-1] for _, x in slots(plain) if x.ndim))
    errors = flatten(operator, errors_of(operator, model, map_slots(plain, computed.get) | options))
    truth = evaluate(call, plain)

    def result(slot: str, value: Any) -> Inexact:
        x: Inexact = errors[slot]
        bound = x.bound if x.undefined is False else np.where(x.undefined, np.inf, x.bound)
        carried = replace(x, model=model, value=value, bound=unbounded(bound), undefined=False, is_truth=False)
        return carried if carried.is_exact or carried.choice else carried.as_intermediate()

    return refill(operator, truth, {slot: result(slot, value) for slot, value in flatten(operator, truth).items()})


def _read(operator: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Call]:
    """A formula's arguments to an operator by name, and the call that their values make."""
    given = operator.bind(args, {name: x for name, x in kwargs.items() if name != "dtype"})
    given = {name: list(x) if isinstance(x, tuple) and name in operator.operands else x for name, x in given.items()}
    return given, read_call(operator, (), map_slots(given, lambda _, x: value_of(x)))


def _from_noisy_formula(operator: Operator, tape: Tape, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """A call during sampling. An operator's steps are taken one by one if they are known, and else it is one step."""
    given, call = _read(operator, args, kwargs)
    plain = widened(call)
    carried = {
        slot: lift(tape, x) for slot, x in slots(given) if isinstance(x, Inexact) and slot not in operator.spec.options
    }
    if operator.spec.family in _OF_PRODUCTS:
        carried = {slot: x if x.ndim < 2 else x.fed() for slot, x in carried.items()}
    noisy = map_slots(plain, lambda slot, x: carried.get(slot, operand(tape, x) if x.dtype == np.float64 else x))
    if formula := operator.formula if operator.origin and len(operator.formulas) == 1 else stages_of(operator):
        parts = flatten(operator, result := formula(**noisy))
        lifted = {slot: lift(tape, x) for slot, x in parts.items()}
        return refill(operator, result, {slot: x if x.is_stored else x.as_intermediate() for slot, x in lifted.items()})
    values = map_slots(noisy, lambda _, x: value_of(x))

    @functools.cache
    def local() -> dict[str, Inexact]:
        """The operator's own errors, at the nearest operands that a kernel holds exactly."""
        held = map_slots(values, lambda _, x: widen(round_to(x, "float32")) if x.dtype == np.float64 else x)
        token = TAPE.set(None)
        try:
            return flatten(operator, errors_of(operator, replace(tape.model, spread=True), held))
        finally:
            TAPE.reset(token)

    def result_of(slot: str, value: Any) -> Any:
        if value.dtype.kind == "i":
            tape.has_branch = True
            return value

        def find() -> Noise | None:
            x = local()[slot]
            return steps.of_rule(value, replace(x, bound=unbounded(np.where(x.undefined, np.inf, x.bound))))

        return Noisy(tape.model, tape.step(value, find), tape=tape).as_intermediate()

    truth = evaluate(call, values)
    return refill(operator, truth, {slot: result_of(slot, value) for slot, value in flatten(operator, truth).items()})

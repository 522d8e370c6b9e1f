"""Trying a definition, so that its mistakes are found before any kernel is blamed for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.calls import Call, output_shape
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator
from refimpl.defining.gradcheck import check_gradients
from refimpl.defining.small_calls import SmallCall, SmallCalls, carried_values_of, values_of

_AGREEMENT = 1e-7  # of the largest result: far above float64's noise at these sizes, and below float32's
_FAR = ("negative", "thresholds", "wide_")  # how the names of the default values of large magnitude begin


def try_out(calls: SmallCalls) -> None:
    # Drawing each kind of values tests the spec. Wider ones reach further branches of a backward, such as a clamp's.
    kinds = {name: calls.at(calls.present | {"values": name}) for name in calls.spec.values}
    far = [small for name, small in kinds.items() if name.startswith(_FAR) and calls.spec.differentiable]
    for check, smalls in ((_try_call, [*calls.all, kinds.get("tails")]), (_try_far_gradients, far)):
        for small in filter(None, smalls):
            with small.blamed():
                check(calls.operator, small)


def _try_far_gradients(operator: Operator, small: SmallCall) -> None:
    check_gradients(operator, small.arguments, may_overflow=True)


def _try_call(operator: Operator, small: SmallCall) -> None:
    for half in operator.directions:
        truth = values_of(half, small.arguments)
        if not half.is_backward:
            _check_outputs(operator, small.call, truth)
        for formula in half.formulas:
            plain, name = values_of(half, small.arguments, formula), formula.__name__
            is_first = formula is half.formula
            different = f"{name} and {half.formula.__name__} are not the same function"
            _compare(truth, plain, f"two calls of {name} give different results" if is_first else different)
            carried = carried_values_of(half, small.arguments, formula)
            _compare(plain, carried, f"{name} gives other values on the error-carrying array")
    if operator.spec.differentiable:
        check_gradients(operator, small.arguments)


def _check_outputs(operator: Operator, call: Call, truth: Mapping[str, Any]) -> None:
    name, facts, leading = operator.formula.__name__, call.facts, call.readings[0].leading or ()
    for slot, value in truth.items():
        output = operator.spec.outputs[slot]
        try:
            shape = output_shape(operator, output, facts, leading)
        except KeyError:
            if missing := {axis for term in output.shape.terms for axis in term.axes} - facts.keys():
                raise InvalidInput(f"no operand or option gives the size of {slot}'s axis {missing.pop()}.") from None
            raise
        if value.shape != shape:
            source = "at operands of zeros it has" if output.shaped_by else f"`outputs.{slot}` is {output.shape} ="
            raise InvalidInput(f"{name} gives {slot} the shape {value.shape}, but {source} {shape}.")
        if np.isnan(value).any() and all(facts.get(axis, 2) > 1 for axis in operator.spec.axes):
            raise InvalidInput(f"{name} gives NaN at ordinary values. Give its operands a `domain` or a `draw`.")


def _compare(first: Mapping[str, Any], second: Mapping[str, Any], complaint: str) -> None:
    for name, a in first.items():
        scale = max(np.abs(a[np.isfinite(a)]).max(initial=0.0), 1e-3)
        if a.shape != second[name].shape or not np.allclose(a, second[name], 0, _AGREEMENT * scale, equal_nan=True):
            raise InvalidInput(f"{complaint}: they differ in {name}.")

"""An operator's errors: from its formulas on the error-carrying array, or from a bound that was derived by hand."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact, constant
from refimpl.bounds.model import Model
from refimpl.bounds.operands import given, setting, value_of
from refimpl.bounds.spread import operands_vary
from refimpl.core.arrays import map_slots
from refimpl.core.operators import Function, Operator
from refimpl.core.results import flatten, refill


def errors_of(operator: Operator, model: Model, arguments: Mapping[str, Any]) -> Any:
    """An error-carrying array in the place of each result, as it is just before it is stored."""
    if model.spread and not operands_vary(_main_operands(operator, arguments)):
        model = replace(model, spread=False)
    if by_hand := operator.override(f"{operator.name}_bound"):
        result = by_hand(replace(model, is_formula=False), **arguments)
        return tuple(result) if isinstance(result, list) else result
    results = [run_on_errors(operator, each, model, arguments) for each in operator.formulas]
    parts = [flatten(operator, each) for each in results if each is not None]
    widest = {slot: _widest(model, [each[slot] for each in parts]) for slot in parts[0]}
    for x in widest.values():
        x.is_truth = operator.origin is None  # the tests show that it is, which nobody has for a user's formula
    return refill(operator, results[0], widest)


def _main_operands(operator: Operator, arguments: Mapping[str, Any]) -> list[Any]:
    """The first, and the other matrices of real or complex numbers. A weight vector or a mask may well be flat."""
    found = ((name, value_of(arguments.get(name))) for name, each in operator.operands.items() if not each.broadcasts)
    arrays = ((name, x) for name, x in found if isinstance(x, np.ndarray) and x.dtype.kind in "fc")
    return [x for name, x in arrays if x.ndim > 1 or name == operator.spec.first]


def run_on_errors(operator: Operator, formula: Function, model: Model, arguments: Mapping[str, Any]) -> Any:
    """Float operands and float options carry errors. Masks and indices stay plain."""
    model = replace(model, is_formula=True)
    carried = map_slots(arguments, lambda _, x: given(model, x) if x.dtype == np.float64 else x)
    for name, option in operator.spec.options.items():
        if option.type == "float" and (value := arguments[name]) is not None:
            carried[name] = value if isinstance(value, Inexact) else setting(model, float(value))
    return formula(**carried)


def _widest(model: Model, results: list[Any]) -> Inexact:
    """Each element's widest bound, among the formulas that give it one. With none, it is not judged."""
    if getattr(results[0], "choice", None):
        return results[0]  # type: ignore[no-any-return]
    first, *others = xs = [x.astype(np.float64) if isinstance(x, Inexact) else constant(model, x) for x in results]
    bounds = [np.where(np.isinf(x.bound) | np.isnan(x.value), np.nan, x.bound) for x in xs]
    bound = functools.reduce(np.fmax, bounds)
    # The truth is the first formula's, so where that overflows float64 no other can mend it.
    unjudged = np.isnan(bound) | (np.isnan(bounds[0]) & ~np.isfinite(first.value)) if others else np.isnan(bound)
    variances = [x.variance for x in xs]
    variance = None if any(each is None for each in variances) else functools.reduce(np.fmax, variances)
    if not unjudged.any():
        return Inexact(model, first.value, bound, variance)
    return Inexact(model, first.value, np.where(unjudged, np.inf, bound), variance, undefined=unjudged)

"""An operator's errors at depth: the derived ones where they are sharp, and else those of sampled rounding."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.depth import DEPTH, Depth
from refimpl.bounds.model import Model
from refimpl.bounds.operands import setting
from refimpl.bounds.sampled.array import lift, operand
from refimpl.bounds.sampled.estimate import Estimate, estimate
from refimpl.bounds.sampled.noise import Tape
from refimpl.bounds.spread import FEWEST_ERRORS, FEWEST_TERMS, SPREAD_LIMIT
from refimpl.core.arrays import map_slots
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Function, Operator
from refimpl.core.results import flatten, refill
from refimpl.defining.derived_bounds import errors_of

# Sampling costs some twenty runs of the formula. So it is for outputs whose typical element may be off by more than
# this many roundings to the storage type, and by more than half a rounding to TF32.
_COARSE_UNITS, _COARSE = 8.0, 2.0**-12
_LONG, _VERY = 64, 4  # where no product has so many terms, every element must be this many times as coarse
_LOOKED_AT = 4096  # elements, to tell how coarse an output is


def sharpest_errors(operator: Operator, model: Model, arguments: Mapping[str, Any]) -> tuple[Any, Collection[str]]:
    """What `errors_of` gives, narrowed where sampling can. With it come the slots that were."""
    formulas = operator.formulas if operator.origin else [*filter(None, [stages_of(operator)])]
    if not formulas or model.working.name == "float64":
        return errors_of(operator, model, arguments), ()
    token = DEPTH.set(depth := Depth())
    try:
        carried = errors_of(operator, model, arguments)
    finally:
        DEPTH.reset(token)
    # A run has hundreds of tiny cases, whose worst cases lose little. It has its resolution from the others.
    if not depth.is_deep or (model.is_one_of_many and depth.longest_product < FEWEST_TERMS):
        return carried, ()
    if not model.spread:  # the variances have a say in what is sampled, and the bounds must not depend on this
        return sharpest_errors(operator, replace(model, spread=True), arguments)
    derived = flatten(operator, carried)
    coarse = [slot for slot, x in derived.items() if x.choice is None and _is_coarse(x, model, depth)]
    if not coarse:
        return carried, ()
    noisy = replace(model, is_formula=True, spread=False)
    try:
        found = [estimate(noisy, functools.partial(_run, operator, each, arguments), coarse) for each in formulas]
    except InvalidInput:  # too large, or the noise took a value outside what a called operator takes
        return carried, ()
    sampled = {slot: _narrowed(operator, derived[slot], [each[slot] for each in found]) for slot in coarse}
    sampled = {slot: x for slot, x in sampled.items() if x is not derived[slot]}
    return refill(operator, carried, derived | sampled), sampled.keys()


def stages_of(operator: Operator) -> Function | None:
    """A built-in operator as its kernels compute it, for the noisy array."""
    return operator.override(f"{operator.name}_in_stages")


def _run(operator: Operator, formula: Function, arguments: Mapping[str, Any], tape: Tape) -> dict[str, Array]:
    noisy = map_slots(arguments, lambda _, x: operand(tape, x) if x.dtype == np.float64 else x)
    for name, option in operator.spec.options.items():
        if option.type == "float" and arguments[name] is not None:
            noisy[name] = setting(tape.model, float(arguments[name]))
    return {slot: lift(tape, x).value.astype(np.float64) for slot, x in flatten(operator, formula(**noisy)).items()}


def _widths(x: Inexact) -> Array:
    """For some elements, the relative error that would pass. The spread test counts as a bound of its own size."""
    chosen = np.unravel_index(np.linspace(0, x.size - 1, min(x.size, _LOOKED_AT)).astype(int), x.shape or (1,))

    def some(part: Any) -> Array:
        return np.asarray(np.atleast_1d(x.in_full(part))[chosen])

    size, error = np.abs(some(x.value)), some(x.bound)
    if x.variance is not None and x.size >= FEWEST_ERRORS:
        error = np.fmin(error, SPREAD_LIMIT * np.sqrt(some(x.variance)))
    return np.asarray((error / size)[(size > 0) & np.isfinite(size)])


def _is_coarse(x: Inexact, model: Model, depth: Depth) -> bool:
    if not x.size or not (widths := _widths(x)).size:
        return False
    width = np.median(widths) if depth.longest_product >= _LONG else widths.min() / _VERY
    return not width < max(_COARSE_UNITS * model.storage.unit, _COARSE)


def _narrowed(operator: Operator, derived: Inexact, estimates: list[Estimate]) -> Inexact:
    """With the widest of the formulas' sampled errors. No element's bound gets wider than its worst case."""
    bound, variance = (functools.reduce(np.maximum, parts) for parts in zip(*estimates))
    # A formula's element is undefined for want of a bound, and a built-in operator's because it is padding.
    undefined = derived.undefined
    if operator.origin and undefined is not False:
        undefined = undefined & ~(np.isfinite(bound) & (np.abs(derived.value) <= derived.model.working.largest))
    sampled = replace(derived, bound=np.fmin(derived.bound, bound), variance=variance, undefined=undefined)
    return sampled if np.median(_widths(sampled)) < np.median(_widths(derived)) else derived

"""How much noise each kind of step gets. It is the error that the step's own rule gives for exact operands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import TF32_CUT, Model
from refimpl.bounds.rules.products import product_underflow
from refimpl.bounds.sampled.noise import Noise
from refimpl.core.dtypes import Array, Format, round_to

_BIAS = 0.3  # of an error other than a rounding to nearest, the share that all the elements may have in common
_BY_CHANCE = 4.0  # terms of random signs add up to at most about this times Σ|term| / √n
_NEARLY = 0.9  # of the largest number: what has errors of its own may overflow from here on
_TF32 = Format("tf32", TF32_CUT / 2, 2.0**-126, math.inf, 2.0**-126)


def of_storing(model: Model, value: Array) -> Noise:
    storage, size = model.storage, np.abs(value)
    own = np.maximum(storage.unit * size, np.minimum(size, storage.underflow))
    return Noise.of(value, storage, _unless_it_overflows(own, size, storage))


def _unless_it_overflows(error: Array, size: Array, storage: Format) -> Array:
    """An infinite noise makes NaN of all that follows, which then has no sampled bound."""
    if np.max(size, initial=0.0) <= _NEARLY * storage.largest:
        return error
    return np.where(np.isinf(size), 0.0, np.where(size > _NEARLY * storage.largest, np.inf, error))


def of_feeding(model: Model, value: Array, is_stored: bool) -> Noise | None:
    """What becomes of an operand as a matrix unit reads it."""
    storage = model.storage
    if "tf32" in model.allow and storage.name == "float32":  # it is cut, so half of that error is a bias
        return Noise.of(value, _TF32, _TF32.unit * np.abs(value), 2 * _TF32.unit * value)
    is_rounded = not model.is_narrow or is_stored or model.narrow_intermediates
    return None if is_rounded or (round_to(value, storage.name) == value).all() else of_storing(model, value)


def of_flushing(model: Model, value: Array) -> Noise | None:
    lost = np.where(np.abs(value) < model.storage.smallest_normal, value, 0.0)
    return Noise.of(value, model.storage, np.abs(lost), lost) if lost.any() else None


def of_sum(model: Model, value: Array, size: Array, terms: int, *, matrix: bool) -> Noise | None:
    """`size` is the sum of the terms' magnitudes.

    The roundings of a sum that wanders about zero cancel. One that grows steadily may be rounded the same way at each
    step, so the part of it that chance does not explain gets the worst case.
    """
    if not terms:
        return None
    worst, typical = replace(model, allow=model.allow - {"tf32"}).sum_error(terms, matrix=matrix)
    drift = worst / 2 * np.maximum(np.abs(value) - _BY_CHANCE / math.sqrt(terms) * size, 0.0)
    own = min(typical, worst) * size + drift + np.minimum(size, terms * product_underflow(model))
    if not np.isfinite(value).all():  # with a mask's −∞ among its terms
        own, drift = (np.where(np.isinf(value), 0.0, each) for each in (own, drift))
    held_in = model.storage if model.narrow_accumulator else model.working
    if np.max(size, initial=0.0) > held_in.largest:  # a partial sum may overflow, whatever the total
        own = np.where((size > held_in.largest) & (np.isfinite(size) | model.narrow_accumulator), np.inf, own)
    return Noise.of(value, held_in, own, np.copysign(drift, value))


def of_constant(x: Inexact) -> Noise | None:
    """A number or a table, which may have been rounded on its way to the kernel."""
    return None if x.is_exact else Noise.of(x.value, _held_in(x.model), x.bound)


def of_rule(value: Array, local: Inexact, terms: Sequence[Array] = ()) -> Noise | None:
    """`local` is the rule's result for exact operands. If the step is an addition, `terms` are those, signed."""
    model = local.model
    if local.is_exact or value.dtype == bool:
        return None
    own: Any = local.in_full(local.bound)
    if not value.all():  # an exact zero does not underflow
        own = np.where((value == 0) & (own <= 4 * _held_in(model).underflow), 0.0, own)
    if local.is_stored and model.narrow_intermediates:
        # A term below half an ulp of the other is lost whole, and so in the same direction in every element.
        absorbed = sum(np.where(np.abs(term) < own, 2 * term, 0.0) for term in terms)
        return Noise.of(value, model.storage, _unless_it_overflows(own, np.abs(value), model.storage), absorbed)
    shared = _BIAS * np.copysign(own, value)
    if local.variance is not None:  # the rule knows these errors to be independent
        amplitude = np.sqrt(3 * local.variance)
        own, shared = np.fmin(own, amplitude), np.where(amplitude < own, 0.0, shared)
    is_rounding = bool(terms) or local.rounded_once is not False
    return Noise.of(value, _held_in(model), own, None if is_rounding else shared)


def _held_in(model: Model) -> Format:
    return model.storage if model.narrow_intermediates else model.working

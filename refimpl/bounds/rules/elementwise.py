"""Arithmetic and elementary functions: how each passes errors on, and what it adds of its own.

A slope is taken at its steepest over the interval that the argument may lie in, not at the true value, so the rules
hold where first-order analysis would divide by zero. Where kernels differ in how they compute a function, its rule is
the coarsest of the usual ways.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from refimpl.bounds import model as constants
from refimpl.bounds.array import Inexact, is_zero
from refimpl.bounds.orders import in_any_order_of_factors, in_any_order_of_terms
from refimpl.bounds.table import RULES, Rule, rule
from refimpl.core.dtypes import Array, round_to


def primitive(function: Any, on_booleans: Any = None) -> Callable[[Rule], Rule]:
    """Enter a rule, with what all of them share. `on_booleans` is what the function means if every operand is one."""

    def enter(propagate: Rule) -> Rule:
        def apply(*operands: Inexact) -> Any:
            if on_booleans and all(x.value.dtype == bool for x in operands):
                return on_booleans(*operands)
            is_cast = _casts_scalars(operands[0].model) and not all(x.is_setting for x in operands)
            return _with_infinities(propagate(*(as_number(x, is_cast) for x in operands)), operands)

        RULES[function] = apply
        return propagate

    return enter


def _casts_scalars(model: constants.Model) -> bool:
    """Eager code may cast a scalar to the tensors' type. A bound by hand says where that is honest."""
    return model.narrow_intermediates and model.is_formula


def as_number(x: Inexact, is_cast: bool = False) -> Inexact:
    if x.value.dtype == bool:
        return x.astype(np.float64)
    if not (is_cast and x.is_setting) or x.is_stored:
        return x
    return x if x.is_exact and (round_to(x.value, x.model.storage.name) == x.value).all() else x.stored()


def _with_infinities(result: Inexact, operands: tuple[Inexact, ...]) -> Inexact:
    """What follows from an exact infinity, such as a mask's −∞, is exact. Any other NaN in a bound means none."""
    if not math.isfinite(np.add.reduce(result.bound, None)):
        is_limit = functools.reduce(np.logical_or, (np.isinf(x.value) for x in operands))
        is_known = functools.reduce(np.logical_and, (np.isfinite(x.bound) for x in operands))
        result.bound = np.where(np.isfinite(result.bound), result.bound, np.where(is_limit & is_known, 0.0, np.inf))
    return result


def unbounded(bound: Any) -> Any:
    """An error without a bound, times zero, still has none: the kernel may have met ∞ · 0."""
    return np.where(np.isnan(bound), np.inf, bound) if math.isnan(np.add.reduce(bound, None)) else bound


def _linear(value: Any, *parts: tuple[Inexact, Any]) -> Inexact:
    """A value whose error is its operands' errors, each times a slope: 1, or a function that gives it."""
    model, has_variance = parts[0][0].model, any(x.variance is not None for x, _ in parts)
    bound: Any = 0.0
    spread: Any = 0.0  # the variance of independent errors, or else the standard deviation
    for x, slope_of in parts:
        if x.is_exact:
            continue
        slope = slope_of() if callable(slope_of) else None
        error = x.bound if slope is None else slope * x.bound
        bound = error if is_zero(bound) else bound + error
        if has_variance:
            square = x.mean_square if slope is None else slope * slope * x.mean_square
            spread = spread + (square if model.independent else np.sqrt(square))
    variance = (spread if model.independent else spread * spread) if has_variance else None
    return Inexact(model, np.asarray(value), bound, variance, all(x.is_setting for x, _ in parts))


def _least(x: Inexact) -> Any:
    """The smallest magnitude that x may have."""
    return np.maximum(np.abs(x.value) - x.bound, 0.0)


def _limited(x: Inexact, span: float) -> Inexact:
    """No error is wider than the function's range."""
    x.bound = x.bound if x.is_exact else np.fmin(x.bound, span)
    return x


def is_exact_zero(x: Inexact) -> Any:
    return (x.value == 0) & (x.bound == 0)


def _is_nowhere_exact(x: Inexact) -> bool:
    return not x.is_exact and np.minimum.reduce(x.bound, None, initial=np.inf) > 0


def _correctly_rounded(result: Inexact, a: Inexact, b: Inexact) -> Inexact:
    """A sum or a product of exact operands is exact, if the type that it is rounded to holds it.

    Comparisons go by that. Only a zero loses its bound, since a kernel may take a longer formula in another order.
    """
    if (result.chain and result.chain.length > 2) or _is_nowhere_exact(a) or _is_nowhere_exact(b):
        return result
    result.rounded_once = (a.bound == 0) & (b.bound == 0)
    if not result.value.all():
        result.bound = np.where(result.rounded_once & (result.value == 0), 0.0, result.bound)
    return result


@primitive(np.add, on_booleans=np.logical_or)
def add(a: Inexact, b: Inexact) -> Inexact:
    return _correctly_rounded(in_any_order_of_terms(_linear(a.value + b.value, (a, 1), (b, 1)).rounded(), a, b), a, b)


@primitive(np.subtract)
def subtract(a: Inexact, b: Inexact) -> Inexact:
    return _correctly_rounded(in_any_order_of_terms(_linear(a.value - b.value, (a, 1), (b, 1)).rounded(), a, b), a, b)


def exact_product(a: Inexact, b: Inexact) -> Inexact:
    """Before it is rounded."""
    result = _linear(a.value * b.value, (a, lambda: b.reach), (b, lambda: np.abs(a.value)))
    result.bound = unbounded(result.bound)
    return result


def rounded_product(a: Inexact, b: Inexact) -> Inexact:
    return in_any_order_of_factors(exact_product(a, b).rounded(), a, b)


@primitive(np.multiply, on_booleans=np.logical_and)
def multiply(a: Inexact, b: Inexact) -> Inexact:
    result = _correctly_rounded(rounded_product(a, b), a, b)
    if not result.value.all():
        is_zero_times_finite = (is_exact_zero(a) | is_exact_zero(b)) & np.isfinite(result.bound)
        result.bound = np.where(is_zero_times_finite, 0.0, result.bound)
    return result


@primitive(np.divide)
def divide(a: Inexact, b: Inexact) -> Inexact:
    """Kernels also multiply by a reciprocal, which rounds once more than dividing, and may underflow.

    So what overflows, as the exponential in 1 / (1 + exp(−x)) does, has a reciprocal of 0 within the underflow.
    """
    model, value, least = a.model, a.value / b.value, _least(b)
    result = _linear(value, (a, lambda: 1 / least), (b, lambda: np.abs(value) / least))
    if np.isinf(b.value).any():
        result.bound = np.where(np.isinf(b.value) & np.isfinite(a.bound), 0.0, result.bound)
    lost = model.working.underflow  # of the reciprocal
    if model.narrow_intermediates and not result.is_setting and (_casts_scalars(model) or not b.is_setting):
        lost = Inexact(model, 1 / least).stored().bound
    result = result.plus_error(lost * a.reach).rounded(constants.DIVISION + 1)
    if not value.all():
        result.bound = np.where(is_exact_zero(a) & np.isfinite(result.bound), 0.0, result.bound)
    return in_any_order_of_factors(result, a, b, divides=True)


@primitive(np.sqrt)
def sqrt(x: Inexact) -> Inexact:
    value = np.sqrt(x.value)
    # At 0 the slope is infinite, but no error can grow past its own root.
    run = np.maximum(value + np.sqrt(_least(x)), np.sqrt(x.bound))
    result = _linear(value, (x, lambda: np.where(run > 0, 1 / run, 0.0))).rounded(constants.SQUARE_ROOT)
    result.bound = np.where(run == 0, 0.0, result.bound)
    return result


@primitive(np.exp)
def exp(x: Inexact) -> Inexact:
    result = _linear(np.exp(x.value), (x, lambda: np.exp(x.value + x.bound)))
    return result.rounded(constants.EXP + constants.EXP_SLOPE * np.abs(x.value))


@primitive(np.log)
def log(x: Inexact) -> Inexact:
    return _linear(np.log(x.value), (x, lambda: 1 / _least(x))).rounded(constants.LOG_RELATIVE, constants.LOG_ABSOLUTE)


@primitive(np.tanh)
def tanh(x: Inexact) -> Inexact:
    result = _limited(_linear(np.tanh(x.value), (x, lambda: np.cosh(_least(x)) ** -2.0)), 2.0)
    if "approx_tanh" in x.model.allow:
        result = result.plus_error(constants.APPROX_TANH * result.reach)
    return result.rounded(0.0, constants.TANH_ABSOLUTE)


@primitive(special.erf)
def erf(x: Inexact) -> Inexact:
    result = _linear(special.erf(x.value), (x, lambda: 2 / math.sqrt(math.pi) * np.exp(-(_least(x) ** 2))))
    return _limited(result, 2.0).rounded(0.0, constants.ERF_ABSOLUTE)


@primitive(special.expit)
def sigmoid(x: Inexact) -> Inexact:
    """1 / (1 + exp(−x)), written so that the exponential's overflow, which is harmless, spoils no bound."""
    value = special.expit(x.value)
    result = _linear(value, (x, lambda: special.expit(_least(x)) * special.expit(-_least(x))))
    from_exp = (1 - value) * (constants.EXP + constants.EXP_SLOPE * np.abs(x.value))
    return _limited(result, 1.0).rounded(from_exp + 1 + constants.DIVISION)


def _wave(function: Any, slope: Any, x: Inexact) -> Inexact:
    result = _limited(_linear(function(x.value), (x, lambda: np.fmin(np.abs(slope(x.value)) + x.bound, 1.0))), 2.0)
    absolute = max(constants.SINE_ABSOLUTE, constants.COSINE_ABSOLUTE) + constants.SINE_SLOPE * np.abs(x.value)
    return result.rounded(0.0, absolute)


primitive(np.sin)(functools.partial(_wave, np.sin, np.cos))
primitive(np.cos)(functools.partial(_wave, np.cos, np.sin))


@rule(np.negative)
def negative(x: Inexact) -> Inexact:
    return replace(x, value=np.asarray(-x.value))


@rule(np.absolute, np.fabs)
def absolute(x: Inexact) -> Inexact:
    return replace(x, value=np.asarray(np.abs(x.value)), chain=None)


@primitive(np.maximum, on_booleans=np.logical_or)
def maximum(a: Inexact, b: Inexact) -> Inexact:
    value, is_setting = np.asarray(np.maximum(a.value, b.value)), a.is_setting and b.is_setting
    if a.is_exact and b.is_exact:
        return Inexact(a.model, value, is_setting=is_setting)
    # An operand's error shows only by as much as it can lift that operand above the result.
    reach = [np.maximum(x.bound - (value - x.value), 0.0) for x in (a, b)]
    variance = None if a.variance is None and b.variance is None else np.maximum(a.mean_square, b.mean_square)
    return Inexact(a.model, value, np.fmax(*reach), variance, is_setting)


@primitive(np.minimum, on_booleans=np.logical_and)
def minimum(a: Inexact, b: Inexact) -> Inexact:
    return negative(maximum(negative(a), negative(b)))


@rule(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    raised = +a if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)


def with_value(x: Inexact, value: Array) -> Inexact:
    """A composition's errors, around the value that the function itself gives."""
    is_finite = np.isfinite(value)
    bound = x.bound if is_finite.all() else np.where(is_finite | (value == x.value), x.bound, np.inf)
    return replace(x, value=np.asarray(value), bound=bound)

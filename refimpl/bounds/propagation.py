"""How each numpy function passes errors on, and what it adds of its own.

A function's slope is taken at its steepest over the interval that its argument may lie in, not at the true value, so
the rules hold where first-order analysis alone would divide by zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from refimpl.bounds import model as constants
from refimpl.bounds.array import RULES, Inexact, is_zero, lift_all
from refimpl.bounds.model import Model
from refimpl.bounds.orders import in_any_order_of_factors, in_any_order_of_terms
from refimpl.core.dtypes import Array


def rule(function: Any) -> Callable[[Callable[..., Inexact]], Callable[..., Inexact]]:
    return lambda propagate: RULES.setdefault(function, propagate)


def _linear(value: Array, *parts: tuple[Inexact, Any]) -> Inexact:
    """A value whose error is its operands' errors, each times a slope (a number, or a function that gives it)."""
    bound: Any = 0.0
    variance: Any = 0.0 if all(x.variance is not None for x, _ in parts) else None
    for x, slope in parts:
        if x.is_exact:
            continue
        slope = slope() if callable(slope) else slope
        unscaled = isinstance(slope, int)
        error = x.bound if unscaled else _unbounded(slope * x.bound)
        bound = error if is_zero(bound) else bound + error
        if variance is not None:
            variance = variance + (x.variance if unscaled else slope * slope * x.variance)
    return Inexact(parts[0][0].model, np.asarray(value), bound, variance, all(x.is_setting for x, _ in parts))


def _unbounded(bound: Any) -> Any:
    """An error without a bound, times zero, still has none: the kernel may have met ∞ · 0."""
    return np.where(np.isnan(bound), np.inf, bound) if math.isnan(np.add.reduce(bound, None)) else bound


def _least(x: Inexact) -> Any:
    """The smallest magnitude that x may have."""
    return np.maximum(np.abs(x.value) - x.bound, 0.0)


@rule(np.add)
def add(a: Inexact, b: Inexact) -> Inexact:
    return in_any_order_of_terms(_linear(a.value + b.value, (a, 1), (b, 1)).rounded(), a, b)


@rule(np.subtract)
def subtract(a: Inexact, b: Inexact) -> Inexact:
    return in_any_order_of_terms(_linear(a.value - b.value, (a, 1), (b, 1)).rounded(), a, b)


def exact_product(a: Inexact, b: Inexact) -> Inexact:
    return _linear(
        a.value * b.value,
        (a, lambda: np.abs(b.value) if b.is_exact else np.abs(b.value) + b.bound),
        (b, lambda: np.abs(a.value)),
    )


@rule(np.multiply)
def multiply(a: Inexact, b: Inexact) -> Inexact:
    return in_any_order_of_factors(exact_product(a, b).rounded(), a, b)


@rule(np.divide)
def divide(a: Inexact, b: Inexact) -> Inexact:
    value, least = a.value / b.value, _least(b)
    result = _linear(value, (a, lambda: 1 / least), (b, lambda: np.abs(value) / least)).rounded(constants.DIVISION)
    return in_any_order_of_factors(result, a, b, divides=True)


@rule(np.sqrt)
def sqrt(x: Inexact) -> Inexact:
    value = np.sqrt(x.value)
    # At 0 the slope is infinite, but no error can grow past its own root.
    run = np.maximum(value + np.sqrt(_least(x)), np.sqrt(x.bound))
    return _linear(value, (x, lambda: np.where(run > 0, 1 / run, 0.0))).rounded(constants.SQUARE_ROOT)


@rule(np.exp)
def exp(x: Inexact) -> Inexact:
    result = _linear(np.exp(x.value), (x, lambda: np.exp(x.value + x.bound)))
    return result.rounded(constants.EXP + constants.EXP_SLOPE * np.abs(x.value))


@rule(np.log)
def log(x: Inexact) -> Inexact:
    result = _linear(np.log(x.value), (x, lambda: 1 / _least(x)))
    return result.rounded(constants.LOG_RELATIVE, constants.LOG_ABSOLUTE)


@rule(np.tanh)
def tanh(x: Inexact) -> Inexact:
    result = _limited(_linear(np.tanh(x.value), (x, lambda: np.cosh(_least(x)) ** -2.0)), 2.0)
    if "approx_tanh" in x.model.allow:
        result = result.plus_error(constants.APPROX_TANH * (np.abs(result.value) + result.bound))
    return result.rounded(0.0, constants.TANH_ABSOLUTE)


@rule(special.erf)
def erf(x: Inexact) -> Inexact:
    result = _linear(special.erf(x.value), (x, lambda: 2 / math.sqrt(math.pi) * np.exp(-(_least(x) ** 2))))
    return _limited(result, 2.0).rounded(0.0, constants.ERF_ABSOLUTE)


@rule(special.expit)
def sigmoid(x: Inexact) -> Inexact:
    """1 / (1 + exp(−x)), written so that the exponential's overflow, which is harmless, spoils no bound."""
    value = special.expit(x.value)
    result = _linear(value, (x, lambda: special.expit(_least(x)) * special.expit(-_least(x))))
    from_exp = (1 - value) * (constants.EXP + constants.EXP_SLOPE * np.abs(x.value))
    return _limited(result, 1.0).rounded(from_exp + 1 + constants.DIVISION)


def _limited(x: Inexact, span: float) -> Inexact:
    """No error is wider than the function's range."""
    x.bound = x.bound if x.is_exact else np.fmin(x.bound, span)
    return x


@rule(np.negative)
def negative(x: Inexact) -> Inexact:
    return -x


@rule(np.absolute)
def absolute(x: Inexact) -> Inexact:
    return _linear(np.abs(x.value), (x, 1))


@rule(np.maximum)
def maximum(a: Inexact, b: Inexact) -> Inexact:
    value = np.maximum(a.value, b.value)
    # An operand's error shows only by as much as it can lift that operand above the result.
    reach = [np.maximum(x.bound - (value - x.value), 0.0) for x in (a, b)]
    variance = None if a.variance is None or b.variance is None else np.maximum(a.variance, b.variance)
    return Inexact(a.model, np.asarray(value), np.fmax(*reach), variance, a.is_setting and b.is_setting)


@rule(np.minimum)
def minimum(a: Inexact, b: Inexact) -> Inexact:
    return -maximum(-a, -b)


@rule(np.where)
def where(condition: Array, first: Any, second: Any) -> Inexact:
    a, b = lift_all(first, second)

    def pick(x: Any, y: Any) -> Any:
        return None if x is None or y is None else 0.0 if is_zero(x) and is_zero(y) else np.where(condition, x, y)

    return Inexact(a.model, np.where(condition, a.value, b.value), pick(a.bound, b.bound), pick(a.variance, b.variance))


@rule(np.concatenate)
def concatenate(parts: Sequence[Inexact], axis: int = 0) -> Inexact:
    def join(name: str) -> Any:
        if any(getattr(part, name) is None for part in parts):
            return None
        return np.concatenate([part.in_full(getattr(part, name)) for part in parts], axis)

    return Inexact(parts[0].model, join("value"), join("bound"), join("variance"))


@rule(np.sum)
def total(x: Inexact, axis: Any = None, keepdims: bool = False) -> Inexact:
    result = x.moved(lambda array: np.asarray(array.sum(axis, keepdims=keepdims)))
    size = (np.abs(x.value) + x.bound).sum(axis, keepdims=keepdims)
    return sum_errors(result, size, x.value.size // max(result.value.size, 1))


def sum_errors(result: Inexact, size: Array, terms: int) -> Inexact:
    """A sum with its own roundings. `size` is the most that its terms' magnitudes add up to."""
    worst, typical = result.model.sum_error(terms)
    return _summed(result.plus_error(worst * size, (typical * size) ** 2 / 3), terms)


@rule(np.matmul)
def matmul(a: Inexact, b: Inexact) -> Inexact:
    return _summed(partial_product(a, b, a.shape[-1]), a.shape[-1])


def partial_product(a: Inexact, b: Inexact, terms: int) -> Inexact:
    """Some terms of a matrix product whose sums have `terms` in all. The parts' errors simply add up."""
    a, b, (worst, typical) = a.flushed(), b.flushed(), a.model.sum_error(terms, matrix=True)
    size_a, size_b = np.abs(a.value), np.abs(b.value)
    size = size_a @ size_b
    bound = worst * size
    variance = None
    if a.variance is not None and b.variance is not None:
        variance = (typical * size) ** 2 * (terms / max(a.shape[-1], 1) / 3)
    if not a.is_exact:
        bound += (1 + worst) * (a.in_full(a.bound) @ (size_b if b.is_exact else size_b + b.bound))
        variance = variance if variance is None else variance + a.in_full(a.variance) @ size_b**2
    if not b.is_exact:
        bound += (1 + worst) * (size_a @ b.in_full(b.bound))
        variance = variance if variance is None else variance + size_a**2 @ b.in_full(b.variance)
    return Inexact(a.model, a.value @ b.value, _unbounded(bound) + a.shape[-1] * product_underflow(a.model), variance)


def product_underflow(model: Model) -> float:
    """What each term of a matrix product may lose."""
    return model.storage.underflow if model.narrow_accumulator else model.working.underflow


def _summed(x: Inexact, terms: int) -> Inexact:
    return x.stored() if x.model.narrow_intermediates and terms else x

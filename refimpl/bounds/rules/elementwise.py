"""The elementwise functions that a user's formula may call.

A formula stands for every honest kernel, so where kernels differ in how they compute a function, its rule is the
coarsest of the usual ways. Most are compositions of the rules in `bounds.propagation`, and take their constants.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from refimpl.bounds import array as inexact
from refimpl.bounds import propagation
from refimpl.bounds.array import Inexact
from refimpl.bounds.carried import RULES, Carried, carry, rule
from refimpl.bounds.model import COSINE_ABSOLUTE, SINE_ABSOLUTE
from refimpl.core.dtypes import round_to

# In units of u, as in `bounds.model`.
SINE_SLOPE = 3.0  # the hardware takes x / 2π: one rounding of the constant, and two for a product that is truncated
_LONGEST_CHAIN = 3  # torch multiplies out the powers up to this one


def _lifted(propagate: Callable[..., Inexact]) -> Callable[..., Carried]:
    """A rule for `Inexact`, which also keeps exact what follows from an exact infinity, such as a mask's −∞."""

    def apply(*operands: Carried) -> Carried:
        parts = [each.inexact for each in operands]
        if operands[0].model.narrow_intermediates and not all(each.is_setting for each in parts):
            parts = [each.stored() if each.is_setting and not each.is_exact else each for each in parts]
        result = Carried.of(propagate(*parts))
        if np.isinf(result.bound).any():
            is_limit = functools.reduce(np.logical_or, (np.isinf(each.value) for each in operands))
            is_known = functools.reduce(np.logical_and, (np.isfinite(each.bound) for each in operands))
            result.bound[is_limit & is_known & np.isinf(result.bound)] = 0.0
        return result

    return apply


def _correctly_rounded(propagate: Callable[..., Inexact], a: Carried, b: Carried) -> Carried:
    """An addition or a multiplication of exact operands is exact, if the type that it is rounded to holds the result.

    Only a zero loses its bound, since a kernel may still take a longer formula in another order.
    """
    result, model = _lifted(propagate)(a, b), a.model
    is_exact = (a.bound == 0) & (b.bound == 0)
    if (result.chain and result.chain.length > 2) or not is_exact.any():
        return result
    result.bound[is_exact & (result.value == 0)] = 0.0
    if model.working.name != "float64":  # or the oracle could not tell whether it had rounded
        held_in = model.storage if model.narrow_intermediates else model.working
        is_held = (round_to(result.value, held_in.name) == result.value) & (
            abs(result.value) >= held_in.smallest_normal
        )
        result.unrounded = np.where(is_exact & is_held, result.value, np.nan)
    return result


def _is_exact_zero(x: Carried) -> Any:
    return (x.value == 0) & (x.bound == 0)


_INHERITED: tuple[Any, ...] = (
    *(np.negative, np.absolute, np.maximum, np.minimum, np.exp, np.log, np.tanh, special.erf, special.expit),
)
RULES.update({each: _lifted(inexact.RULES[each]) for each in _INHERITED})


@rule(np.add)
def add(a: Carried, b: Carried) -> Any:
    return a | b if a.dtype == b.dtype == bool else _correctly_rounded(propagation.add, a, b)


@rule(np.subtract)
def subtract(a: Carried, b: Carried) -> Carried:
    return _correctly_rounded(propagation.subtract, a, b)


@rule(np.sqrt)
def sqrt(x: Carried) -> Carried:
    result = _lifted(propagation.sqrt)(x)
    result.bound[_is_exact_zero(x)] = 0.0
    return result


@rule(np.multiply)
def multiply(a: Carried, b: Carried) -> Any:
    if a.dtype == b.dtype == bool:
        return a & b
    result = _correctly_rounded(propagation.multiply, a, b)
    result.bound[(_is_exact_zero(a) | _is_exact_zero(b)) & np.isfinite(result.bound)] = 0.0
    return result


@rule(np.reciprocal)
def reciprocal(x: Carried) -> Carried:
    """What overflows, as the exponential in 1 / (1 + exp(−x)) does, has a reciprocal of 0 within the underflow."""
    result = _lifted(propagation.divide)(carry(x, 1.0), x)
    result.bound[np.isinf(x.value)] = x.model.working.underflow
    return result


@rule(np.divide)
def divide(a: Carried, b: Carried) -> Carried:
    """Kernels multiply by a reciprocal, which rounds once more than dividing, and may underflow."""
    return _valued(a * reciprocal(b), a.inexact.value / b.inexact.value)


def _valued(x: Carried, value: Any) -> Carried:
    """A composition's bound, around the value that the function itself gives."""
    bound = np.where(np.isfinite(value) | (value == x.value), x.bound, np.inf)
    result = Carried(x.model, value, bound, x.is_setting)
    result.chain, result.unrounded = x.chain, x.unrounded
    return result


def _composed(function: Any, formula: Callable[..., Any]) -> None:
    RULES[function] = lambda *xs: _valued(formula(*xs), function(*(x.inexact.value for x in xs)))


_composed(np.positive, lambda x: x)
_composed(np.fabs, abs)
_composed(np.square, lambda x: x * x)
_composed(np.log1p, lambda x: np.log(1 + x))
_composed(np.expm1, lambda x: np.exp(x) - 1)
_composed(np.exp2, lambda x: np.exp(x * math.log(2)))
_composed(np.log2, lambda x: np.log(x) / math.log(2))
_composed(np.log10, lambda x: np.log(x) / math.log(10))
_composed(np.sinh, lambda x: (np.exp(x) - np.exp(-x)) * 0.5)
_composed(np.cosh, lambda x: (np.exp(x) + np.exp(-x)) * 0.5)
_composed(np.tan, lambda x: np.sin(x) / np.cos(x))
_composed(np.hypot, lambda a, b: np.sqrt(a * a + b * b))
_composed(np.logaddexp, lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))
_composed(np.arcsinh, lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)))
_composed(np.arctanh, lambda x: 0.5 * np.log((1 + x) / (1 - x)))
_composed(np.copysign, lambda a, b: np.where((b < 0) | ((b == 0) & np.signbit(b.value)), -abs(a), abs(a)))
_composed(np.heaviside, lambda x, at_zero: np.where(x == 0, at_zero, x > 0))
_composed(special.erfc, lambda x: 1 - special.erf(x))
_composed(special.ndtr, lambda x: 0.5 * (1 + special.erf(x * math.sqrt(0.5))))
_composed(special.logit, lambda x: np.log(x / (1 - x)))
_composed(special.log_expit, lambda x: -np.logaddexp(0.0, -x))
_composed(special.xlogy, lambda x, y: x * np.log(np.where(x == 0, 1.0, y)))


@rule(np.power, np.float_power)
def power(x: Any, p: Any) -> Carried:
    """Small powers by products and roots, and the rest as exp(p · log |x|), which is CUDA's __powf."""
    value = np.power(x.inexact.value, p.inexact.value)
    n = float(p.value) if p.is_setting and not p.ndim and not p.bound else math.nan
    if n == 0:
        return Carried(x.model, value, 0.0, x.is_setting)
    if abs(n) == 0.5 or abs(n) in range(1, _LONGEST_CHAIN + 1):
        positive = np.sqrt(x) if abs(n) == 0.5 else functools.reduce(multiply, [x] * int(abs(n)))
        return _valued(positive if n > 0 else reciprocal(positive), value)
    result = np.exp(p * np.log(abs(x)))
    # Near 0 the logarithm has no bound, but the result can only lie between ± the power of the largest |x|.
    largest = (np.abs(x.value) + x.bound) ** (p.value - p.bound)
    is_near_zero = (np.abs(x.value) <= x.bound) & (x.bound < 0.5) & (p.value > p.bound)
    ranged = Carried.of(Inexact(x.model, largest).rounded())
    bound = np.where(is_near_zero, 2 * largest + ranged.bound, np.where(np.isfinite(value), result.bound, np.inf))
    return Carried(x.model, value, bound, result.is_setting)


def _wave(function: Any, slope: Any, x: Inexact) -> Inexact:
    moved = np.fmin(np.fmin(np.abs(slope(x.value)) + x.bound, 1.0) * x.bound, 2.0)
    result = Inexact(x.model, function(x.value), moved, None, x.is_setting)
    return result.rounded(0.0, max(SINE_ABSOLUTE, COSINE_ABSOLUTE) + SINE_SLOPE * np.abs(x.value))


RULES[np.sin] = _lifted(functools.partial(_wave, np.sin, np.cos))
RULES[np.cos] = _lifted(functools.partial(_wave, np.cos, np.sin))


def _stepped(function: Any, x: Carried) -> Carried:
    """A rising staircase is exact, but an error may reach another step."""
    value, low, high = (function(x.inexact.value + side * x.doubt if side else x.inexact.value) for side in (0, -1, 1))
    return Carried.of(Inexact(x.model, value, np.maximum(high - value, value - low), None, x.is_setting))


RULES.update({each: functools.partial(_stepped, each) for each in (np.sign, np.floor, np.ceil, np.rint, np.trunc)})


@rule(np.round, np.around)
def nearest(a: Carried) -> Carried:
    return _stepped(np.rint, a)


@rule(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    raised = +a if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)

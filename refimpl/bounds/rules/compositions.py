"""Functions that kernels build from the elementary ones. Each has the errors of its usual formula."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from refimpl.bounds.array import Inexact, constant
from refimpl.bounds.rules.elementwise import as_number, is_exact_zero, with_value
from refimpl.bounds.table import RULES, rule

_LONGEST_CHAIN = 3  # torch multiplies out the powers up to this one


def _composed(function: Any, formula: Callable[..., Any]) -> None:
    RULES[function] = lambda *xs: with_value(formula(*xs), function(*(as_number(x).value for x in xs)))


_composed(np.positive, lambda x: x)
_composed(np.reciprocal, lambda x: 1 / x)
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
_composed(np.logaddexp, lambda a, b: np.maximum(a, b) + np.log(1 + np.exp(-abs(_difference(a, b)))))
_composed(np.arcsinh, lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)))
_composed(np.arctanh, lambda x: 0.5 * np.log((1 + x) / (1 - x)))
_composed(np.copysign, lambda a, b: np.where((b < 0) | ((b == 0) & np.signbit(b.value)), -abs(a), abs(a)))
_composed(np.heaviside, lambda x, at_zero: np.where(x == 0, at_zero, x > 0))
_composed(special.erfc, lambda x: 1 - special.erf(x))
_composed(special.ndtr, lambda x: 0.5 * (1 + special.erf(x * math.sqrt(0.5))))
_composed(special.logit, lambda x: np.log(x / (1 - x)))
_composed(special.log_expit, lambda x: -np.logaddexp(0.0, -x))
_composed(special.xlogy, lambda x, y: x * np.log(np.where(x == 0, 1.0, y)))


def _difference(a: Inexact, b: Inexact) -> Inexact:
    """softplus is written logaddexp(0, x), and no kernel of it subtracts that 0."""
    return b if not a.ndim and is_exact_zero(a) else a if not b.ndim and is_exact_zero(b) else a - b


@rule(np.power, np.float_power)
def power(x: Any, p: Any) -> Inexact:
    """Small powers by products and roots, and the rest as exp(p · log |x|), which is CUDA's __powf."""
    value = np.power(as_number(x).value, as_number(p).value)
    n = float(p.value) if p.is_setting and not p.ndim and not p.bound else math.nan
    if n == 0:
        return Inexact(x.model, np.asarray(value), is_setting=x.is_setting)
    if abs(n) == 0.5 or abs(n) in range(1, _LONGEST_CHAIN + 1):
        positive = np.sqrt(x) if abs(n) == 0.5 else functools.reduce(np.multiply, [x] * int(abs(n)))
        return with_value(positive if n > 0 else constant(x.model, 1.0) / positive, value)
    result = np.exp(p * np.log(abs(x)))
    # Near 0 the logarithm has no bound, but the result can only lie between ± the power of the largest |x|.
    largest = np.asarray(x.reach ** (p.value - p.bound))
    is_near_zero = (np.abs(x.value) <= x.bound) & (x.bound < 0.5) & (p.value > p.bound)
    ranged = 2 * largest + Inexact(x.model, largest).rounded().bound
    bound = np.where(is_near_zero, ranged, np.where(np.isfinite(value), result.bound, np.inf))
    return Inexact(x.model, np.asarray(value), bound, is_setting=result.is_setting)

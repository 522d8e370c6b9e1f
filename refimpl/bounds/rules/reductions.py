"""Sums, products and extremes along an axis. Each may be taken in any order."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact, check_index, lift_all
from refimpl.bounds.depth import note_sum
from refimpl.bounds.model import LONGEST_SUM
from refimpl.bounds.rules.elementwise import unbounded
from refimpl.bounds.rules.indexing import target
from refimpl.bounds.spread import FEWEST_TERMS, signs_are_mixed
from refimpl.bounds.table import RULES, rule
from refimpl.core.arrays import pairwise_sum
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput


def summed(x: Inexact, add_up: Callable[[Array], Any], terms: int, *, with_variance: bool | None = None) -> Inexact:
    """Sums of so many terms each. Unless told, they have a variance if the spread test applies to them."""
    model, value = x.model, np.asarray(add_up(x.value))
    note_sum(is_exact=x.is_exact)
    if with_variance is None:
        with_variance = model.spread and terms >= FEWEST_TERMS and signs_are_mixed(value, np.square(x.value))
    variance = None
    if with_variance:
        squares = x.in_full(x.mean_square)
        variance = add_up(squares) if model.independent else np.square(add_up(np.sqrt(squares)))
    result = Inexact(model, value, 0.0 if x.is_exact else add_up(x.in_full(x.bound)), variance, x.is_setting)
    return sum_errors(result, add_up(x.reach), terms)


def sum_errors(result: Inexact, size: Array, terms: int) -> Inexact:
    """A sum with its own roundings. `size` is the most that its terms' magnitudes add up to."""
    worst, typical = result.model.sum_error(terms)
    result = result.plus_error(unbounded(worst * size), (typical * size) ** 2 / 3)
    return result.as_intermediate() if terms else result


def count_terms(a: Inexact, axis: Any) -> int:
    return int(a.size if axis is None else math.prod(a.shape[each] for each in np.atleast_1d(axis)))


def _numbers(a: Inexact) -> Inexact:
    return a.astype(np.float64) if a.dtype == bool else a.snapshot()


@rule(np.sum)
def total(a: Inexact, axis: Any = None, *, keepdims: bool = False) -> Inexact:
    if a.dtype == bool:  # a count is exact
        return _numbers(a).moved(lambda array: array.sum(axis, keepdims=keepdims))
    return summed(a.snapshot(), lambda array: pairwise_sum(array, axis, keepdims=keepdims), count_terms(a, axis))


@rule(np.mean)
def mean(a: Inexact, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total(a, axis, keepdims=keepdims) / count_terms(a, axis)


@rule(np.var)
def variance(a: Inexact, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    """In two passes. That covers Welford's method, but not the mean of squares less the square of the mean."""
    centred = a - mean(a, axis, keepdims=True)
    return total(centred * centred, axis, keepdims=keepdims) / max(count_terms(a, axis) - ddof, 0)


@rule(np.std)
def deviation(a: Inexact, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(a, axis, ddof=ddof, keepdims=keepdims))


@rule(np.linalg.norm)
def norm(x: Inexact, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord != 2 or np.ndim(axis) or (axis is None and x.ndim > 1)):
        raise InvalidInput(f"np.linalg.norm has a rule for the root of a sum of squares alone, not for ord={ord!r}")
    return np.sqrt(total(x * x, axis, keepdims=keepdims))


@rule(np.cumsum)
def running_total(a: Inexact, axis: int | None = None) -> Inexact:
    """Each element is a sum of the terms up to it."""
    x, axis = (_numbers(a.flatten()), 0) if axis is None else (_numbers(a), axis)
    roundings, length = np.minimum(np.ones(x.shape).cumsum(axis), LONGEST_SUM), x.shape[axis]
    each = x.model.sum_error(length)[0] / max(min(length, LONGEST_SUM), 1)
    bound = x.in_full(x.bound).cumsum(axis) + each * roundings * x.reach.cumsum(axis)
    return Inexact(x.model, x.value.cumsum(axis), unbounded(bound)).as_intermediate()


@rule(np.max, np.amax)
def largest(a: Inexact, axis: Any = None, *, keepdims: bool = False, initial: float = -math.inf) -> Inexact:
    """An element's error shows only by as much as it can lift that element above the result."""
    x, start = _numbers(a), {} if initial == -math.inf and count_terms(a, axis) else {"initial": initial}
    top = x.value.max(axis, keepdims=True, **start)  # type: ignore[call-overload]
    reach = np.where(np.isinf(x.bound), np.inf, x.bound - np.where(x.value == top, 0.0, top - x.value))
    bound = reach.max(axis, keepdims=keepdims, initial=0.0)
    return Inexact(a.model, np.asarray(top).reshape(bound.shape), unbounded(bound) if bound.any() else 0.0)


@rule(np.min, np.amin)
def least(a: Inexact, axis: Any = None, *, keepdims: bool = False, initial: float = math.inf) -> Any:
    return -largest(-_numbers(a), axis, keepdims=keepdims, initial=-initial)


@rule(np.prod)
def product(a: Inexact, axis: Any = None, *, keepdims: bool = False) -> Inexact:
    return _multiplied(_numbers(a), lambda array: array.prod(axis, keepdims=keepdims), count_terms(a, axis))


@rule(np.cumprod)
def running_product(a: Inexact, axis: int | None = None) -> Inexact:
    return _multiplied(_numbers(a), lambda array: array.cumprod(axis), np.ones(a.shape).cumsum(axis))


def _multiplied(x: Inexact, multiply: Callable[[Any], Any], factors: Any) -> Inexact:
    """In any order, so the small factors may underflow before the large ones come, and the large ones overflow."""
    model = x.model
    held_in = model.storage if model.narrow_intermediates or model.narrow_accumulator else model.working
    value, largest, growth = multiply(x.value), multiply(x.reach), multiply(np.maximum(x.reach, 1.0))
    rounding = largest * np.expm1(factors * max(model.unit, held_in.unit)) + factors * held_in.underflow * growth
    bound = np.where(growth < held_in.largest, largest - np.abs(value) + rounding, np.inf)
    return Inexact(model, np.asarray(value), unbounded(bound))


@rule(np.trace)
def trace(a: Inexact, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Inexact:
    return total(a.diagonal(offset, axis1, axis2), -1)


@rule(np.diff)
def difference(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        last = np.moveaxis(a, axis, -1)
        a = np.moveaxis(last[..., 1:] - last[..., :-1], -1, axis)
    return a


@rule((np.add, "at"))
def add_at(array: Any, index: Any, values: Any) -> None:
    """As with atomics: each place gets a sum in any order."""
    check_index(index)
    start, terms = lift_all(target(array), values)
    value, bound, size = start.value.copy(), np.array(start.in_full(start.bound)), np.array(np.abs(start.value))
    count = np.ones(start.shape)
    for sums, each in ((value, terms.value), (bound, terms.bound), (size, abs(terms.value)), (count, 1.0)):
        np.add.at(sums, index, each)
    result = sum_errors(Inexact(start.model, value, bound), size + bound, int(count.max(initial=1)))
    array[...] = np.where(count > 1, result, start)


def from_axis_zero(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """A ufunc's method, whose default axis is the first."""
    return lambda a, axis=0, **options: reduce(a, axis, **options)


_REDUCTIONS = {np.add: total, np.multiply: product, np.maximum: largest, np.minimum: least}
RULES.update({(function, "reduce"): from_axis_zero(each) for function, each in _REDUCTIONS.items()})
RULES[np.add, "accumulate"] = from_axis_zero(running_total)
RULES[np.multiply, "accumulate"] = from_axis_zero(running_product)

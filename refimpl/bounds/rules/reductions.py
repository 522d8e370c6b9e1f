"""The sums, products and extremes along an axis that a user's formula may call. A sum may be taken in any order."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.bounds import propagation
from refimpl.bounds.array import Inexact
from refimpl.bounds.carried import METHODS, Carried, carry, rule, writable
from refimpl.bounds.model import LONGEST_SUM
from refimpl.bounds.rules.conditions import as_condition
from refimpl.core.errors import InvalidInput


@rule(np.sum)
def total(a: Carried, axis: Any = None, *, keepdims: bool = False) -> Carried:
    if a.dtype == bool:  # a count is exact
        return a.astype(np.float64).moved(lambda array: array.sum(axis, keepdims=keepdims))
    return Carried.of(propagation.total(a.inexact, axis, keepdims))


def _count(a: Carried, axis: Any) -> int:
    return int(a.size if axis is None else math.prod(a.shape[each] for each in np.atleast_1d(axis)))


@rule(np.mean)
def mean(a: Carried, axis: Any = None, *, keepdims: bool = False) -> Any:
    return total(a, axis, keepdims=keepdims) / _count(a, axis)


@rule(np.var)
def variance(a: Carried, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    """In two passes. That covers Welford's method, but not the mean of squares less the square of the mean."""
    centred = a - mean(a, axis, keepdims=True)
    return total(centred * centred, axis, keepdims=keepdims) / max(_count(a, axis) - ddof, 0)


@rule(np.std)
def deviation(a: Carried, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(a, axis, ddof=ddof, keepdims=keepdims))


@rule(np.linalg.norm)
def norm(x: Carried, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (ord != 2 or np.ndim(axis) or (axis is None and x.ndim > 1)):
        raise InvalidInput(f"np.linalg.norm has a rule for the root of a sum of squares alone, not for ord={ord!r}")
    return np.sqrt(total(x * x, axis, keepdims=keepdims))


@rule(np.cumsum)
def running_total(a: Carried, axis: int | None = None) -> Carried:
    """Each element is a sum of the terms up to it."""
    x, axis = (a.flatten().inexact, 0) if axis is None else (a.inexact, axis)
    result, length = x.moved(lambda array: array.cumsum(axis)), x.shape[axis]
    roundings = np.minimum(np.ones(x.shape).cumsum(axis), LONGEST_SUM)
    each = x.model.sum_error(length)[0] / max(min(length, LONGEST_SUM), 1)
    result = result.plus_error(each * roundings * (np.abs(x.value) + x.bound).cumsum(axis))
    return Carried.of(result.stored() if x.model.narrow_intermediates else result)


@rule(np.max, np.amax)
def largest(a: Carried, axis: Any = None, *, keepdims: bool = False, initial: float = -math.inf) -> Carried:
    """An element's error shows only by as much as it can lift that element above the result."""
    values, start = a.inexact.value, {} if initial == -math.inf and _count(a, axis) else {"initial": initial}
    top = values.max(axis, keepdims=True, **start)  # type: ignore[call-overload]
    reach = np.where(np.isinf(a.bound), np.inf, a.bound - np.where(values == top, 0.0, top - values))
    bound = reach.max(axis, keepdims=keepdims, initial=0.0)
    return Carried.of(Inexact(a.model, top.reshape(bound.shape), bound))


@rule(np.min, np.amin)
def least(a: Carried, axis: Any = None, *, keepdims: bool = False, initial: float = math.inf) -> Any:
    return -largest(-a, axis, keepdims=keepdims, initial=-initial)


@rule(np.any)
def some(a: Carried, axis: Any = None, *, keepdims: bool = False) -> Carried:
    test = as_condition(a)
    is_open = test.bound > 0
    surely, maybe, value = (
        each.any(axis, keepdims=keepdims) for each in (test.value & ~is_open, test.value | is_open, test.value)
    )
    return Carried(a.model, value, (maybe & ~surely).astype(np.float64))


@rule(np.all)
def every(a: Carried, axis: Any = None, *, keepdims: bool = False) -> Any:
    return ~some(~as_condition(a), axis, keepdims=keepdims)


@rule(np.prod)
def product(a: Carried, axis: Any = None, *, keepdims: bool = False) -> Carried:
    return _multiplied(a, lambda array: array.prod(axis, keepdims=keepdims), _count(a, axis))


@rule(np.cumprod)
def running_product(a: Carried, axis: int | None = None) -> Carried:
    return _multiplied(a, lambda array: array.cumprod(axis), np.ones(a.shape).cumsum(axis))


def _multiplied(a: Carried, multiply: Callable[[Any], Any], factors: Any) -> Carried:
    """In any order, so the small factors may underflow before the large ones come, and the large ones overflow."""
    x, model = a.inexact, a.model
    held_in = model.storage if model.narrow_intermediates or model.narrow_accumulator else model.working
    size = np.abs(x.value) + x.bound
    value, largest, growth = multiply(x.value), multiply(size), multiply(np.maximum(size, 1.0))
    rounding = largest * np.expm1(factors * max(model.unit, held_in.unit)) + factors * held_in.underflow * growth
    bound = np.where(growth < held_in.largest, largest - np.abs(value) + rounding, np.inf)
    return Carried.of(Inexact(model, np.asarray(value), bound))


@rule(np.trace)
def trace(a: Carried, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Carried:
    return total(a.diagonal(offset, axis1, axis2), -1)


@rule(np.diff)
def difference(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        last = np.moveaxis(a, axis, -1)
        a = np.moveaxis(last[..., 1:] - last[..., :-1], -1, axis)
    return a


def log_sum_exp(a: Carried, axis: Any = None, *, keepdims: bool = False) -> Any:
    top = largest(a, axis, keepdims=True)
    top = np.where(np.isinf(top.value), 0.0, top)  # type: ignore[assignment]
    result = np.log(total(np.exp(a - top), axis, keepdims=True)) + top
    return result if keepdims else np.squeeze(result, axis)


def _add_at(array: Any, index: Any, values: Any) -> None:
    """As with atomics: each place gets a sum in any order."""
    start, terms = writable(array), carry(array, values)
    array[index]  # refuses an index that depends on the values
    value, bound, size, count = start.value.copy(), start.bound.copy(), abs(start.value), np.ones(start.shape)
    for sums, each in ((value, terms.value), (bound, terms.bound), (size, abs(terms.value)), (count, 1.0)):
        np.add.at(sums, index, each)
    result = propagation.sum_errors(Inexact(start.model, value, bound), size + bound, int(count.max(initial=1)))
    array[...] = np.where(count > 1, Carried.of(result), start)


def _from_axis_zero(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=0, **options: reduce(a, axis, **options)


_REDUCTIONS = {np.add: total, np.multiply: product, np.maximum: largest, np.minimum: least, np.logaddexp: log_sum_exp}
METHODS.update({(function, "reduce"): _from_axis_zero(each) for function, each in _REDUCTIONS.items()})
METHODS[np.add, "accumulate"] = _from_axis_zero(running_total)
METHODS[np.multiply, "accumulate"] = _from_axis_zero(running_product)
METHODS[np.add, "at"] = _add_at

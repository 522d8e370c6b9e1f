"""Comparisons, steps, and the choices that rest on them. Within its error, each may go either way in a kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact, is_zero, lift_all
from refimpl.bounds.rules.elementwise import unbounded
from refimpl.bounds.table import RULES, rule
from refimpl.core.dtypes import Array, round_to
from refimpl.core.errors import InvalidInput


def doubt(x: Inexact) -> Any:
    """The bound that a comparison or a step goes by: an exact tie goes the same way in every kernel."""
    if x.rounded_once is False or x.model.working.name == "float64":  # the oracle cannot tell whether that rounded
        return x.bound
    held_in = x.model.storage if x.model.narrow_intermediates else x.model.working
    is_held = (round_to(x.value, held_in.name) == x.value) & (np.abs(x.value) >= held_in.smallest_normal)
    return np.where(x.rounded_once & is_held, 0.0, x.bound)


def _numbers(x: Inexact) -> Array:
    return x.value.astype(np.float64, copy=False)


def _condition(like: Sequence[Inexact], value: Any, is_open: Any) -> Inexact:
    bound = np.asarray(is_open, np.float64) if np.any(is_open) else 0.0
    return Inexact(like[0].model, np.asarray(value), bound, is_setting=all(x.is_setting for x in like))


def _compared(function: Any, a: Inexact, b: Inexact) -> Inexact:
    x, y, reach = _numbers(a), _numbers(b), doubt(a) + doubt(b)
    return _condition((a, b), function(x, y), not is_zero(reach) and (reach > 0) & ~(np.abs(x - y) > reach))


def _classified(function: Any, x: Inexact) -> Inexact:
    return _condition((x,), function(x.value), np.isinf(x.bound))


def _stepped(function: Any, x: Inexact) -> Inexact:
    """A rising staircase is exact, but an error may reach another step."""
    value, low, high = (function(_numbers(x) + side * doubt(x) if side else _numbers(x)) for side in (0, -1, 1))
    return Inexact(x.model, np.asarray(value), unbounded(np.maximum(high - value, value - low)), None, x.is_setting)


for _rule, _functions in (
    (_compared, (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)),
    (_classified, (np.isnan, np.isinf, np.isfinite)),
    (_stepped, (np.sign, np.floor, np.ceil, np.rint, np.trunc)),
):
    RULES.update({each: functools.partial(_rule, each) for each in _functions})


@rule(np.round, np.around)
def nearest(a: Inexact) -> Inexact:
    return _stepped(np.rint, a)


def as_condition(x: Inexact) -> Any:
    return x if x.dtype == bool else x != 0


@rule(np.logical_not, np.invert)
def negation(x: Inexact) -> Inexact:
    x = as_condition(x)
    return _condition((x,), ~x.value, x.bound > 0)


@rule(np.logical_and, np.bitwise_and)
def conjunction(a: Inexact, b: Inexact) -> Inexact:
    a, b = as_condition(a), as_condition(b)
    may_hold = (a.value | (a.bound > 0)) & (b.value | (b.bound > 0))
    return _condition((a, b), a.value & b.value, may_hold & (np.maximum(a.bound, b.bound) > 0))


@rule(np.logical_or, np.bitwise_or)
def disjunction(a: Inexact, b: Inexact) -> Inexact:
    return negation(conjunction(negation(a), negation(b)))


@rule(np.any)
def some(a: Inexact, axis: Any = None, *, keepdims: bool = False) -> Inexact:
    test = as_condition(a)
    is_open = test.in_full(test.bound) > 0
    surely, maybe, value = (
        each.any(axis, keepdims=keepdims) for each in (test.value & ~is_open, test.value | is_open, test.value)
    )
    return _condition((a,), value, maybe & ~surely)


@rule(np.all)
def every(a: Inexact, axis: Any = None, *, keepdims: bool = False) -> Inexact:
    return negation(some(negation(a), axis, keepdims=keepdims))


@rule(np.where)
def where(condition: Any, *branches: Any) -> Inexact:
    """Where the condition is within its error, a kernel may take either branch."""
    if len(branches) != 2:
        raise InvalidInput("np.where(condition) gives places that may differ in a kernel. Give it both branches")
    test, a, b = lift_all(condition, *branches)
    test = as_condition(test)
    bound: Any = 0.0 if a.is_exact and b.is_exact else np.where(test.value, a.bound, b.bound)
    has_variance = a.variance is not None or b.variance is not None
    variance = np.where(test.value, a.mean_square, b.mean_square) if has_variance else None
    if not test.is_exact:
        gap = np.where(a.value == b.value, 0.0, np.abs(_numbers(a) - _numbers(b)))
        across = unbounded(gap) + np.where(test.value, b.bound, a.bound)
        bound = np.where(test.bound > 0, np.maximum(bound, across), bound)
        variance = None if variance is None else np.where(test.bound > 0, bound * bound, variance)
    is_setting, is_stored = all(x.is_setting for x in (test, a, b)), a.is_stored and b.is_stored
    return Inexact(a.model, np.where(test.value, a.value, b.value), bound, variance, is_setting, is_stored)


@rule(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default

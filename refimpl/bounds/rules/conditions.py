"""Comparisons, and the choices that rest on them. Within its error, a comparison may go either way in a kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from refimpl.bounds.carried import RULES, Carried, carry_all, rule
from refimpl.core.errors import InvalidInput


def _compared(function: Any, a: Carried, b: Carried) -> Carried:
    x, y, reach = a.inexact.value, b.inexact.value, a.doubt + b.doubt
    is_open = (reach > 0) & ~(np.abs(x - y) > reach)
    return Carried(a.model, function(x, y), is_open.astype(np.float64), a.is_setting and b.is_setting)


for _function in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal):
    RULES[_function] = functools.partial(_compared, _function)


def _classified(function: Any, x: Carried) -> Carried:
    return Carried(x.model, function(x.value), np.isinf(x.bound).astype(np.float64), x.is_setting)


RULES.update({each: functools.partial(_classified, each) for each in (np.isnan, np.isinf, np.isfinite)})


def as_condition(x: Carried) -> Any:
    return x if x.dtype == bool else x != 0


@rule(np.logical_not, np.invert)
def negation(x: Carried) -> Carried:
    x = as_condition(x)
    return Carried(x.model, ~x.value, x.bound.copy(), x.is_setting)


@rule(np.logical_and, np.bitwise_and)
def conjunction(a: Carried, b: Carried) -> Carried:
    a, b = as_condition(a), as_condition(b)
    may_hold = (a.value | (a.bound > 0)) & (b.value | (b.bound > 0))
    return Carried(a.model, a.value & b.value, may_hold * np.maximum(a.bound, b.bound), a.is_setting and b.is_setting)


@rule(np.logical_or, np.bitwise_or)
def disjunction(a: Carried, b: Carried) -> Carried:
    return negation(conjunction(negation(a), negation(b)))


@rule(np.where)
def where(condition: Any, *branches: Any) -> Carried:
    """Where the condition is within its error, a kernel may take either branch."""
    if len(branches) != 2:
        raise InvalidInput("np.where(condition) gives places that may differ in a kernel. Give it both branches")
    test, a, b = carry_all(condition, *branches)
    test = as_condition(test)
    bound = np.where(test.value, a.bound, b.bound)
    if test.bound.any():
        gap = np.where(a.value == b.value, 0.0, np.abs(a.inexact.value - b.inexact.value))
        across = np.where(np.isnan(gap), np.inf, gap) + np.where(test.value, b.bound, a.bound)
        bound = np.where(test.bound > 0, np.maximum(bound, across), bound)
    return Carried(a.model, np.where(test.value, a.value, b.value), bound, all(x.is_setting for x in (test, a, b)))


@rule(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default

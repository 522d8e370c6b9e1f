"""Running a formula to learn what its spec does not say."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.bounds.table import SIZES
from refimpl.core.axes import Dims
from refimpl.core.dtypes import INTEGERS
from refimpl.core.errors import InvalidInput
from refimpl.core.spec import Operand
from refimpl.defining.formulas import Formula
from refimpl.defining.small_calls import SmallCall, SmallCalls, carried_values_of, values_of

_PRIMES = (17, 19, 23, 29, 31, 37)  # with these as the axes' sizes, an array's size tells which axes it has
_MOST_DOUBLINGS = 7  # a constraint may want a multiple of some power of two


def output_names(calls: SmallCalls, formula: Any) -> list[str]:
    """A dict's or a named tuple's own names, else out, out2 and so on."""
    small = calls.all[0]
    with small.blamed():
        result = formula.raw(small.arguments)
    if isinstance(result, Mapping) or hasattr(result, "_fields"):
        return list(getattr(result, "_fields", result))
    return ["out", *(f"out{i + 1}" for i in range(1, len(result) if isinstance(result, tuple | list) else 1))]


def shaped_otherwise(calls: SmallCalls, names: Sequence[str]) -> list[str]:
    """The outputs among these that do not always have the first operand's shape."""
    found = set()
    unequal = calls.at(_pinned_to_primes(calls)[0]) if names else None
    for small in (*calls.all, unequal) if unequal else calls.all:
        with small.blamed():
            parts = values_of(calls.operator, small.arguments)
        found |= {name for name, part in parts.items() if part.shape != small.arguments[calls.spec.first].shape}
    return [name for name in names if name in found]


def shape_of(formula: Formula, slot: str, facts: Mapping[str, Any], leading: Dims) -> Dims:
    """Of one such output. Only an optional operand is among the facts, and it is None there if it is left out."""
    operands = formula.spec.operands.items()
    shapes = tuple(each.shape.sizes(facts, leading) if facts.get(name, True) else None for name, each in operands)
    return _shapes(formula, shapes, tuple(facts[name] for name in formula.spec.options)).get(slot, ())


@functools.lru_cache(maxsize=256)
def _shapes(formula: Formula, shapes: tuple[Dims | None, ...], options: tuple[Any, ...]) -> dict[str, Dims]:
    """From a run on zeros. A call that is invalid on purpose has no outputs."""
    operands = {name: _zeros(each, shape) for (name, each), shape in zip(formula.spec.operands.items(), shapes)}
    try:
        parts = formula.by_name(operands | dict(zip(formula.spec.options, options)))
    except InvalidInput:
        return {}
    return {name: part.shape for name, part in parts.items()}


def _zeros(operand: Operand, shape: Dims | None) -> Any:
    kind = operand.dtypes[0] if operand.dtypes else "float64"
    return None if shape is None else np.zeros(shape, kind if kind == "bool" or kind in INTEGERS else "float64")


def _run_every_formula(calls: SmallCalls, small: SmallCall) -> None:
    for direction in calls.operator.directions:
        for formula in direction.formulas:
            values_of(direction, small.arguments, formula)
            carried_values_of(direction, small.arguments, formula)


def never_empty(calls: SmallCalls) -> list[str]:
    """The axes that the formulas cannot take at size 0, as a maximum cannot."""
    found = []
    for axis, pins in itertools.product(calls.axes, calls.settings()):
        if axis not in found and calls.space.allows(axis, 0) and (small := calls.at(pins | {axis: 0})):
            try:
                _run_every_formula(calls, small)
            except InvalidInput:
                found.append(axis)
    return found


def intermediates(calls: SmallCalls) -> list[list[str]]:
    """The axes of the largest arrays that the formulas make. Attention's scores have two lengths, or one twice."""
    pins, primes = _pinned_to_primes(calls)
    sizes: set[int] = set()
    token = SIZES.set(sizes)
    try:
        if small := calls.at(pins):
            with small.blamed():
                _run_every_formula(calls, small)
    finally:
        SIZES.reset(token)
    found = {tuple(axis for axis, p in primes.items() for n in (1, 2, 3) if size % p**n == 0) for size in sizes - {0}}
    counts = [collections.Counter(each) for each in sorted(found)]
    return [list(each.elements()) for each in counts if each and not any(each < other for other in counts)]


def _pinned_to_primes(calls: SmallCalls) -> tuple[dict[str, object], dict[str, int]]:
    """Settings in which each axis that may be long is a multiple of a prime of its own, and those primes."""
    pins, primes = dict(calls.present), {}
    growing = [name for name in calls.axes if calls.spec.axes[name].long or calls.spec.axes[name].tiles]
    for axis, prime in zip(growing, _PRIMES):
        sizes = (prime << n for n in range(_MOST_DOUBLINGS) if calls.space.allows(axis, prime << n))
        if size := next((size for size in sizes if calls.recipe(pins | {axis: size})), None):
            pins[axis], primes[axis] = size, prime
    return pins, primes

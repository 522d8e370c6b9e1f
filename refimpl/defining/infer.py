"""Running a formula to learn what its spec does not say."""

import collections
import itertools
from collections.abc import Mapping, Sequence

from refimpl.bounds.carried import SIZES
from refimpl.bounds.model import Model
from refimpl.core.errors import InvalidInput
from refimpl.defining.small_calls import SmallCalls

MODEL = Model.of("float32", "float32", frozenset())
_PRIMES = (17, 19, 23, 29, 31, 37)  # with these as the axes' sizes, an array's size tells which axes it has
_MOST_DOUBLINGS = 7  # a constraint may want a multiple of some power of two


def output_names(calls: SmallCalls) -> list[str]:
    """A dict's or a named tuple's own names, else out, out2 and so on."""
    small = calls.all[0]
    with small.blamed():
        result = calls.operator.formulas[0].raw(small.arguments)
    if isinstance(result, Mapping) or hasattr(result, "_fields"):
        return list(getattr(result, "_fields", result))
    return ["out", *(f"out{i + 1}" for i in range(1, len(result) if isinstance(result, tuple | list) else 1))]


def shaped_otherwise(calls: SmallCalls, names: Sequence[str]) -> list[str]:
    """The outputs among these that do not always have the first operand's shape."""
    found = set()
    unequal = calls.at(_pinned_to_primes(calls)[0]) if names else None
    for small in (*calls.all, unequal) if unequal else calls.all:
        with small.blamed():
            parts = calls.operator.formulas[0].values(small.arguments)
        found |= {name for name, part in parts.items() if part.shape != small.arguments[calls.spec.first].shape}
    return [name for name in names if name in found]


def never_empty(calls: SmallCalls) -> list[str]:
    """The axes that the formulas cannot take at size 0, as a maximum cannot."""
    found = []
    for axis, pins in itertools.product(calls.axes, calls.settings()):
        if axis not in found and calls.space.allows(axis, 0) and (small := calls.at(pins | {axis: 0})):
            try:
                for formula in (each for half in calls.operator.pair for each in half.formulas):
                    formula.values(small.arguments)
                    formula.errors(MODEL, small.arguments)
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
                for formula in (each for half in calls.operator.pair for each in half.formulas):
                    formula.errors(MODEL, small.arguments)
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

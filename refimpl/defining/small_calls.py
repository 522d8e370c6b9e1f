"""The few small calls that a definition is run on, and what they show that its spec does not say."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.model import Model
from refimpl.bounds.operands import value_of
from refimpl.bounds.rules.ranking import Indices
from refimpl.bounds.table import SIZES
from refimpl.cases.build import build
from refimpl.cases.constraints import settle
from refimpl.cases.space import Recipe, Space
from refimpl.core.arrays import slots, widen
from refimpl.core.axes import Dims
from refimpl.core.calls import Call
from refimpl.core.dtypes import INTEGERS, Array
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import read_call, widened
from refimpl.core.limits import Limits
from refimpl.core.operators import UPSTREAM, Function, Operator
from refimpl.core.results import flatten
from refimpl.core.spec import Operand
from refimpl.defining.derived_bounds import run_on_errors
from refimpl.defining.formulas import Formula

MODEL = Model.of("float32", "float32", frozenset())
_PRIMES = (17, 19, 23, 29, 31, 37)  # with these as the axes' sizes, an array's size tells which axes it has
_MOST_DOUBLINGS = 7  # a constraint may want a multiple of some power of two


def values_of(operator: Operator, arguments: Mapping[str, Any], formula: Function | None = None) -> dict[str, Array]:
    """By name, the results of one of its formulas. By default that is the first."""
    with np.errstate(all="ignore"):
        return flatten(operator, (formula or operator.formula)(**arguments))


def carried_values_of(operator: Operator, arguments: Mapping[str, Any], formula: Function) -> dict[str, Array]:
    """The same, from a run on the error-carrying array."""
    with np.errstate(all="ignore"):
        results = flatten(operator, run_on_errors(operator, formula, MODEL, arguments))
    return {name: value_of(x) for name, x in results.items()}


class SmallCall:
    def __init__(self, operator: Operator, values: Mapping[str, Any]) -> None:
        self.call: Call = read_call(operator, (), {name: x for name, x in values.items() if name != UPSTREAM})
        self.arguments = widened(self.call)
        if (upstream := values.get(UPSTREAM)) is not None:
            self.arguments[UPSTREAM] = list(map(widen, upstream)) if isinstance(upstream, list) else widen(upstream)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this call in a complaint that is raised inside."""
        try:
            yield
        except InvalidInput as error:
            spec = self.call.operator.spec
            shapes = [f"{slot} of shape {x.shape}" for slot, x in slots(self.arguments) if slot in spec.operands]
            options = [f"{name}={self.arguments[name]!r}" for name in spec.options]
            raise InvalidInput(f"{error} The call: {', '.join([*shapes, *options])}.") from None


class SmallCalls:
    def __init__(self, operator: Operator) -> None:
        self.operator, self.spec = operator, operator.spec
        self.space = space = Space(operator, Limits(), max(self.spec.dtypes, key=lambda name: name == "float64"))
        self.axes = [name for name in space.free_axes if name != "ndim"]
        wanted = zip(self.axes, itertools.cycle((6, 5, 3, 2)))
        small = {name: min(space.knobs[name], key=lambda size: (size < 2, abs(size - n))) for name, n in wanted}
        self.present = {name: space.knobs[name][1] for name in self.spec.operands if name in operator.defaults}
        self.base = space.plain | small | {"grad": space.knobs["grad"][-1]}

    def recipe(self, pins: Recipe) -> Recipe | None:
        return settle(self.space, self.base, pins, fit=False)

    def at(self, pins: Recipe) -> SmallCall | None:
        """The call with these settings, if there is a valid one."""
        if (recipe := self.recipe(pins)) is None:
            return None
        try:
            case = build(self.space, recipe)
        except (TypeError, ValueError, LookupError) as error:
            raise InvalidInput(
                f"the values {recipe['values']!r} cannot be drawn ({error}). Check each `draw`."
            ) from None
        return SmallCall(self.operator, case.values) if case else None

    def settings(self) -> Iterator[Recipe]:
        """Each value of each option, with the optional operands and without them; and each of those alone."""
        changes = [{name: value} for name in self.spec.options for value in self.space.knobs.get(name, ())]
        others = [change for change in changes if not change.items() <= self.base.items()]
        for background in [self.present, {}][: 1 + bool(self.present)]:
            yield from (background | change for change in ({}, *others))
        yield from ({name: dtype} for name, dtype in self.present.items() if len(self.present) > 1)

    @functools.cached_property
    def all(self) -> list[SmallCall]:
        """Every setting, at every number of dimensions, and with operands that are broadcast."""
        ranks = [{"ndim": ndim} for ndim in self.space.knobs.get("ndim", ()) if ndim != self.base["ndim"]]
        forms = [{knob: "0-d"} for knob in self.space.knobs if knob.startswith("shape:")]
        pins = [each | rank for rank in ({}, *ranks) for each in self.settings()] + [self.present | x for x in forms]
        found = [call for each in pins if (call := self.at(each))]
        if not found:
            raise InvalidInput("no call was found that meets the constraints. List sizes that do under [axes].")
        return found


def output_names(calls: SmallCalls, formula: Any) -> list[str]:
    """A dict's or a named tuple's own names, else out, out2 and so on."""
    small = calls.all[0]
    with small.blamed():
        result = formula.raw(small.arguments)
    if isinstance(result, Mapping) or hasattr(result, "_fields"):
        return list(getattr(result, "_fields", result))
    return ["out", *(f"out{i + 1}" for i in range(1, len(result) if isinstance(result, tuple | list) else 1))]


def indices_among_outputs(calls: SmallCalls) -> list[str]:
    """Those that come of ranking the values."""
    operator, small = calls.operator, calls.all[0]
    with small.blamed(), np.errstate(all="ignore"):
        results = flatten(operator, run_on_errors(operator, operator.formula, MODEL, small.arguments))
    return [name for name, x in results.items() if isinstance(x, Indices)]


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


def may_be_zero(calls: SmallCalls) -> list[str]:
    """The float options at whose zeros the formulas are finite, so that they divide by none of them."""
    found = []
    for name, option in calls.spec.options.items():
        with contextlib.suppress(InvalidInput):
            if option.type == "float" and (small := calls.at(calls.present | {name: -0.0})):
                _run_every_formula(calls, small)
                results = (x for each in calls.operator.directions for x in values_of(each, small.arguments).values())
                found += [name] if all(np.isfinite(x).all() for x in results) else []
    return found


def batch(calls: SmallCalls) -> dict[str, Any]:
    """A spec's `huge`, if under some options each row along the first operand's first axis is computed alone."""
    shape = calls.spec.operands[calls.spec.first].shape
    along = shape.star or "".join(map(str, shape.terms[:1]))
    if along not in calls.axes or calls.spec.axes[along].only:
        return {}
    operator = replace(calls.operator, spec=replace(calls.spec, huge={"along": along}))
    names = [name for name, x in calls.spec.operands.items() if along in (x.shape.star, *map(str, x.shape.terms[:1]))]
    for pins in (each for each in calls.settings() if each.keys() <= calls.spec.options.keys()):
        if (small := calls.at(pins)) and _rows_stand_alone(operator, small.arguments, names):
            return {"along": along, **pins}
    return {}


def _rows_stand_alone(operator: Operator, arguments: Mapping[str, Any], names: Sequence[str]) -> bool:
    whole, count = values_of(operator, arguments), len(arguments[operator.spec.first])
    for rows in (slice(0, 1), slice(count - 1, count)):
        try:
            part = values_of(
                operator, {**arguments, **{n: arguments[n][rows] for n in names if arguments[n] is not None}}
            )
        except InvalidInput:
            return False
        for slot, x in whole.items():
            if x.shape[:1] != (count,) or x[rows].shape != part[slot].shape or not np.allclose(x[rows], part[slot]):
                return False
    return count > 1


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

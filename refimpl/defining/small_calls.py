"""The few small calls that a definition is run on before it is accepted."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from refimpl.bounds.model import Model
from refimpl.bounds.operands import value_of
from refimpl.cases.build import build
from refimpl.cases.constraints import settle
from refimpl.cases.space import Recipe, Space
from refimpl.core.arrays import slots, widen
from refimpl.core.calls import Call
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import read_call, widened
from refimpl.core.limits import Limits
from refimpl.core.operators import UPSTREAM, Function, Operator
from refimpl.core.results import flatten
from refimpl.defining.derived_bounds import run_on_errors

MODEL = Model.of("float32", "float32", frozenset())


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

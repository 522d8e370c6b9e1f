"""Running a user's function: on float64 arrays for the truth, and on the error-carrying array for the bound."""

import collections
import contextlib
import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact, given
from refimpl.bounds.carried import Carried, constant
from refimpl.bounds.model import Model
from refimpl.core.arrays import map_slots, slots
from refimpl.core.errors import InvalidInput, listing
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.defining.explaining import explain
from refimpl.defining.numpy_shims import with_stand_ins
from refimpl.defining.signatures import FIRST_OUTPUT, Function, name_of_function, upstream_parameters


class Formula:
    """One function as an operator's forward or backward. Its results come by name, in the operator's order."""

    def __init__(self, operator: Operator, function: Function, forward: "Formula | None" = None) -> None:
        self.operator, self.function, self.name, self._forward = operator, function, name_of_function(function), forward
        arguments, outputs = operator.forward.signature.parameters, list(operator.spec.outputs)
        self._upstream = upstream_parameters(function, arguments, outputs) if forward else []
        names = list(inspect.signature(function).parameters)[len(self._upstream) :]
        self._needs_stand_ins = False
        self._taken = [name for name in names if name in arguments]
        self._saved = {name: outputs[0] if name == FIRST_OUTPUT else name for name in names if name not in arguments}

    def values(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        parts = self.run(arguments)
        for name, part in parts.items():
            if (dtype := np.asarray(part).dtype) != np.float64 and dtype.kind not in "biu":
                raise InvalidInput(f"{self.name} gives {name} as {dtype}; a formula stays in real float64.")
        return {name: np.array(part, np.float64) for name, part in parts.items()}

    def errors(self, model: Model, arguments: Mapping[str, Any]) -> dict[str, Carried]:
        carried = map_slots(arguments, lambda _, array: _operand(model, array))
        for name, option in self.operator.spec.options.items():
            if option.type == "float" and arguments[name] is not None:
                carried[name] = _operand(model, np.asarray(float(arguments[name])), is_setting=True)
        return {name: x if isinstance(x, Carried) else constant(model, x) for name, x in self.run(carried).items()}

    def run(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """With arguments of either kind."""
        outputs, found, named = self.operator.outputs, self._by_name(self.raw(arguments)), {}
        for name, output in outputs.items():
            operand = arguments[output.like] if self._forward and output.like else ...
            if operand is None or (output.when and not arguments[output.when]):
                continue
            if found.get(name) is None:
                hint = f" If `{output.like}` has none, give it `gradient = false`." if self._forward else ""
                raise InvalidInput(f"{self.name} returns no {name}; it must return {listing(outputs)}.{hint}")
            named[name] = found[name] if operand is ... else self._summed(name, found[name], operand.shape)
        return named

    def raw(self, arguments: Mapping[str, Any]) -> Any:
        """Whatever the function returns."""
        carried = next((x for _, x in slots(arguments) if isinstance(x, Carried)), None)
        if carried is None:
            return self._call_as(self.function, arguments)
        if not self._needs_stand_ins:
            with contextlib.suppress(InvalidInput):
                return self._call_as(self.function, arguments)
        result = self._call_as(with_stand_ins(self.function, carried.model), arguments)
        self._needs_stand_ins = True
        return result

    def _call_as(self, function: Function, arguments: Mapping[str, Any]) -> Any:
        """The function is given copies, which it may change."""
        given = map_slots({name: arguments[name] for name in (*self._taken, *[UPSTREAM] * bool(self._forward))}, _copy)
        upstream = given.pop(UPSTREAM) if len(self._upstream) > 1 else [given.pop(UPSTREAM) for _ in self._upstream]
        saved = self._saved_outputs(arguments)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # the mean of nothing is NaN, which is a result here
            try:
                return function(*upstream, **given, **saved)
            except Exception as error:
                raise InvalidInput(explain(error, self.function)) from error

    def _saved_outputs(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A kernel reads them back from memory."""
        if not (self._forward and self._saved):
            return {}
        parts = self._forward.run(arguments)
        for slot, x in parts.items():
            if isinstance(x, Carried) and not self.operator.spec.outputs[slot].wide:
                parts[slot] = Carried.of(x.inexact.stored())
        return {name: parts.get(slot) for name, slot in self._saved.items()}

    def _by_name(self, result: Any) -> Mapping[str, Any]:
        outputs = self.operator.outputs
        gradients = {str(output.like): name for name, output in outputs.items()} if self._forward else {}
        if isinstance(result, Mapping):
            return {gradients.get(key) or key: part for key, part in result.items()}
        parts = result if isinstance(result, tuple | list) else [result]
        if len(parts) <= len(outputs):
            return dict(zip(outputs, parts))
        if self._forward:  # as in autograd, with None for each argument that has no gradient
            by_argument = dict(zip(self.operator.forward.signature.parameters, parts))
            found = {gradients[name]: x for name, x in by_argument.items() if name in gradients}
            if sum(x is not None for x in parts) == sum(x is not None for x in found.values()):
                return found
        raise InvalidInput(f"{self.name} returns {len(parts)} results; the spec has {listing(outputs)}.")

    def _summed(self, name: str, gradient: Any, shape: tuple[int, ...]) -> Any:
        """As in autograd, a gradient is added up along the dimensions that its operand was broadcast along."""
        seen = np.shape(gradient)
        extra = len(seen) - len(shape)
        if extra < 0 or any(size not in (1, other) for size, other in zip(shape, seen[extra:])):
            raise InvalidInput(f"{self.name} gives {name} the shape {seen}; its operand has the shape {shape}.")
        axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size != seen[extra + i]))
        return np.reshape(np.sum(gradient, axes), shape) if axes else gradient


def _copy(slot: str, array: Any) -> Any:
    return array.copy()


def _operand(model: Model, array: Any, is_setting: bool = False) -> Any:
    """Masks and indices stay plain."""
    if array.dtype != np.float64:
        return array
    return Carried(model, array, np.where(np.isinf(array), 0.0, given(model, array).bound), is_setting)


def widest(formulas: Sequence[Formula], model: Model, arguments: Mapping[str, Any]) -> dict[str, Inexact]:
    """Each element's widest bound, among the formulas that give it one. With none, it is not judged."""
    results, found = [each.errors(model, arguments) for each in formulas], {}
    for name, first in results[0].items():
        bounds = [np.where(np.isinf(x.bound) | np.isnan(x.value), np.nan, x.bound) for x in (r[name] for r in results)]
        bound = functools.reduce(np.fmax, bounds)
        # The truth is the first formula's, so where that overflows float64 no other can mend it.
        unjudged = np.isnan(bound) | (np.isnan(bounds[0]) & ~np.isfinite(first.value))
        found[name] = Inexact(model, first.inexact.value, np.where(unjudged, np.inf, bound))
        found[name].undefined = unjudged if unjudged.any() else False
    return found


def arranged(operator: Operator, parts: Mapping[str, Any]) -> Any:
    """As the built-in references return theirs: one array, or a named tuple."""
    names = tuple(operator.outputs)
    if len(names) == 1 or (not operator.is_backward and list(parts) == [names[0]]):
        return parts.get(names[0])
    return _record(names)(*map(parts.get, names))


@functools.cache
def _record(names: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:  # pickle could not find the class by name
        return _rebuilt, (names, tuple(self))

    return type("Results", (collections.namedtuple("Results", names),), {"__reduce__": reduce})


def _rebuilt(names: tuple[str, ...], parts: tuple[Any, ...]) -> Any:
    return _record(names)(*parts)

"""A user's function as an operator's formula. It may change its arguments, and return its results in several ways."""

import collections
import contextlib
import functools
import inspect
import linecache
import traceback
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.table import LosesBound
from refimpl.core.arrays import map_slots, slots
from refimpl.core.dtypes import INTEGERS
from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.core.operators import UPSTREAM, Function
from refimpl.core.spec import Spec
from refimpl.defining.numpy_shims import with_stand_ins

FIRST_OUTPUT = "output"  # a backward may take the forward's first result by this name, as a backward kernel may


class Formula:
    """A backward is given its `forward`. A further forward is given the `first`, whose signature is the operator's."""

    __signature__: inspect.Signature

    def __init__(self, spec: Spec, function: Function, first: Function, forward: "Formula | None" = None) -> None:
        self.spec, self.__wrapped__, self._forward = spec, function, forward
        self.__name__, self.__signature__ = name_of_function(function), inspect.signature(first)
        self.outputs = spec.gradients if forward else spec.outputs
        arguments, outputs = self.__signature__.parameters, list(spec.outputs)
        self._upstream = upstream_parameters(function, arguments, outputs) if forward else []
        names = list(inspect.signature(function).parameters)[len(self._upstream) :]
        self._needs_stand_ins = False
        self._taken = [name for name in names if name in arguments]
        self._saved = {name: outputs[0] if name == FIRST_OUTPUT else name for name in names if name not in arguments}

    def __call__(self, /, **arguments: Any) -> Any:
        """As a built-in formula returns its results: one array, or a named tuple."""
        parts, names = self.by_name(arguments), tuple(self.outputs)
        if len(names) == 1 or (not self._forward and list(parts) == [names[0]]):
            return parts.get(names[0])
        return _record(names)(*map(parts.get, names))

    def by_name(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The results that the call asks for, in the operator's order."""
        found, named = self._named(self.raw(arguments)), {}
        for name, output in self.outputs.items():
            operand = arguments[output.like] if self._forward and output.like else ...
            if operand is None or (output.when and not arguments[output.when]):
                continue
            if found.get(name) is None:
                hint = f" If `{output.like}` has none, give it `gradient = false`." if self._forward else ""
                raise InvalidInput(f"{self.__name__} returns no {name}; it must return {listing(self.outputs)}.{hint}")
            part = found[name] if operand is ... else self._summed(name, found[name], operand.shape)
            named[name] = part if isinstance(part, Inexact) else self._in_float64(name, part)
        return named

    def _in_float64(self, name: str, part: Any) -> Any:
        if (dtype := np.asarray(part).dtype) != np.float64 and dtype.kind not in "biu":
            raise InvalidInput(f"{self.__name__} gives {name} as {dtype}; a formula stays in real float64.")
        if not set(self.outputs[name].dtypes) & set(INTEGERS):
            return np.array(part, np.float64)
        if (np.isfinite(part) & (np.rint(part) != part)).any():
            raise InvalidInput(
                f"{self.__name__} gives {name} fractions, though its dtype holds whole numbers. Round it."
            )
        return np.array(np.nan_to_num(part, posinf=0.0, neginf=0.0), np.int64)

    def raw(self, arguments: Mapping[str, Any]) -> Any:
        """Whatever the function returns."""
        carried = next((x for _, x in slots(arguments) if isinstance(x, Inexact)), None)
        if carried is None:
            return self._call_as(self.__wrapped__, arguments)
        if not self._needs_stand_ins:
            with contextlib.suppress(InvalidInput):
                return self._call_as(self.__wrapped__, arguments)
        result = self._call_as(with_stand_ins(self.__wrapped__, carried.model), arguments)
        self._needs_stand_ins = True
        return result

    def _call_as(self, function: Function, arguments: Mapping[str, Any]) -> Any:
        """The function is given copies, which it may change."""
        names = [*self._taken, UPSTREAM] if self._forward else self._taken
        given = map_slots({name: arguments[name] for name in names}, lambda _, array: array.copy())
        upstream = given.pop(UPSTREAM) if len(self._upstream) > 1 else [given.pop(UPSTREAM) for _ in self._upstream]
        saved = self._saved_outputs(arguments)
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # the mean of nothing is NaN, which is a result here
            try:
                result = function(*upstream, **given, **saved)
            except Exception as error:
                raise InvalidInput(_explain(error, self.__wrapped__)) from error
        return {name: given[name] for name in self.spec.in_place} if result is None and self.spec.in_place else result

    def _saved_outputs(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A kernel reads them back from memory."""
        if not (self._forward and self._saved):
            return {}
        parts = self._forward.by_name(arguments)
        for slot, x in parts.items():
            if isinstance(x, Inexact) and not self.spec.outputs[slot].wide:
                parts[slot] = x.snapshot().stored()
        return {name: parts.get(slot) for name, slot in self._saved.items()}

    def _named(self, result: Any) -> Mapping[str, Any]:
        outputs = self.outputs
        gradients = {str(output.like): name for name, output in outputs.items()} if self._forward else {}
        if isinstance(result, Mapping):
            return {gradients.get(key) or key: part for key, part in result.items()}
        parts = result if isinstance(result, tuple | list) else [result]
        if len(parts) <= len(outputs):
            return dict(zip(outputs, parts))
        if self._forward:  # as in autograd, with None for each argument that has no gradient
            by_argument = dict(zip(self.__signature__.parameters, parts))
            found = {gradients[name]: x for name, x in by_argument.items() if name in gradients}
            if sum(x is not None for x in parts) == sum(x is not None for x in found.values()):
                return found
        raise InvalidInput(f"{self.__name__} returns {len(parts)} results; the spec has {listing(outputs)}.")

    def _summed(self, name: str, gradient: Any, shape: tuple[int, ...]) -> Any:
        """As in autograd, a gradient is added up along the dimensions that its operand was broadcast along."""
        seen = np.shape(gradient)
        extra = len(seen) - len(shape)
        if extra < 0 or any(size not in (1, other) for size, other in zip(shape, seen[extra:])):
            raise InvalidInput(f"{self.__name__} gives {name} the shape {seen}; its operand has the shape {shape}.")
        axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size != seen[extra + i]))
        return np.reshape(np.sum(gradient, axes), shape) if axes else gradient


def _explain(error: Exception, function: Function) -> str:
    """With the last line of the user's file that ran, and the library function that it called."""
    name = name_of_function(function)
    file = getattr(getattr(getattr(function, "func", function), "__code__", None), "co_filename", None)
    frames = list(traceback.walk_tb(error.__traceback__))
    last = max((i for i, (frame, _) in enumerate(frames) if frame.f_code.co_filename == file), default=0)
    if last:
        line = linecache.getline(str(file), frames[last][1]).strip()
        name += f", line {frames[last][1]} (`{line}`)" if line else f", line {frames[last][1]}"
    cause = error.__context__ if isinstance(error.__context__, LosesBound) else error  # numpy rewords some errors
    if not isinstance(cause, InvalidInput):
        return f"{name} raised {error!r}."
    if isinstance(cause, LosesBound) and last and last + 1 < len(frames):
        inner = frames[last + 1][0]
        if (library := str(inner.f_globals.get("__name__")).partition(".")[0]) != "refimpl":
            called = f"{library}'s {inner.f_code.co_name}"
            return f"{name}: {called} makes a plain array, which would lose the bound. Write it in numpy."
    return f"{name}: {str(cause).rstrip('.')}."


@functools.cache
def _record(names: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:  # pickle could not find the class by name
        return _rebuilt, (names, tuple(self))

    return type("Results", (collections.namedtuple("Results", names),), {"__reduce__": reduce})


def _rebuilt(names: tuple[str, ...], parts: tuple[Any, ...]) -> Any:
    return _record(names)(*parts)


def name_of_function(function: object) -> str:
    named = getattr(function, "func", function)  # a functools.partial has no name of its own
    return str(getattr(named, "__name__", None) or type(named).__name__)


def read_parameters(function: Function) -> dict[str, inspect.Parameter]:
    try:
        parameters = dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        raise InvalidInput(f"{function!r} is not a function with a signature. Write a `def` that calls it.") from None
    for each in parameters.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise InvalidInput(
                f"{name_of_function(function)} has the parameter `{each}`, which cannot go by its name. "
                "Write a `def` with a plain parameter for each argument."
            )
    return parameters


def with_names(function: Function, operands: Iterable[str]) -> Function:
    """A ufunc, such as np.matmul, takes the spec's operands in their order."""
    if not isinstance(function, np.ufunc):
        return function
    names = list(operands)
    if len(names) != function.nin:
        raise InvalidInput(f"{function.__name__} takes {function.nin} operands; the spec has {len(names)}.")

    def call(**arguments: Any) -> Any:
        return function(*map(arguments.get, names))

    call.__name__ = function.__name__
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call


def upstream_parameters(backward: Function, arguments: Collection[str], outputs: Collection[str]) -> list[str]:
    """A backward's first parameters, up to one that names an argument or a result of the forward."""
    names = list(read_parameters(backward))
    if not names or names[0] in arguments:
        label = name_of_function(backward)
        raise InvalidInput(f"{label} must take the upstream gradient first, and then {listing(arguments)}.")
    known = {*arguments, *outputs, FIRST_OUTPUT}
    return names[: next((i for i, name in enumerate(names) if i and name in known), len(names))]


def check_parameters(function: Function, known: Collection[str], skipped: int = 0) -> None:
    """It is sent these by name, and need not take them all."""
    for name in list(read_parameters(function))[skipped:]:
        if name not in known:
            raise unknown("parameter", name, known, f"of {name_of_function(function)}")

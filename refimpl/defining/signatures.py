"""The functions that a user gives, and what their parameters say."""

import inspect
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.core.operators import Function

FIRST_OUTPUT = "output"  # a backward may take the forward's first result by this name, as a backward kernel may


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

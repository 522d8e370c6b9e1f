"""The table of rules: for each numpy function, what it does to the errors of the error-carrying array."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np

from refimpl.core.errors import InvalidInput

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}  # by function, or by a ufunc and a method's name, as in (np.add, "reduce")
SIZES: contextvars.ContextVar[set[int] | None] = contextvars.ContextVar("sizes", default=None)  # gathers results' sizes
_signature = functools.cache(inspect.signature)


class LosesBound(InvalidInput):
    """A plain array was asked for."""


def rule(*functions: Any) -> Callable[[Rule], Rule]:
    def add(propagate: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, propagate))
        return propagate

    return add


def apply_rule(key: Any, args: Sequence[Any], options: Mapping[str, Any] = MappingProxyType({})) -> Any:
    if (propagate := RULES.get(key)) is None:
        raise no_rule(name_of_rule(key))
    if "dtype" in options and "dtype" not in _signature(propagate).parameters:
        check_dtype(options["dtype"])
        options = {name: value for name, value in options.items() if name != "dtype"}
    try:
        return noted(propagate(*args, **options))
    except TypeError:
        try:
            _signature(propagate).bind(*args, **options)
        except TypeError as error:
            name = name_of_rule(key)
            raise InvalidInput(f"the error-carrying array's {name} does not take that call: {error}") from None
        raise


def noted(result: Any) -> Any:
    if (sizes := SIZES.get()) is not None:
        sizes.add(getattr(result, "size", 0))
    return result


def name_of_rule(key: Any) -> str:
    function, *method = key if isinstance(key, tuple) else (key,)
    module = getattr(function, "__module__", None) or ("numpy" if hasattr(np, function.__name__) else "scipy.special")
    return ".".join([module, function.__name__, *method])


def no_rule(name: str) -> InvalidInput:
    return InvalidInput(f"the error-carrying array has no rule for {name}. docs/defining.md lists those that it has")


def check_dtype(dtype: Any) -> None:
    if np.dtype(dtype) != np.float64:
        raise InvalidInput(f"a cast to {np.dtype(dtype)} would round the truth. A formula stays in float64")

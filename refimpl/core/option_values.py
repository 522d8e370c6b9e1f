"""Checking one option's value against its spec."""

import math
import numbers
from typing import Any

import numpy as np

from refimpl.core.errors import InvalidInput, listing
from refimpl.core.operators import Operator
from refimpl.core.spec import Option


def checked_option(name: str, option: Option, value: Any, operator: Operator) -> Any:
    """An option's value in its plain Python form."""
    if value is None and operator.defaults.get(name, ...) is None:
        return None
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if option.type == "float" and hasattr(value, "shape") and math.prod(value.shape) == 1:
        return value  # a learning rate kept on a device: reading it would stall that device
    fits, plain, wanted = _OPTION_TYPES[option.type]
    low, high = option.range or (-math.inf, math.inf)
    if option.choices:
        wanted = listing(map(repr, option.choices), "or")
    elif option.range:
        wanted += f" from {low:g} " + (f"to {high:g}" if high < math.inf else "up")
    if not fits(value) or (option.choices and value not in option.choices):
        raise InvalidInput(f"{name}={value!r}; it must be {wanted}.")
    value = plain(value)
    parts = {"string": (), "pair": value}.get(option.type, [value])
    if not all(low <= each <= high for each in parts):
        raise InvalidInput(f"{name}={value!r}; it must be {wanted}.")
    return value


def _pair(value: Any) -> tuple[int, int]:
    return int(value[0]), int(value[1])


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_whole, value))


# For each type of option: its test, its plain form, and its name in an error.
_OPTION_TYPES: dict[str, tuple[Any, Any, str]] = {
    "bool": (lambda value: isinstance(value, int) and value in (0, 1), bool, "True or False"),
    "int": (_is_whole, int, "a whole number"),
    "float": (lambda value: isinstance(value, numbers.Real) and not isinstance(value, bool), float, "a number"),
    "string": (lambda value: isinstance(value, str), str, "a string"),
    "pair": (_is_pair, _pair, "two whole numbers"),
}

"""What stands between a caller and a formula: input checks, widening, and the choice of numpy or numba."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from refimpl.core.calls import Call
from refimpl.core.host_calls import read_call, widened
from refimpl.core.operators import Operator, find_operator

Result = TypeVar("Result")

LARGE = 1 << 21  # work from which the numba twin is used: numpy does less long before numba has loaded


def reference(formula: Callable[..., Result]) -> Callable[..., Result]:
    """Make a formula public. It is then called with checked float64 arguments, all of them by keyword."""

    @functools.wraps(formula)
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = read_call(find_operator(formula.__name__), args, kwargs)
        return evaluate(call, widened(call))

    return checked


def evaluate(call: Call, arguments: Mapping[str, Any]) -> Any:
    """The truth for widened arguments shaped like the call's."""
    return _quietly(_twin(call.operator) if call.work >= LARGE else call.operator.formula, arguments)


def public_twin(operator: Operator) -> Callable[..., Any]:
    """`refimpl.jit.<op>`: the reference's checks and signature, always on the compiled code."""

    @functools.wraps(operator.formula)
    def checked(*args: Any, **kwargs: Any) -> Any:
        return _quietly(_twin(operator), widened(read_call(operator, args, kwargs)))

    return checked


def _twin(operator: Operator) -> Callable[..., Any]:
    """Where loops would not help, there is no twin and the formula serves."""
    return getattr(operator.family("jit"), operator.name, operator.formula)


def _quietly(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """NaN and infinity are results here, not accidents. numpy's scalars come back as 0-d arrays."""
    with np.errstate(all="ignore"):
        return _as_arrays(function(**arguments))


def _as_arrays(result: Any) -> Any:
    if isinstance(result, list):
        return [_as_arrays(each) for each in result]
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(_as_arrays(each) for each in result)
    return None if result is None else np.asarray(result)

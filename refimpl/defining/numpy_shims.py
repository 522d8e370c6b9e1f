"""The calls that numpy's protocols do not reach, such as np.asarray, np.zeros and scipy's softmax.

A formula that uses one is run as a copy, whose global names lead to stand-ins. Nothing outside that copy changes.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np
from scipy import special

from refimpl.bounds.array import Inexact, constant
from refimpl.bounds.model import Model
from refimpl.bounds.sampled.array import made
from refimpl.bounds.table import apply_rule, check_dtype

_LIBRARIES = ("numpy", "scipy")


def _converted(function: Any, model: Model, a: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
    if not _holds_errors(a):
        return function(a, dtype, *args, **options)
    if not isinstance(a, Inexact):
        a = np.stack([_converted(function, model, each) for each in a])
    if dtype is not None and dtype != a.dtype:
        return a.astype(dtype)
    a = np.atleast_1d(a) if function is np.ascontiguousarray else a
    return a.copy() if options.get("copy", function is np.array) else a


def _holds_errors(a: Any) -> bool:
    return isinstance(a, Inexact) or (isinstance(a, list | tuple) and any(map(_holds_errors, a)))


def _made(function: Any, model: Model, *args: Any, **options: Any) -> Any:
    """An array that results may be written into."""
    array = (np.zeros if function is np.empty else function)(*args, **options)
    return made(replace(constant(model, array), is_setting=False)) if array.dtype == np.float64 else array


def _full(function: Any, model: Model, shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    if not isinstance(fill_value, Inexact):
        return _made(function, model, shape, fill_value, dtype)
    check_dtype(dtype)
    return made(fill_value.by_rule(np.full_like, fill_value, shape=shape))


def _by_rule(function: Any, model: Model, *args: Any, **options: Any) -> Any:
    if args and isinstance(args[0], Inexact):
        return args[0].by_rule(function, *args[1:], **options)
    return apply_rule(function, args, options) if _holds_errors(args) else function(*args, **options)


STAND_INS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.asarray, np.asanyarray, np.ascontiguousarray, np.array), cast(Any, _converted)),
    **dict.fromkeys((np.zeros, np.empty, np.ones), _made),
    **dict.fromkeys((special.softmax, special.log_softmax, special.logsumexp), _by_rule),
    np.full: _full,
}
_BY_IDENTITY = {id(function): functools.partial(stand_in, function) for function, stand_in in STAND_INS.items()}


class _Library:
    def __init__(self, module: ModuleType, model: Model) -> None:
        self._module, self._model = module, model

    def __getattr__(self, name: str) -> Any:
        return with_stand_ins(getattr(self._module, name), self._model)


def with_stand_ins(value: Any, model: Model) -> Any:
    """What a formula is to see in the place of a value. The functions that it calls by name see stand-ins too."""
    if id(value) in _BY_IDENTITY:
        return functools.partial(_BY_IDENTITY[id(value)], model)
    if isinstance(value, ModuleType) and _is_library(value.__name__):
        return _Library(value, model)
    if isinstance(value, functools.partial):
        return functools.partial(with_stand_ins(value.func, model), *value.args, **value.keywords)
    if inspect.isfunction(value) and not _is_library(value.__module__) and not hasattr(value, "__wrapped__"):
        return functools.partial(_call_copy, value, model)
    return value


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _call_copy(function: FunctionType, model: Model, /, *args: Any, **kwargs: Any) -> Any:
    names = function.__globals__
    names = names | {name: with_stand_ins(names[name], model) for name in _names(function.__code__) if name in names}
    cells = tuple(_cell(each, model) for each in function.__closure__ or ())
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy(*args, **kwargs)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner))


def _cell(cell: CellType, model: Model) -> CellType:
    try:
        return CellType(with_stand_ins(cell.cell_contents, model))
    except ValueError:  # the enclosing function has not yet given it a value
        return cell

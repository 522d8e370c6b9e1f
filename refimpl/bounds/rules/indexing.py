"""The functions that only move numbers about, or make new arrays. Each error goes where its number does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refimpl.bounds.carried import RULES, Carried, carry, carry_all, rule, writable
from refimpl.core.errors import InvalidInput

_MOVES = (
    *(np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.expand_dims, np.squeeze),
    *(np.broadcast_to, np.atleast_1d, np.atleast_2d, np.take, np.take_along_axis, np.flip, np.roll, np.repeat),
    *(np.tile, np.tril, np.triu, np.diag, np.diagonal, np.copy, np.split, np.array_split, np.hsplit, np.vsplit),
    np.lib.stride_tricks.sliding_window_view,
)
_COPYING_PADS = ("constant", "edge", "reflect", "symmetric", "wrap")


def _moving(function: Any) -> Callable[..., Any]:
    def move(a: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Carried) for each in (*args, *kwargs.values())):
            raise InvalidInput(f"np.{function.__name__} takes one array of values here; the rest must be plain numbers")
        value, bound = (function(part, *args, **kwargs) for part in (a.value, a.bound))
        if isinstance(value, list):
            return [Carried(a.model, *pair) for pair in zip(value, bound)]
        return Carried(a.model, value, bound, a.is_setting)

    return move


def _joining(function: Any) -> Callable[..., Carried]:
    def join(arrays: Sequence[Any], axis: Any = ...) -> Carried:
        parts, along = carry_all(*arrays), {} if axis is ... else {"axis": axis}
        value, bound = function([x.value for x in parts], **along), function([x.bound for x in parts], **along)
        return Carried(parts[0].model, value, bound)

    return join


def _filling(number: float) -> Callable[..., Carried]:
    return lambda a, dtype=None, *, shape=None: full_like(a, number, dtype, shape=shape)


RULES.update({each: _moving(each) for each in _MOVES})
RULES.update({each: _joining(each) for each in (np.concatenate, np.stack, np.hstack, np.vstack)})
RULES.update({np.zeros_like: _filling(0.0), np.empty_like: _filling(0.0), np.ones_like: _filling(1.0)})
RULES.update({np.shape: lambda a: a.shape, np.ndim: lambda a: a.ndim})
RULES[np.size] = lambda a, axis=None: np.size(a.value, axis)


@rule(np.full_like)
def full_like(a: Carried, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Carried:
    fill, kind = carry(a, fill_value), np.dtype(dtype or a.dtype)
    if kind not in (np.float64, bool):
        raise InvalidInput(f"an array of {kind} would round the truth. A formula stays in float64")
    shape = a.shape if shape is None else shape
    return Carried(a.model, np.full(shape, fill.value, kind), np.full(shape, fill.bound))


@rule(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    new = carry(writable(arr), values)
    np.put_along_axis(arr.value, np.asarray(indices), new.value, axis)
    np.put_along_axis(arr.bound, indices, new.bound, axis)


@rule(np.pad)
def pad(array: Carried, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0.0) -> Carried:
    if mode not in _COPYING_PADS or np.ndim(constant_values):
        raise InvalidInput(f"np.pad takes one constant, or a mode among {', '.join(_COPYING_PADS)}")
    if mode != "constant":
        return array.moved(lambda part: np.pad(part, pad_width, mode))  # type: ignore[call-overload]
    fill = carry(array, constant_values)
    pairs = (array.value, fill.value), (array.bound, fill.bound)
    value, bound = (np.pad(part, pad_width, constant_values=edge) for part, edge in pairs)
    return Carried(array.model, value, bound)

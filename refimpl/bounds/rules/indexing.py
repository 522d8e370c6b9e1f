"""The functions that move numbers about, assign them or make new arrays. Each error goes where its number does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact, check_index, lift_all
from refimpl.bounds.table import RULES, LosesBound, rule
from refimpl.core.errors import InvalidInput

MOVES = (
    *(np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.expand_dims, np.squeeze),
    *(np.broadcast_to, np.atleast_1d, np.atleast_2d, np.take, np.take_along_axis, np.flip, np.roll, np.repeat),
    *(np.tile, np.tril, np.triu, np.diag, np.diagonal, np.copy, np.lib.stride_tricks.sliding_window_view),
)
SPLITS = (np.split, np.array_split, np.hsplit, np.vsplit)
_COPYING_PADS = ("constant", "edge", "reflect", "symmetric", "wrap")


def moving(function: Any) -> Callable[..., Any]:
    def move(a: Inexact, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Inexact) for each in (*args, *kwargs.values())):
            raise InvalidInput(f"np.{function.__name__} takes one array of values here; the rest must be plain numbers")
        if function not in SPLITS:
            return a.viewed(lambda part: function(part, *args, **kwargs))
        count = len(function(a.value, *args, **kwargs))
        return [a.viewed(lambda part, i=i: function(part, *args, **kwargs)[i]) for i in range(count)]  # type: ignore[misc]

    return move


def _gathered(combine: Callable[..., Any], *arrays: Any) -> Inexact:
    """`combine` takes the same part of each array, and only copies their numbers."""
    xs = lift_all(*arrays)
    bound = 0.0 if all(x.is_exact for x in xs) else combine(*(x.in_full(x.bound) for x in xs))
    variance = None if all(x.variance is None for x in xs) else combine(*(x.in_full(x.mean_square) for x in xs))
    return Inexact(xs[0].model, combine(*(x.value for x in xs)), bound, variance, False, all(x.is_stored for x in xs))


def _joining(function: Any) -> Callable[..., Inexact]:
    def join(arrays: Sequence[Any], axis: Any = ...) -> Inexact:
        return _gathered(lambda *parts: function(parts) if axis is ... else function(parts, axis), *arrays)

    return join


def _filling(number: float) -> Callable[..., Inexact]:
    return lambda a, dtype=None, *, shape=None: full_like(a, number, dtype, shape=shape)


RULES.update({each: moving(each) for each in (*MOVES, *SPLITS)})  # `ranking` replaces those that take indices
RULES.update({each: _joining(each) for each in (np.concatenate, np.stack, np.hstack, np.vstack)})
RULES.update({np.zeros_like: _filling(0.0), np.empty_like: _filling(0.0), np.ones_like: _filling(1.0)})
RULES.update({np.shape: lambda a: a.shape, np.ndim: lambda a: a.ndim})
RULES[np.size] = lambda a, axis=None: np.size(a.value, axis)


@rule(np.full_like)
def full_like(a: Inexact, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Inexact:
    fill, kind = lift_all(a, fill_value)[1], np.dtype(dtype or a.dtype)
    if kind not in (np.float64, bool):
        raise InvalidInput(f"an array of {kind} would round the truth. A formula stays in float64")
    return Inexact(a.model, np.full(a.shape if shape is None else shape, fill.value, kind), fill.bound)


@rule(np.pad)
def pad(array: Inexact, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0.0) -> Inexact:
    if mode not in _COPYING_PADS or np.ndim(constant_values):
        raise InvalidInput(f"np.pad takes one constant, or a mode among {', '.join(_COPYING_PADS)}")
    if mode != "constant":
        return _gathered(lambda part: np.pad(part, pad_width, mode), array)
    return _gathered(lambda part, edge: np.pad(part, pad_width, constant_values=edge), array, constant_values)


def target(array: Any) -> Inexact:
    if not isinstance(array, Inexact):
        raise LosesBound("writing into a plain array would lose the bound. Make it with np.zeros_like(x, shape=...)")
    return array


@rule(np.ndarray.__setitem__)
def assign(array: Any, index: Any, values: Any) -> None:
    if isinstance(index, Inexact) and index.shape == array.shape and not np.ndim(values):
        index, values = ..., np.where(index, values, array)
    check_index(index)
    new = lift_all(target(array), values)[1]
    new = new.astype(bool) if array.dtype == bool and new.dtype != bool else new
    is_whole = index is ... and (new.shape, new.dtype) == (array.shape, array.dtype)
    if is_whole and not array.is_viewed:  # so that it can gain a variance, which its views would lack
        vars(array).update(vars(replace(new, is_setting=False)))
        return
    _write(array, new, lambda part, numbers: part.__setitem__(index, numbers))
    array.chain = new.chain if is_whole else None


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    new, places = lift_all(target(arr), values)[1], np.asarray(indices)
    _write(arr, new, lambda part, numbers: np.put_along_axis(part, places, numbers, axis))


def _write(array: Inexact, new: Inexact, put: Callable[[Any, Any], None]) -> None:
    array.writable().is_setting = False
    put(array.value, new.value)
    put(array.bound, new.bound)
    if array.variance is not None:
        put(array.variance, new.mean_square)

"""Sorting, and the indices that come of it. Keys that are tied, or within their errors, may come in any order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from refimpl.bounds.array import Inexact, lift_all
from refimpl.bounds.choices import Ranked, Ranking, as_matrix
from refimpl.bounds.operands import value_of
from refimpl.bounds.rules.conditions import doubt
from refimpl.bounds.rules.elementwise import unbounded
from refimpl.bounds.rules.indexing import moving, put_along_axis, target
from refimpl.bounds.table import rule
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput


class Indices(Inexact):
    """The bound is infinite where another index would be right too. `choice` says which."""

    choice: Ranked

    def moved(self, move: Callable[[Array], Any]) -> "Indices":
        row, rank = (np.asarray(move(x)) for x in (self.choice.row, self.choice.rank))
        return _indices(self, replace(self.choice, row=row, rank=rank))

    viewed = moved

    def astype(self, dtype: Any, copy: bool = True) -> Inexact:
        if np.dtype(dtype).kind == "i":
            return self
        return Inexact(self.model, self.value, self.bound).astype(dtype)


def _indices(like: Inexact, choice: Ranked) -> Indices:
    value = np.asarray(choice.ranking.order[choice.row, choice.rank])
    return Indices(like.model, value, np.where(choice.is_open, np.inf, 0.0), choice=choice)


def ranked(
    keys: Any, axis: int, count: int | None = None, *, descending: bool, stable: bool = False, in_order: bool = True
) -> Any:
    """The indices of the first `count` keys along an axis. It serves plain arrays too."""
    axis, carries = normalize_axis_index(axis, keys.ndim), type(keys) is Inexact
    error = doubt(keys.snapshot()) if carries else 0.0
    ranking = Ranking.of(value_of(keys), error, axis, descending=descending, stable=stable or not carries)
    if not carries:
        return ranking.as_given(ranking.order[:, :count])
    row, rank = (ranking.as_given(np.asarray(x)) for x in np.indices(ranking.order[:, :count].shape))
    return _indices(keys, Ranked(ranking, row, rank, not in_order))


@rule(np.argsort)
def order(a: Inexact, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
    keys, axis = (a.flatten(), 0) if axis is None else (a, axis)
    return ranked(keys, axis, descending=False, stable=bool(stable) or kind in ("stable", "mergesort"))


def _first(a: Inexact, axis: int | None, keepdims: bool, *, descending: bool) -> Any:
    found = ranked(a.flatten() if axis is None else a, axis or 0, 1, descending=descending)
    if axis is None:
        return found.reshape((1,) * a.ndim * keepdims)
    return found if keepdims else found.squeeze(axis)


@rule(np.argmax)
def place_of_largest(a: Inexact, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return _first(a, axis, keepdims, descending=True)


@rule(np.argmin)
def place_of_least(a: Inexact, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return _first(a, axis, keepdims, descending=False)


@rule(np.sort)
def in_order(a: Inexact, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Inexact:
    """The n-th least number lies between the n-th least of the lower ends and the n-th least of the upper ends."""
    x = a.snapshot()
    value = np.sort(x.value, axis)
    if x.is_exact:
        return Inexact(x.model, value, is_stored=x.is_stored)
    low, high = (np.sort(x.value + side * x.bound, axis) for side in (-1, 1))
    return Inexact(x.model, value, np.where(low == high, 0.0, unbounded(np.maximum(high - value, value - low))))


@rule(np.take_along_axis)
def taken_along(arr: Any, indices: Any, axis: int = -1) -> Any:
    """Where the index is open, the result may be that of any key which could have its rank."""
    if not isinstance(indices, Indices):
        return moving(np.take_along_axis)(arr, indices, axis)
    x, choice = lift_all(arr, indices)[0], indices.choice
    taken, ranking = x.moved(lambda part: np.take_along_axis(part, indices.value, axis)), choice.ranking
    if not choice.is_open.any():
        return taken
    if x.shape != ranking.shape or axis % x.ndim != ranking.axis or choice.in_any_order:
        return taken.plus_error(indices.bound)
    low, high = (
        _over_rivals(extreme, ranking, x.value + side * x.bound)[choice.row, choice.rank]
        for extreme, side in ((np.minimum, -1), (np.maximum, 1))
    )
    gap = np.where(low == high, 0.0, unbounded(np.maximum(high - taken.value, taken.value - low)))
    return Inexact(x.model, taken.value, np.maximum(gap, taken.bound))


def _over_rivals(extreme: np.ufunc, ranking: Ranking, values: Array) -> Array:
    """For each rank, the extreme of the values whose keys may swap places with its own."""
    by_rank = np.take_along_axis(as_matrix(values, ranking.axis), ranking.order, 1).ravel()
    begins = np.roll(ranking.is_settled.ravel(), 1)
    return np.asarray(extreme.reduceat(by_rank, np.flatnonzero(begins))[begins.cumsum() - 1]).reshape(
        ranking.order.shape
    )


@rule(np.take)
def taken(a: Any, indices: Any, axis: int | None = None, **options: Any) -> Any:
    """As from a table. What an open index takes has no bound."""
    if not isinstance(indices, Indices):
        return moving(np.take)(a, indices, axis, **options)
    x = lift_all(a, indices)[0]
    later = 0 if axis is None else x.ndim - 1 - axis % x.ndim
    is_open = indices.bound.reshape(*indices.shape, *[1] * later)
    return x.moved(lambda part: np.take(part, indices.value, axis)).plus_error(is_open)


@rule(np.put_along_axis)
def put_by_rank(arr: Any, indices: Any, values: Any, axis: int) -> None:
    """A place has no bound if its key could have the rank of an open index."""
    if not isinstance(indices, Indices):
        return put_along_axis(arr, indices, values, axis)
    choice, ranking = indices.choice, indices.choice.ranking
    if target(arr).shape != ranking.shape or axis % arr.ndim != ranking.axis:
        raise InvalidInput("np.put_along_axis takes sorted indices only along the axis and shape that were sorted")
    put_along_axis(arr, indices.value, values, axis)
    is_open = np.zeros(ranking.order.shape, bool)
    is_open[choice.row, choice.rank] = choice.is_open
    so_far = np.pad(is_open.cumsum(1), ((0, 0), (1, 0)))
    contested = np.take_along_axis(so_far, ranking.highest + 1, 1) > np.take_along_axis(so_far, ranking.lowest, 1)
    arr.bound[ranking.as_given(contested)] = np.inf
    return None

"""Discrete results, such as indices and codes. One is right if some value within the error of its source gives it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from refimpl.core.dtypes import Array


@dataclass(frozen=True)
class Between:
    """Points of a grid. Each may be any from `low` to `high`."""

    low: Array
    high: Array
    decode: Callable[[Array], Array] = np.asarray  # from a code to the number that it stands for

    @property
    def is_open(self) -> Array:
        """Where more than one answer is right."""
        return np.asarray(self.low != self.high)

    def wrong(self, result: Array) -> Array:
        meant = self.decode(result)
        return np.asarray(~((self.low <= meant) & (meant <= self.high)))

    def only(self, result: Array) -> "Between":
        """For which this result is the one right answer."""
        return replace(self, low=self.decode(result), high=self.decode(result))


@dataclass(frozen=True)
class Ranking:
    """Rows of keys, as a matrix. Errors and ties leave each key a range of ranks, counted from 0."""

    order: Array  # the keys' indices from the first to the last, as the truth has them
    lowest: Array
    highest: Array
    axis: int  # along which the rows lay
    shape: tuple[int, ...]  # that the keys had

    @classmethod
    def of(cls, keys: Array, error: Array | float, axis: int, *, descending: bool, stable: bool) -> "Ranking":
        """NaN is the greatest, as in PyTorch. Only exact keys have a stable order."""
        rows, slack = (as_matrix(np.broadcast_to(x, keys.shape), axis) for x in (keys, error))
        last = rows.shape[1] - 1
        if descending:  # among equals the earlier still comes first
            order = last - np.argsort(rows[:, ::-1], kind="stable")[:, ::-1]
        else:
            order = np.argsort(rows, kind="stable")
        if stable and not slack.any():
            return cls(order, ranks := np.argsort(order), ranks, axis, keys.shape)
        with np.errstate(invalid="ignore"):
            lowest, highest = _rank_ranges(np.where(np.isinf(slack), -np.inf, rows - slack), rows + slack)
        if descending:
            lowest, highest = last - highest, last - lowest
        return cls(order, lowest, highest, axis, keys.shape)

    def as_given(self, matrix: Array) -> Array:
        """The reverse of `as_matrix`."""
        others = np.delete(self.shape, self.axis).tolist()
        return np.moveaxis(matrix.reshape(*others, matrix.shape[1]), -1, self.axis)

    @property
    def is_settled(self) -> Array:
        """For each rank, whether the keys up to it are the same ones in every order that is right."""
        reach = np.maximum.accumulate(np.take_along_axis(self.highest, self.order, 1), 1)
        return np.asarray(reach == np.arange(reach.shape[1]))


def as_matrix(x: Array, axis: int) -> Array:
    rows = np.moveaxis(x, axis, -1)
    return rows.reshape(int(np.prod(rows.shape[:-1])), rows.shape[-1])


def _rank_ranges(low: Array, high: Array) -> tuple[Array, Array]:
    """A key comes after all whose intervals end before its own begins, and before all that begin after it ends."""
    count = low.shape[1]
    order = np.argsort(np.concatenate([low, high], 1), kind="stable")  # at a tie, beginnings come first
    ended, begun = np.empty((2, *order.shape), np.int64)
    np.put_along_axis(ended, order, np.cumsum(order >= count, 1), 1)
    np.put_along_axis(begun, order, np.cumsum(order < count, 1), 1)
    return ended[:, :count], begun[:, count:] - 1


@dataclass(frozen=True)
class Ranked:
    """Indices. Each is that of the key with some `rank` in some `row` of a ranking."""

    ranking: Ranking
    row: Array
    rank: Array
    in_any_order: bool = False  # along the ranking's axis

    @property
    def is_open(self) -> Array:
        ranking, index = self.ranking, self.ranking.order[self.row, self.rank]
        is_shuffled = self.in_any_order and self.rank.shape[ranking.axis] > 1
        return np.asarray((ranking.lowest[self.row, index] != ranking.highest[self.row, index]) | is_shuffled)

    def wrong(self, result: Array) -> Array:
        ranking, count = self.ranking, self.ranking.order.shape[1]
        is_index = (result >= 0) & (result < count) & (result == np.rint(result))
        index = np.where(is_index, result, 0).astype(np.int64)
        lowest, highest, rank = ranking.lowest[self.row, index], ranking.highest[self.row, index], self.rank
        if self.in_any_order:
            rank = np.argsort(np.argsort(lowest + highest, ranking.axis), ranking.axis)
        # One key cannot have two ranks.
        key, claims = self.row * count + index, np.zeros((2, ranking.order.size), np.int64)
        np.maximum.at(claims[0], key, rank)
        np.maximum.at(claims[1], key, count - rank)
        return np.asarray(~is_index | (rank < lowest) | (rank > highest) | (claims[0][key] + claims[1][key] != count))

    def only(self, result: Array) -> Between:
        return Between(result, result)


Choice = Between | Ranked

"""Looking up rows of a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Dims, Draft
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants


@reference
def embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The row of `weight` for each index in `input`. That of `padding_idx` is returned like any other.

    `max_norm`, under which PyTorch overwrites the table, and `sparse` must stay at their defaults.

    >>> embedding([1, 1, 0], [[1.0], [2.0]]).ravel()
    array([2., 2., 1.])
    """
    return np.take(weight, input, 0)


@reference
def embedding_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The table's gradient: each row gets the sum of its uses', or their mean. The padding row gets none.

    >>> embedding_backward(np.ones((3, 1)), [1, 1, 0], [[1.0], [2.0]], padding_idx=0).ravel()
    array([0., 2.])
    """
    rows, terms = uses(grad_output, input, len(weight), padding_idx, scale_grad_by_freq)
    total = np.zeros_like(weight)
    np.add.at(total, rows, terms)
    return total


def uses(g: Array, indices: Array, count: int, padding_idx: int | None, by_frequency: bool) -> tuple[Array, Array]:
    """The row that each use adds to, and what it adds."""
    is_used = np.full(indices.shape, True) if padding_idx is None else indices != padding_idx % count
    rows, terms = indices[is_used], g[is_used]
    return rows, terms / np.bincount(rows)[rows, None] if by_frequency else terms


# What the spec names.


def padding_row_exists(padding_idx: int | None, V: int) -> bool:
    return padding_idx is None or -V <= padding_idx < V


def table_is_plain(max_norm: float | None, sparse: bool) -> bool:
    return max_norm is None and not sparse


def rows_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    return *leading, facts["E"]


def check_indices(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    indices = arguments["input"]
    if (outside := indices[(indices < 0) | (indices >= facts["V"])]).size:
        raise InvalidInput(f"input holds {outside[0]}; the table has rows 0 to {facts['V'] - 1}.")


def tokens(draft: Draft, shape: Dims, dtype: str, at_the_ends: float = 0.2) -> Array:
    """This share of them is the first row, the second or the last, which are also those that padding is tried at."""
    count, rng = draft.facts["V"], draft.rng
    ends = rng.choice([0, min(1, count - 1), count - 1], shape)
    return np.where(rng.random(shape) < at_the_ends, ends, rng.integers(count, size=shape))


# Wrong lookups.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    indices, weight, padding = arguments["input"], arguments["weight"], arguments["padding_idx"]
    if op.endswith("_backward"):
        yield _ONE_USE, lambda: _last_use(*uses(arguments["grad_output"], indices, len(weight), padding, False), weight)
        return
    yield _ONE_USE, compute
    if padding is not None:
        yield "zeros for the padding row", lambda: compute() * (indices != padding % len(weight))[..., None]


_ONE_USE = "a gradient that keeps only the last use of each row"


def _last_use(rows: Array, terms: Array, weight: Array) -> Array:
    total = np.zeros(weight.shape)
    total[rows] = terms
    return total

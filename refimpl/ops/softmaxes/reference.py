"""Softmax and its logarithm."""

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.defining.references import reference


@reference
def softmax(input: Array, dim: int = -1) -> Array:
    """The probabilities of each row, where rows lie along `dim`.

        y = exp(x) / Σ exp(x)

    An entry of −inf gives 0. A row that is all −inf, or holds +inf or NaN, is all NaN. A 0-d input is a row of one.
    As in PyTorch, a keyword `dtype` rounds the input to that type first.

    >>> softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return from_rows(probabilities(as_rows(input, dim)), input.shape, dim)


@reference
def softmax_backward(grad_output: Array, input: Array, dim: int = -1) -> Array:
    """The gradient of `softmax`.

        dx = y · (g − Σ g y)

    >>> softmax_backward([1.0, 0.0], [0.0, 0.0])
    array([ 0.25, -0.25])
    """
    g, y = as_rows(grad_output, dim), probabilities(as_rows(input, dim))
    return from_rows(y * (g - row_sums(g * y)), input.shape, dim)


@reference
def log_softmax(input: Array, dim: int = -1) -> Array:
    """The logarithm of `softmax`, also where that underflows. An entry of −inf stays so.

        y = x − log Σ exp(x)

    >>> log_softmax([0.0, -1000.0, -50.0])
    array([-1.92874985e-22, -1.00000000e+03, -5.00000000e+01])
    """
    return from_rows(log_probabilities(as_rows(input, dim)), input.shape, dim)


@reference
def log_softmax_backward(grad_output: Array, input: Array, dim: int = -1) -> Array:
    """The gradient of `log_softmax`. At an entry of −inf it is g.

        dx = g − softmax(x) · Σ g

    >>> log_softmax_backward([1.0, 0.0], [0.0, 0.0])
    array([ 0.5, -0.5])
    """
    g = as_rows(grad_output, dim)
    return from_rows(g - probabilities(as_rows(input, dim)) * row_sums(g), input.shape, dim)


def probabilities(rows: Array) -> Array:
    weights = np.exp(rows - row_tops(rows))
    return weights / row_sums(weights)  # type: ignore[no-any-return]


def log_probabilities(rows: Array) -> Array:
    shifted = rows - row_tops(rows)
    is_top = shifted == 0
    # The largest term is exactly 1. Added to it, a small rest would be lost before the logarithm is taken.
    rest = row_sums(np.where(is_top, 0.0, np.exp(shifted))) + (row_sums(is_top) - 1)
    return shifted - np.log1p(rest)  # type: ignore[no-any-return]


def row_tops(rows: Array) -> Array:
    return rows.max(-1, keepdims=True, initial=-np.inf)  # type: ignore[no-any-return]


def row_sums(rows: Array) -> Array:
    return rows.sum(-1, keepdims=True)  # type: ignore[no-any-return]


def as_rows(x: Array, dim: int) -> Array:
    """With `dim` last and dense. numpy adds pairwise only along a dense axis."""
    return np.ascontiguousarray(np.atleast_1d(x).swapaxes(dim, -1))


def from_rows(rows: Array, shape: tuple[int, ...], dim: int) -> Array:
    return rows.swapaxes(dim, -1).reshape(shape)

"""Matrix products with an addend."""

from typing import NamedTuple

import numpy as np

from refimpl.core.arrays import sum_to_shape
from refimpl.core.dtypes import Array
from refimpl.defining.references import reference


class AddmmGradients(NamedTuple):
    input: Array
    mat1: Array
    mat2: Array


class BaddbmmGradients(NamedTuple):
    input: Array
    batch1: Array
    batch2: Array


@reference
def addmm(input: Array, mat1: Array, mat2: Array, *, beta: float = 1.0, alpha: float = 1.0) -> Array:
    """The product of an (M, K) and a (K, N) matrix, added to an input that broadcasts to (M, N).

        β · C + α · A B

    With β = 0 the input's values are not read, so NaN in it does no harm. With K = 0 the product is zero.

    >>> addmm([10.0], [[1.0, 2.0]], [[3.0], [4.0]], alpha=2)
    array([[32.]])
    """
    return _sum(input, mat1, mat2, beta, alpha)


@reference
def addmm_backward(
    grad_output: Array, input: Array, mat1: Array, mat2: Array, *, beta: float = 1.0, alpha: float = 1.0
) -> AddmmGradients:
    """The gradients of `addmm`. dC is added up along the axes that the input was broadcast over.

        dC = β g,  dA = α g Bᵀ,  dB = α Aᵀ g

    >>> addmm_backward([[1.0]], [10.0], [[1.0, 2.0]], [[3.0], [4.0]], alpha=2).mat1
    array([[6., 8.]])
    """
    return AddmmGradients(*_gradients(grad_output, input, mat1, mat2, beta, alpha))


@reference
def baddbmm(input: Array, batch1: Array, batch2: Array, *, beta: float = 1.0, alpha: float = 1.0) -> Array:
    """`addmm` for each of B pairs of matrices. The input broadcasts to (B, M, N); the factors do not broadcast.

        β · C[b] + α · A[b] B[b]

    >>> baddbmm(np.nan, [[[2.0]], [[3.0]]], [[[4.0]], [[5.0]]], beta=0).ravel()
    array([ 8., 15.])
    """
    return _sum(input, batch1, batch2, beta, alpha)


@reference
def baddbmm_backward(
    grad_output: Array, input: Array, batch1: Array, batch2: Array, *, beta: float = 1.0, alpha: float = 1.0
) -> BaddbmmGradients:
    """The gradients of `baddbmm`: those of `addmm`, for each pair.

    >>> float(baddbmm_backward(np.ones((2, 1, 1)), 0.0, [[[2.0]], [[3.0]]], [[[4.0]], [[5.0]]], beta=3).input)
    6.0
    """
    return BaddbmmGradients(*_gradients(grad_output, input, batch1, batch2, beta, alpha))


def _sum(c: Array, a: Array, b: Array, beta: float, alpha: float) -> Array:
    product = alpha * (a @ b)
    return np.asarray(product + beta * c if beta else product)


def _gradients(g: Array, c: Array, a: Array, b: Array, beta: float, alpha: float) -> tuple[Array, Array, Array]:
    return beta * sum_to_shape(g, c.shape), alpha * (g @ b.mT), alpha * (a.mT @ g)

"""Matrix products as models call them: with any number of leading dimensions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.operands import stored
from refimpl.cases.distributions import Dims, Draft
from refimpl.core.arrays import pairwise_sum, sum_to_shape
from refimpl.core.axes import Reading
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.products import addmm

_FORMS = {1: "vector", 2: "matrix"}  # and otherwise a stack of matrices


class MatmulGradients(NamedTuple):
    input: Array
    other: Array


class LinearGradients(NamedTuple):
    input: Array
    weight: Array
    bias: Array | None


@reference
def matmul(input: Array, other: Array) -> Array:
    """The product of (…, M, K) and (…, K, N), whose leading dimensions broadcast.

    A vector is a row on the left and a column on the right, and the result lacks that dimension.

    >>> matmul([[1.0, 2.0]], [3.0, 4.0])
    array([11.])
    """
    return input @ other


@reference
def matmul_backward(grad_output: Array, input: Array, other: Array) -> MatmulGradients:
    """The gradients of `matmul`. Each is added up along the dimensions that its operand was broadcast over.

        dA = g Bᵀ,  dB = Aᵀ g

    >>> matmul_backward([1.0], [[1.0, 2.0]], [3.0, 4.0])
    MatmulGradients(input=array([[3., 4.]]), other=array([1., 2.]))
    """
    a, b = input[None] if input.ndim == 1 else input, other[:, None] if other.ndim == 1 else other
    g = grad_output.reshape((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    da, db = _gathered(g @ b.mT, a.shape), _gathered(a.mT @ g, b.shape)
    return MatmulGradients(da.reshape(input.shape), db.reshape(other.shape))


def _gathered(gradient: Array, shape: Dims) -> Array:
    """Each matrix's share may be stored before they are added up, as in torch."""
    return gradient if gradient.size == math.prod(shape) else sum_to_shape(stored(gradient), shape)


@reference
def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """A linear layer, from (…, K) to (…, N). The weight is (N, K).

        y = x Wᵀ + b

    >>> linear([1.0, 2.0], [[3.0, 4.0]], [10.0])
    array([21.])
    """
    x = as_matrix(input)
    y = x @ weight.T if bias is None else addmm(bias, x, weight.T)
    return y.reshape(*input.shape[:-1], len(weight))


@reference
def linear_backward(grad_output: Array, input: Array, weight: Array, bias: Array | None = None) -> LinearGradients:
    """The gradients of `linear`. All leading dimensions count as rows.

        dx = g W,  dW = gᵀ x,  db = Σ g

    >>> linear_backward([1.0], [1.0, 2.0], [[3.0, 4.0]]).weight
    array([[1., 2.]])
    """
    g = as_matrix(grad_output)
    dx = (g @ weight).reshape(input.shape)
    return LinearGradients(dx, g.T @ as_matrix(input), None if bias is None else pairwise_sum(g, 0))


def as_matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


# What the spec of matmul names.


def stacks_have_dimensions(ndim: int, left: str, right: str) -> bool:
    return (ndim > 2) == ("stack" in (left, right))


def measure_factors(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """As two stacks of matrices with the same leading dimensions."""
    a, b = reading.shapes["input"], reading.shapes["other"]
    if not (a and b):
        raise InvalidInput(f"the factors have shapes {a} and {b}; each must have at least one dimension.")
    try:
        leading = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise InvalidInput(f"the factors have shapes {a} and {b}; their leading dimensions must broadcast.") from None
    reading.shapes = {"input": (*leading, *(1, *a)[-2:]), "other": (*leading, *(b[-2:] if b[1:] else (*b, 1)))}
    for side, name, shape in (("left", "input", a), ("right", "other", b)):
        reading.state(side, _FORMS.get(len(shape), "stack"), name)


def shape_factors(draft: Draft) -> None:
    for side, name in (("left", "input"), ("right", "other")):
        shape, form = draft.shapes[name], draft.recipe[side]
        if draft.recipe["broadcast"] == name and draft.recipe["left"] == draft.recipe["right"] == "stack":
            shape = (*shape[:-3], 1, *shape[-2:])
        draft.shapes[name] = {"vector": (draft.facts["K"],), "matrix": shape[-2:], "stack": shape}[form]


def product_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    return *leading, *(facts[axis] for axis, side in (("M", "left"), ("N", "right")) if facts[side] != "vector")


# Wrong products.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, right = arguments["input"], "weight" if "weight" in arguments else "other"
    yield "sums without their last term", lambda: compute(input=x * (np.arange(x.shape[-1]) < x.shape[-1] - 1))
    for name in ("input", right):
        if (factor := arguments[name]).ndim > 1 and factor.shape[-1] == factor.shape[-2]:
            yield f"`{name}` transposed", lambda n=name, x=factor: compute(**{n: x.mT})  # type: ignore[misc]
        if factor.ndim > 2:
            first = np.broadcast_to(factor[:1], factor.shape)
            yield f"the first matrices of `{name}` for all", lambda n=name, x=first: compute(**{n: x})  # type: ignore[misc]
    if arguments.get("bias") is not None:
        yield "a bias that is added twice", lambda: compute(bias=2 * arguments["bias"])

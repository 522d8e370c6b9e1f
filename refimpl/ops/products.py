"""Matrix products with an addend."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, either, given, setting
from refimpl.bounds.rules.products import without_overflowing_sums
from refimpl.bounds.rules.reductions import summed
from refimpl.cases.distributions import DISTRIBUTIONS, Draft
from refimpl.core.arrays import sum_to_shape
from refimpl.core.dtypes import FORMATS, Array, round_to
from refimpl.core.operators import UPSTREAM
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants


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
    return product + beta * c if beta else product


def _gradients(g: Array, c: Array, a: Array, b: Array, beta: float, alpha: float) -> tuple[Array, Array, Array]:
    return beta * sum_to_shape(g, c.shape), alpha * (g @ b.mT), alpha * (a.mT @ g)


# Bounds for addmm and baddbmm. Multiplying, scaling and adding are one operation, with one last rounding.
#
# In the backward, scaling is an operation of its own, as in torch's derivative formulas on every device: g Bᵀ and Aᵀ g
# may be stored before α is applied, and β g before it is added up.


def addmm_bound(model: Model, input: Operand, mat1: Operand, mat2: Operand, beta: float, alpha: float) -> Inexact:
    product = _product(model, mat1, mat2, alpha, scales_apart=False)
    if not beta:
        return product
    addend = _scaled(given(product.model, input), beta)
    # The addend may be what the accumulator starts from. It then shares in every rounding, but is no matrix operand.
    worst, typical = replace(model, allow=model.allow - {"tf32"}).sum_error(mat1.shape[-1], matrix=True)
    addend.variance = None if product.variance is None else addend.mean_square
    return product + addend.plus_error(worst * addend.reach, (typical * addend.reach) ** 2 / 3)


def addmm_backward_bound(
    model: Model, grad_output: Operand, input: Operand, mat1: Operand, mat2: Operand, beta: float, alpha: float
) -> tuple[Inexact, Inexact, Inexact]:
    da = _product(model, grad_output, mat2.mT, alpha, scales_apart=True)
    db = _product(model, mat1.mT, grad_output, alpha, scales_apart=True)
    return _input_gradient(given(model, grad_output), beta, input.shape), da, db


def baddbmm_bound(model: Model, batch1: Operand, batch2: Operand, **others: Any) -> Inexact:
    return addmm_bound(model, mat1=batch1, mat2=batch2, **others)


def baddbmm_backward_bound(model: Model, batch1: Operand, batch2: Operand, **others: Any) -> tuple[Inexact, ...]:
    return addmm_backward_bound(model, mat1=batch1, mat2=batch2, **others)


def _product(model: Model, left: Operand, right: Operand, alpha: float, *, scales_apart: bool) -> Inexact:
    model = replace(model, independent=not (isinstance(left, Inexact) or isinstance(right, Inexact)))
    a, b = given(model, left), given(model, right)
    product = (a @ b).stored() if scales_apart and alpha != 1 else a @ b
    is_folded = model.narrow_intermediates and alpha != 1
    if not (is_folded or model.narrow_accumulator):
        return _scaled(product, alpha)
    size = a.reach @ b.reach
    product = _scaled(without_overflowing_sums(product, size), alpha)
    if is_folded:  # alpha may go into either factor, which is then stored
        lost = model.storage.underflow * (a.reach.sum(-1, keepdims=True) + b.reach.sum(-2, keepdims=True))
        product = product.plus_error(model.storage.unit * abs(alpha) * size + lost)
    return product


def _scaled(x: Inexact, factor: float) -> Inexact:
    return x if factor == 1 else x * setting(x.model, factor)


def _input_gradient(g: Inexact, beta: float, shape: tuple[int, ...]) -> Inexact:
    """β g, added up along the axes that were broadcast. Either step may come first."""
    terms = g.size // max(math.prod(shape), 1)

    def gathered(x: Inexact) -> Inexact:
        add_up = functools.partial(sum_to_shape, shape=shape)
        return summed(x, add_up, terms) if terms > 1 else x.moved(add_up)

    if beta in (0, 1) or terms <= 1:
        return gathered(_scaled(g, beta))
    return either(gathered(_scaled(g, beta).stored()), _scaled(gathered(g).stored(), beta))


# What the specs of addmm and baddbmm name.

_END_TERM = 384.0  # a factor whose square is over twice float16's largest number
_OTHER_TERMS = 4.0


def redraw_factors(draft: Draft, using: str, **parameters: Any) -> None:
    """Both factors from one distribution, whatever the operator calls them."""
    for name in _factors(draft):
        rng = np.random.default_rng([draft.recipe["seed"], *name.encode()])
        own = Draft(draft.recipe, draft.facts, rng)
        draft.values[name] = DISTRIBUTIONS[using](own, draft.shapes[name], draft.dtypes[name], **parameters)


def unbalance_factors(draft: Draft) -> None:
    """The product stays ordinary, but a detour through a type of less range loses both factors."""
    left, right = _factors(draft)
    shift = FORMATS[draft.dtypes[left]].largest ** 0.25
    draft.values[left], draft.values[right] = draft.values[left] * shift, draft.values[right] / shift


def oppose_end_terms(draft: Draft) -> None:
    """However the sum is split, a part of it overflows in float16, though the whole is ordinary."""
    left, right = _factors(draft)
    a, b = (_OTHER_TERMS * draft.values[name] for name in (left, right))
    if a.shape[-1] > 1 and a.shape[-1] == b.shape[-2]:
        a[..., [0, -1]], b[..., 0, :], b[..., -1, :] = _END_TERM, _END_TERM, -_END_TERM
    draft.values[left], draft.values[right] = a, b


def cancel_product(draft: Draft) -> None:
    """The result is then small beside the product, and shows whether that was rounded before the addition."""
    a, b = (round_to(draft.values[name], draft.dtypes[name]).astype(np.float64) for name in _factors(draft))
    product, beta = draft.facts["alpha"] * (a @ b), draft.facts["beta"]
    if beta and product.shape == draft.shapes["input"]:
        draft.values["input"] = (draft.values["input"] / 16 - product) / beta


def spoil_unread_input(draft: Draft) -> None:
    """With beta=0, callers pass `torch.empty`."""
    if draft.facts["beta"] == 0:
        draft.values["input"] = np.resize([np.nan, np.inf, -np.inf], draft.shapes["input"])


def _factors(draft: Draft) -> list[str]:
    return [name for name in draft.shapes if name not in ("input", UPSTREAM)]


# Wrong addmms and baddbmms.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    left, right = ("mat1", "mat2") if "mat1" in arguments else ("batch1", "batch2")
    c, a, b, beta, alpha = (arguments[name] for name in ("input", left, right, "beta", "alpha"))
    is_backward = op.endswith("_backward")
    if alpha != 1:
        yield "alpha applied to the input as well", lambda: compute(beta=alpha * beta)
        yield "gradients without alpha", lambda: compute(alpha=1.0) if is_backward else compute()
    if beta != 1:
        yield "a gradient without beta", lambda: compute(beta=1.0) if is_backward else compute()
    if alpha != beta:
        yield "alpha and beta swapped", lambda: compute(alpha=beta, beta=alpha)
    if beta == 0 and not is_backward:
        yield "0 · input, which reads it", lambda: compute() + 0 * c
    yield "the product alone", lambda: compute(beta=0.0)
    yield "sums without their last term", lambda: compute(**{left: a * (np.arange(a.shape[-1]) < a.shape[-1] - 1)})
    for name, factor in ((left, a), (right, b)):
        if factor.shape[-1] == factor.shape[-2]:
            yield f"`{name}` transposed", lambda n=name, x=factor: compute(**{n: x.mT})  # type: ignore[misc]
        if factor.ndim == 3:
            first = np.broadcast_to(factor[:1], factor.shape)
            yield f"the first matrix of `{name}` for the whole batch", lambda n=name, x=first: compute(**{n: x})  # type: ignore[misc]
    if c.ndim == 1 and len(c) == a.shape[-2]:
        yield "a bias added to the rows, not the columns", lambda: compute(input=c[:, None])

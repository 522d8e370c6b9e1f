"""Bounds for addmm and baddbmm. Multiplying, scaling and adding are one operation, with one last rounding.

In the backward, scaling is an operation of its own, as in torch's derivative formulas on every device: g Bᵀ and Aᵀ g
may be stored before α is applied, and β g before it is added up.
"""

import math
from dataclasses import replace

import numpy as np

from refimpl.bounds.array import Inexact, either, given, setting
from refimpl.bounds.model import Model
from refimpl.bounds.propagation import sum_errors
from refimpl.core.arrays import sum_to_shape
from refimpl.core.dtypes import Array

_FEWEST_TERMS = 16  # as for attention's tokens
_MOST_LEFT = 0.5  # of the sum of magnitudes. Terms of one sign leave 1; 16 normal ones leave 0.4, and more leave less


def addmm(model: Model, input: Array, mat1: Array, mat2: Array, beta: float, alpha: float) -> Inexact:
    product = _product(model, mat1, mat2, alpha, scales_apart=False)
    if not beta:
        return product
    addend = _scaled(given(model, input, track_variance=True), beta)
    # The addend may be what the accumulator starts from. It then shares in every rounding, but is no matrix operand.
    worst, typical = replace(model, allow=model.allow - {"tf32"}).sum_error(mat1.shape[-1], matrix=True)
    size = np.abs(addend.value) + addend.bound
    return product + addend.plus_error(worst * size, (typical * size) ** 2 / 3)


def addmm_backward(
    model: Model, grad_output: Array, input: Array, mat1: Array, mat2: Array, beta: float, alpha: float
) -> tuple[Inexact, Inexact, Inexact]:
    da, db = (
        _product(model, a, b, alpha, scales_apart=True) for a, b in ((grad_output, mat2.mT), (mat1.mT, grad_output))
    )
    return _input_gradient(given(model, grad_output), beta, input.shape), da, db


def baddbmm(model: Model, input: Array, batch1: Array, batch2: Array, beta: float, alpha: float) -> Inexact:
    return addmm(model, input, batch1, batch2, beta, alpha)


def baddbmm_backward(
    model: Model, grad_output: Array, input: Array, batch1: Array, batch2: Array, beta: float, alpha: float
) -> tuple[Inexact, Inexact, Inexact]:
    return addmm_backward(model, grad_output, input, batch1, batch2, beta, alpha)


def _product(model: Model, a: Array, b: Array, alpha: float, *, scales_apart: bool) -> Inexact:
    product = given(model, a, track_variance=model.spread) @ given(model, b, track_variance=model.spread)
    product = product.stored() if scales_apart and alpha != 1 else product
    is_folded = model.narrow_intermediates and alpha != 1
    if not (model.spread or is_folded or model.narrow_accumulator):
        return _scaled(product, alpha)
    size_a, size_b = np.abs(a), np.abs(b)
    size = size_a @ size_b
    if not (a.shape[-1] >= _FEWEST_TERMS and _signs_are_mixed(product.value, size)):
        product.variance = None
    product = _scaled(without_overflowing_sums(product, size), alpha)
    if is_folded:  # alpha may go into either factor, which is then stored
        lost = model.storage.underflow * (size_a.sum(-1, keepdims=True) + size_b.sum(-2, keepdims=True))
        product = product.plus_error(model.storage.unit * abs(alpha) * size + lost)
    return product


def _signs_are_mixed(value: Array, size: Array) -> bool:
    """A sum that grows steadily is rounded, or truncated, the same way at every step, and those errors add up."""
    return bool(np.square(value).sum() <= _MOST_LEFT**2 * np.square(size).sum())


def without_overflowing_sums(product: Inexact, size: Array) -> Inexact:
    """A narrow partial sum that may overflow has no bound. `size` is the sum of the terms' magnitudes."""
    if not product.model.narrow_accumulator:
        return product
    return replace(product, bound=np.where(size > product.model.storage.largest, np.inf, product.bound))


def _scaled(x: Inexact, factor: float) -> Inexact:
    return x if factor == 1 else x * setting(x.model, factor)


def _input_gradient(g: Inexact, beta: float, shape: tuple[int, ...]) -> Inexact:
    """β g, added up along the axes that were broadcast. Either step may come first."""
    terms = g.value.size // max(math.prod(shape), 1)

    def gathered(x: Inexact) -> Inexact:
        total = x.moved(lambda array: sum_to_shape(array, shape))
        return sum_errors(total, sum_to_shape(np.abs(x.value) + x.bound, shape), terms) if terms > 1 else total

    if beta in (0, 1) or terms <= 1:
        return gathered(_scaled(g, beta))
    return either(gathered(_scaled(g, beta).stored()), _scaled(gathered(g).stored(), beta))

"""Bounds for addmm and baddbmm. Multiplying, scaling and adding are one operation, with one last rounding.

In the backward, scaling is an operation of its own, as in torch's derivative formulas on every device: g Bᵀ and Aᵀ g
may be stored before α is applied, and β g before it is added up.
"""

import functools
import math
from dataclasses import replace
from typing import Any

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, either, given, setting
from refimpl.bounds.rules.products import without_overflowing_sums
from refimpl.bounds.rules.reductions import summed
from refimpl.core.arrays import sum_to_shape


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

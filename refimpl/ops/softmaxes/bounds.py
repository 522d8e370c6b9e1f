"""Bounds for softmax and its logarithm. The forwards are primitive rules.

A backward may start from the stored output, or be what autograd makes of any of the forwards that those rules cover.
"""

from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, either, given
from refimpl.bounds.rules.softmax import Rows, along, normalising_error
from refimpl.core.dtypes import Array
from refimpl.ops.softmaxes.reference import as_rows, from_rows, row_sums

_VANISHING = -1000.0  # the exponential of anything less is 0 in every type
_SUMS_TO_THE_TOP = 4  # the row's sum, the gradient's, and the maximum's, whose terms are twice as large


def softmax_bound(model: Model, input: Operand, dim: int) -> Inexact:
    return along(_logits(model, input), dim, Rows.probabilities)


def log_softmax_bound(model: Model, input: Operand, dim: int) -> Inexact:
    return along(_logits(model, input), dim, Rows.logarithms)


def softmax_backward_bound(model: Model, grad_output: Operand, input: Operand, dim: int) -> Inexact:
    g, rows = _lined_up(model, grad_output, input, dim)
    y = rows.probabilities().stored()
    terms = (g * y).stored()  # torch's CUDA backward makes these with a kernel of their own
    # Eager autograd stores y ÷ the row's sum, and g times that. What they lose is multiplied by the sum again.
    lost = model.storage.underflow * rows.total * row_sums(np.abs(g.value) + 1) if model.narrow_intermediates else 0.0
    total = terms.sum(-1, keepdims=True).plus_error(lost)
    dx = either(y * (g - total), terms - y * total)
    return dx.plus_error(_through_maximum(rows, terms, lost)).moved(lambda array: from_rows(array, input.shape, dim))


def log_softmax_backward_bound(model: Model, grad_output: Operand, input: Operand, dim: int) -> Inexact:
    g, rows = _lined_up(model, grad_output, input, dim)
    y = rows.logarithms()
    vanishes = y.value + y.bound < _VANISHING  # such an output may overflow when it is stored, and that is harmless
    kept: Any = Inexact(model, np.where(vanishes, _VANISHING, y.value), np.where(vanishes, 0.0, y.bound)).stored()
    dx = g - np.exp(kept) * g.sum(-1, keepdims=True)
    return dx.plus_error(_through_maximum(rows, g)).moved(lambda array: from_rows(array, input.shape, dim))


def _logits(model: Model, input: Operand) -> Inexact:
    """The rules' error for an exponent is far more than the working type can lose of a plain operand."""
    return given(model, input) if isinstance(input, Inexact) else Inexact(model, input)


def _lined_up(model: Model, grad_output: Operand, input: Operand, dim: int) -> tuple[Inexact, Rows]:
    g, x = (
        each.moved(lambda array: as_rows(array, dim)) for each in (given(model, grad_output), _logits(model, input))
    )
    return g, Rows(x)


def _through_maximum(rows: Rows, terms: Inexact, lost: Any = 0.0) -> Array:
    """Unless the maximum is detached, autograd hands it the row's Σ dx, which is 0 but for its roundings."""
    worst = _SUMS_TO_THE_TOP * normalising_error(rows.model, terms.shape[-1])[0]
    return np.where(rows.is_top, worst * row_sums(terms.reach) + lost, 0.0)

"""Bounds for softmax and its logarithm. They are derived by hand, because an error that a whole row shares cancels.

They cover dividing by the row's sum, a sum that is rescaled as the maximum moves, and subtracting the row's
log-sum-exp. A backward may start from the stored output, or be what autograd makes of any of these.
"""

import math
from typing import Any

import numpy as np

from refimpl.bounds import model as constants
from refimpl.bounds.array import Inexact, either, given
from refimpl.bounds.model import Model
from refimpl.core.dtypes import Array
from refimpl.ops.attention.row_bounds import EXPONENT, normalising_error
from refimpl.ops.softmaxes.reference import as_rows, from_rows, row_sums, row_tops

_VANISHING = -1000.0  # the exponential of anything less is 0 in every type
_SUMS_TO_THE_TOP = 4  # the row's sum, the gradient's, and the maximum's, whose terms are twice as large


def softmax(model: Model, input: Array, dim: int) -> Inexact:
    return _restored(_Rows(model, as_rows(input, dim)).probabilities(), input, dim)


def log_softmax(model: Model, input: Array, dim: int) -> Inexact:
    return _restored(_Rows(model, as_rows(input, dim)).logarithms(), input, dim)


def softmax_backward(model: Model, grad_output: Array, input: Array, dim: int) -> Inexact:
    g, rows = given(model, as_rows(grad_output, dim)), _Rows(model, as_rows(input, dim))
    y = rows.probabilities().stored()
    terms = (g * y).stored()  # torch's CUDA backward makes these with a kernel of their own
    lost = rows.underflow_in_quotients(g)
    total = terms.sum(-1, keepdims=True).plus_error(lost)
    dx = either(y * (g - total), terms - y * total)
    return _restored(dx.plus_error(rows.through_maximum(terms, lost)), input, dim)


def log_softmax_backward(model: Model, grad_output: Array, input: Array, dim: int) -> Inexact:
    g, rows = given(model, as_rows(grad_output, dim)), _Rows(model, as_rows(input, dim))
    y = rows.logarithms()
    vanishes = y.value + y.bound < _VANISHING  # such an output may overflow when it is stored, and that is harmless
    kept: Any = Inexact(model, np.where(vanishes, _VANISHING, y.value), np.where(vanishes, 0.0, y.bound)).stored()
    dx = g - np.exp(kept) * g.sum(-1, keepdims=True)
    return _restored(dx.plus_error(rows.through_maximum(g)), input, dim)


def _restored(rows: Inexact, like: Array, dim: int) -> Inexact:
    return rows.moved(lambda array: from_rows(array, like, dim))


class _Rows:
    """Hidden entries, and rows with nothing else, have no error."""

    def __init__(self, model: Model, x: Array) -> None:
        self.model, self.visible, length = model, x > -np.inf, max(x.shape[-1], 1)
        top = row_tops(x)
        top[top == -np.inf] = 0.0
        shifted = x - top
        self.is_top = shifted == 0
        self.total = np.maximum(row_sums(np.exp(shifted)), 1.0)
        log_total = np.log(self.total)
        self.log_p = shifted - log_total
        self.narrow = model.storage.unit * model.narrow_intermediates
        # Each part is scaled on its own: beside finfo.min their sum would overflow.
        unit, size = EXPONENT * model.unit + self.narrow, np.where(self.visible, np.abs(x), 0.0)
        self.own = unit * size + unit * (1 + np.abs(top))  # of the exponent x − top
        worst = normalising_error(model, length)[0] + length * model.storage.underflow * model.narrow_intermediates
        # No honest term is more than 1, and the sum is at least 1.
        moved = np.minimum(np.log1p(row_sums(self._grown(self.own))), math.log(length))
        logarithm = model.unit * (constants.LOG_ABSOLUTE + constants.LOG_RELATIVE * log_total)
        self.shared = moved + worst + logarithm + self.narrow * log_total  # of the logarithm of the row's sum
        if model.narrow_intermediates or model.narrow_accumulator:
            self.shared[self.total * (1 + model.storage.unit) > model.storage.largest] = np.inf

    def _grown(self, error: Array) -> Array:
        """p · (exp(error) − 1), in a form that is also right where p underflows but the error is huge."""
        return np.exp(self.log_p + error) * -np.expm1(-error)  # type: ignore[no-any-return]

    def through_maximum(self, terms: Inexact, lost: Any = 0.0) -> Array:
        """Unless the maximum is detached, autograd hands it the row's Σ dx, which is 0 but for its roundings."""
        worst = _SUMS_TO_THE_TOP * normalising_error(self.model, terms.shape[-1])[0]
        return np.where(self.is_top, worst * row_sums(np.abs(terms.value) + terms.bound) + lost, 0.0)

    def underflow_in_quotients(self, g: Inexact) -> Any:
        """Eager autograd stores y ÷ the row's sum, and g times that. What they lose is multiplied by the sum again."""
        if not self.model.narrow_intermediates:
            return 0.0
        return self.model.storage.underflow * self.total * row_sums(np.abs(g.value) + 1)

    def probabilities(self) -> Inexact:
        p, model = np.exp(self.log_p), self.model
        # As exp(x − lse), the exponent is longer than x − top by the logarithm of the sum.
        further = EXPONENT * model.unit * math.log(max(p.shape[-1], 1))
        underflow = model.storage.underflow if model.narrow_intermediates else model.working.underflow
        bound = np.minimum(self._grown(self.own + (self.shared + further)), 1.0) + underflow * self.visible
        return Inexact(model, p, np.where(np.isinf(self.shared), np.inf, bound))

    def logarithms(self) -> Inexact:
        return Inexact(self.model, self.log_p, np.where(self.visible, self.own + self.shared, 0.0))

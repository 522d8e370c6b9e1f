"""Softmax, its logarithm and log-sum-exp. They are primitive, because an error that a whole row shares cancels.

The rules cover dividing by the row's sum, a sum that is rescaled as the maximum moves, and subtracting the row's
log-sum-exp.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import special

from refimpl.bounds import model as constants
from refimpl.bounds.array import Inexact
from refimpl.bounds.depth import note_sum
from refimpl.bounds.model import Model
from refimpl.bounds.rules.elementwise import unbounded, with_value
from refimpl.bounds.rules.reductions import from_axis_zero
from refimpl.bounds.table import RULES, rule
from refimpl.core.dtypes import Array

# The error of exp(s − top) in units of u · (1 + |s| + |top|). The subtraction adds one to the exponential's own slope,
# and a kernel that folds log₂ e into the scale rounds s and top apart, so their closeness does not help.
EXPONENT = max(constants.EXP, constants.EXP_SLOPE + 1)


def normalising_error(model: Model, length: int) -> tuple[float, float]:
    """The relative error of adding up a row, rescaling that sum and dividing by it: the worst, and the typical."""
    worst, typical = model.sum_error(length)
    rescaling = model.unit * (constants.EXP + constants.DIVISION) + 2 * model.storage.unit * model.narrow_intermediates
    return worst + rescaling, typical + rescaling


class Rows:
    """Logits along their last axis. Entries of −inf, and rows with nothing else, have no error."""

    def __init__(self, logits: Inexact) -> None:
        model, x = logits.model, logits.value
        self.model, self.visible, length = model, x > -np.inf, max(x.shape[-1], 1)
        self.top = top = x.max(-1, keepdims=True, initial=-np.inf)
        top = np.where(top == -np.inf, 0.0, top)
        shifted = x - top
        self.is_top = shifted == 0
        self.total = np.maximum(np.exp(shifted).sum(-1, keepdims=True), 1.0)
        self.log_total = log_total = np.log(self.total)
        self.log_p = shifted - log_total

        narrow = model.storage.unit * model.narrow_intermediates
        # Each part is scaled on its own: beside finfo.min their sum would overflow.
        unit, size = EXPONENT * model.unit + narrow, np.where(self.visible, np.abs(x), 0.0)
        self.own = unit * size + unit * (1 + np.abs(top))  # the error of the exponent x − top
        most_moved: Any = math.log(length)  # no honest term is more than 1, and the sum is at least 1
        if not logits.is_exact:
            self.own = self.own + logits.bound
            most_moved += logits.in_full(logits.bound).max(-1, keepdims=True, initial=0.0)
        moved = np.fmin(np.log1p(self._grown(self.own).sum(-1, keepdims=True)), most_moved)
        worst = normalising_error(model, length)[0] + length * model.storage.underflow * model.narrow_intermediates
        logarithm = model.unit * (constants.LOG_ABSOLUTE + constants.LOG_RELATIVE * log_total)
        self.shared = moved + worst + logarithm + narrow * log_total  # the error of the logarithm of the row's sum
        if model.narrow_intermediates or model.narrow_accumulator:
            self.shared[self.total * (1 + model.storage.unit) > model.storage.largest] = np.inf

    def _grown(self, error: Array) -> Array:
        """p · (exp(error) − 1), in a form that is also right where p underflows but the error is huge."""
        return np.exp(self.log_p + error) * -np.expm1(-error)

    def probabilities(self) -> Inexact:
        p, model = np.exp(self.log_p), self.model
        # As exp(x − lse), the exponent is longer than x − top by the logarithm of the sum.
        further = EXPONENT * model.unit * math.log(max(p.shape[-1], 1))
        underflow = model.storage.underflow if model.narrow_intermediates else model.working.underflow
        bound = np.minimum(self._grown(self.own + (self.shared + further)), 1.0) + underflow * self.visible
        return Inexact(model, p, np.where(np.isinf(self.shared), np.inf, bound))

    def logarithms(self) -> Inexact:
        return Inexact(self.model, self.log_p, np.where(self.visible, self.own + self.shared, 0.0))

    def log_sum(self) -> Inexact:
        bound = Inexact(self.model, self.top + self.log_total, self.shared).rounded().bound
        return Inexact(self.model, self.top + self.log_total, np.where(self.top == -np.inf, 0.0, bound))


def along(x: Inexact, axis: Any, of_rows: Callable[[Rows], Inexact]) -> Inexact:
    """One of the results of `Rows`, for rows that lie along an axis, along several, or with None along all."""
    note_sum(is_exact=x.is_exact)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None or not x.ndim else axis, x.ndim)
    last = range(x.ndim - len(axes), x.ndim)
    lined_up = x.moved(lambda array: np.moveaxis(array, axes, last))
    others, sizes = lined_up.shape[: last.start], lined_up.shape[last.start :]
    result = of_rows(Rows(lined_up.moved(lambda array: np.ascontiguousarray(array).reshape(*others, math.prod(sizes)))))
    sizes = sizes if result.shape[-1] == math.prod(sizes) else (1,) * len(sizes)
    result.bound = unbounded(result.bound)
    return result.moved(lambda array: np.moveaxis(array.reshape((*others, *sizes)), last, axes))


@rule(special.softmax)
def softmax(x: Inexact, axis: Any = None) -> Inexact:
    return with_value(along(x.snapshot(), axis, Rows.probabilities), special.softmax(x.value, axis)).as_intermediate()


@rule(special.log_softmax)
def log_softmax(x: Inexact, axis: Any = None) -> Inexact:
    return with_value(along(x.snapshot(), axis, Rows.logarithms), special.log_softmax(x.value, axis)).as_intermediate()


@rule(special.logsumexp)
def log_sum_exp(a: Inexact, axis: Any = None, *, keepdims: bool = False) -> Inexact:
    result = along(a.snapshot(), axis, Rows.log_sum)
    result = with_value(result, np.reshape(special.logsumexp(a.value, axis), result.shape))
    return result if keepdims else result.moved(lambda array: array.squeeze(axis))


RULES[np.logaddexp, "reduce"] = from_axis_zero(log_sum_exp)

"""The errors in some whole rows of attention, step by step as a tiled kernel computes them."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds import model as constants
from refimpl.bounds.array import Inexact, constant
from refimpl.bounds.model import Model
from refimpl.bounds.operands import setting
from refimpl.bounds.rules.elementwise import exact_product, rounded_product
from refimpl.bounds.rules.products import partial_product
from refimpl.bounds.rules.reductions import summed
from refimpl.bounds.rules.softmax import EXPONENT, normalising_error
from refimpl.core.dtypes import Array
from refimpl.ops.attention.reference import Rules

_DEFEATED = 1.0  # a relative error of the probabilities at which first-order analysis says nothing more
FIRST_ORDER = 0.1  # and one up to which their variance can be believed
_FEWEST_ULPS = 4  # probabilities that span fewer ulps of the storage type are all rounded the same way


class Unfit(Exception):
    """The numba version cannot vouch for this block."""


def prescalings(model: Model) -> int:
    """How many of q and k may be scaled and stored first. Eager code scales each by the scale's root."""
    return 2 if model.narrow_intermediates else int("prescale" in model.allow and model.is_narrow)


def are_flat(model: Model, width: Array, largest: Array) -> bool:
    """Whether most rows' probabilities are nearly equal, as with tiny queries or a scale of 0.

    Each row has the standard deviation of their logarithms, and the largest of them.
    """
    width, limit = width[largest < 0.5], _FEWEST_ULPS * 2 * model.storage.unit
    return bool(width.size and width.min() < limit and np.median(width) < limit)


def _row_sums(x: Inexact) -> Inexact:
    return summed(x, lambda array: array.sum(-1, keepdims=True), x.shape[-1], with_variance=x.model.spread)


class RowSums:
    """What follows the sums over the keys. `Rows` and its numba version have it in common."""

    model: Model

    def output(self) -> Inexact:
        raise NotImplementedError

    def _logarithm(self, lse: Inexact, keys: int) -> Inexact:
        return lse.rounded(constants.LOG_RELATIVE, constants.LOG_ABSOLUTE + constants.LOG_RELATIVE * math.log(keys))

    def _renormalised(self, out: Inexact, visible: Array) -> Inexact:
        """A row's sum may be taken over its rounded probabilities, of which there are `visible`."""
        if not self.model.is_narrow:
            return out
        storage = self.model.storage
        share = (
            storage.unit + (storage.smallest_normal if self.model.flushes_subnormals else storage.underflow) * visible
        )
        return out.plus_error(share * (np.abs(out.value) + out.bound), 0.0)

    def _delta(self, g: Inexact, by_keys: Inexact) -> Inexact:
        """rowsum(g ∘ O) from the stored output, or rowsum(P ∘ dP)."""
        delta = _row_sums(rounded_product(g, self.output().stored()))
        delta.bound = np.maximum(delta.bound, by_keys.bound)
        if delta.variance is not None:
            delta.variance = np.maximum(delta.variance, by_keys.variance)
        return delta


class Rows(RowSums):
    """`q` is (heads, rows, E); `k` and `v` hold every key of those heads, and last the sink's if there is one."""

    def __init__(self, q: Inexact, k: Inexact, v: Inexact, bias: Array, keep: Any, rules: Rules) -> None:
        self.model, self.q, self.k, self.v, self.rules, self.keep = q.model, q, k, v, rules, keep
        self.scale = setting(self.model, rules.scale_for(q.shape[-1]))
        self.visible = bias > -np.inf
        self._hides = not self.visible.all()
        self.cap_slope: Any = None
        self._softmax(self._scores(), np.where(self.visible, bias, 0.0))

    def _scores(self) -> Inexact:
        s: Any = partial_product(self.q, self.k.mT, self.q.shape[-1])
        s = rounded_product(s.as_intermediate(), self.scale)
        if prescalings(self.model):
            s = self._prescaled(s)
        if self.rules.softcap is not None:
            cap = setting(self.model, self.rules.softcap)
            t = np.tanh(s / cap)
            s, self.cap_slope = t * cap, 1 - t * t
        return s

    def _prescaled(self, s: Inexact) -> Inexact:
        q, k, storage, scale = np.abs(self.q.value), np.abs(self.k.value), self.model.storage, abs(self.scale.value)
        unit = prescalings(self.model) * storage.unit
        underflow = storage.underflow * (q.sum(-1, keepdims=True) + k.sum(-1)[..., None, :])
        # Elements of one magnitude are all rounded alike, which scales the whole score.
        variance = None if s.variance is None else unit**2 * ((scale**2 * q**2) @ (k**2).mT + s.value**2)
        return s.plus_error(unit * scale * (q @ k.mT) + underflow, variance)

    def _softmax(self, s: Inexact, bias: Array) -> None:
        """By hand: an error that all the scores of a row share cancels, and a hidden key adds none."""
        model, keys = self.model, s.shape[-1]
        narrow = model.storage.unit * model.narrow_intermediates
        biased = s.value + bias
        shifted = np.where(self.visible, biased, -np.inf)
        top = shifted.max(-1, keepdims=True)
        empty = top == -np.inf
        top[empty] = 0.0
        shifted -= top
        total = np.where(empty, 1.0, np.exp(shifted).sum(-1, keepdims=True))
        log_p = shifted - np.log(total)
        p = np.exp(log_p)

        own = EXPONENT * model.unit * (1 + np.abs(biased) + np.abs(top))
        if self.rules.additive_mask is not None or self.rules.sinks is not None:
            own += (model.unit + narrow) * np.abs(biased) * (bias != 0)
        if narrow:
            own += narrow * (1 + np.abs(biased - top))  # the difference and its exponential are stored
        error = np.where(self.visible, s.bound + own, 0.0)
        # p · (exp(error) − 1), in a form that is also right where p underflows but the error is huge.
        grown = np.exp(np.minimum(log_p + error, _DEFEATED)) * np.minimum(error, 1.0)
        worst, typical = normalising_error(model, keys)
        shared = np.log1p(grown.sum(-1, keepdims=True)) + worst
        self.defeated = grown.max(-1, keepdims=True) >= _DEFEATED
        bound = grown * np.exp(shared) + p * np.expm1(shared) + model.working.underflow * self.visible

        variance = None
        if s.variance is not None:
            each = np.where(p > 0, s.variance + own * own / 3, 0.0)
            variance = p * p * (each + (p * each).sum(-1, keepdims=True) + typical**2 / 3)
            variance += np.where((shared > FIRST_ORDER) | self._are_flat(p, log_p), np.inf, 0.0)
        self.p = Inexact(model, p, bound, variance)
        lse = Inexact(model, top + np.log(total), np.where(self.defeated, error.max(-1, keepdims=True), 0) + shared)
        self.lse = self._logarithm(lse, keys)

    def _are_flat(self, p: Array, log_p: Array) -> bool:
        if self.rules.sinks is not None:  # the keys may be alike among themselves
            p, log_p = p[..., :-1] / np.maximum(p[..., :-1].sum(-1, keepdims=True), 1e-300), log_p[..., :-1]
        log_p = np.where(p > 0, log_p, 0.0)
        deviation = log_p - (p * log_p).sum(-1, keepdims=True)
        return are_flat(self.model, np.sqrt((p * deviation * deviation).sum(-1)), p.max(-1, initial=0))

    def _stored(self, x: Inexact) -> Any:
        if not self.model.is_narrow:
            return x
        return np.where(self.visible, x.stored(), 0.0) if self._hides else x.stored()

    def _dropped(self, x: Inexact) -> Any:
        if not self.rules.dropout_p:
            return x
        if self.rules.dropout_p == 1:
            return exact_product(x, constant(self.model, 0.0))
        # torch's memory-efficient kernel keeps the mask, gain included, as a tile in the storage type.
        gain = (1 / (1 - setting(self.model, self.rules.dropout_p))).stored()
        return np.where(self.keep, rounded_product(x, gain), 0.0)

    @functools.cached_property
    def stored_p(self) -> Inexact:
        """A backward may use these for dS as well as for dV, as torch's memory-efficient kernel does."""
        return self._stored(self.p)

    @functools.cached_property
    def weights(self) -> Inexact:
        """The probabilities as they meet the values. With dropout they may be stored both before and after it."""
        return self._stored(self._dropped(self.stored_p)) if self.rules.dropout_p else self.stored_p

    def output(self) -> Inexact:
        out = partial_product(self.weights, self.v, self.v.shape[-2])
        out = self._renormalised(out, self.visible.sum(-1, keepdims=True))
        # However wrong the probabilities are, the output is a mean of the values.
        reach = 2 * self.rules.dropout_gain * (np.abs(self.v.value) + self.v.bound).max(-2, keepdims=True)
        out.bound = np.where(self.defeated, np.abs(out.value) + reach, out.bound)
        return out

    def gradients(self, g: Inexact, queries: int) -> tuple[Inexact, Inexact, Inexact, Inexact]:
        """These rows of dQ and of the mask's gradient, and their share of dK and dV."""
        dp = self._dropped(partial_product(g, self.v.mT, g.shape[-1]).as_intermediate())
        delta = self._delta(g, _row_sums(exact_product(self.stored_p, dp)))
        # The error of delta is the same along a row, so its variance goes round the sum over the keys.
        dm = rounded_product(self.stored_p, dp - replace(delta, variance=None if delta.variance is None else 0.0))
        ds = self._scaled(dm if self.cap_slope is None else rounded_product(dm, self.cap_slope))
        dq, dk = partial_product(ds, self.k, self.k.shape[-2]), partial_product(ds.mT, self.q, queries)
        if dq.variance is not None:
            p = self.scale.value * self.p.value
            dq.variance += delta.variance * (p @ self.k.value) ** 2
            dk.variance += (delta.variance * p * p).mT @ self.q.value**2
        dv, dm = partial_product(self.weights.mT, g, queries), self._stored(dm)
        if self.defeated.any():  # probabilities recomputed from such a row's lse may be anything
            dq.bound = np.where(self.defeated, np.inf, dq.bound)
            dm.bound = np.where(self.defeated, np.inf, dm.bound)
            for shared in (dk, dv):
                shared.bound = np.where((self.defeated & self.visible).any(-2)[..., None], np.inf, shared.bound)
        return dq, dk, dv, dm

    def _scaled(self, ds: Inexact) -> Inexact:
        """The scores' gradient times the scale, stored before or after that product."""
        scaled = rounded_product(self._stored(ds), self.scale)
        if not self.model.is_narrow:
            return scaled
        storage = self.model.storage
        error = storage.underflow * self.visible + prescalings(self.model) * storage.unit * np.abs(scaled.value)
        return scaled.plus_error(error)

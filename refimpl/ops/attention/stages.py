"""Attention as a kernel computes it, for the noisy array. A deep formula that has attention in it is sampled on this.

`stores_scores` is for eager code, in which the scores and their gradients are the results of kernels of their own.
"""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from refimpl.bounds.operands import value_of
from refimpl.bounds.sampled.array import Noisy
from refimpl.bounds.sampled.noise import Noise
from refimpl.bounds.sampled.sums import Exponentials
from refimpl.ops.attention.reference import Rules, attention_gradients, spread_heads, with_sink_row, with_sinks
from refimpl.ops.attention.row_bounds import prescalings


def scaled_dot_product_attention_in_stages(query: Noisy, key: Noisy, value: Noisy, **options: Any) -> Any:
    rules = _rules(options)
    attention = Attention(query, key, value, rules)
    return (attention.out, attention.lse[..., 0]) if rules.return_lse else attention.out


def scaled_dot_product_attention_backward_in_stages(
    grad_output: Noisy, query: Noisy, key: Noisy, value: Noisy, **options: Any
) -> Any:
    rules = _rules(options)
    *gradients, dm = Attention(query, key, value, rules).gradients(grad_output)
    dq, dk, dv = (
        _gathered(each[..., : x.shape[-2], :], x.shape, rules.enable_gqa)
        for each, x in zip(gradients, (query, key, value))
    )
    mask, sinks = rules.additive_mask, rules.sinks
    d_mask = None if mask is None else _gathered(dm[..., : key.shape[-2]], mask.shape, False)
    d_sinks = None if sinks is None else _gathered(dm[..., -1].sum(-1)[None], sinks.shape, False)
    return attention_gradients(dq, dk, dv, d_mask, d_sinks)


def _gathered(gradient: Any, shape: tuple[int, ...], is_grouped: bool) -> Any:
    """Each head's gradient may be stored before those of a group, or of a broadcast batch, are added up."""
    if gradient.shape == shape:
        return gradient
    gradient = gradient.stored()
    if is_grouped:
        *batch, heads, length, size = gradient.shape
        gradient = gradient.reshape(*batch, shape[-3], heads // max(shape[-3], 1), length, size).sum(-3)
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size != gradient.shape[extra + i]))
    return gradient.sum(axes).reshape(shape) if axes else gradient


def _rules(options: dict[str, Any]) -> Rules:
    """The masks and the sinks are exact."""
    return Rules(**{name: value_of(x) for name, x in options.items()})


class Attention:
    """The forward pass: the probabilities `p`, `lse` and `out`."""

    def __init__(self, query: Noisy, key: Noisy, value: Noisy, rules: Rules, *, stores_scores: bool = False) -> None:
        self.rules, self.scale, self._stores_scores = rules, rules.scale_for(query.shape[-1]), stores_scores
        operands: list[Any] = [x.fed() for x in (query, key, value)]
        self.q, self.k, self.v = spread_heads(operands[0], operands[1], operands[2], rules)
        self._keys = key.shape[-2]
        if rules.sinks is not None:
            self.k, self.v = (cast(Any, x).moved(with_sink_row) for x in (self.k, self.v))
        self._prescalings = prescalings(query.model)
        self._s = self._scores()
        self._rows = Exponentials(self._masked(self._s), -1)
        self.p, self.lse = self._rows.by_the_total(), self._rows.lse
        self.out = self._weights(self.p.stored()) @ self.v

    def _scores(self) -> Any:
        q: Any = self.q
        k: Any = self.k
        s = (q.stored() if self._prescalings else q) @ (k.stored() if self._prescalings > 1 else k).mT
        s = self._handed_on(s if self.scale == 1 else s * self.scale)
        if self.rules.softcap is None:
            return s
        self._capped = np.tanh(s / self.rules.softcap)
        return self._capped * self.rules.softcap

    def _masked(self, s: Any) -> Any:
        bias = self.rules.bias(s.shape[-2], self._keys, self.rules.attn_mask)
        if self.rules.sinks is not None:
            return s + with_sinks(np.broadcast_to(bias, (*s.shape[:-1], self._keys)), self.rules.sinks)
        if self.rules.additive_mask is not None:
            return s + bias
        return s.moved(lambda x: x + bias) if bias.any() else s

    def _handed_on(self, x: Any) -> Any:
        return x.stored() if self._stores_scores and not x.model.narrow_intermediates else x

    def _dropped(self, x: Any) -> Any:
        """The gain may be kept in the storage type."""
        if not self.rules.dropout_p:
            return x
        kept: Any = self.rules.dropout(self.rules.dropout_mask)
        if (sinks := self.rules.sinks) is not None:
            kept = with_sinks(np.broadcast_to(kept, (*x.shape[:-1], self._keys)), np.ones_like(sinks))
        return x * x.like(kept).stored()

    def _weights(self, stored_p: Any) -> Any:
        return self._dropped(stored_p).stored() if self.rules.dropout_p else stored_p

    def _recomputing(self) -> Noise:
        """A later kernel's scores have other errors than those that went into the forward's lse and output."""
        size = abs(self.scale) * np.abs(value_of(self.q)) @ np.abs(value_of(self.k)).swapaxes(-1, -2)
        model = replace(self.p.model, allow=frozenset())  # both passes cut their operands to TF32 alike
        p, error = self.p.value, 2 * model.sum_error(self.q.shape[-1], matrix=True)[1] * size
        return Noise.of(p, model.working, np.where(p > 0, p * np.expm1(error), 0.0))

    def recomputed(self) -> Any:
        """The probabilities as a later kernel gets them from the lse, since a fused forward keeps none."""
        p = self._rows.by_the_lse().disturbed(self._recomputing)
        # That kernel may fold the scale in at another place than the forward did.
        return p * np.exp(self._scores() - self._s) if self._prescalings else p

    def gradients(self, grad_output: Noisy) -> tuple[Any, Any, Any, Any]:
        """Of each head's q, k and v, and of the scores. The probabilities are computed anew, and so rounded anew."""
        g: Any = grad_output.fed()
        p = self.recomputed().stored()
        dp = self._dropped(self._handed_on(g @ self.v.mT))
        # From the stored output, this row sum shares none of dP's errors. As rowsum(P ∘ dP) it would cancel some.
        dm = p * (dp - (g * self.out.stored()).sum(-1, keepdims=True))
        ds = dm if self.rules.softcap is None else dm * (1 - self._capped * self._capped)
        ds = ds.stored() if self.scale == 1 else (ds.stored() * self.scale).stored()
        q: Any = self.q
        k: Any = self.k
        q, k = (q.stored(), k.stored()) if self._prescalings else (q, k)
        return ds @ k, ds.mT @ q, self._weights(p).mT @ g, dm

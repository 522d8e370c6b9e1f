"""Attention in blocks of rows, spread over the cores. BLAS multiplies, and compiled loops do the rest in place."""

import threading
from collections.abc import Iterator
from inspect import unwrap
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from refimpl._numba.narrow_products import product
from refimpl._numba.scratch import Scratch
from refimpl._numba.threads import cores, with_products
from refimpl.core.dtypes import Array
from refimpl.ops.attention import reference as readable
from refimpl.ops.attention.blocks import Blocks, Strip
from refimpl.ops.attention.jit_loops import Bias, block_bias, softmax, softmax_backward
from refimpl.ops.attention.reference import Rules, attention_gradients, gather_heads, scores, spread_heads

_MOST_ON_ONE_HEAD = 4  # threads in a backward, each of which holds a dK and a dV of its own
_TAME = 1e50  # no product of numbers below this overflows here


def scaled_dot_product_attention(query: Array, key: Array, value: Array, *arguments: Any, **options: Any) -> Any:
    if _spoils_sinks(rules := Rules(*arguments, **options), query, key, value):
        return unwrap(readable.scaled_dot_product_attention)(query, key, value, *arguments, **options)
    call = _Heads(query, key, value, rules)
    out, lse = np.zeros(call.q.shape[:-1] + value.shape[-1:]), np.full((*call.q.shape[:-1], 1), -np.inf)

    def attend(strip: Strip) -> None:
        for block in call.probabilities(strip):
            out[block.rows] = product("out", block.dropped(block.p), call.v[block.keys], call.scratch)
            lse[block.rows] = block.lse

    with_products(attend, call.blocks.strips(cores()))
    if (sinks := call.blocks.sinks(slice(0, call.blocks.count))) is not None:
        out, lse = out * _shares(lse, sinks)[0], np.logaddexp(lse, sinks[:, None, None])
    out, lse = call.unflattened(out), call.unflattened(lse)[..., 0]
    return (out, lse) if call.rules.return_lse else out


def scaled_dot_product_attention_backward(
    grad_output: Array, query: Array, key: Array, value: Array, *arguments: Any, **options: Any
) -> Any:
    if _spoils_sinks(rules := Rules(*arguments, **options), grad_output, query, key, value):
        return unwrap(readable.scaled_dot_product_attention_backward)(
            grad_output, query, key, value, *arguments, **options
        )
    call = _Backward(grad_output, query, key, value, rules)
    strips = call.blocks.strips(min(cores(), _MOST_ON_ONE_HEAD))
    dk, dv = np.zeros(call.k.shape), np.zeros(call.v.shape)
    for strip, (key_share, value_share) in zip(strips, with_products(call.shares, strips)):
        dk[strip.heads] += key_share
        dv[strip.heads] += value_share
    pairs = (call.dq, query), (dk, key), (dv, value)
    dq, dk, dv = (gather_heads(call.unflattened(d), x.shape, call.rules) for d, x in pairs)
    d_sinks = None if call.rules.sinks is None else call.blocks.gather_sinks(call.d_sinks)
    return attention_gradients(dq, dk, dv, call.d_mask, d_sinks)


def _spoils_sinks(rules: Rules, *operands: Array) -> bool:
    """The sinks are applied after the softmax here, so a NaN or an infinity would spread differently."""
    if rules.sinks is None:
        return False
    biases = (x for x in (rules.sinks, rules.additive_mask) if x is not None)
    return not (all(np.isfinite(x).all() for x in operands) and all((x < np.inf).all() for x in biases))


def _shares(lse: Array, sinks: Array) -> tuple[Array, Array]:
    """Of each row, what its keys get and what its sink gets. `lse` is that of the keys alone."""
    lead = np.where(np.isneginf(lse) & np.isneginf(sinks[:, None, None]), 0.0, lse - sinks[:, None, None])
    return expit(lead), expit(-lead)


class _Block(NamedTuple):
    rows: tuple[slice, slice]  # each with the heads before it
    keys: tuple[slice, slice]
    p: Array
    lse: Array
    kept: Any  # dropout's factors, or None

    def dropped(self, x: Array) -> Array:
        return x if self.kept is None else x * self.kept


class _Heads:
    """The operands with their leading axes flattened into one."""

    def __init__(self, query: Array, key: Array, value: Array, rules: Rules, *others: Array) -> None:
        spread = spread_heads(query, key, value, rules)
        self.blocks = Blocks(spread[0].shape[:-2], query.shape[-2], key.shape[-2], rules)
        self.q, self.k, self.v = map(self.flattened, spread)
        self.rules, self.scale, self.scratch = rules, rules.scale_for(query.shape[-1]), Scratch()
        self.band = first, last = rules.band(self.blocks.queries, self.blocks.keys)
        is_cut = rules.attn_mask is None and (first > 1 - self.blocks.queries or last < self.blocks.keys - 1)
        # In the reference a NaN or an infinity spreads from behind the band, so only tame keys can be left out.
        operands = (query, key, value, np.asarray(self.scale), *others)
        self.skips = is_cut and all(np.abs(x).max(initial=0) < _TAME for x in operands)

    def flattened(self, x: Array) -> Array:
        return np.ascontiguousarray(x.reshape(self.blocks.count, *x.shape[-2:]))

    def unflattened(self, x: Array) -> Array:
        return x.reshape(*self.blocks.leading, *x.shape[-2:])

    def probabilities(self, strip: Strip) -> Iterator[_Block]:
        """Each block's are overwritten by the next's."""
        heads, rules = strip.heads, self.rules
        for rows in strip.blocks:
            keys = self._keys_for(rows)
            q, k, bias = self.q[heads, rows], self.k[heads, keys], block_bias(self.blocks, heads, rows)
            if rules.softcap is None:
                p, scale = product("p", q, k.mT, self.scratch), self.scale
            else:
                p, scale = np.ascontiguousarray(scores(q, k, rules)), 1.0
            lse = np.empty((*p.shape[:-1], 1))
            softmax(p, scale, Bias(bias.numbers, bias.starts + keys.start), lse)
            keep = self.blocks.part(rules.dropout_mask, heads, rows)
            kept = rules.dropout(None if keep is None else keep[..., keys]) if rules.dropout_p else None
            yield _Block((heads, rows), (heads, keys), p, lse, kept)

    def _keys_for(self, rows: slice) -> slice:
        """At least one, and all that these rows can see."""
        if not self.skips:
            return slice(0, self.blocks.keys)
        start = min(max(rows.start + self.band[0], 0), self.blocks.keys - 1)
        return slice(start, max(rows.stop + self.band[1], start + 1))


class _Backward(_Heads):
    def __init__(self, grad_output: Array, query: Array, key: Array, value: Array, rules: Rules) -> None:
        super().__init__(query, key, value, rules, grad_output)
        self.g, self.dq, self._turn = self.flattened(grad_output), np.zeros(self.q.shape), threading.Lock()
        self.d_mask = None if rules.additive_mask is None else np.zeros(rules.additive_mask.shape)
        self.d_sinks = np.zeros((*self.q.shape[:-1], 1))

    def shares(self, strip: Strip) -> tuple[Array, Array]:
        """Fill in the strip's rows of dQ, and return its shares of dK and dV."""
        dk, dv = np.zeros(self.k[strip.heads].shape), np.zeros(self.v[strip.heads].shape)
        for block in self.probabilities(strip):
            ds = self._score_gradient(block)
            self.dq[block.rows] = product("share", ds, self.k[block.keys], self.scratch)
            dk[:, block.keys[1]] += product("share", ds.mT, self.q[block.rows], self.scratch)
            dv[:, block.keys[1]] += product("share", block.dropped(block.p).mT, self.g[block.rows], self.scratch)
        return dk, dv

    def _score_gradient(self, block: _Block) -> Array:
        ds = np.ascontiguousarray(block.dropped(product("dp", self.g[block.rows], self.v[block.keys].mT, self.scratch)))
        scale = self.scale if self.d_mask is None else 1.0
        if (sinks := self.blocks.sinks(block.rows[0])) is None:
            softmax_backward(block.p, ds, scale)
        else:
            self._backward_with_sinks(block, ds, sinks, scale)
        if self.d_mask is not None:
            with self._turn:
                self.blocks.add_to_mask(self.d_mask, *block.rows, ds)
            ds *= self.scale
        if self.rules.softcap is not None:
            ds /= np.cosh(self.scale * (self.q[block.rows] @ self.k[block.keys].mT) / self.rules.softcap) ** 2
        return ds

    def _backward_with_sinks(self, block: _Block, dp: Array, sinks: Array, scale: float) -> None:
        """In place, from probabilities that leave out the sink. Afterwards they allow for it."""
        (of_keys, of_sink), p = _shares(block.lse, sinks), block.p
        through_sink = of_sink * (p * dp).sum(-1, keepdims=True)
        softmax_backward(p, dp, scale)
        dp += scale * through_sink * p
        dp *= of_keys
        p *= of_keys
        self.d_sinks[block.rows] = -of_keys * through_sink

"""Scaled dot-product attention."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refimpl.core.arrays import sum_to_shape
from refimpl.core.dtypes import Array
from refimpl.defining.references import reference


class AttentionGradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    attn_mask: Array | None  # None unless the mask is additive


class AttentionGradientsWithSinks(NamedTuple):
    query: Array
    key: Array
    value: Array
    attn_mask: Array | None
    sinks: Array


def attention_gradients(dq: Any, dk: Any, dv: Any, d_mask: Any, d_sinks: Any) -> Any:
    """Four gradients, and a fifth only for a call with sinks."""
    if d_sinks is None:
        return AttentionGradients(dq, dk, dv, d_mask)
    return AttentionGradientsWithSinks(dq, dk, dv, d_mask, d_sinks)


@dataclass(frozen=True)
class Rules:
    """Attention's options, and what they mean for the scores."""

    attn_mask: Array | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    causal_align: str = "top_left"
    window_size: tuple[int, int] = (-1, -1)
    softcap: float | None = None
    dropout_mask: Array | None = None
    return_lse: bool = False
    sinks: Array | None = None

    @property
    def additive_mask(self) -> Array | None:
        return None if self.attn_mask is None or self.attn_mask.dtype == bool else self.attn_mask

    @property
    def dropout_gain(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0

    def scale_for(self, head_size: int) -> float:
        return 1 / math.sqrt(max(head_size, 1)) if self.scale is None else self.scale

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """Query i sees key j when first ≤ j − i ≤ last."""
        diagonal = keys - queries if self.causal_align == "bottom_right" else 0
        left, right = (queries + keys if side < 0 else min(side, queries + keys) for side in self.window_size)
        return diagonal - left, diagonal + (0 if self.is_causal else right)

    def diagonals(self, queries: int, keys: int, rows: slice) -> Array:
        """0 for each diagonal through some rows that is in the band, else −inf. The lowest comes first."""
        (first, last), (top, bottom, _) = self.band(queries, keys), rows.indices(queries)
        offset = np.arange(1 - bottom, keys - top)
        return np.where((first <= offset) & (offset <= last), 0.0, -np.inf)

    def bias(self, queries: int, keys: int, mask: Array | None, rows: slice = slice(None)) -> Array:
        """What is added to some rows of scores, given those rows of the mask: −inf hides a key."""
        line, height = self.diagonals(queries, keys, rows), len(range(queries)[rows])
        bias = as_strided(line, (height, keys), line.strides * 2, writeable=False)[::-1]
        if mask is None:
            return bias
        return np.where(mask, bias, -np.inf) if mask.dtype == bool else np.asarray(bias + mask)

    def dropout(self, mask: Array | None) -> Array | float:
        """The factor on each probability."""
        return self.dropout_gain * mask if mask is not None and self.dropout_p > 0 else self.dropout_gain


@reference
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    return_lse: bool = False,
    dropout_mask: Array | None = None,
    sinks: Array | None = None,
) -> Any:
    """Attention (Vaswani et al. 2017), with PyTorch's arguments.

        P = softmax(softcap(scale · Q Kᵀ) + M),  O = dropout(P) V

    Shapes are (…, H, L, E), (…, Hkv, S, E) and (…, Hkv, S, Ev), and leading axes broadcast. True in a boolean
    mask means *attend*. A row that sees no key gives zeros, and an lse of −inf. `sinks` has one more score
    for each query head, which is neither scaled nor capped. It takes its share of each row, and has no value.

    >>> q = k = np.zeros((2, 1))
    >>> scaled_dot_product_attention(q, k, [[1.0], [3.0]], is_causal=True)
    array([[1.],
           [2.]])
    """
    rules = Rules(attn_mask, dropout_p, is_causal, scale, enable_gqa, causal_align, window_size, softcap, dropout_mask)
    q, k, v = spread_heads(query, key, value, rules)
    queries, keys = q.shape[-2], k.shape[-2]
    p, lse = softmax_rows(with_sinks(scores(q, k, rules) + rules.bias(queries, keys, attn_mask), sinks))
    out = (p[..., :keys] * rules.dropout(dropout_mask)) @ v
    return (out, lse) if return_lse else out


@reference
def scaled_dot_product_attention_backward(
    grad_output: Array, query: Array, key: Array, value: Array, *arguments: Any, **options: Any
) -> Any:
    """The gradients of attention's output. After `grad_output` come the forward's arguments.

        dV = Pᵀ g,  dM = P ∘ (g Vᵀ − rowsum(P ∘ g Vᵀ)),  dQ = scale · dM K,  dK = scale · dMᵀ Q

    Each is added up over the axes along which its operand was broadcast or shared by a group of heads. The result
    has the fields `query`, `key`, `value` and `attn_mask`, and then `sinks` if the call has them.

    >>> q = k = np.zeros((2, 1))
    >>> scaled_dot_product_attention_backward(np.ones((2, 1)), q, k, [[1.0], [3.0]], is_causal=True).value
    array([[1.5],
           [0.5]])
    """
    rules = Rules(*arguments, **options)
    q, k, v = spread_heads(query, key, value, rules)
    queries, keys, kept, sinks = q.shape[-2], k.shape[-2], rules.dropout(rules.dropout_mask), rules.sinks
    p, _ = softmax_rows(with_sinks(scores(q, k, rules) + rules.bias(queries, keys, rules.attn_mask), sinks))
    dv = (p[..., :keys] * kept).mT @ grad_output
    dp = with_sinks((grad_output @ v.mT) * kept, None if sinks is None else np.zeros_like(sinks))
    if dp.size:  # a constant changes nothing here, and this one keeps the likeliest key's term from cancelling
        dp = dp - np.take_along_axis(dp, p.argmax(-1, keepdims=True), -1)
    dm, d_sinks = np.split(p * (dp - (p * dp).sum(-1, keepdims=True)), [keys], -1)
    ds = dm * rules.scale_for(q.shape[-1])
    if rules.softcap is not None:
        ds = ds / np.cosh(rules.scale_for(q.shape[-1]) * (q @ k.mT) / rules.softcap) ** 2  # 1 − tanh² would cancel
    return attention_gradients(
        gather_heads(ds @ k, query.shape, rules),
        gather_heads(ds.mT @ q, key.shape, rules),
        gather_heads(dv, value.shape, rules),
        None if rules.additive_mask is None else sum_to_shape(dm, rules.additive_mask.shape),
        None if sinks is None else sum_to_shape(np.atleast_1d(d_sinks.sum((-2, -1))), sinks.shape),
    )


def scores(q: Array, k: Array, rules: Rules) -> Array:
    s = rules.scale_for(q.shape[-1]) * (q @ k.mT)
    return s if rules.softcap is None else rules.softcap * np.tanh(s / rules.softcap)


def with_sinks(s: Array, sinks: Array | None) -> Array:
    """Rows of scores, each with its head's sink at the end."""
    if sinks is None:
        return s
    column = sinks.reshape(*s.shape[-3:-2], 1, 1)
    return np.concatenate([s, np.broadcast_to(column, (*s.shape[:-1], 1))], -1)


def with_sink_row(x: Array) -> Array:
    """Keys or values with a row of zeros at the end. A sink acts as such a key, with itself as that key's bias."""
    return np.concatenate([x, np.zeros((*x.shape[:-2], 1, x.shape[-1]))], -2)


def softmax_rows(s: Array) -> tuple[Array, Array]:
    """Probabilities and the log of each row's sum. A row of −inf has no probability to give."""
    top = s.max(-1, keepdims=True, initial=-np.inf)
    top = np.where(top == -np.inf, 0.0, top)  # −inf − −inf would be NaN
    weights = np.exp(s - top)
    total = weights.sum(-1, keepdims=True)
    return weights / np.where(total == 0, 1.0, total), (top + np.log(total))[..., 0]


def spread_heads(query: Array, key: Array, value: Array, rules: Rules) -> list[Array]:
    """The operands with the same leading axes: query head h reads key head h // (H / Hkv)."""
    if rules.enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // max(x.shape[-3], 1), axis=-3) for x in (key, value))
    leading = np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    return [np.broadcast_to(x, leading + x.shape[-2:]) for x in (query, key, value)]


def gather_heads(gradient: Array, shape: tuple[int, ...], rules: Rules) -> Array:
    """The reverse of `spread_heads`, for the gradient of an operand of this shape."""
    if rules.enable_gqa:
        *batch, heads, length, size = gradient.shape
        gradient = gradient.reshape(*batch, shape[-3], heads // max(shape[-3], 1), length, size).sum(-3)
    return gradient if gradient.shape == shape else sum_to_shape(gradient, shape)

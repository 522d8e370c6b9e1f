"""Bounds for multi-head attention: linear, the QKV transform, attention, linear.

Each of those is a kernel of its own in the usual implementations, so each may store its result.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, given, setting
from refimpl.core.dtypes import Array
from refimpl.ops.attention.bounds import scaled_dot_product_attention_backward_bound, scaled_dot_product_attention_bound
from refimpl.ops.attention.reference import Rules
from refimpl.ops.attention.row_bounds import Rows
from refimpl.ops.multi_head.reference import join_heads, padding, rows, split_heads, thirds, unpadded, visible_keys


def transform_bias_rescale_qkv_bound(
    model: Model, qkv: Operand, qkv_bias: Operand, num_heads: int, lengths: Array | None
) -> Any:
    q, k, v = (split_heads(x, num_heads) for x in thirds(given(model, qkv) + given(model, qkv_bias), -1))
    pad = False if lengths is None else padding(lengths, qkv.shape[1])[:, None, :, None]
    return [x.except_at(pad) for x in (_rescaled(q), k, v)]


def transform_bias_rescale_qkv_backward_bound(
    model: Model, grad_output: list[Operand], lengths: Array | None, **unused: Any
) -> Any:
    dq, dk, dv = (given(model, x) for x in grad_output)
    dqkv = unpadded(np.concatenate([join_heads(x) for x in (_rescaled(dq), dk, dv)], -1), lengths)
    return _except_padding(dqkv, lengths), rows(dqkv.stored()).sum(0)


def _rescaled(q: Inexact) -> Any:
    scale: Any = 1 / np.sqrt(setting(q.model, max(q.shape[-1], 1)))
    return q * scale.as_intermediate()


def multi_head_attention_bound(model: Model, need_weights: bool, average_attn_weights: bool, **arguments: Any) -> Any:
    layer = _Layer(model, **arguments)
    out = _linear(layer.attended, layer.proj_weight, given(model, arguments["proj_bias"]))
    if not (need_weights and out.value.size):
        return _except_padding(out, layer.lengths), None
    tokens = out.shape[1]
    q, k, v = (given(replace(model, spread=False), x) for x in layer.heads)
    block = Rows(q, k, v, layer.rules.bias(tokens, tokens, layer.rules.attn_mask), None, layer.rules)
    weights = block.p
    weights.bound = np.where(block.defeated, 1.0, weights.bound)
    pad: Any = False if layer.lengths is None else ~np.asarray(layer.rules.attn_mask)
    if average_attn_weights:
        weights, pad = weights.stored().sum(1) / setting(model, weights.shape[1]), pad if pad is False else pad[:, 0]
    return _except_padding(out, layer.lengths), weights.except_at(pad)


def multi_head_attention_backward_bound(model: Model, grad_output: Operand, **arguments: Any) -> Any:
    layer = _Layer(model, **arguments)
    g = unpadded(given(model, grad_output), layer.lengths)
    upstream = split_heads((g @ layer.proj_weight).stored(), arguments["num_head"])
    dq, dk, dv, _ = scaled_dot_product_attention_backward_bound(model, upstream, *layer.heads, **vars(layer.rules))
    parts = [join_heads(x).stored() for x in (_rescaled(dq.stored()), dk, dv)]
    inputs = [_except_padding(part @ weight, layer.lengths) for part, weight in zip(parts, layer.weights)]
    d_weight = np.concatenate([rows(part).mT @ rows(x) for part, x in zip(parts, layer.tokens)])
    d_bias = np.concatenate([rows(part).sum(0) for part in parts])
    return *inputs, d_weight, d_bias, rows(g).mT @ rows(layer.attended), rows(g).sum(0)


class _Layer:
    """The forward pass up to the last projection."""

    def __init__(self, model: Model, **arguments: Any) -> None:
        self.lengths = arguments["lengths"]
        self.tokens = [unpadded(given(model, arguments[name]), self.lengths) for name in ("query", "key", "value")]
        self.weights = thirds(given(model, arguments["qkv_weight"]), 0)
        self.proj_weight = given(model, arguments["proj_weight"])
        layers = zip(self.tokens, self.weights, thirds(given(model, arguments["qkv_bias"]), 0))
        q, k, v = (split_heads(_linear(*layer).stored(), arguments["num_head"]) for layer in layers)
        self.heads = _rescaled(q).stored(), k, v
        visible = visible_keys(arguments["mask"], arguments["mask_type"], self.lengths, q.shape[2])
        self.rules = Rules(visible, scale=1.0)
        self.attended = join_heads(scaled_dot_product_attention_bound(model, *self.heads, **vars(self.rules)).stored())


def _linear(x: Inexact, weight: Inexact, bias: Inexact) -> Inexact:
    return (x @ weight.mT).stored() + bias


def _except_padding(x: Inexact, lengths: Array | None) -> Inexact:
    return x if lengths is None else x.except_at(padding(lengths, x.shape[1])[..., None])

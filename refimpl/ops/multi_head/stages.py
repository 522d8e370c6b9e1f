"""Multi-head attention as a chain of kernels, for the noisy array. At a model's width its worst case says nothing.

Each stage stores its result. So do the scores, since torch's own layer computes them with a kernel of their own.
"""

from typing import Any

import numpy as np

from refimpl.bounds.operands import value_of
from refimpl.bounds.sampled.array import Noisy
from refimpl.ops.attention.reference import Rules
from refimpl.ops.attention.stages import Attention
from refimpl.ops.multi_head.reference import (
    MultiHeadGradients,
    head_scale,
    join_heads,
    rows,
    split_heads,
    thirds,
    unpadded,
    visible_keys,
)


def multi_head_attention_in_stages(need_weights: bool, average_attn_weights: bool, **arguments: Any) -> Any:
    layer = _Layer(**arguments)
    out = unpadded(_linear(layer.attended, arguments["proj_weight"], arguments["proj_bias"]), layer.lengths)
    if not (need_weights and out.size):
        return out, None
    p = layer.attention.recomputed()
    return out, p.stored().mean(1) if average_attn_weights else p


def multi_head_attention_backward_in_stages(grad_output: Noisy, **arguments: Any) -> MultiHeadGradients:
    layer = _Layer(**arguments)
    g = unpadded(grad_output, layer.lengths)
    upstream = split_heads((g @ arguments["proj_weight"]).stored(), arguments["num_head"])
    dq, dk, dv, _ = layer.attention.gradients(upstream)
    parts = [join_heads(x).stored() for x in (_rescaled(dq.stored()), dk, dv)]
    d_query, d_key, d_value = (part @ weight for part, weight in zip(parts, layer.weights))
    return MultiHeadGradients(
        d_query,
        d_key,
        d_value,
        np.concatenate([rows(part).mT @ rows(x) for part, x in zip(parts, layer.tokens)]),
        np.concatenate([rows(part).sum(0) for part in parts]),
        rows(g).mT @ rows(layer.attended),
        rows(g).sum(0),
    )


class _Layer:
    """The forward pass up to the last projection."""

    def __init__(self, **arguments: Any) -> None:
        self.lengths = arguments["lengths"]
        self.tokens = [unpadded(arguments[name], self.lengths) for name in ("query", "key", "value")]
        self.weights = thirds(arguments["qkv_weight"], 0)
        layers = zip(self.tokens, self.weights, thirds(arguments["qkv_bias"], 0))
        q, k, v = (split_heads(_linear(*layer).stored(), arguments["num_head"]) for layer in layers)
        visible = visible_keys(value_of(arguments["mask"]), arguments["mask_type"], self.lengths, q.shape[2])
        self.attention = Attention(_rescaled(q).stored(), k, v, Rules(visible, scale=1.0), stores_scores=True)
        self.attended = join_heads(self.attention.out.stored())


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return (x @ weight.mT).stored() + bias


def _rescaled(q: Any) -> Any:
    return q * head_scale(q)

"""Wrong multi-head attentions and QKV transforms."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.ops.mistakes import Compute, Variants


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    if "qkv" in arguments:
        yield from _transform(arguments, compute)
        return
    mask, size, heads = arguments["mask"], arguments["embed_dim"], arguments["num_head"]
    if mask is not None:
        yield "a mask in which True means attend", lambda: compute(mask=mask == 0)
    on_queries = np.repeat([1 / math.sqrt(heads), 1, 1], size)
    weight, bias = arguments["qkv_weight"], arguments["qkv_bias"]
    yield "a scale of 1/√D", lambda: compute(qkv_weight=weight * on_queries[:, None], qkv_bias=bias * on_queries)
    yield "self-attention on the query alone", lambda: compute(key=arguments["query"], value=arguments["query"])
    yield "values projected from the keys", lambda: compute(value=arguments["key"])
    yield "an output projection that is not transposed", lambda: compute(proj_weight=arguments["proj_weight"].T)
    yield "no output bias", lambda: compute(proj_bias=np.zeros(size))


def _transform(arguments: Mapping[str, Any], compute: Compute) -> Variants:
    qkv, bias, heads = arguments["qkv"], arguments["qkv_bias"], arguments["num_heads"]
    size = len(bias) // 3

    def on_queries(factor: float) -> Any:
        return np.repeat([factor, 1, 1], size)

    root = math.sqrt(size / heads)
    yield "the bias added after the scale", lambda: compute(qkv_bias=bias * on_queries(root))
    yield "queries that are not scaled", lambda: compute(qkv=qkv * on_queries(root), qkv_bias=bias * on_queries(root))
    yield "a scale of 1/√D", lambda: compute(qkv=qkv * on_queries(heads**-0.5), qkv_bias=bias * on_queries(heads**-0.5))
    yield "no bias", lambda: compute(qkv_bias=bias * 0)
    order = np.arange(3 * size).reshape(heads, 3, -1).swapaxes(0, 1).ravel()
    yield "a last axis read as (H, 3, E)", lambda: compute(qkv=qkv[..., order], qkv_bias=bias[order])

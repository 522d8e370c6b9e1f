"""Bounds for packed attention: those of attention, one sequence at a time."""

from typing import Any

from refimpl.bounds.model import Model
from refimpl.core.dtypes import Array
from refimpl.ops.attention import bounds as attention
from refimpl.ops.varlen.reference import Packing


def varlen_attention(model: Model, query: Array, key: Array, value: Array, **options: Any) -> Any:
    packing = Packing(**options)
    out = attention.zeros(model, query.shape, track_variance=True)
    lse = attention.zeros(model, query.shape[1::-1], track_variance=False)
    for rows, keys in packing.sequences(key.shape):
        q, k, v = (x.swapaxes(0, 1) for x in (query[rows], key[keys], value[keys]))
        heads, sums = attention.scaled_dot_product_attention(model, q, k, v, return_lse=True, **packing.options)
        attention.accumulate(out, rows, heads.swapaxes(0, 1))
        attention.accumulate(lse, (slice(None), rows), sums)
    return out, lse


def varlen_attention_backward(
    model: Model, grad_output: Array, query: Array, key: Array, value: Array, **options: Any
) -> Any:
    packing = Packing(**options)
    totals = [attention.zeros(model, x.shape, track_variance=True) for x in (query, key, value)]
    for rows, keys in packing.sequences(key.shape):
        operands = (x.swapaxes(0, 1) for x in (grad_output[rows], query[rows], key[keys], value[keys]))
        parts = attention.scaled_dot_product_attention_backward(model, *operands, **packing.options)
        for total, index, part in zip(totals, (rows, keys, keys), parts):
            shared = packing.block_table is not None and index is keys  # a page's users store their shares apart
            attention.accumulate(total, index, (part.stored() if shared else part).swapaxes(0, 1))
    return totals

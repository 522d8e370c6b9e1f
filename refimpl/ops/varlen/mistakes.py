"""Wrong packed attentions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.ops.attention.mistakes import scale_variants, sink_variants
from refimpl.ops.attention.reference import scaled_dot_product_attention
from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.varlen.reference import Packing, heads_first


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    yield from scale_variants(arguments, compute, 0)
    yield from sink_variants(arguments, compute, arguments["key"].shape[-2])
    if "grad_output" not in arguments:
        yield "top-left alignment", lambda: _aligned_at_top_left(**arguments)
    if (table := arguments["block_table"]) is not None:
        yield (
            "pages taken in order, whatever block_table says",
            lambda: compute(block_table=np.arange(table.size).reshape(table.shape)),
        )


def _aligned_at_top_left(query: Array, key: Array, value: Array, **options: Any) -> Any:
    packing = Packing(**options)
    settings = packing.options | {"causal_align": "top_left", "return_lse": True}
    out, lse = np.zeros(query.shape), np.zeros(query.shape[1::-1])
    for rows, keys in replace(packing, window_size=(-1, -1)).sequences(key.shape):
        heads = heads_first(query=query[rows], key=key[keys], value=value[keys])
        out.swapaxes(0, 1)[:, rows], lse[:, rows] = scaled_dot_product_attention(**heads, **settings)
    return out, lse

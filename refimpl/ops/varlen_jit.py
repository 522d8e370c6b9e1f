"""Packed attention on the compiled attention."""

from typing import Any

from refimpl.core.dtypes import Array
from refimpl.ops.attention.jit import scaled_dot_product_attention, scaled_dot_product_attention_backward
from refimpl.ops.varlen import Packing, VarlenGradients, each_sequence, each_sequence_backward


def varlen_attention(query: Array, key: Array, value: Array, **options: Any) -> Any:
    return each_sequence(scaled_dot_product_attention, query, key, value, Packing(**options))


def varlen_attention_backward(
    grad_output: Array, query: Array, key: Array, value: Array, **options: Any
) -> VarlenGradients:
    attend = scaled_dot_product_attention_backward
    return each_sequence_backward(attend, grad_output, query, key, value, Packing(**options))

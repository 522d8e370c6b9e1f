"""Packed attention, one sequence at a time. Reading the lengths waits for the device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel.backends.torch_backend.attention import attention
from accel.registry import register
from refimpl.ops.varlen import Packing

# Not cuDNN, which builds a new plan for every pair of lengths.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@register("varlen_attention", backend="torch", priority=0)
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_lse: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    starts_k, used, table = (None if x is None else x.cpu().numpy() for x in (cu_seq_k, seqused_k, block_table))
    packing = Packing(
        cu_seq_q.cpu().numpy(), starts_k, max_q, max_k, return_lse, scale, window_size, enable_gqa, used, table
    )
    lse_dtype = torch.promote_types(query.dtype, torch.float32)
    outs, lses = [query[:0]], [query.new_empty(query.shape[1], 0, dtype=lse_dtype)]
    for rows, keys in packing.sequences(key.shape):
        q, k, v = (x.transpose(0, 1)[None] for x in (query[rows], key[keys], value[keys]))
        with sdpa_kernel(_ANY_LENGTH):
            result = attention(q, k, v, return_lse=return_lse, **packing.options)
        outs.append((result[0] if return_lse else result)[0].transpose(0, 1))
        lses += [result[1][0]] if return_lse else []
    return (torch.cat(outs), torch.cat(lses, 1)) if return_lse else torch.cat(outs)

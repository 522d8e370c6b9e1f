"""Packed and paged attention, in one launch and without waiting for the device."""

from typing import Any

import torch
from torch import Tensor

from accel.backends.custom_operators import needs_autograd
from accel.backends.triton_backend import declaration
from accel.backends.triton_backend.attention import HEAD_SIZES, MOST_POSITIONS, pattern
from accel.backends.triton_backend.flash import passes
from accel.backends.triton_backend.flash.operands import Sequences
from accel.registry import register


def positions_fit_in_32_bits(B: int, L: int, S: int) -> bool:
    return max(L, S) <= MOST_POSITIONS and B * max(L, S) < 2**31


@register("varlen_attention", axes={"E": HEAD_SIZES}, where=positions_fit_in_32_bits, **declaration())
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
    if block_table is not None and needs_autograd(query, key, value):
        cu_seq_k = torch.arange(block_table.shape[0] + 1, device=key.device) * (block_table.shape[1] * key.shape[1])
        key, value, block_table = _unpaged(key, block_table), _unpaged(value, block_table), None
    indices = [None if x is None else x.int().contiguous() for x in (cu_seq_q, cu_seq_k, seqused_k, block_table)]
    q, k, v = [(x if x.ndim == 4 else x.unsqueeze(0)).transpose(1, 2) for x in (query, key, value)]
    longest = min(max_q, q.shape[2]), min(max_k, k.shape[0] * k.shape[2] if block_table is None else max_k)
    seen = pattern(*longest, q.shape[3], scale, False, "bottom_right", window_size)
    out, sums = passes.attend(q, k, v, None, seen, Sequences(*indices))
    out = out.transpose(1, 2).squeeze(0)
    return (out, passes.log_sums(sums)[0]) if return_lse else out


def _unpaged(pages: Tensor, table: Tensor) -> Tensor:
    """A copy, whose backward adds up the gradients of pages that sequences share. Unused entries may hold anything."""
    if not pages.shape[0]:
        return pages.flatten(0, 1)
    return pages[table.flatten().clamp(0, pages.shape[0] - 1)].flatten(0, 1)

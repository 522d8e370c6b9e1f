"""Packed and paged attention, in one launch and without waiting for the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.backends.custom_operators import needs_autograd
from accel.backends.triton import declaration
from accel.backends.triton.attention import HEAD_SIZES, MOST_POSITIONS, pattern
from accel.backends.triton.flash import passes, portable
from accel.backends.triton.flash.operands import Pattern, Sequences
from accel.core.traced import are_plain
from accel.dispatch.conventions import staged
from accel.dispatch.registry import register


def positions_fit_in_32_bits(B: int, L: int, S: int) -> bool:
    return max(L, S) <= MOST_POSITIONS and B * max(L, S) < 2**31


@register(
    "varlen_attention",
    axes={"E": HEAD_SIZES},
    where=[positions_fit_in_32_bits, portable.backward_fits_shared_memory],
    **declaration(),
)
@staged("seqused_k", "block_table")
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
) -> Callable[..., Any]:
    room = key.shape[0] if block_table is None else block_table.shape[1] * key.shape[1]
    longest = min(max_q, query.shape[0]), min(max_k, room)
    seen = pattern(*longest, query.shape[2], scale, False, "bottom_right", window_size)
    general, indices = (
        functools.partial(_attend, seen, window_size[0], return_lse),
        (cu_seq_q, cu_seq_k, seqused_k, block_table),
    )
    if return_lse or needs_autograd(query, key, value) or not are_plain(query, key, value, *indices):
        return general
    if not all(x is None or (x.dtype == torch.int32 and x.is_contiguous()) for x in indices):
        return general
    if (
        plan := passes.plan(_as_heads(query), _as_heads(key), _as_heads(value), None, seen, Sequences(*indices))
    ) is None:
        return general
    (launch, out_form, sums_form), device = plan, query.device
    _, heads, tokens, size = out_form.shape
    packed = out_form._replace(shape=(tokens, heads, size), strides=tuple(out_form.strides[i] for i in (2, 1, 3)))

    def attend_directly(*required: Any, seqused_k: Tensor | None = None, block_table: Tensor | None = None) -> Any:
        """A launch reads only a tensor's address and dtype, so it needs none of the views."""
        q, k, v, starts_q, starts_k, _, _ = required
        if not are_plain(q) or needs_autograd():
            return general(*required, seqused_k=seqused_k, block_table=block_table)
        out, sums = packed.new(device), sums_form.new(device)
        launch(q, k, v, out, sums, None, None, None, *portable.indices(starts_q, starts_k, seqused_k), block_table)
        return out

    return attend_directly


def _attend(
    seen: Pattern, left: int, return_lse: bool, query: Tensor, key: Tensor, value: Tensor,
    cu_seq_q: Tensor, cu_seq_k: Tensor | None, *longest: int,
    seqused_k: Tensor | None = None, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    if block_table is not None and needs_autograd(query, key, value):
        cu_seq_k = torch.arange(block_table.shape[0] + 1, device=key.device) * (block_table.shape[1] * key.shape[1])
        key, value = _unpaged(key, block_table), _unpaged(value, block_table)
        if left >= 0 and seqused_k is not None:  # a slot behind the window may hold anything
            slots = torch.arange(len(key) // max(len(block_table), 1), device=key.device)
            stale = slots < (seqused_k - cu_seq_q.diff() - min(left, 2**31 - 1))[:, None]
            key, value = (x.masked_fill(stale.reshape(-1, 1, 1), 0) for x in (key, value))
        block_table = None
    indices = [None if x is None else x.int().contiguous() for x in (cu_seq_q, cu_seq_k, seqused_k, block_table)]
    out, sums = passes.attend(_as_heads(query), _as_heads(key), _as_heads(value), None, seen, Sequences(*indices))
    out = out.transpose(1, 2).squeeze(0)
    return (out, passes.log_sums(sums)[0]) if return_lse else out


def _as_heads(x: Tensor) -> Tensor:
    return (x if x.ndim == 4 else x.unsqueeze(0)).transpose(1, 2)


def _unpaged(pages: Tensor, table: Tensor) -> Tensor:
    """A copy, whose backward adds up the gradients of pages that sequences share. Unused entries may hold anything."""
    if not pages.shape[0]:
        return pages.flatten(0, 1)
    return pages[table.flatten().clamp(0, pages.shape[0] - 1)].flatten(0, 1)

"""Attention: any valid call is brought to the one form that the kernels take."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.backends.triton import declaration
from accel.backends.triton.flash import passes, plans, portable
from accel.backends.triton.flash.operands import Pattern, unbroadcast
from accel.backends.triton.heuristics import fused_attention_is_faster
from accel.dispatch.conventions import staged
from accel.dispatch.registry import gives_way, register
from refimpl.ops.attention.reference import Rules

HEAD_SIZES = range(257)
MOST_POSITIONS = 2**28  # so that sums of a few fit in 32 bits


def positions_fit_in_32_bits(L: int, S: int) -> bool:
    return max(L, S) <= MOST_POSITIONS


def backward_fits_shared_memory(E: int, Ev: int, grad: bool) -> bool:
    return portable.backward_fits_shared_memory(max(E, Ev), grad)


@gives_way(fused_attention_is_faster)
@register(
    "sdpa",
    axes={"E": HEAD_SIZES, "Ev": HEAD_SIZES},
    where=[positions_fit_in_32_bits, backward_fits_shared_memory],
    **declaration(),
)
@staged("attn_mask", "sinks")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> Callable[..., Any]:
    (*_, queries, size), keys = query.shape, key.shape[-2]
    seen = pattern(queries, keys, size, scale, is_causal, causal_align, window_size, softcap)
    seen = seen._replace(dropout=float(dropout_p))
    is_plain = attn_mask is None and sinks is None and softcap is None and not return_lse
    is_direct = is_plain and _are_heads(query, key, value, enable_gqa)
    direct = passes.attend_directly(query, key, value, seen) if is_direct else None
    return direct or functools.partial(_attend, seen, enable_gqa, return_lse)


def _attend(
    seen: Pattern, enable_gqa: bool, return_lse: bool,
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, sinks: Tensor | None = None,
) -> Any:  # fmt: skip
    q, k, v, leading = _as_heads(query, key, value, enable_gqa)
    mask = None if attn_mask is None and not seen.cap else _as_mask(attn_mask, q, k, leading, seen)
    if sinks is not None and len(sinks) != q.shape[1]:  # the query's one head is broadcast
        sinks = sinks.float().expand(q.shape[1])
    out, sums = passes.attend(q, k, v, mask, seen, sinks=sinks)
    out = out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])
    return (out, passes.log_sums(sums).reshape(out.shape[:-1])) if return_lse else out


def pattern(
    queries: int,
    keys: int,
    size: int,
    scale: float | None = None,
    is_causal: bool = False,
    causal_align: str = "top_left",
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
) -> Pattern:
    rules = _rules(is_causal, scale, causal_align, window_size)
    return Pattern(queries, keys, *rules.band(queries, keys), float(rules.scale_for(size)), float(softcap or 0))


@functools.lru_cache(maxsize=256)
def _rules(is_causal: bool, scale: float | None, causal_align: str, window_size: tuple[int, int]) -> Rules:
    return Rules(is_causal=is_causal, scale=scale, causal_align=causal_align, window_size=window_size)


def _are_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    (*leading, _, _), (*shared, _, _), (*others, _, _) = query.shape, key.shape, value.shape
    if len(leading) != 2 or shared != others:
        return False
    return leading == shared or (enable_gqa and leading[:-1] == shared[:-1])


def _as_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Any, ...]:
    """(B, H, length, E) operands, and the leading shape of the result."""
    if _are_heads(query, key, value, enable_gqa):
        return query, key, value, query.shape[:2]
    operands = [query, key, value]
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        operands[1:] = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in operands[1:]]
    own = 3 if enable_gqa else 2
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in operands))
    operands = [x.expand(*batch, *x.shape[-own:]) for x in operands]
    return *map(_four_axes, operands), operands[0].shape[:-2]


def _suits_hopper(q: Tensor, k: Tensor, seen: Pattern) -> bool:
    return q.element_size() == 2 and bool(plans.hopper_kernels(q)) and not portable.is_decoding(q, k, seen)


def _four_axes(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-3]), math.prod(x.shape[-3:-2]), *x.shape[-2:])


def _as_mask(mask: Tensor | None, q: Tensor, k: Tensor, leading: Any, seen: Pattern) -> Tensor:
    """Of four axes, and still broadcast where it was. A soft cap and the Hopper kernels need an additive one."""
    if mask is None:
        mask = q.new_zeros(())
    elif mask.dtype == torch.bool and (seen.cap or _suits_hopper(q, k, seen)):
        mask = torch.where(unbroadcast(mask), q.new_zeros(()), -torch.inf)
    rank = max(len(leading), 2) + 2
    mask = mask if mask.ndim == rank else mask[(None,) * (rank - mask.ndim)]
    if rank == 4:
        return mask
    mask = mask.float() if mask.requires_grad else mask  # so that its gradient is added up before it is rounded
    return _four_axes(mask if mask.shape[:-3].numel() == 1 else mask.expand(*leading[:-1], *mask.shape[-3:]))

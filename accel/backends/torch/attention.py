"""Attention: torch's fused kernels where they are right, and the formula written out elsewhere."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import wide
from accel.core.traced import address, is_batched, is_jit_tracing, is_transformed
from accel.dispatch.registry import register
from refimpl.core.layouts import ALIGNMENT, classify
from refimpl.ops.attention.reference import Rules

_MOST_BLOCKS = 65535  # CUDA's limit on a grid's second and third axes, where fused kernels put the heads and the batch
_FEWEST_KEYS = 32  # the CPU's fused kernel turns a row of NaN scores into zeros if it is shorter than a vector


@register("sdpa", backend="torch", priority=0)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    return_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    rules = Rules(None, dropout_p, is_causal, scale, enable_gqa, causal_align, window_size, softcap, None, return_lse)
    is_torchs = (softcap, return_lse, causal_align, window_size) == (None, False, "top_left", (-1, -1))
    if is_jit_tracing() and is_torchs and sinks is None:
        # A trace would keep this call's scale and mask for calls of every size.
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    queries, keys = query.shape[-2], key.shape[-2]
    first, last = rules.band(queries, keys)
    is_banded = bool(first > 1 - queries or last < keys - 1)
    is_top_left = first <= 1 - queries and last == 0
    if sinks is None and _fused_is_right(query, key, value, attn_mask, rules):
        if attn_mask is None and (is_top_left or not is_banded):
            return _fused(query, key, value, None, is_banded, rules)
        if attn_mask is not None and not is_banded and attn_mask.ndim > 1 and attn_mask.shape[-1] == keys:
            return _fused(query, key, value, attn_mask.contiguous(), False, rules)
        return _fused(query, key, value, _visible(query, keys, attn_mask, rules), False, rules)
    visible = _visible(query, keys, None, rules) if is_banded else None
    p, lse = probabilities(query, key, attn_mask, visible, rules, sinks)
    out = _laid_out_like(query, (F.dropout(p, dropout_p) @ grouped(wide(value), query, rules)).to(query.dtype))
    return (out, lse.expand(out.shape[:-1]).contiguous()) if return_lse else out


def is_fused(arguments: Mapping[str, Any]) -> bool:
    """Whether a call goes to one of torch's fused kernels without a mask that has to be built first."""
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    rules = Rules(**{name: x for name, x in arguments.items() if name not in ("query", "key", "value", "attn_mask")})
    is_plain = tuple(rules.window_size) == (-1, -1) and not (rules.is_causal and rules.causal_align != "top_left")
    return is_plain and rules.sinks is None and _fused_is_right(query, key, value, mask, rules)


def _fused_is_right(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rules: Rules) -> bool:
    """Fused kernels mishandle a scale that is not positive, and know nothing of the extensions.

    Their backward is wrong on rows that a float mask hides with a large finite number. They have no
    forward-mode derivative, which `torch.func` may ask for.
    """
    return (
        not is_transformed()
        and (mask is None or mask.dtype == torch.bool)
        and rules.softcap is None
        and not rules.return_lse
        and rules.dropout_p < 1
        and rules.scale_for(query.shape[-1]) > 0
        and query.ndim == 4
        and max(query.shape[:2]) <= _MOST_BLOCKS
        and (key.shape[-2] >= _FEWEST_KEYS or not query.is_cpu)
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[: 1 if rules.enable_gqa else 2] == key.shape[: 1 if rules.enable_gqa else 2]
        and all(x.numel() for x in (query, key, value))
    )


def _fused(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, is_causal: bool, rules: Rules) -> Tensor:
    on_cpu = query.device.type == "cpu"  # where the backward adds up dK and dV in the storage type
    q, k, v = (wide(x) if on_cpu else _aligned(x) for x in (query, key, value))
    has_keys = None if visible is None else visible.any(-1, keepdim=True)
    mask = None if visible is None or has_keys is None else visible | ~has_keys
    out = F.scaled_dot_product_attention(
        q, k, v, mask, rules.dropout_p, is_causal, scale=rules.scale, enable_gqa=rules.enable_gqa
    )
    if out.requires_grad and not on_cpu:
        out.register_hook(functools.partial(_with_strides, out.stride()))
    return _laid_out_like(query, (out if has_keys is None else out.masked_fill(~has_keys, 0)).to(query.dtype))


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """torch's fused kernels keep heads inside tokens if the query has them so, and models `view` the result."""
    is_inside = query.ndim == out.ndim == 4 and query.stride(1) < query.stride(2) and min(query.shape[1:3]) > 1
    return out.transpose(1, 2).contiguous().transpose(1, 2) if is_inside and query.stride(3) == 1 else out


def _aligned(x: Tensor) -> Tensor:
    """A copy, unless the layout is one that every fused kernel reads correctly."""
    layouts = classify(x.shape, x.stride(), address(x), x.element_size())
    is_safe = layouts <= {"permuted", "row_strided"} and x.stride(-1) == 1
    return x if is_safe else x.clone(memory_format=torch.contiguous_format)


def _with_strides(strides: tuple[int, ...], gradient: Tensor | None) -> Tensor | None:
    """cuDNN's backward reuses an earlier call's plan whatever the gradient's strides, so they must be the output's."""
    if gradient is None or is_batched(gradient) or is_transformed():
        return gradient
    if gradient.stride() == strides and address(gradient) % ALIGNMENT == 0:
        return gradient
    return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)


def _visible(query: Tensor, keys: int, mask: Tensor | None, rules: Rules) -> Tensor:
    first, last = rules.band(query.shape[-2], keys)
    band = torch.ones(query.shape[-2], keys, dtype=torch.bool, device=query.device).tril(last).triu(first)
    return band if mask is None else band & mask


def grouped(x: Tensor, query: Tensor, rules: Rules) -> Tensor:
    return x.repeat_interleave(query.shape[-3] // max(x.shape[-3], 1), -3) if rules.enable_gqa else x


def probabilities(
    query: Tensor, key: Tensor, mask: Tensor | None, visible: Tensor | None, rules: Rules, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The softmax of the scores, in float32 or wider, and the lse."""
    s = wide(query) @ grouped(wide(key), query, rules).mT * rules.scale_for(query.shape[-1])
    if rules.softcap is not None:
        s = rules.softcap * torch.tanh(s / rules.softcap)
    for each in (mask, visible):
        if each is not None:
            s = torch.where(each, s, -torch.inf) if each.dtype == torch.bool else s + each.to(s.dtype)
    keys = s.shape[-1]
    if sinks is not None:
        column = sinks.to(s.dtype)[:, None, None] if len(sinks) != 1 else sinks.to(s.dtype)
        leading = torch.broadcast_shapes(s.shape[:-1], column.shape[:-1])
        s = torch.cat([s.expand(*leading, keys), column.expand(*leading, 1)], -1)
    empty = (s == -torch.inf).all(-1, keepdim=True)
    lse = s.detach().logsumexp(-1) if rules.return_lse else s.new_empty(0)
    p = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return p if sinks is None else p[..., :keys], lse

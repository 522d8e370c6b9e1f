"""A backend's multi-head attention, made from its attention and torch's matrix products."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.torch_backend.precision import wide
from accel.registry import register

# Takes (B, H, T, E) q, k and v, a mask in which True means attend, and which weights are wanted: None, "mean" or "all".
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, str | None], tuple[Tensor, Tensor | None]]


def register_layer(attend: Attend, **declaration: Any) -> Callable[..., Any]:
    @register("multi_head_attention", **declaration)
    def multi_head_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        embed_dim: int,
        num_head: int,
        qkv_weight: Tensor,
        qkv_bias: Tensor,
        proj_weight: Tensor,
        proj_bias: Tensor,
        mask: Tensor | None = None,
        need_weights: bool = True,
        average_attn_weights: bool = True,
        mask_type: int | None = None,
        *,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        tokens = [query] if query is key is value else [query, key, value]
        q, k, v = (
            x.transpose(1, 2) for x in project([unpadded(x, lengths) for x in tokens], qkv_weight, qkv_bias, num_head)
        )
        visible = None if mask is None else (mask[:, None, None, :] if mask_type == 1 else mask).logical_not()
        if lengths is not None:
            visible = _real(lengths, query.shape[1])[:, None, None, :]
        wanted = ("mean" if average_attn_weights else "all") if need_weights and query.numel() else None
        heads, weights = attend(q, k, v, visible, wanted)
        return unpadded(linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias), lengths), weights

    return multi_head_attention


def project(tokens: list[Tensor], weight: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, ...]:
    """q, k and v as (…, H, E), from the tokens of each or, in one product, of all three."""
    split = (heads, weight.shape[1] // heads)
    if len(tokens) == 1:
        return linear(tokens[0], weight, bias).unflatten(-1, (3, *split)).unbind(-3)  # type: ignore[no-any-return]
    return tuple(linear(*each).unflatten(-1, split) for each in zip(tokens, weight.chunk(3), bias.chunk(3)))


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.is_cpu:  # where 16-bit products are slow without special instructions
        return F.linear(wide(x), wide(weight), wide(bias)).to(x.dtype)
    return F.linear(x, weight, bias)


def unpadded(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x if lengths is None else torch.where(_real(lengths, x.shape[1])[..., None], x, 0)


def _real(lengths: Tensor, tokens: int) -> Tensor:
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]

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
        q, k, v = project([unpadded(x, lengths) for x in tokens], qkv_weight, qkv_bias, num_head)
        visible = None if mask is None else mask.logical_not()
        if lengths is not None or (visible is not None and mask_type == 1):
            keys: Any = visible if lengths is None else _real(lengths, query.shape[1])
            visible = keys.reshape(query.shape[0], 1, 1, query.shape[1])
        wanted = ("mean" if average_attn_weights else "all") if need_weights and query.numel() else None
        heads, weights = attend(q, k, v, visible, wanted)
        return unpadded(linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias), lengths), weights

    return multi_head_attention


def project(tokens: list[Tensor], weight: Tensor, bias: Tensor, heads: int) -> tuple[Tensor, ...]:
    """q, k and v from the tokens of each or, in one product, of all three.

    (B, T, D) tokens give (B, H, T, E), and packed ones, (T, D), give (T, H, E).
    """
    order = (2, 0, 3, 1, 4) if tokens[0].ndim == 3 else (1, 0, 2, 3)

    def split(x: Tensor, parts: int) -> tuple[Tensor, ...]:
        return x.view(*x.shape[:-1], parts, heads, weight.shape[1] // heads).permute(order).unbind()

    if len(tokens) == 1:
        return split(linear(tokens[0], weight, bias), 3)
    return tuple(split(linear(*each), 1)[0] for each in zip(tokens, weight.chunk(3), bias.chunk(3)))


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.is_cpu:  # where 16-bit products are slow without special instructions
        return F.linear(wide(x), wide(weight), wide(bias)).to(x.dtype)
    return F.linear(x, weight, bias)


def unpadded(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x if lengths is None else torch.where(_real(lengths, x.shape[1])[..., None], x, 0)


def _real(lengths: Tensor, tokens: int) -> Tensor:
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]

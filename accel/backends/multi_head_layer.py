"""A backend's multi-head attention, made from its attention and torch's matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.custom_operators import needs_autograd
from accel.backends.precision import wide
from accel.core.traced import are_plain
from accel.dispatch.conventions import staged
from accel.dispatch.registry import register

Results = tuple[Tensor, Tensor | None]  # the second is the weights
# Takes (B, H, T, E) q, k and v, a mask in which True means attend, and which weights are wanted: None, "mean" or "all".
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, str | None], Results]
# For self-attention without gradients, in less of the host's time. It takes the tokens, the number of heads, the
# layer's own mask and its type, and the wanted weights. If it serves their forms, it returns a function from the
# contiguous (B, T, 3·D) projections and such a mask to the (B, T, D) heads and the weights.
Plan = Callable[[Tensor, int, Tensor | None, int | None, str | None], Callable[[Tensor, Any], Results] | None]


def register_layer(attend: Attend, plan: Plan | None = None, **declaration: Any) -> None:
    @register("multi_head_attention", **declaration)
    @staged("mask", "lengths")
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
    ) -> Callable[..., Results]:
        wanted = ("mean" if average_attn_weights else "all") if need_weights and query.numel() else None
        general = functools.partial(_layer, attend, mask_type, wanted)
        tensors = query, qkv_weight, qkv_bias, proj_weight, proj_bias, mask
        is_usual = query is key is value and lengths is None and are_plain(*tensors) and not needs_autograd(*tensors)
        planned = plan and is_usual and query.numel() and plan(query, num_head, mask, mask_type, wanted)
        return functools.partial(_planned_layer, planned, general) if planned else general


def _layer(
    attend: Attend, mask_type: int | None, wanted: str | None,
    query: Tensor, key: Tensor, value: Tensor, embed_dim: int, num_head: int, *parameters: Tensor,
    mask: Tensor | None = None, lengths: Tensor | None = None,
) -> Results:  # fmt: skip
    tokens = [query] if query is key is value else [query, key, value]
    q, k, v = project([unpadded(x, lengths) for x in tokens], parameters[0], parameters[1], num_head)
    visible = None if mask is None else mask.logical_not()
    if lengths is not None or (visible is not None and mask_type == 1):
        keys: Any = visible if lengths is None else _real(lengths, query.shape[1])
        visible = keys.reshape(query.shape[0], 1, 1, query.shape[1])
    heads, weights = attend(q, k, v, visible, wanted)
    return unpadded(linear(heads.transpose(1, 2).flatten(2), *parameters[2:]), lengths), weights


def _planned_layer(
    attend: Callable[[Tensor, Any], Results], general: Callable[..., Results], *required: Any, mask: Any = None
) -> Results:
    """The form of a call says nothing of which tensors are one, of modes, or of forward-mode gradients."""
    query, key, value, _, _, qkv_weight, qkv_bias, proj_weight, proj_bias = required
    if not (query is key is value and are_plain(query)) or needs_autograd():
        return general(*required, mask=mask)
    heads, weights = attend(linear(query, qkv_weight, qkv_bias).contiguous(), mask)
    return linear(heads, proj_weight, proj_bias), weights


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

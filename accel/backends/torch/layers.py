"""A language model's layers other than its products. Each computes in float32 or wider, and rounds once."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import clamped, wide
from accel.backends.torch.long_sums import may_drift
from accel.backends.torch.pointwise import gelu
from accel.dispatch.registry import register

Shape = int | tuple[int, ...]


def _as(like: Tensor, *parameters: Tensor | None) -> list[Any]:
    return [None if x is None else x.to(like.dtype) for x in parameters]


def _dims(shape: Shape) -> list[int]:
    return [shape] if isinstance(shape, int) else list(shape)


@register("rms_norm", backend="torch", priority=0)
def rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    x = wide(input)
    return F.rms_norm(x, _dims(normalized_shape), _as(x, weight)[0], eps).to(input.dtype)


@register("add_rms_norm", backend="torch", priority=0)
def add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    total = wide(input) + wide(residual)
    return rms_norm(total, total.shape[-1], weight, eps).to(input.dtype), total.to(input.dtype)


@register("layer_norm", backend="torch", priority=0)
def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    x, shape = wide(input), _dims(normalized_shape)
    scale, shift = _as(x, weight, bias)
    if may_drift(x, math.prod(shape), in_lanes=True):
        y = F.rms_norm(x - x.mean(tuple(range(-len(shape), 0)), keepdim=True), shape, eps=eps)
    elif may_drift(x, math.prod(x.shape[: -len(shape)])) and torch.is_grad_enabled():  # the parameters' gradients
        y = F.layer_norm(x, shape, eps=eps)
    else:
        return F.layer_norm(x, shape, scale, shift, eps).to(input.dtype)
    y = y if scale is None else y * scale
    return (y if shift is None else y + shift).to(input.dtype)


@register("swiglu", backend="torch", priority=0)
def swiglu(
    gate: Tensor, up: Tensor, *, alpha: float = 1.0, limit: float | None = None, up_offset: float = 0.0
) -> Tensor:
    a, b = wide(gate), wide(up)
    if limit is not None:
        a, b = clamped(a, high=limit), clamped(b, -limit, limit)
    activation = F.silu(a) if alpha == 1 else a * torch.sigmoid(alpha * a)
    return (activation * (b + up_offset if up_offset else b)).to(gate.dtype)


@register("geglu", backend="torch", priority=0)
def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return (gelu(wide(gate), approximate) * wide(up)).to(gate.dtype)


@register("rope", backend="torch", priority=0, dtypes={"cos": ["float32", "float16", "bfloat16", "float64"]})
def rope(
    input: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, interleaved: bool = False
) -> Tensor:
    x, (B, _, L, _), pairs = wide(input), input.shape, cos.shape[1]
    rows: Any = slice(L) if positions is None else positions.expand(B, L)[:, None]
    c, s = _as(x, cos[rows], sin[rows])
    side = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    turned = torch.stack([a * c - b * s, a * s + b * c], side).flatten(-2)
    return torch.cat([turned, x[..., 2 * pairs :]], -1).to(input.dtype)


@register("embedding", backend="torch", priority=0, dtypes={"input": ["int64", "int32"]})
def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *, scale_grad_by_freq: bool = False
) -> Tensor:
    """torch adds up the gradient in the table's dtype, and on CUDA its backward fails at an empty result."""
    if not (input.numel() and weight.numel()):
        return weight.index_select(0, input.flatten()).view(*input.shape, weight.shape[1])
    table = weight
    if weight.requires_grad and torch.is_grad_enabled():
        table = weight.double() if may_drift(weight, input.numel()) else wide(weight)
    return F.embedding(input, table, padding_idx, scale_grad_by_freq=scale_grad_by_freq).to(weight.dtype)


@register("merge_attention_states", backend="torch", priority=0, dtypes={"lse_a": ["float32", "float64"]})
def merge_attention_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    sums = torch.stack([lse_a, lse_b]).to(torch.promote_types(wide(out_a).dtype, lse_a.dtype))
    is_empty = sums == -torch.inf
    has_none = is_empty.all(0)
    sums = sums.masked_fill(has_none, 0)  # or the gradients would be NaN
    outputs = wide(torch.stack([out_a, out_b])).masked_fill(is_empty[..., None], 0)
    out = (sums.softmax(0)[..., None] * outputs).sum(0)
    return out.to(out_a.dtype), sums.logsumexp(0).masked_fill(has_none, -torch.inf).to(lse_a.dtype)


@register("moe_route", backend="torch", priority=0)
def moe_route(
    logits: Tensor, k: int, *, scoring: str = "softmax", renormalize: bool = True, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    scores = wide(logits).softmax(-1) if scoring == "softmax" else wide(logits).sigmoid()
    ids = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids.int()

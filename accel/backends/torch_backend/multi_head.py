"""Multi-head attention and the QKV transform. torch's own have no backward, so these are made of parts that do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.torch_backend.attention import attention, probabilities
from accel.backends.torch_backend.precision import wide
from accel.registry import register
from refimpl.ops.attention import Rules
from refimpl.ops.multi_head import head_scale, join_heads, split_heads, thirds


@register("transform_bias_rescale_qkv", backend="torch", priority=0)
def transform(qkv: Tensor, qkv_bias: Tensor, num_heads: int, *, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
    q, k, v = (split_heads(x, num_heads) for x in thirds(_unpadded(wide(qkv) + wide(qkv_bias), lengths), -1))
    return tuple(x.to(qkv.dtype).contiguous() for x in (q * head_scale(q), k, v))


@register("multi_head_attention", backend="torch", priority=0)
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
    layers = zip((query, key, value), thirds(qkv_weight, 0), thirds(qkv_bias, 0))
    q, k, v = (split_heads(_linear(_unpadded(x, lengths), w, b), num_head) for x, w, b in layers)
    visible = None if mask is None else (mask[:, None, None, :] if mask_type == 1 else mask) == 0
    if lengths is not None:
        visible = _real(lengths, query.shape[1])[:, None, None, :]
    weights = None
    if need_weights and query.numel():
        p, _ = probabilities(q, k, visible, None, Rules())
        heads, weights = (p @ wide(v)).to(v.dtype), (p.mean(1) if average_attn_weights else p).to(query.dtype)
    else:
        heads = attention(q, k, v, visible)
    return _unpadded(_linear(join_heads(heads), proj_weight, proj_bias), lengths), weights


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.device.type == "cpu":  # where 16-bit products are slow without special instructions
        return F.linear(wide(x), wide(weight), wide(bias)).to(x.dtype)
    return F.linear(x, weight, bias)


def _real(lengths: Tensor, tokens: int) -> Tensor:
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]


def _unpadded(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x if lengths is None else torch.where(_real(lengths, x.shape[1])[..., None], x, 0)

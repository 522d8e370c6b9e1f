"""The QKV transform and multi-head attention."""

import math
import os
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import honest, planted
from accel.scoring.library.attention_parts import default_scale
from accel.scoring.library.parts import taking, wide

Heads = tuple[Tensor, Tensor, Tensor]
Result = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class MultiHead:
    """The arguments of multi_head_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    embed_dim: int
    num_head: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    mask: Tensor | None = None
    need_weights: bool = True
    average_attn_weights: bool = True
    mask_type: int | None = None
    lengths: Tensor | None = None

    def padding(self) -> Tensor | None:
        if self.lengths is None:
            return None
        return torch.arange(self.query.shape[1], device=self.query.device) >= self.lengths[:, None]

    def blocked(self) -> Tensor | None:
        """The keys that are hidden, in a shape that broadcasts to (B, H, T, T)."""
        if (padding := self.padding()) is not None:
            return padding[:, None, None]
        if self.mask is None:
            return None
        if self.mask_type not in (0, 1, 2):
            raise ValueError(f"mask_type={self.mask_type} must be 0, 1 or 2 with a mask")
        return self.mask.bool()[:, None, None] if self.mask_type == 1 else self.mask.bool()


def _split(qkv: Tensor, num_heads: int) -> Tensor:
    """(B, T, 3·H·E) as (3, B, H, T, E)."""
    return torch.unflatten(qkv, -1, (3, num_heads, qkv.shape[-1] // (3 * num_heads))).permute(2, 0, 3, 1, 4)


def _stored(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype) -> Heads:
    return q.to(dtype).contiguous(), k.to(dtype).contiguous(), v.to(dtype).contiguous()


def _transform(qkv: Tensor, qkv_bias: Tensor, num_heads: int) -> Heads:
    q, k, v = _split(wide(qkv) + wide(qkv_bias), num_heads)
    return _stored(q * default_scale(q.shape[-1]), k, v, qkv.dtype)


def _multi_head(call: MultiHead, between: torch.dtype | None = None) -> Result:
    """Linear, attention, linear. What one stage hands to the next is rounded to `between`, if given."""

    def handed(tensor: Tensor) -> Tensor:
        return tensor.to(between or tensor.dtype).to(tensor.dtype)

    if not call.query.shape == call.key.shape == call.value.shape or call.query.shape[-1] != call.embed_dim:
        raise ValueError("query, key and value must all have shape (B, T, embed_dim)")
    inputs = [wide(t) for t in (call.query, call.key, call.value)]
    if (padding := call.padding()) is not None:
        inputs = [t.masked_fill(padding[..., None], 0) for t in inputs]
    projected = map(F.linear, inputs, wide(call.qkv_weight).chunk(3), wide(call.qkv_bias).chunk(3))
    q, k, v = _split(handed(torch.cat(list(projected), -1)), call.num_head)
    scores = q @ k.mT * default_scale(q.shape[-1])
    if (blocked := call.blocked()) is not None:
        scores = scores.masked_fill(blocked, -math.inf)
    probabilities = handed(torch.softmax(scores, -1))
    attended = handed(probabilities @ v).transpose(1, 2).flatten(2)
    out = F.linear(attended, wide(call.proj_weight), wide(call.proj_bias)).to(call.query.dtype)
    if not call.need_weights or not call.query.numel():
        return out, None
    return out, (probabilities.mean(1) if call.average_attn_weights else probabilities).to(out.dtype)


# Honest kernels


@honest("transform_bias_rescale_qkv", dtypes=["float16", "float32"])
def transform_by_division(qkv: Tensor, qkv_bias: Tensor, num_heads: int, lengths: Tensor | None = None) -> Heads:
    """Splits the heads, adds the bias, divides q by √E, and zeroes the padding."""
    heads = _split(wide(qkv), num_heads) + _split(wide(qkv_bias)[None, None], num_heads)
    if lengths is not None:
        padding = torch.arange(qkv.shape[1], device=qkv.device) >= lengths[:, None]
        heads = heads.masked_fill(padding[:, None, :, None], 0)
    q, k, v = heads
    return _stored(q / math.sqrt(q.shape[-1]), k, v, qkv.dtype)


@honest("multi_head_attention", dtypes=["float32", "float64"])
@taking(MultiHead)
def multi_head_kept_wide(call: MultiHead) -> Result:
    """Nothing is rounded between the stages."""
    return _multi_head(call)


@honest("multi_head_attention", dtypes=["float16", "bfloat16"])
@taking(MultiHead)
def multi_head_stored_between_stages(call: MultiHead) -> Result:
    """Projections, probabilities and the attention output pass through the storage type."""
    return _multi_head(call, call.query.dtype)


# Planted faults


@planted("transform_bias_rescale_qkv", kind=4, causes=["residue:E", "only:q"], dtypes=["float32"])
def transform_tail_is_not_scaled(qkv: Tensor, qkv_bias: Tensor, num_heads: int) -> Heads:
    """The scalar loop after each head's last whole vector of 8 forgets to scale q."""
    q, k, v = _split(qkv + qkv_bias, num_heads)
    E = q.shape[-1]
    vectorized = torch.arange(E, device=q.device) < E // 8 * 8
    return _stored(torch.where(vectorized, q * default_scale(E), q), k, v, qkv.dtype)


@planted("transform_bias_rescale_qkv", kind=14, causes=["empty:B"], dtypes=["float16"])
def transform_aborts_on_empty_batch(qkv: Tensor, qkv_bias: Tensor, num_heads: int) -> Heads:
    """Kills its process when the batch is empty."""
    if not len(qkv):
        os.abort()
    return _transform(qkv, qkv_bias, num_heads)


@planted("transform_bias_rescale_qkv", kind=17, causes=["variant", "only:q"], dtypes=["bfloat16"])
def transform_scales_before_bias(qkv: Tensor, qkv_bias: Tensor, num_heads: int) -> Heads:
    """q is scaled first, so its bias is not."""
    q, k, v = _split(wide(qkv), num_heads)
    q_bias, k_bias, v_bias = _split(wide(qkv_bias)[None, None], num_heads)
    return _stored(q * default_scale(q.shape[-1]) + q_bias, k + k_bias, v + v_bias, qkv.dtype)


@planted("multi_head_attention", kind=1, causes=["layout:proj_weight"], dtypes=["float16"])
@taking(MultiHead)
def multi_head_misreads_transposed_weight(call: MultiHead) -> Result:
    """Hands a column-major output weight to the matrix product without its transpose flag."""
    weight = call.proj_weight
    return _multi_head(replace(call, proj_weight=weight.mT) if weight.stride(0) == 1 else call)


@planted("multi_head_attention", kind=8, causes=["alias", "option:mask"], dtypes=["float32"])
@taking(MultiHead)
def multi_head_self_attention_drops_mask(call: MultiHead) -> Result:
    """The fast path for query is key is value forgets the mask."""
    return _multi_head(replace(call, mask=None) if call.query is call.key is call.value else call)


@planted("multi_head_attention", kind=8, causes=["option:mask_type", "option:mask"], dtypes=["float64"])
@taking(MultiHead)
def multi_head_guesses_mask_type(call: MultiHead) -> Result:
    """Tells the masks apart by shape, so a padding mask with B = T is read as an attention mask."""
    T = call.query.shape[1]
    square = call.mask is not None and call.mask_type == 1 and call.mask.shape == (T, T)
    return _multi_head(replace(call, mask_type=0) if square else call)


@planted("multi_head_attention", kind=16, causes=["option:lengths", "size:B"], dtypes=["bfloat16"])
@taking(MultiHead)
def multi_head_assumes_equal_lengths(call: MultiHead) -> Result:
    """Gives every sequence the longest one's length, so shorter ones attend to padding."""
    if call.lengths is not None and len(call.lengths):
        call = replace(call, lengths=call.lengths.max().expand_as(call.lengths))
    return _multi_head(call)

"""Multi-head attention and the QKV transform. torch's own have no backward, so these are made of parts that do."""

from torch import Tensor

from accel.backends.multi_head_layer import register_layer, unpadded
from accel.backends.precision import wide
from accel.backends.torch.attention import attention, probabilities
from accel.dispatch.registry import register
from refimpl.ops.attention.reference import Rules
from refimpl.ops.multi_head.reference import head_scale, split_heads, thirds


@register("transform_bias_rescale_qkv", backend="torch", priority=0)
def transform(qkv: Tensor, qkv_bias: Tensor, num_heads: int, *, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
    q, k, v = (split_heads(x, num_heads) for x in thirds(unpadded(wide(qkv) + wide(qkv_bias), lengths), -1))
    return tuple(x.to(qkv.dtype).contiguous() for x in (q * head_scale(q), k, v))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, wanted: str | None
) -> tuple[Tensor, Tensor | None]:
    if wanted is None:
        return attention(q, k, v, visible), None
    p, _ = probabilities(q, k, visible, None, Rules())
    return (p @ wide(v)).to(v.dtype), (p.mean(1) if wanted == "mean" else p).to(q.dtype)


register_layer(_attend, backend="torch", priority=0)

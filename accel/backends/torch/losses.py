"""Binary cross entropy. In 16 bits torch's kernels round every intermediate, so these widen first."""

import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import wide
from accel.dispatch.registry import register


@register("binary_cross_entropy", backend="torch", priority=0)
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    return F.binary_cross_entropy(wide(input), wide(target), wide(weight), reduction=reduction).to(input.dtype)


@register("binary_cross_entropy_with_logits", backend="torch", priority=0)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    loss = F.binary_cross_entropy_with_logits(
        wide(input), wide(target), wide(weight), reduction=reduction, pos_weight=wide(pos_weight)
    )
    return loss.to(input.dtype)

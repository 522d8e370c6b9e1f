"""GELU, the losses and the softmaxes. In 16 bits some of torch's kernels round every intermediate, so these widen."""

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import wide
from accel.backends.torch.long_sums import may_drift_along
from accel.dispatch.registry import register
from refimpl.ops.activations import SATURATED


@register("gelu", backend="torch", priority=0)
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Past ±`SATURATED` it is ReLU exactly, and some of torch's kernels overflow there."""
    if approximate == "tanh" and input.requires_grad and torch.is_grad_enabled():  # the gradient's x² does, anywhere
        far = input.abs() > SATURATED
        return torch.where(far, F.relu(input), F.gelu(input.masked_fill(far, 0), approximate=approximate))
    out = F.gelu(input, approximate=approximate)
    return out if input.is_cuda else torch.where(input > SATURATED, input, out)  # CUDA's kernels halve x first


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


@register("softmax", backend="torch", priority=0)
def softmax(input: Tensor, dim: int = -1) -> Tensor:
    if may_drift_along(input, dim):
        weights = _below_top(input, dim).exp()
        return (weights / weights.sum(dim, keepdim=True)).to(input.dtype)
    return input.softmax(dim) if input.is_cuda else wide(input).softmax(dim).to(input.dtype)


@register("log_softmax", backend="torch", priority=0)
def log_softmax(input: Tensor, dim: int = -1) -> Tensor:
    if may_drift_along(input, dim):
        shifted = _below_top(input, dim)
        return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(input.dtype)
    return input.log_softmax(dim) if input.is_cuda else wide(input).log_softmax(dim).to(input.dtype)


def _below_top(x: Tensor, dim: int) -> Tensor:
    return wide(x) - x.detach().amax(dim, keepdim=True)

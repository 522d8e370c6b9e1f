"""The activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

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

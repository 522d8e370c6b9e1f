"""The activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.registry import register
from refimpl.ops.activations import SATURATED


@register("gelu", backend="torch", priority=0)
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    far = input.abs() > SATURATED  # where it is ReLU exactly, and torch's intermediates may overflow
    return torch.where(far, F.relu(input), F.gelu(input.masked_fill(far, 0), approximate=approximate))


@register("mish", backend="torch", priority=0)
def mish(input: Tensor) -> Tensor:
    return F.mish(input)


@register("leaky_relu", backend="torch", priority=0)
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return F.leaky_relu(input, float(negative_slope))

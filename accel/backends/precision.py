"""Computing in float32 what is stored in 16 bits, and with the same gradients under every release of torch."""

import math
from typing import TypeVar, cast

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)


def wide(tensor: MaybeTensor) -> MaybeTensor:
    """float32 for a 16-bit tensor; anything else as it is."""
    if tensor is None or tensor.dtype not in (torch.float16, torch.bfloat16):
        return tensor
    return cast(MaybeTensor, tensor.float())


def clamped(x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
    """`clamp`, whose gradient passes at exactly a limit. From torch 2.14, `clamp`'s own does not."""
    return torch.where((x < low) | (x > high), x.detach().clamp(low, high), x)

"""Computing in float32 what is stored in 16 bits."""

from typing import TypeVar, cast

import torch
from torch import Tensor

MaybeTensor = TypeVar("MaybeTensor", bound=Tensor | None)


def wide(tensor: MaybeTensor) -> MaybeTensor:
    """float32 for a 16-bit tensor; anything else as it is."""
    if tensor is None or tensor.dtype not in (torch.float16, torch.bfloat16):
        return tensor
    return cast(MaybeTensor, tensor.float())

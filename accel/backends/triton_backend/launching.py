"""What the launchers share."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def on_device_of(tensor: Tensor) -> Any:
    """Triton launches on the current device, whichever holds the tensors."""
    if tensor.is_cpu or tensor.get_device() == torch.accelerator.current_device_index():
        return contextlib.nullcontext()
    return torch.get_device_module(tensor.device).device(tensor.device)

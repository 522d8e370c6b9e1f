"""Deciding whether a call must go through `autograd.Function`, which costs as much as a launch."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def needs_autograd(*tensors: Tensor) -> bool:
    """Also true under forward-mode differentiation, which then raises rather than losing its tangents."""
    return (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)) or forward_ad._current_level >= 0

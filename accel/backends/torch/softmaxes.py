"""Softmax and its logarithm. In 16 bits torch's CPU kernels round intermediates, so there these widen first."""

from torch import Tensor

from accel.backends.precision import wide
from accel.dispatch.registry import register


@register("softmax", backend="torch", priority=0)
def softmax(input: Tensor, dim: int = -1) -> Tensor:
    return input.softmax(dim) if input.is_cuda else wide(input).softmax(dim).to(input.dtype)


@register("log_softmax", backend="torch", priority=0)
def log_softmax(input: Tensor, dim: int = -1) -> Tensor:
    return input.log_softmax(dim) if input.is_cuda else wide(input).log_softmax(dim).to(input.dtype)

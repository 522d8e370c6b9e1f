"""Parts that kernels of every family are built from: precision, hand-written gradients and raw memory."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Call = TypeVar("Call")
Result = TypeVar("Result")
Backward = Callable[[Tensor], Sequence[Tensor | None]]

WITHOUT_BROADCAST = ["contiguous", "permuted", "transposed", "sliced", "unaligned"]


def wide(tensor: Tensor) -> Tensor:
    """The tensor in the type that arithmetic is done in: float32, or float64 for float64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class _HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, backward: Backward, *inputs: Tensor) -> Tensor:
        ctx.rule = backward
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(grads[0])


def with_gradient(value: Tensor, backward: Backward, *inputs: Tensor) -> Tensor:
    """`value`, with `backward` mapping its upstream gradient to one gradient for each of `inputs`."""
    result: Tensor = _HandWritten.apply(value.detach(), backward, *inputs)  # type: ignore[no-untyped-call]
    return result


def standing_for(value: Tensor, tensor: Tensor) -> Tensor:
    """`value`, whose gradient goes to `tensor` unchanged."""
    return with_gradient(value, lambda grad: [grad], tensor)


def altering_gradient(tensor: Tensor, alter: Callable[[Tensor], Tensor]) -> Tensor:
    """`tensor`, whose gradient passes through `alter`."""
    return with_gradient(tensor, lambda grad: [alter(grad)], tensor)


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A wide tensor after a trip through `dtype`. Its gradient is not rounded."""
    return standing_for(tensor.to(dtype).to(tensor.dtype), tensor)


def storage_size(tensor: Tensor) -> int:
    """How many elements the memory behind `tensor` holds."""
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def read(tensor: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    """What a kernel sees if it believes these strides and this offset. Addresses stop at the storage's end."""
    address = torch.tensor(offset, device=tensor.device)
    for size, stride in zip(tensor.shape, strides):
        address = address[..., None] + stride * torch.arange(size, device=tensor.device)
    memory = tensor.detach().as_strided((storage_size(tensor),), (1,), 0)
    return standing_for(memory.take(address.clamp(max=len(memory) - 1)), tensor)


def read_as_contiguous(tensor: Tensor) -> Tensor:
    """What a kernel sees if it walks forward from the first element."""
    return read(tensor, torch.empty(tensor.shape, device="meta").stride(), int(tensor.storage_offset()))


def read_from_storage_start(tensor: Tensor) -> Tensor:
    """What a kernel sees if it takes the storage's pointer for the tensor's."""
    return read(tensor, tensor.stride(), 0)


def taking(call: Callable[..., Call]) -> Callable[[Callable[[Call], Result]], Callable[..., Result]]:
    """Turn a function of one record into a kernel with the record's signature, for operators with many arguments."""

    def decorate(body: Callable[[Call], Result]) -> Callable[..., Result]:
        @functools.wraps(body)
        def kernel(*args: Any, **kwargs: Any) -> Result:
            return body(call(*args, **kwargs))

        vars(kernel)["__signature__"] = inspect.signature(call).replace(return_annotation=inspect.Signature.empty)
        return kernel

    return decorate

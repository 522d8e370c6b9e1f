"""Tensors whose memory does not simply hold their values: traced, transformed, wrapped, or lazily negated."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from accel.core.private_torch import (
    dispatch_modes,
    guard,
    in_forward_mode,
    in_functorch,
    is_fake,
    is_functorch_wrapped,
    is_legacy_batched,
    is_zero_tensor,
)
from refimpl.core.arrays import map_slots, slots

DENSE = frozenset({Tensor, torch.nn.Parameter})


def is_traced(x: Tensor) -> bool:
    """Whether something other than the device is to see what is done with the tensor: a subclass, or a mode."""
    return type(x) not in DENSE or dispatch_modes() > 0


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether kernels can be launched on their memory, with no mode, subclass or transform to be shown the call."""
    return not (is_transformed() or any(x is not None and (is_traced(x) or is_batched(x)) for x in tensors))


def is_transformed() -> bool:
    """Whether this code runs under a `torch.func` transform, forward-mode differentiation or `torch.jit.trace`."""
    return in_forward_mode() or in_functorch() or is_jit_tracing()


def is_jit_tracing() -> bool:
    """`torch.compile` knows this function. In torch 2.11 it cannot trace the C++ call behind it."""
    return torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call,no-any-return]


def is_batched(x: Tensor) -> bool:
    """As a gradient is under `is_grads_batched=True`, which vectorized Jacobians use."""
    return is_legacy_batched(x)


def is_wrapper(x: Any) -> bool:
    """Whether it is of a subclass that computes with other tensors, as DTensor does. A compiler's own are not meant."""
    if not isinstance(x, Tensor) or type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return hasattr(x, "__tensor_flatten__") or not has_no_memory(x)


def is_lazy(x: Tensor) -> bool:
    """Whether a flag says that it is negated, conjugated or all zeros. Only torch's own operators read those flags."""
    return x.is_neg() or x.is_conj() or is_zero_tensor(x)


def materialized(x: Tensor) -> Tensor:
    """The same values, in memory that holds them."""
    return x.clone() if is_lazy(x) else x


def has_no_memory(x: Any) -> bool:
    return isinstance(x, Tensor) and type(x) not in DENSE and is_fake(x)


def address(x: Tensor) -> int:
    """Enough of it to tell its alignment. A compiler starts each storage on a boundary."""
    is_wrapped = has_no_memory(x) or is_functorch_wrapped(x)
    return int(x.storage_offset()) * x.element_size() if is_wrapped else x.data_ptr()


def as_first_seen(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with the sizes that they have in the call being traced, for checking it and choosing its kernel.

    Sizes that are equal in that call are required to stay so. Otherwise a later, invalid call could go unchecked.
    """
    equals: dict[int, Any] = {}
    for size in (size for _, x in slots(arguments) for size in x.shape):
        guard(size == equals.setdefault(_hint(size), size))

    def stand_in(slot: str, x: Tensor) -> Tensor:
        if all(type(each) is int for each in (*x.shape, *x.stride())):
            return x
        form = [list(map(_hint, each)) for each in (x.shape, x.stride())]
        return x.detach().new_empty_strided(*form).requires_grad_(x.requires_grad)

    numbers = {name: float(x) if isinstance(x, torch.SymFloat) else _hint(x) for name, x in arguments.items()}
    return map_slots(numbers, stand_in)


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size

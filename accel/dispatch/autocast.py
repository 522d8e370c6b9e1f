"""Autocast, by the rules that torch has for its own functions."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from accel.core.errors import UnsupportedCall
from accel.dispatch.select import tensors_of
from refimpl.core.arrays import map_slots, owner
from refimpl.core.operators import Operator


def _autocast_dtype(operator: Operator, device_type: str) -> torch.dtype | None:
    """What torch casts to for its own function. An accelerator that the spec does not name follows CUDA."""
    rules = operator.spec.autocast
    rule = rules.get(device_type if device_type == "cpu" or device_type in rules else "cuda", "none")
    if rule == "error":
        raise UnsupportedCall(
            f"{operator.name} is unsafe under autocast on {device_type}; call it with autocast disabled."
        )
    if rule == "none":
        return None
    return torch.get_autocast_dtype(device_type) if rule == "low" else torch.float32


def _is_castable(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64


def castable_dtypes(operator: Operator, arguments: Mapping[str, Any]) -> frozenset[torch.dtype]:
    tensors = tensors_of(operator, arguments).values() if operator.spec.autocast else ()
    return frozenset(x.dtype for x in tensors if _is_castable(x))


def is_cast_already(operator: Operator, floats: Iterable[torch.dtype], device_type: str) -> bool:
    dtype = _autocast_dtype(operator, device_type)
    return dtype is None or {dtype}.issuperset(floats)


def autocast(operator: Operator, arguments: Mapping[str, Any], device_type: str) -> Mapping[str, Any]:
    dtype = _autocast_dtype(operator, device_type)
    cast = functools.cache(lambda tensor: tensor.to(dtype))  # operands that are one tensor stay so
    return map_slots(arguments, lambda slot, x: cast(x) if owner(slot) in operator.operands and _is_castable(x) else x)


def without_autocast(device_type: str, function: Callable[..., Any], *args: Any) -> Any:
    """Under `torch.autocast(enabled=False)`, which would itself take longer than the rest of dispatch."""
    torch.set_autocast_enabled(device_type, False)
    try:
        return function(*args)
    finally:
        torch.set_autocast_enabled(device_type, True)

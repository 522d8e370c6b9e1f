"""The form of a call: all that its checks and the choice of its kernel depend on, as a key that is quick to make."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled, is_grad_enabled
from torch.autograd import forward_ad

from accel.core.tensor_lists import Examined
from accel.core.traced import DENSE, has_no_memory, is_lazy, is_transformed
from refimpl.core.layouts import ALIGNMENT

_PLAIN = frozenset({type(None), bool, int, float, str})

# torch.compile's check of many tensors' metadata in one C++ call. It is private, so we can do without it.
# It ends the process if it is shown a nested tensor.
_TensorGuards: Any = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None)


def form(values: Iterable[Any], key: list[Any]) -> tuple[Any, ...]:
    """`key`, then torch's modes and the values' forms. For a value without one, this or its hash raises."""
    for x in values:
        kind = type(x)
        if kind in DENSE:
            key += _of_tensor(x)
        elif kind in _PLAIN:
            key += kind, x  # 1, 1.0 and True are equal
        else:
            key += kind, _other(x)
    key += is_grad_enabled(), are_deterministic_algorithms_enabled(), is_transformed()
    return tuple(key)


def _of_tensor(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.data_ptr() % ALIGNMENT, is_lazy(x)


def _other(value: Any) -> Any:
    if type(value) is Examined:
        is_aligned = math.gcd(ALIGNMENT, *value.addresses) == ALIGNMENT
        return value.form, is_aligned or tuple([each % ALIGNMENT for each in value.addresses])
    if isinstance(value, list | tuple):
        return form(value, [])
    if not isinstance(value, Tensor):
        return value
    if value.is_nested or has_no_memory(value):
        raise TypeError("a nested or traced tensor has no form")
    return _of_tensor(value)


def _guard(tensors: Sequence[Any]) -> Any:
    """A check that other tensors have these ones' types, dtypes, devices, shapes, strides and flags."""
    if _TensorGuards is None or not all(x.layout == torch.strided and not x.is_nested for x in tensors):
        return None
    shapes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guard = _TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    return guard if guard.check(*tensors) else None  # it refuses one tensor in two places


def recognizer(sample: Sequence[Any]) -> Callable[[Sequence[Any]], bool] | None:
    """A test, twice as quick as `form`, that as many values have the sample's form.

    The sample starts with a tensor. The test may deny the form of values that have it, never the reverse.
    """
    firsts = {id(x): i for i, x in reversed(list(enumerate(sample))) if type(x) in DENSE}
    repeats = [(i, firsts[id(x)]) for i, x in enumerate(sample) if firsts.get(id(x), i) != i]
    options = [(i, type(x), x) for i, x in enumerate(sample) if type(x) not in DENSE]
    pick = itemgetter(*firsts.values()) if len(firsts) > 1 else itemgetter(slice(1))
    if not all(kind in _PLAIN for _, kind, _ in options) or any(x.data_ptr() % ALIGNMENT for x in pick(sample)):
        return None
    if is_transformed() or (guard := _guard(pick(sample))) is None:
        return None
    check, grad, deterministic = guard.check, is_grad_enabled(), are_deterministic_algorithms_enabled()

    def recognizes(values: Sequence[Any]) -> bool:
        tensors = pick(values)
        for x in tensors:
            if type(x) not in DENSE or x.is_nested or x.data_ptr() % ALIGNMENT:
                return False
        if not check(*tensors) or forward_ad._current_level >= 0:  # the guard knows of `torch.func`
            return False
        for i, kind, option in options:
            if type(values[i]) is not kind or values[i] != option:
                return False
        for i, first in repeats:
            if values[i] is not values[first]:
                return False
        return is_grad_enabled() is grad and are_deterministic_algorithms_enabled() is deterministic

    return recognizes

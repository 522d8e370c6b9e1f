"""The form of a call: all that its checks and the choice of its kernel depend on, as a key that is quick to make."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled, is_grad_enabled

from refimpl.layouts import ALIGNMENT

_DENSE = frozenset({Tensor, torch.nn.Parameter})
_PLAIN = frozenset({type(None), bool, int, float, str})

# torch.compile's check of many tensors' metadata in one C++ call. It is private, so we can do without it.
_TensorGuards: Any = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None)
_FEWEST_GUARDED = 4
_MOST_ALIKE = 8
_MOST_KINDS = 256
_GUARDS: dict[Any, list[Any]] = {}  # by a list's length and its first and last shapes


def form(values: Iterable[Any], key: list[Any]) -> tuple[Any, ...]:
    """`key`, then torch's modes and the values' forms. For a value without one, this or its hash raises."""
    for x in values:
        kind = type(x)
        if kind in _DENSE:
            key += x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.data_ptr() % ALIGNMENT
        elif kind in _PLAIN:
            key += kind, x  # 1, 1.0 and True are equal
        else:
            key += kind, _other(x)
    key += is_grad_enabled(), are_deterministic_algorithms_enabled()
    return tuple(key)


def _other(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return _guarded(value) or form(value, [])
    if not isinstance(value, Tensor):
        return value
    if value.is_nested:
        raise TypeError("a nested tensor has no form")
    return value.shape, value.stride(), value.dtype, value.device, value.requires_grad, value.data_ptr() % ALIGNMENT


def _guarded(members: Sequence[Any]) -> tuple[Any, Any] | None:
    """A long list of tensors, as a guard that it passes and its addresses' residues."""
    if len(members) < _FEWEST_GUARDED or _TensorGuards is None or not {type(members[0]), type(members[-1])} <= _DENSE:
        return None
    kind = len(members), members[0].shape, members[-1].shape
    guard = next((each for each in _GUARDS.get(kind, ()) if each.check(*members)), None) or _new_guard(members, kind)
    if guard is None:
        return None
    addresses = list(map(Tensor.data_ptr, members))
    return guard, math.gcd(ALIGNMENT, *addresses) == ALIGNMENT or tuple([each % ALIGNMENT for each in addresses])


def _new_guard(members: Sequence[Any], kind: Any) -> Any:
    if not all(type(each) in _DENSE and each.layout == torch.strided and not each.is_nested for each in members):
        return None
    shapes, strides = [list(each.shape) for each in members], [list(each.stride()) for each in members]
    guard = _TensorGuards(*members, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides)
    if not guard.check(*members):  # it refuses a list that holds one tensor twice
        return None
    if len(_GUARDS) >= _MOST_KINDS:
        _GUARDS.clear()
    _GUARDS[kind] = [guard, *_GUARDS.get(kind, ())][:_MOST_ALIKE]
    return guard

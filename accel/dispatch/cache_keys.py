"""The form of a call: all that its checks and the choice of its kernel depend on, as a key that is quick to make."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor, are_deterministic_algorithms_enabled, is_grad_enabled

from accel.core.private_torch import in_forward_mode, tensors_guard
from accel.core.tensor_lists import Examined
from accel.core.traced import DENSE, has_no_memory, is_lazy, is_transformed
from refimpl.core.layouts import ALIGNMENT

_PLAIN = frozenset({type(None), bool, int, float, str})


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
    if is_transformed() or (check := tensors_guard(pick(sample))) is None:
        return None
    grad, deterministic = is_grad_enabled(), are_deterministic_algorithms_enabled()

    def recognizes(values: Sequence[Any]) -> bool:
        tensors = pick(values)
        for x in tensors:
            if type(x) not in DENSE or x.is_nested or x.data_ptr() % ALIGNMENT:
                return False
        if not check(*tensors) or in_forward_mode():  # the guard knows of `torch.func`
            return False
        for i, kind, option in options:
            if type(values[i]) is not kind or values[i] != option:
                return False
        for i, first in repeats:
            if values[i] is not values[first]:
                return False
        return is_grad_enabled() is grad and are_deterministic_algorithms_enabled() is deterministic

    return recognizes

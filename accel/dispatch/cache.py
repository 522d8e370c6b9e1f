"""What dispatch remembers about each *form* of call: all that its checks and the choice of its kernel depend on.

Registering a kernel outdates all of it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from accel.core.private_torch import in_forward_mode, is_deterministic, tensors_guard
from accel.core.tensor_lists import Examined
from accel.core.traced import DENSE, has_no_memory, is_lazy, is_transformed
from refimpl.core.axes import Reading
from refimpl.core.layouts import ALIGNMENT

if TYPE_CHECKING:
    from accel.dispatch.registry import Kernel

Recognizer = Callable[[Sequence[Any]], bool]

_MOST_ROUTES = 512
_MOST_RECOGNIZERS = 8  # for one hint, since they are tried in turn
_PLAIN = frozenset({type(None), bool, int, float, str})


@dataclass(frozen=True, slots=True)
class Route:
    """The way of one form of call to its kernel."""

    kernel: "Kernel"
    send: Callable[..., Any]  # takes the arguments that were given, in the order given
    autocast: str | None  # the device's type, if that has autocast
    floats: frozenset[torch.dtype]  # of the operands that autocast may cast


class Measured(NamedTuple):
    """What checking a call's tensors found. It holds whatever the options that are floats."""

    device: torch.device
    dtypes: dict[str, str]
    readings: tuple[Reading, ...]


@dataclass(frozen=True, slots=True)
class DispatchCache:
    routes: dict[Hashable, Route] = field(default_factory=dict)  # by cache key
    measured: dict[Hashable, Measured] = field(default_factory=dict)  # by that key without its floats
    shortcuts: dict[Hashable, list[tuple[Recognizer, Route]]] = field(default_factory=dict)  # by a quicker hint

    def remember(self, key: Hashable, route: Route, key_without_floats: Hashable, measured: Measured) -> None:
        if len(self.routes) >= _MOST_ROUTES:
            self.clear()
        self.routes[key], self.measured[key_without_floats] = route, measured

    def add_shortcut(self, hint: Hashable, recognizer: Recognizer, route: Route) -> None:
        self.shortcuts[hint] = [(recognizer, route), *self.shortcuts.get(hint, ())][:_MOST_RECOGNIZERS]

    def clear(self) -> None:
        for table in (self.routes, self.measured, self.shortcuts):
            table.clear()


CACHE = DispatchCache()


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
    key += is_grad_enabled(), is_deterministic(), is_transformed()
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
    grad, deterministic = is_grad_enabled(), is_deterministic()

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
        return is_grad_enabled() is grad and is_deterministic() is deterministic

    return recognizes

"""What dispatch remembers about each form of call. Registering a kernel outdates all of it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from refimpl.core.axes import Reading

if TYPE_CHECKING:
    from accel.dispatch.registry import Kernel

Values = tuple[Any, ...]  # the arguments that were given, in the order given
Recognizer = Callable[[Sequence[Any]], bool]

_MOST_ROUTES = 512
_MOST_RECOGNIZERS = 8  # for one hint, since they are tried in turn


@dataclass(frozen=True, slots=True)
class Route:
    """The way of one form of call to its kernel."""

    kernel: "Kernel"
    send: Callable[[Values], Any]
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

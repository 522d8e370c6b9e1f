"""Letting a patch stop looking at every torch call, in long runs without gradients.

A function mode costs each torch call microseconds, which a decoding loop cannot hide behind the device. Binding the
supported functions' names to wrappers costs the other calls nothing, but misses one that was saved beforehand, as by
`self.act = F.gelu`. So after some calls the names are rebound, and the mode stays on to look for such a one. If it has
then seen none for a while, it leaves the stack, and each wrapper hands it only its own call.
"""

import functools
import importlib
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_compiling

from accel.core import private_torch
from accel.core.discovery import resolved
from refimpl.core.operators import all_operators

BEFORE_REBINDING, BEFORE_LEAVING = 200, 1000  # torch calls in a row without gradients
_LOCK = threading.Lock()
_users: set["Watch"] = set()
_restoring: list[Callable[[], None]] = []


class _Thread(threading.local):
    watch: "Watch | None" = None  # None too while one of its calls is being made


_thread = _Thread()


class _Wrapper:
    """It equals its function, since tensor subclasses look up whatever the name is bound to in their own tables."""

    def __init__(self, function: Any) -> None:
        self.function, self.is_python = function, inspect.isfunction(function)
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (watch := _thread.watch) is None:
            return self.function(*args, **kwargs)
        _thread.watch = None
        try:
            if watch.is_away and not (self.is_python or is_grad_enabled()):
                return watch.handle(self.function, args, kwargs)
            return watch.call(self, args, kwargs)
        finally:
            _thread.watch = watch if watch in _users else None

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        return self if tensor is None else types.MethodType(self, tensor)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.function

    def __hash__(self) -> int:
        return hash(self.function)


class Watch:
    """For one patch. `handle(function, args, kwargs)` is what its mode does with a supported call."""

    def __init__(self, mode: Any, handle: Callable[..., Any], takes: Callable[[str], bool]) -> None:
        self.mode, self.handle, self.takes = mode, handle, takes
        self.calls, self.is_away, self.is_over = 0, False, False
        self.thread = threading.get_ident()

    def note(self, is_supported: bool) -> None:
        """The mode has seen a call."""
        if self.is_over or threading.get_ident() != self.thread:
            return
        if is_grad_enabled():
            self.calls = 0
            self._unbind()
        elif is_supported and _thread.watch is self:  # it went past the wrappers
            self.end()
        else:
            self.calls += 1
            if self.calls == BEFORE_REBINDING and not private_torch.function_modes():
                self._bind()

    def call(self, wrapper: _Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_grad_enabled():  # a checkpoint's forward is repeated on another thread, which only the mode reaches
            self._come_back()
        elif not self.is_away and self.calls >= BEFORE_LEAVING and private_torch.function_modes() == [self.mode]:
            self.mode.__exit__(None, None, None)
            self.is_away = True
        if not self.is_away:
            return wrapper.function(*args, **kwargs)
        if not wrapper.is_python:
            return self.handle(wrapper.function, args, kwargs)
        with self.mode:  # such a function names its arguments before it hands them over
            return wrapper.function(*args, **kwargs)

    def end(self) -> None:
        self.is_over = True
        self._come_back()
        self._unbind()

    def _come_back(self) -> None:
        if self.is_away and not private_torch.function_modes():
            self.mode.__enter__()
            self.is_away = False

    def _bind(self) -> None:
        with _LOCK:
            if not _users:
                names = (
                    name for each in all_operators() for name in each.spec.torch_functions if self.takes(each.name)
                )
                _restoring.extend(_rebind(name) for name in names if resolved(name))
            elif any(each.takes != self.takes for each in _users):  # another thread's wrappers would not serve
                return
            _users.add(self)
        _thread.watch = self

    def _unbind(self) -> None:
        if self.is_away or self not in _users:
            return
        _thread.watch = None
        with _LOCK:
            _users.remove(self)
            while _restoring and not _users:
                _restoring.pop()()


def _rebind(name: str) -> Callable[[], None]:
    """The result undoes it. The name is a spec's, such as "torch:Tensor.softmax"."""
    module, _, path = name.partition(":")
    *parents, last = path.split(".")
    owner: Any = functools.reduce(getattr, parents, importlib.import_module(module))
    function, is_own = getattr(owner, last), last in vars(owner)
    setattr(owner, last, _Wrapper(function))
    return functools.partial(setattr, owner, last, function) if is_own else functools.partial(delattr, owner, last)


def stay_on_the_stack() -> None:
    """For a block that is about to be entered inside this thread's patch."""
    if _thread.watch:
        _thread.watch.end()

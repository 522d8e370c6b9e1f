"""Letting a patch stop looking at every torch call, in long runs without gradients and in blocks that repeat.

A function mode costs each torch call microseconds, which decoding or a small model cannot hide behind the device.
Binding the supported functions' names to wrappers costs the other calls nothing, but misses one that was saved
beforehand, as by `self.act = F.gelu`. So the names are rebound first, and the mode stays on to look for such a one. If
it has then seen none for a while, or in a whole earlier run of the block, it leaves the stack, and each wrapper hands
it only its own call.
"""

import functools
import importlib
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from accel.core import private_torch
from accel.core.discovery import resolved
from accel.models.repeats import Block, History
from refimpl.core.operators import built_in

BEFORE_REBINDING, BEFORE_LEAVING = 200, 1000  # torch calls in a row without gradients
_BEFORE_A_MODEL = 32  # calls that may come before a model's first, such as those that move a batch to the device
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
        if is_dynamo_compiling() or (watch := _thread.watch) is None:
            return self.function(*args, **kwargs)
        _thread.watch = None
        try:
            if watch.is_away and not (self.is_python or watch.needs_mode()):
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


_wrapper_of = functools.cache(_Wrapper)  # with a new one, `torch.compile` would compile its caller again


class Watch:
    """For one patch. `handle(function, args, kwargs)` is what its mode does with a supported call."""

    def __init__(self, mode: Any, handle: Callable[..., Any], ops: frozenset[str], block: Block | None) -> None:
        self.mode, self.handle, self.ops, self.block = mode, handle, ops, block
        self.calls, self.in_a_row, self.is_away, self.is_over = 0, 0, False, False
        self.thread, self.history = threading.get_ident(), History()

    def begin(self) -> None:
        """Before the mode is entered. The first call would be too late: in `F.gelu(x + 1)` the name is read first."""
        if self.block and self.block.may_repeat():
            self._bind()

    def note(self, is_supported: bool, is_opened: bool) -> None:
        """The mode has seen a call. One that `is_opened` makes further calls, perhaps on another thread."""
        if threading.get_ident() != self.thread:
            return
        self.calls += 1
        if self.block and ((found := self.block.history()) or is_opened or self.calls == _BEFORE_A_MODEL):
            self.history, self.block = found or self.history, None
        self.history.has_hidden_calls |= is_opened
        if is_supported and _thread.watch is self:  # it went past the wrappers
            self.history.has_hidden_calls = True
            self.end()
            return
        self.in_a_row = 0 if is_grad_enabled() else self.in_a_row + 1
        if not (self.in_a_row or self.block or self.history.is_repeat):
            self._unbind()
        elif self.in_a_row == BEFORE_REBINDING:
            self._bind()

    def needs_mode(self) -> bool:
        """A later mode must see a call first. A checkpoint is repeated on another thread, which only modes reach."""
        if private_torch.count_of_function_modes() > (not self.is_away):
            return True
        return is_grad_enabled() and (not self.history.is_cleared or private_torch.has_saved_tensor_hooks())

    def call(self, wrapper: _Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.needs_mode():
            self.history.has_hidden_calls |= private_torch.has_saved_tensor_hooks()
            self._come_back()
        elif self.history.is_cleared or (self.in_a_row >= BEFORE_LEAVING and not self.history.has_hidden_calls):
            self._leave()
        if not self.is_away:
            return wrapper.function(*args, **kwargs)
        if not wrapper.is_python:
            return self.handle(wrapper.function, args, kwargs)
        with self.mode:  # such a function names its arguments before it hands them over
            return wrapper.function(*args, **kwargs)

    def count_run(self) -> None:
        """The block has ended without an error. Rebinding does not pay in a short one."""
        was_watched = self in _users or not self.history.runs
        if self.calls >= BEFORE_REBINDING and was_watched and not self.is_over:
            self.history.runs += 1

    def end(self) -> None:
        self.is_over, self.block = True, None
        self._come_back()
        self._unbind()

    def _leave(self) -> None:
        if private_torch.function_modes() == [self.mode]:
            self.mode.__exit__(None, None, None)
            self.is_away = True

    def _come_back(self) -> None:
        """Under the modes that have been entered since it left, but for a default device, which must be the lowest."""
        if not self.is_away:
            return
        later = [
            each for each in private_torch.function_modes() if not isinstance(each, private_torch.DefaultDeviceMode)
        ]
        for each in later:
            TorchFunctionMode.__exit__(each, None, None, None)
        for each in (self.mode, *later):
            TorchFunctionMode.__enter__(each)
        self.is_away = False

    def _bind(self) -> None:
        if self in _users or private_torch.function_modes():
            return
        with _LOCK:
            if not _users:
                _restoring.extend(_rebind(*each) for each in _names(self.ops))
            elif any(each.ops != self.ops for each in _users):  # another thread's wrappers would not serve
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


@functools.cache
def _names(ops: frozenset[str]) -> list[tuple[Any, str]]:
    """Each owner and attribute. A spec gives them as "torch:Tensor.softmax"."""
    found = []
    for name in filter(resolved, (name for op in ops for name in built_in(op).spec.torch_functions)):
        module, _, path = name.partition(":")
        *parents, last = path.split(".")
        found.append((functools.reduce(getattr, parents, importlib.import_module(module)), last))
    return found


def _rebind(owner: Any, name: str) -> Callable[[], None]:
    """The result undoes it."""
    function, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, _wrapper_of(function))
    return functools.partial(setattr, owner, name, function) if is_own else functools.partial(delattr, owner, name)


def stay_on_the_stack() -> None:
    """For a block that is about to be entered inside this thread's patches."""
    for watch in (_thread.watch, *(getattr(mode, "watch", None) for mode in private_torch.function_modes())):
        if isinstance(watch, Watch):
            watch.end()

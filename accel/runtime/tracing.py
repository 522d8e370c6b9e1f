"""Seeing which path a call takes: the branches of the kernel's Python code, and the Triton kernels that it launches."""

import contextlib
import dis
import functools
import gc
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import torch

from accel.runtime.messages import Activity, Code, Step
from accel.runtime.module_state import LIBRARIES

_OURS = ("accel.backends.", "accel.scoring.library.")  # of this package, the parts that are kernels
# In a loop, tracing each instruction would cost more than the work. Past these counts only lines are traced.
_MOST_CALLS, _MOST_STEPS = 4, 2000
_LARGEST_NUMBER = 1 << 24
_LAUNCHERS = (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction"))


class _Function:
    """One of the kernel's functions, and the instructions that the present call has run in it."""

    def __init__(self, code: CodeType, file_label: str) -> None:
        self.code, self.calls, self.steps, self.ran = code, 0, 0, set[int]()
        label = f"{file_label} {code.co_qualname} {code.co_firstlineno}"
        self.number = zlib.crc32(label.encode(errors="replace")) << 24
        self.lines = {at: line for start, stop, line in code.co_lines() for at in range(start, stop, 2)}

    def enter(self, frame: FrameType) -> Callable[..., Any]:
        self.calls += 1
        frame.f_trace = self.step
        frame.f_trace_opcodes = self.calls <= _MOST_CALLS
        return self.step

    def step(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
        self.ran.add(frame.f_lasti)
        self.steps += 1
        if self.steps > _MOST_STEPS:
            frame.f_trace_opcodes = False
        return self.step

    def described(self, namespace: dict[str, Any]) -> Code:
        code, instructions = self.code, list(dis.get_instructions(self.code))
        raises = (each.positions for each in instructions if each.opname == "RAISE_VARARGS" and each.positions)
        raising = {line for at in raises for line in range(at.lineno or 0, (at.end_lineno or 0) + 1)}
        lines = {self.lines.get(each.offset) for each in instructions if each.opname != "NOP"} - {code.co_firstlineno}
        named = (*code.co_consts, *(namespace.get(name) for name in code.co_names))
        numbers = (x for each in named for x in (each if isinstance(each, tuple | frozenset) else (each,)))
        return Code(
            code.co_filename,
            frozenset(filter(None, lines - raising)),
            frozenset(x for x in numbers if type(x) is int and 2 < x <= _LARGEST_NUMBER),
        )


class Tracer:
    def __init__(self) -> None:
        self._functions: dict[int, _Function | None] = {}  # by the id of the code, which takes long to hash
        self._kept: list[CodeType] = []  # so that no id is used again
        self._reported: set[int] = set()
        self._namesakes: dict[str, dict[str, int]] = defaultdict(dict)  # by a file's name: a number for each path
        self._is_collecting = False

    @contextlib.contextmanager
    def tracing(self, activity: Activity) -> Iterator[None]:
        """Under a debugger or a coverage tool, whose place this would take, only launches are seen."""
        entered: list[_Function] = []
        launches: set[str] = set()

        def on_call(frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
            if self._is_collecting:
                return None
            if (key := id(frame.f_code)) not in self._functions:
                self._meet(frame, activity)
            if (function := self._functions[key]) is None:
                return None
            if not function.calls:
                entered.append(function)
            return function.enter(frame)

        is_free = sys.gettrace() is None
        try:
            # A GPU's backward would otherwise run on another thread.
            with (
                _noting_launches(launches),
                self._noting_collections(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                if is_free:
                    sys._getframe().f_trace_opcodes = True  # Python 3.12 traces none until some frame has asked
                    sys.settrace(on_call)
                try:
                    yield
                finally:
                    if is_free:
                        sys.settrace(None)
        finally:
            self._report(entered, launches, activity)

    @contextlib.contextmanager
    def _noting_collections(self) -> Iterator[None]:
        """The garbage collector runs finalizers and callbacks at any moment, and they are not the kernel's code."""

        def first(phase: str, counts: dict[str, int]) -> None:
            self._is_collecting = True

        def last(phase: str, counts: dict[str, int]) -> None:
            self._is_collecting = phase == "start"

        gc.callbacks.insert(0, first)
        gc.callbacks.append(last)
        try:
            yield
        finally:
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)

    def _meet(self, frame: FrameType, activity: Activity) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_librarys = module.partition(".")[0] in LIBRARIES and not module.startswith(_OURS)
        is_passing = code.co_filename.startswith("<") and "ipython" not in code.co_filename  # generated as it runs
        is_passing |= code.co_name == "<module>"  # Triton's interpreter defines each kernel again at its first launch
        is_kernels = not (is_librarys or is_passing or _is_importing(frame))
        function = _Function(code, self._label(code.co_filename)) if is_kernels else None
        self._functions[id(code)] = function
        self._kept.append(code)
        if function:
            activity.new_code.append(function.described(frame.f_globals))

    def _label(self, file: str) -> str:
        """Without its folder: the steps' numbers order the search, which must be the same in any checkout."""
        name = Path(file).name
        namesakes = self._namesakes[name]
        return f"{name} {namesakes.setdefault(file, len(namesakes))}"

    def _report(self, entered: list[_Function], launches: set[str], activity: Activity) -> None:
        hashed = {zlib.crc32(each.encode()): each for each in launches}
        path = set(hashed)
        new: dict[int, Step] = {number: (hashed[number], 0) for number in path - self._reported}
        for function in entered:
            steps = {function.number + at for at in function.ran}
            for step in steps - self._reported:
                new[step] = (
                    function.code.co_filename,
                    function.lines.get(step - function.number) or function.code.co_firstlineno,
                )
            path |= steps
            function.calls, function.steps, function.ran = 0, 0, set()
        self._reported |= new.keys()
        activity.path, activity.new_steps = frozenset(path), new


@contextlib.contextmanager
def _noting_launches(launches: set[str]) -> Iterator[None]:
    """Each argument on which Triton specialises a kernel is a step of the path."""

    def noting(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def noted(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            name = getattr(getattr(kernel, "fn", None), "__name__", "")
            launches.update(f"{name}({i}: {_specialisation(x)})" for i, x in enumerate(args))
            launches.update(f"{name}({key}={x})" for key, x in kwargs.items() if isinstance(x, int | str | None))
            return run(kernel, *args, **kwargs)

        return noted

    with contextlib.ExitStack() as patches:
        for module, name in _LAUNCHERS:
            if (kind := getattr(sys.modules.get(module), name, None)) and hasattr(kind, "run"):
                patches.enter_context(mock.patch.object(kind, "run", noting(kind.run)))
        yield


def _specialisation(argument: Any) -> object:
    if isinstance(argument, bool | str | None):
        return argument
    if isinstance(argument, int):
        return "1" if argument == 1 else "a multiple of 16" if argument % 16 == 0 else "a number"
    return getattr(argument, "dtype", type(argument).__name__)


def _is_importing(frame: FrameType | None) -> bool:
    """Whether the kernel's call has set off an import, whose hooks and top-level code are no path of the kernel's."""
    while frame and frame.f_globals.get("__name__") != "accel.runtime.executor":
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False

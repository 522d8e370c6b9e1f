"""Seeing the calls of registered kernels, however a model makes them.

`register` returns a function unchanged, and a model may hold it under any name. So for the length of an audit the
function object is given other code, which hands each call to the audit together with the code that it had.
"""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accel import functions
from accel.core import private_torch
from accel.core.errors import UnsupportedCall
from accel.dispatch.registry import BUILT_IN, Kernel, registered
from accel.dispatch.select import choose
from accel.models import compiled_apply
from accel.models.intercepting import Passed, checked_arguments
from accel.models.operator_calls import Auditor, Callee, as_autocast, device_of
from accel.models.selection import Selection
from accel.runtime.targets import origin, target_of
from refimpl.core.calls import inspect_call
from refimpl.core.case_file import SavedKernel
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, find_operator

Function = Callable[..., Any]
_Parameter = inspect.Parameter
_ANYONE = object()


@dataclass(frozen=True, eq=False)
class _Entry:
    """One way in which an operator is called."""

    operator: Operator
    kernel: Kernel | None  # None for `accel.<op>`, which chooses one
    function: types.FunctionType  # which every such call goes through
    owner: Any  # its first argument, if it is a method
    parameters: tuple[inspect.Parameter, ...]  # without that
    repeated: Any = None  # the `autograd.Function` that it belongs to, if that has a compiled `apply`

    def is_called_with(self, args: tuple[Any, ...]) -> bool:
        if self.repeated:
            return compiled_apply.is_call_of(self.repeated, args)
        return self.owner is _ANYONE or (bool(args) and args[0] is self.owner)


@contextlib.contextmanager
def watching_kernels(auditor: Auditor, selection: Selection) -> Iterator[None]:
    entries: dict[types.FunctionType, list[_Entry]] = {}
    for entry in _entries(auditor, selection):
        entries.setdefault(entry.function, []).append(entry)
    watcher = _Watcher(auditor, threading.get_ident())
    with contextlib.ExitStack() as stack:
        for function, own in entries.items():
            stack.enter_context(_diverted(function, functools.partial(watcher.call, own)))
        try:
            yield
        finally:
            watcher.is_open = False


def _entries(auditor: Auditor, selection: Selection) -> Iterator[_Entry]:
    for name, function in functions.FUNCTIONS.items():
        if (operator := find_operator(name)).name == name and name in selection:
            yield _Entry(operator, None, function, _ANYONE, _parameters(function))  # type: ignore[arg-type]
    for kernel in registered():
        if kernel.backend not in BUILT_IN and kernel.operator.spec.name in selection:
            ways = list(_ways_into(kernel.function))
            yield from (_Entry(kernel.operator, kernel, *way) for way in ways)
            if not ways:
                auditor.report.remarks.append(f"{kernel.name} is no Python function, so its direct calls were not seen")


def _ways_into(kernel: Any) -> Iterator[tuple[Any, ...]]:
    """Each Python function that a call of it passes through, with the further fields of its `_Entry`."""
    if isinstance(kernel, functools.partial):
        yield from () if kernel.args else _ways_into(kernel.func)
        return
    for name, each in private_torch.custom_operators().items():
        custom = private_torch.custom_operator(each)
        overloads = private_torch.overloads_of(name) if custom else ()
        if custom and any(kernel is x for x in (each, custom.function, *overloads)):
            yield from ((type(x).__call__, x, _parameters(custom.function)) for x in overloads)
    if isinstance(kernel, private_torch.OPERATOR_TYPES):
        overloads = private_torch.overloads_of(str(kernel).replace(".", "::", 1))
        if not str(kernel).startswith("aten."):
            yield from ((type(x).__call__, x, ()) for x in overloads)
    elif isinstance(kernel, types.FunctionType):
        yield kernel, _ANYONE, _parameters(kernel)
    elif owner := compiled_apply.function_of_apply(kernel):
        parameters = _parameters(owner.forward)[compiled_apply.forward_has_context(owner) :]
        if isinstance(kernel, types.MethodType):
            yield kernel.__func__, owner, parameters
        else:
            yield compiled_apply.first_with_context(owner), _ANYONE, parameters, owner
    elif isinstance(kernel, types.MethodType) and isinstance(kernel.__func__, types.FunctionType):
        yield kernel.__func__, kernel.__self__, _parameters(kernel)
    elif not private_torch.custom_operator(kernel):
        method = kernel.forward if isinstance(kernel, nn.Module) else kernel.__call__
        yield from _ways_into(method) if isinstance(method, types.MethodType | types.FunctionType) else ()


def _parameters(function: Function) -> tuple[inspect.Parameter, ...]:
    try:
        return tuple(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return ()


@contextlib.contextmanager
def _diverted(function: types.FunctionType, handle: Function) -> Iterator[None]:
    """A block in which a call of the function is `handle(original, args, kwargs)`."""
    code, had_signature = function.__code__, "__signature__" in vars(function)
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__

    def divert(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return original(*args, **kwargs) if torch.compiler.is_compiling() else handle(original, args, kwargs)

    stand_in = _forwarding_code(len(code.co_freevars))
    constants = tuple(divert if each == "divert" else each for each in stand_in.co_consts)
    vars(function).setdefault("__signature__", inspect.signature(function))
    function.__code__ = stand_in = stand_in.replace(co_consts=constants, co_name=code.co_name)
    try:
        yield
    finally:
        if function.__code__ is stand_in:  # else another thread's audit still calls it
            function.__code__ = code
        if not had_signature:
            vars(function).pop("__signature__", None)


@functools.cache
def _forwarding_code(cells: int) -> types.CodeType:
    """A function keeps its closure when its code is replaced, so the new code must have as many free variables."""
    names = ", ".join(f"cell{i}" for i in range(cells))
    source = f"""
def outer({names}):
    def forward(*args, **kwargs):
        {f"nonlocal {names}" if cells else "pass"}
        call = "divert"
        return call(args, kwargs)
"""
    code = compile(source, "<accel.audit>", "exec")
    for _ in ("outer", "forward"):
        code = next(each for each in code.co_consts if isinstance(each, types.CodeType))
    return code


@dataclass
class _Watcher:
    auditor: Auditor
    thread: int
    is_open: bool = True

    def call(self, entries: list[_Entry], original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        report = self.auditor.report
        entry = next((each for each in entries if each.is_called_with(args)), None)
        if entry is None or not self.is_open or report.is_aside:
            return original(*args, **kwargs)
        # Autograd's threads carry the dispatch modes of whichever thread started the backward.
        if threading.get_ident() != self.thread and not report.is_in_view():
            return original(*args, **kwargs)
        first = int(entry.owner is not _ANYONE)
        report.seen[op := entry.operator.name] += 1
        try:
            with report.aside():
                if entry.repeated:
                    compiled_apply.repeat(
                        entry.repeated, args, lambda copies: self._watch(entry, entry.repeated.apply, copies, kwargs)
                    )
                    return original(*args, **kwargs)
                return self._watch(entry, functools.partial(original, *args[:first]), args[first:], kwargs)
        except Passed as passed:
            report.passed[op, str(passed).rstrip(".")] += 1
        return original(*args, **kwargs)

    def _watch(self, entry: _Entry, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator, names = entry.operator, _positional_names(entry)
        given = dict(zip(names, args)) | kwargs
        try:
            if len(args) > len(names):
                raise Passed(f"it is given more arguments than {operator.name} has")
            arguments = checked_arguments(operator, (), _operator_arguments(entry, given))
            kernel = entry.kernel
            if kernel is None:
                arguments = as_autocast(operator, arguments)
                kernel = choose(inspect_call(operator, arguments), device_of(arguments), given.get("backend"))
        except UnsupportedCall:
            raise Passed("no kernel takes it") from None
        except InvalidInput as error:
            raise Passed(error.reason) from None

        def run(changed: Mapping[str, Any]) -> Any:
            values = {n: changed.get(_renamed(entry, n), x) if isinstance(x, Tensor) else x for n, x in given.items()}
            return function(*list(values.values())[: len(args)], **dict(list(values.items())[len(args) :]))

        try:
            return self.auditor.watch(_callee(kernel), run, operator, arguments, False)
        except InvalidInput as error:
            raise Passed(error.reason) from None


def _callee(kernel: Kernel) -> Callee:
    target = kernel.backend if kernel.backend in BUILT_IN else target_of(kernel.function)
    about = SavedKernel(name=kernel.name, target=target, clobbers=list(kernel.limits.clobbers))
    return Callee(about | origin(kernel.operator.forward), kernel.limits)


def _positional(entry: _Entry) -> list[str]:
    kinds = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
    return [each.name for each in entry.parameters if each.kind in kinds]


def _positional_names(entry: _Entry) -> list[str]:
    """The kernel's own, and where it has none, the operator's."""
    own, operator = _positional(entry), entry.operator
    return [*own, *[*operator.required, *operator.kernel_options][len(own) :]]


def _renamed(entry: _Entry, name: str) -> str:
    """Required arguments go by position, whatever the kernel calls them."""
    return dict(zip(_positional(entry), entry.operator.required)).get(name, name)


def _operator_arguments(entry: _Entry, given: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is not given has the kernel's default, or else the one value that its limits state."""
    operator, kernel = entry.operator, entry.kernel
    defaults = {each.name: each.default for each in entry.parameters if each.default is not each.empty}
    assumed = {name: values[0] for name, values in kernel.limits.options.items() if len(values) == 1} if kernel else {}
    ignored = dict(kernel.convention.saved) if kernel else ("backend",)
    known = {*operator.required, *operator.kernel_options}
    found = {name: x for name, x in (assumed | defaults).items() if name in operator.kernel_options}
    for name, x in given.items():
        if _renamed(entry, name) in known:
            found[_renamed(entry, name)] = x
        elif name not in ignored and (isinstance(x, Tensor) or name not in defaults or x != defaults[name]):
            raise Passed(f"it is given {name}, which {operator.name} does not have")
    return found

"""Getting a kernel into the worker, from a module, an unguarded script or a notebook."""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from scipy import special

from accel.core import private_torch
from accel.dispatch.registry import BUILT_IN, Kernel
from accel.runtime.module_state import find, is_librarys
from accel.runtime.payload import Payload
from accel.runtime.reach import own_path
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator
from refimpl.defining.api import definition_of

_CACHED = type(functools.cache(id))
_GENERATOR_MANAGER = type(contextlib.contextmanager(iter)(()))


def entry_point(kernel: Kernel) -> Callable[..., Any]:
    """What users call. A built-in kernel is reached only through dispatch, so that is how it is tested."""
    return _ThroughDispatch(kernel.operator.name, kernel.backend) if kernel.backend in BUILT_IN else kernel.function


@dataclass(frozen=True)
class _ThroughDispatch:
    op: str
    backend: str | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from accel.functions import FUNCTIONS

        return FUNCTIONS[self.op](*args, **kwargs, backend=self.backend)


def pack(kernel: Kernel) -> Payload:
    try:
        bare = wrap(None, kernel.operator)
    except Exception as error:
        advice = "Move its functions to a module that this one imports, or pass isolate=False."
        raise InvalidInput(f"{kernel.operator.name} cannot be sent to the worker process ({error}). {advice}") from None
    try:
        return wrap(entry_point(kernel), kernel.operator)
    except Exception as error:
        if kernel.target is None or kernel.function.__module__ == "__main__":
            advice = "Move it to a module that this one imports, or pass isolate=False to run it in this process."
            raise InvalidInput(f"{kernel.name} cannot be sent to the worker process ({error}). {advice}") from None
        return replace(bare, pickled=pickle.dumps(_ByTarget(kernel.target)))


def wrap(content: Any, *operators: Operator) -> Payload:
    """An operator travels by name. Those that a user defined, in the content or beside it, bring their definitions."""
    files: dict[str, str] = {}
    definitions: list[Operator] = []

    def pickled(thing: Any) -> bytes:
        _Pickler(stream := io.BytesIO(), files, definitions).dump(thing)
        return stream.getvalue()

    pickled(operators)
    body = pickled(content)
    sent = [pickled(definition_of(each)) for each in definitions]  # pickling one may add those that it uses
    return Payload(body, files, tuple(sent[::-1]))


@dataclass(frozen=True)
class _ByTarget:
    target: str

    def __reduce__(self) -> tuple[Any, ...]:
        from accel.runtime.targets import load_function

        return load_function, (self.target,)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, taught the kinds of object that kernels are made of and that do not pickle."""

    def __init__(self, stream: io.BytesIO, files: dict[str, str], definitions: list[Operator]) -> None:
        super().__init__(stream)
        self.files, self.definitions = files, definitions

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is CodeType:  # cloudpickle drops the file's name, by which Triton and tracebacks find the source
            return marshal.loads, (marshal.dumps(obj),)
        if kind is Operator and obj.origin and obj.forward not in self.definitions:
            self.definitions.append(obj.forward)
        module = (
            obj
            if kind is ModuleType
            else sys.modules.get(getattr(obj, "__module__", None) or "")
            if callable(obj)
            else None
        )
        if module and module.__name__ != "__main__" and str(getattr(module, "__file__", "")).endswith(".py"):
            self.files[module.__name__] = os.path.abspath(str(module.__file__))
        if kind is np.ufunc and _is_scipys(obj):  # those do not know their module
            return getattr, (special, obj.__name__)
        if isinstance(obj, private_torch.OPERATOR_TYPES):
            return _torch_operator, (str(obj),)
        if isinstance(obj, ModuleType) and kind is not ModuleType:  # torch.ops and torch.backends.cudnn, for instance
            if obj.__name__.startswith("torch.ops."):
                return _torch_operator, (obj.__name__.removeprefix("torch.ops."),)
            return importlib.import_module, (obj.__name__,)
        if custom := private_torch.custom_operator(obj):
            return _reduce_custom_operator(obj, custom, self.files)
        if kind is _CACHED and obj.__module__ == "__main__":
            return _rebuild_cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is _GENERATOR_MANAGER and hasattr(obj, "func"):  # a decorator, such as `@sdpa_kernel(...)`
            public = find((obj.func.__module__, obj.func.__name__))
            is_named = getattr(public, "__wrapped__", None) is obj.func and obj.func.__module__ != "__main__"
            return functools.partial(public if is_named else contextlib.contextmanager(obj.func), **obj.kwds), obj.args
        if isinstance(obj, type) and (name := _torch_class_name(obj)):
            return _native_class, (name,)
        if kind.__module__.startswith("triton.") and kind.__name__ in ("JITFunction", "InterpretedFunction"):
            return _reduce_triton(obj)
        return super().reducer_override(obj)


def _is_scipys(function: Any) -> bool:
    return getattr(special, function.__name__, None) is function


def _reduce_custom_operator(
    operator: Any, parts: private_torch.CustomOperator, files: dict[str, str]
) -> tuple[Any, ...]:
    """One that a module defines travels as its name. A script's is defined again, with its backward."""
    if path := own_path(operator):
        files[path[0]] = os.path.abspath(str(sys.modules[path[0]].__file__))
        return find, (path,)
    if is_librarys(parts.function):
        raise pickle.PicklingError(f"{parts.name} is made by a library")
    return _rebuild_custom_operator, tuple(parts)


def _rebuild_custom_operator(name: str, schema: str, function: Any, fake: Any, backward: Any, save: Any) -> Any:
    mutated = re.findall(r"!\)\??(?:\[\])? (\w+)", schema.partition("->")[0])
    operator = torch.library.custom_op(name, function, mutates_args=mutated, schema=schema)
    if fake:
        operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=save)
    return operator


def _rebuild_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _torch_class_name(kind: type) -> str | None:
    """Its name in torch's extension, if its own module lacks it, as is the case with `SDPBackend`."""
    if not kind.__module__.startswith("torch") or hasattr(sys.modules.get(kind.__module__), kind.__qualname__):
        return None
    return next((name for name, each in private_torch.native_names().items() if each is kind), None)


def _native_class(name: str) -> Any:
    return private_torch.native_names()[name]


def _torch_operator(name: str) -> Any:
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _reduce_triton(kernel: Any) -> tuple[Any, ...]:
    """A Triton function is rebuilt from its source, which a notebook keeps only in `linecache`."""
    function = kernel.fn
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    options = getattr(kernel, "kwargs", None) or {
        name: getattr(kernel, name) for name in names if hasattr(kernel, name)
    }
    filename = function.__code__.co_filename
    return _rebuild_triton, (function, options, filename, linecache.getlines(filename))


def _rebuild_triton(function: Any, options: dict[str, Any], filename: str, lines: list[str]) -> Any:
    import triton

    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    return triton.jit(function, **options)

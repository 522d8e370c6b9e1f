"""The module-level code and data that a kernel reaches, for comparing the caller's with a worker's.

A function in a module travels as its name, and the worker imports that module afresh. So the worker would miss a flag
that the caller has set or a function that it has replaced, and would see a file that has been edited since.

A *path* names one value: a module, and then attributes. Equal values in two processes have the same *summary*.
"""

import dis
import enum
import hashlib
import importlib
import importlib.machinery
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

Path = tuple[str, ...]

CODE = "__code__"
ABSENT = object()
_CELL = "<closure> "
_LIBRARIES = frozenset(
    {*sys.stdlib_module_names, "torch", "triton", "numpy", "scipy", "numba", "jax", "accel", "refimpl", "_pytest"}
) - {"__main__"}
# Through these a library's object holds a user's function or settings, as a Triton kernel and a partial do.
_WRAPPED = (
    "fn",
    "__wrapped__",
    "py_func",
    "func",
    "args",
    "keywords",
    "__func__",
    "__self__",
    "configs",
    "kwargs",
    "value",
)
_IMPLICIT = ("__call__", "forward", "backward", "setup_context", "__getattr__", "__getitem__")  # called without a name
_MUTATORS = frozenset(
    {"append", "add", "extend", "insert", "update", "setdefault", "pop", "clear", "remove", "discard"}
)
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device, np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_MOST_VISITED = 20_000
_DEEPEST = 8


@dataclass
class Reach:
    """What a kernel's code can get to."""

    values: dict[Path, Any] = field(default_factory=dict)
    names: set[str] = field(default_factory=lambda: set(_IMPLICIT))  # every name and string in that code
    written: set[str] = field(default_factory=set)  # the names that it assigns to, or changes in place


def reach_of(kernel: Any) -> Reach:
    """An attribute counts once any code that was reached names it, so the walk is repeated until no name is new."""
    reach, count = Reach(), -1
    while count < len(reach.names):
        count = len(reach.names)
        visited: dict[tuple[int, bool], Any] = {}  # it keeps the values, so that no id is used again
        waiting: list[tuple[Path | None, Any]] = [(None, kernel)]
        while waiting and len(visited) < _MOST_VISITED:
            path, value = waiting.pop()
            path = _own_path(value, path)
            if path and len(path) > 1:
                reach.values[path] = value
            if (id(value), path is None) not in visited:
                visited[id(value), path is None] = value
                waiting += _reached_from(value, path, reach)
    return reach


def _own_path(value: Any, path: Path | None) -> Path | None:
    """A function or class that came by value, in a list for instance, may still be a module's."""
    if path is not None or not isinstance(value, FunctionType | type) or _is_librarys(value):
        return path
    own = (value.__module__, *value.__qualname__.split("."))
    return own if _is_importable(sys.modules.get(own[0])) and find(own) is value else None


def _reached_from(value: Any, path: Path | None, reach: Reach) -> Iterator[tuple[Path | None, Any]]:
    if isinstance(value, ModuleType):
        yield from _members(value, reach.names)
    elif isinstance(value, _CONTAINERS):
        members = value.values() if isinstance(value, dict) else value
        yield from ((None, each) for each in members if not isinstance(each, _SCALARS))
    elif isinstance(value, type):
        if not _is_librarys(value):
            yield from ((None, base) for base in value.__bases__)
            yield from ((path and (*path, name), x) for name, x in vars(value).items() if _is_named(name, reach.names))
    else:
        yield from ((path and (*path, name), part) for name, part in _parts(value).items())
        yield from [] if isinstance(value, _SCALARS) else [(None, type(value))]
        if isinstance(value, FunctionType) and not _is_librarys(value):
            yield from _globals(value, reach)


def _is_named(name: str, names: set[str]) -> bool:
    return name in names and name.isidentifier() and (name in _IMPLICIT or not name.startswith("__"))


def _members(module: ModuleType, names: set[str]) -> Iterator[tuple[Path | None, Any]]:
    """Of a library's module, only what may have been replaced: its functions, and the modules that hold more."""
    package = module.__name__.partition(".")[0]
    if package in sys.stdlib_module_names and package != "__main__":
        return
    for name, value in list(vars(module).items()):
        if _is_named(name, names) and (
            package not in _LIBRARIES or inspect.isroutine(value) or inspect.ismodule(value)
        ):
            is_bound = _is_importable(module) and not (package in _LIBRARIES and inspect.ismodule(value))
            yield (module.__name__, name) if is_bound else None, value


def _globals(function: FunctionType, reach: Reach) -> Iterator[tuple[Path | None, Any]]:
    """The globals that a function names, and the modules that it imports as it runs."""
    names, space = set[str](), function.__globals__
    for code in _codes(function.__code__):
        names |= {*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())}
        reach.written |= _written(code)
        for imported in (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME"):
            for name in (imported, f"{space.get('__package__')}.{imported}".rstrip(".")):
                yield from [(None, sys.modules[name])] if name in sys.modules else []
    reach.names |= names
    module = sys.modules.get(space.get("__name__", ""))
    is_bound = module is not None and _is_importable(module) and vars(module) is space
    for name in sorted(name for name in names if name in space and _is_named(name, names)):
        yield (space["__name__"], name) if is_bound else None, space[name]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _codes(inner)


def _written(code: CodeType) -> set[str]:
    """In `cache[key] = x` and `cache.add(x)`, the load of `cache` starts where the change does in the source."""
    steps = [
        (each, each.positions and (each.positions.lineno, each.positions.col_offset))
        for each in dis.get_instructions(code)
    ]
    is_method = ("LOAD_METHOD", "LOAD_ATTR")
    changes = {at for x, at in steps if x.opname == "STORE_SUBSCR" or (x.opname in is_method and x.argval in _MUTATORS)}
    changed = {x.argval for x, at in steps if at in changes and x.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF")}
    return (
        changed
        | {x.argval for x, _ in steps if x.opname in ("STORE_GLOBAL", "STORE_ATTR")}
        | {x.argval for x, _ in steps if x.opname == "STORE_DEREF" and x.argval in code.co_freevars}
    )


def is_written(path: Path, reach: Reach) -> bool:
    """Whether the kernel itself keeps state there, as in a cache or in a handle that it opens at its first call."""
    return any(step.removeprefix(_CELL) in reach.written for step in path[1:])


def _parts(value: Any) -> dict[str, Any]:
    """The attributes that make a function or an object what it is."""
    if isinstance(value, (*_SCALARS, *_CONTAINERS, ModuleType, type, CodeType, torch.Tensor, np.ndarray)):
        return {}
    own = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else {}
    if isinstance(value, FunctionType) and not _is_librarys(value):
        steps = (_CELL + name for name in value.__code__.co_freevars)
        cells = {name: x for name in steps if (x := _step(value, name)) is not ABSENT}
        code = {} if _is_rewritten(value) else {CODE: value.__code__}
        return {**code, "__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__, **cells, **own}
    if not _is_librarys(type(value)) or isinstance(value, torch.nn.Module | SimpleNamespace | Namespace):
        slots = (
            name for kind in type(value).__mro__ for name, x in vars(kind).items() if inspect.ismemberdescriptor(x)
        )
        return own | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    if inspect.isbuiltin(value):
        return {}
    return {name: getattr(value, name) for name in _WRAPPED if name in own or _is_member(value, name)}


def _is_member(value: Any, name: str) -> bool:
    return inspect.ismemberdescriptor(inspect.getattr_static(type(value), name, None)) and hasattr(value, name)


def _module_of(value: Any) -> str:
    """A decorator copies `__module__`, but not the globals."""
    return str(value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__)


def _is_librarys(value: Any) -> bool:
    return _module_of(value).partition(".")[0] in _LIBRARIES


def _is_importable(module: ModuleType | None) -> bool:
    """A script's and a notebook's functions travel whole, with the globals that they name."""
    return module is not None and module.__name__ != "__main__" and sys.modules.get(module.__name__) is module


def _is_rewritten(function: FunctionType) -> bool:
    """An import hook, such as pytest's for assertions, gives other code than the worker gets from the same file."""
    loader = type(function.__globals__.get("__loader__"))
    return getattr(loader, "source_to_code", None) is not importlib.machinery.SourceFileLoader.source_to_code


def summary(value: Any) -> str:
    """An object's parts have paths of their own, so they count only if it lies in a container."""
    return (
        "absent"
        if value is ABSENT
        else hashlib.sha256(_described(value, 0).encode(errors="backslashreplace")).hexdigest()
    )


def _described(value: Any, depth: int) -> str:
    if isinstance(value, _SCALARS):
        return hex(value) if type(value) is int else repr(value)
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_described(each, 0) for each in value.co_consts]))
    if isinstance(value, torch.Tensor | np.ndarray):
        return _described_array(value)
    if isinstance(value, _CONTAINERS):
        members = value.items() if isinstance(value, dict) else value
        texts = [_described(each, depth + 1) for each in members] if depth < _DEEPEST else []
        return repr((type(value).__name__, sorted(texts) if isinstance(value, set | frozenset) else texts))
    if isinstance(value, FunctionType) and not _is_librarys(value):
        name = f"{_module_of(value)}.{value.__code__.co_qualname}"
    elif isinstance(value, ModuleType | type) or inspect.isroutine(value):
        name = repr([getattr(value, each, None) for each in ("__module__", "__qualname__", "__name__")])
    elif type(value).__module__.startswith("triton.language"):  # its dtypes and constants
        name = re.sub(r"0x\w+", "", repr(value))
    else:
        name = f"a {type(value).__module__}.{type(value).__qualname__}"
    parts = _parts(value) if 0 < depth < _DEEPEST else {}
    return repr((name, {key: _described(part, depth + 1) for key, part in parts.items() if key != CODE}))


def _described_array(array: Any) -> str:
    try:
        host = array.detach().cpu().clone().reshape(-1).view(torch.uint8).numpy() if hasattr(array, "detach") else array
        content = hashlib.sha256(host.tobytes()).hexdigest()
    except (RuntimeError, TypeError):  # sparse, or without memory
        content = ""
    return repr((tuple(array.shape), str(array.dtype), str(getattr(array, "device", "")), content))


def find(path: Path) -> Any:
    """The value at a path in this process, or `ABSENT`."""
    try:
        value = importlib.import_module(path[0])
    except ImportError:
        return ABSENT
    for name in path[1:]:
        value = ABSENT if value is ABSENT else _step(value, name)
    return value


def _step(holder: Any, name: str) -> Any:
    if isinstance(holder, type | ModuleType):
        return vars(holder).get(name, ABSENT)
    try:
        return _cell(holder, name).cell_contents if name.startswith(_CELL) else getattr(holder, name)
    except (AttributeError, ValueError):
        return ABSENT


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name.removeprefix(_CELL))]


def assign(path: Path, value: Any) -> None:
    holder, name = find(path[:-1]), path[-1]
    if name.startswith(_CELL):
        _cell(holder, name).cell_contents = value
    elif isinstance(holder, type):
        setattr(holder, name, value)
    else:
        object.__setattr__(holder, name, value)  # a frozen dataclass refuses `setattr`


def dotted(path: Path) -> str:
    return ".".join(step.removeprefix(_CELL) for step in path if step != CODE)

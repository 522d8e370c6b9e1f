"""Naming, comparing and setting the values that modules hold, from one process to another.

A *path* names one value: a module, and then attributes. Equal values in two processes have the same *summary*.
"""

import contextlib
import contextvars
import enum
import hashlib
import importlib
import importlib.machinery
import inspect
import re
import sys
import threading
from argparse import Namespace
from collections import ChainMap, UserDict
from types import CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

Path = tuple[str, ...]

CODE = "__code__"
ABSENT = object()
LIBRARIES = {
    *sys.stdlib_module_names,
    "torch",
    "triton",
    "numpy",
    "scipy",
    "numba",
    "jax",
    "accel",
    "refimpl",
    "_pytest",
    "typing_extensions",
}
LIBRARIES -= {"__main__"}
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, torch.dtype, torch.device, np.generic)
MAPPINGS = (dict, MappingProxyType)
CONTAINERS = (*MAPPINGS, list, tuple, set, frozenset)

_CELL = "<closure> "
_RECORDS = (
    torch.nn.Module,
    SimpleNamespace,
    Namespace,
    ChainMap,
    UserDict,
    threading.local,
)  # all their attributes count
# Through these, any other object of a library's holds a user's functions or settings.
_WRAPPED = (
    *("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords", "registry"),  # Python's
    *("fn", "configs", "kwargs", "value", "py_func"),  # Triton's and numba's
    *("_init_fn", "_backward_fn", "_setup_context_fn"),  # torch.library's
)
_ADDRESSES = range(1 << 40, 1 << 48)  # such a number, from `id` or `data_ptr`, means nothing to another process
_LOWEST_HEAP = 1 << 22
_DEEPEST = 8


def is_librarys(value: Any) -> bool:
    """Whether a function or class belongs to a library whose own state is taken to be as its import leaves it."""
    return _module_of(value).partition(".")[0] in LIBRARIES


def _module_of(value: Any) -> str:
    """A decorator copies `__module__`, but not the globals."""
    return str(value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__)


def parts(value: Any) -> dict[str, Any]:
    """The attributes that make a function or an object what it is."""
    if isinstance(value, (*SCALARS, *CONTAINERS, ModuleType, type, CodeType, torch.Tensor, np.ndarray)):
        return {}
    own = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else {}
    if isinstance(value, FunctionType) and not is_librarys(value):
        steps = (_CELL + name for name in value.__code__.co_freevars)
        cells = {name: x for name in steps if (x := _step(value, name)) is not ABSENT}
        code = {} if _is_rewritten(value) else {CODE: value.__code__}
        return {**code, "__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__, **cells, **own}
    if inspect.isbuiltin(value) or isinstance(value, torch.jit.ScriptModule):
        return {}
    slots = {name for kind in type(value).__mro__ for name, x in vars(kind).items() if inspect.ismemberdescriptor(x)}
    found = {**own, **{name: getattr(value, name) for name in sorted(slots) if hasattr(value, name)}}
    is_whole = not is_librarys(type(value)) or isinstance(value, _RECORDS)
    return found if is_whole else {name: found[name] for name in _WRAPPED if name in found}


def _is_rewritten(function: FunctionType) -> bool:
    """An import hook, such as pytest's for assertions, gives other code than the worker gets from the same file."""
    loader = type(function.__globals__.get("__loader__"))
    return getattr(loader, "source_to_code", None) is not importlib.machinery.SourceFileLoader.source_to_code


def summary(value: Any, depth: int = 0) -> str:
    """An object's parts have paths of their own, so they count only if it lies in a container, at a depth above 0."""
    text = "absent" if value is ABSENT else _described(value, depth)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _is_address(number: int) -> bool:
    """A Python that is linked at a fixed address, as Debian's is, has its heap far below all other memory."""
    if number in _ADDRESSES:
        return True
    if not _LOWEST_HEAP <= number < 1 << 48 or number % 8 or number % 1000 == 0 or number.bit_count() < 4:
        return False  # a round number is far likelier to be a size
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        heaps = (line.split()[0].split("-") for line in maps if line.endswith("[heap]\n"))
        return any(int(start, 16) <= number < int(stop, 16) for start, stop in heaps)
    return False


def _described(value: Any, depth: int) -> str:
    if type(value) is int:
        return "an address" if _is_address(value) else hex(value)
    if isinstance(value, SCALARS):
        return repr(value)
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [_described(each, 0) for each in value.co_consts]))
    if isinstance(value, torch.Tensor | np.ndarray):
        return _described_array(value)
    if isinstance(value, CONTAINERS):
        members = value.items() if isinstance(value, MAPPINGS) else value
        texts = [_described(each, depth + 1) for each in members] if depth < _DEEPEST else []
        return repr((type(value).__name__, sorted(texts) if isinstance(value, set | frozenset) else texts))
    inside = parts(value) if 0 < depth < _DEEPEST else {}
    return repr((_identity(value), {key: _described(part, depth + 1) for key, part in inside.items() if key != CODE}))


def _identity(value: Any) -> Any:
    """What tells an object from others of its type, beyond its parts."""
    if isinstance(value, FunctionType) and not is_librarys(value):
        return _module_of(value), value.__code__.co_qualname
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
        return getattr(value, "code", None)
    if isinstance(value, contextvars.ContextVar):
        return _described(value.get(None), 1)
    if type(value).__module__.startswith("triton.language"):  # its dtypes and constants
        return re.sub(r"0x\w+", "", repr(value))
    if type(value).__module__ == "functools" and hasattr(value, "cache_info"):
        return _identity(value.__wrapped__), value.cache_info().currsize > 0
    if isinstance(value, ModuleType | type) or inspect.isroutine(value):
        return [getattr(value, each, None) for each in ("__module__", "__qualname__", "__name__")]
    # A library's wrapper, such as a Triton kernel, was built from its function and cannot be given another.
    wrapped = [_identity(x) for x in parts(value).values() if isinstance(x, FunctionType) and is_librarys(type(value))]
    return type(value).__module__, type(value).__qualname__, wrapped


def _described_array(array: Any) -> str:
    try:
        host = array.detach().cpu().clone().reshape(-1).view(torch.uint8).numpy() if hasattr(array, "detach") else array
        return repr((*_form(array), hashlib.sha256(host.tobytes()).hexdigest()))
    except (RuntimeError, TypeError, ValueError):  # sparse, nested, or without memory
        return f"a {type(array).__name__}"


def _form(array: Any) -> tuple[Any, ...]:
    return type(array).__name__, tuple(array.shape), str(array.dtype), str(getattr(array, "device", ""))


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
    holder, name, old = find(path[:-1]), path[-1], find(path)
    if (new := _merged(old, value)) is old:
        return
    if name.startswith(_CELL):
        _cell(holder, name).cell_contents = new
    elif isinstance(holder, type | threading.local):
        setattr(holder, name, new)
    else:
        object.__setattr__(holder, name, new)  # a frozen dataclass refuses `setattr`


def _merged(old: Any, new: Any) -> Any:
    """`old` changed in place to equal `new`, or else `new`. So views, addresses and unchanged members stay valid."""
    if summary(old, 1) == summary(new, 1):
        return old
    if isinstance(old, torch.Tensor | np.ndarray) and type(old) is type(new) and _form(old) == _form(new):
        (old.detach() if isinstance(old, torch.Tensor) else old)[...] = new  # type: ignore[assignment]
    elif isinstance(old, dict) and type(old) is type(new):
        members = {key: _merged(old.get(key, ABSENT), each) for key, each in new.items()}
        old.clear()
        old.update(members)
    elif type(old) is type(new) is list:
        old[:] = [_merged(old[i] if i < len(old) else ABSENT, each) for i, each in enumerate(new)]
    else:
        return new
    return old


def plain_step(step: str) -> str:
    return step.removeprefix(_CELL)


def dotted(path: Path) -> str:
    return ".".join(plain_step(step) for step in path if step != CODE)

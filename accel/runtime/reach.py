"""The module-level code and data that a kernel can get to.

A function in a module travels as its name, and the worker imports that module afresh. So the worker would miss a flag
that the caller has set or a function that it has replaced, and would see a file that has been edited since.
"""

import dis
import inspect
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from accel.core import private_torch
from accel.runtime.module_state import (
    CONTAINERS,
    LIBRARIES,
    MAPPINGS,
    SCALARS,
    Path,
    find,
    is_librarys,
    parts,
    plain_step,
)

Found = Iterator[tuple[Path | None, Any]]  # values, each with its path if it has one

_AUTOGRAD = ("forward", "backward", "setup_context")  # torch calls these
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
_MOST_VISITED = 20_000


@dataclass
class Reach:
    values: dict[Path, Any] = field(default_factory=dict)
    names: set[str] = field(default_factory=lambda: set(_AUTOGRAD))  # every name and string in the code
    assigned: set[tuple[str, ...]] = field(
        default_factory=set
    )  # by that code: a name, or an object's and its attribute
    operators: list[Any] = field(default_factory=list)  # the `torch.library.custom_op`s that it names

    def is_kernels_own(self, path: Path) -> bool:
        """Whether the kernel itself assigns to it, as to a handle that it opens at its first call."""
        steps = [plain_step(step) for step in path[1:]]
        ways = [*((step,) for step in steps), *itertools.pairwise(steps), *(("self", step) for step in steps[1:])]
        return not self.assigned.isdisjoint(ways)


def reach_of(kernel: Any) -> Reach:
    """An attribute counts once any code that was reached names it, so the walk is repeated until no name is new."""
    reach, count = Reach(), -1
    while count < len(reach.names):
        count = len(reach.names)
        reach.operators = [
            x for name, x in private_torch.custom_operators().items() if {*name.split("::")} <= reach.names
        ]
        visited: dict[tuple[int, bool], Any] = {}  # it keeps the values, so that no id is used again
        waiting = [(None, kernel), *((None, each) for each in reach.operators), *_behind_torch(reach.names)]
        while waiting and len(visited) < _MOST_VISITED:
            path, value = waiting.pop()
            path = path or own_path(value)
            if path:
                reach.values[path] = value
            if (id(value), path is None) not in visited:
                visited[id(value), path is None] = value
                waiting += _reached_from(value, path, reach)
    return reach


def own_path(value: Any) -> Path | None:
    """Where a function, a class or a custom operator is defined, if another process can import it from there."""
    named = custom.function if (custom := private_torch.custom_operator(value)) else value
    if not isinstance(named, FunctionType | type) or is_librarys(named):
        return None
    path = (named.__module__, *named.__qualname__.split("."))
    return path if _is_importable(sys.modules.get(path[0])) and find(path) is value else None


def _behind_torch(names: set[str]) -> Found:
    """What the code gets to through tensors and layers, without naming a module."""
    yield from (
        (("torch", "Tensor", name), x) for name, x in vars(torch.Tensor).items() if name in names and callable(x)
    )
    yield from (
        (("torch.nn.functional", name), x)
        for name, x in vars(torch.nn.functional).items()
        if name in names and inspect.isroutine(x)
    )
    for name in _GLOBAL_HOOKS:
        if hooks := getattr(torch.nn.modules.module, name, None):
            yield ("torch.nn.modules.module", name), hooks


def _reached_from(value: Any, path: Path | None, reach: Reach) -> Found:
    if isinstance(value, ModuleType):
        yield from _members(value, reach.names)
    elif isinstance(value, CONTAINERS):
        members = value.values() if isinstance(value, MAPPINGS) else value
        yield from ((None, each) for each in members if not isinstance(each, SCALARS))
    elif isinstance(value, type) and not is_librarys(value):
        yield from ((None, base) for base in value.__bases__)
        for name, x in vars(value).items():  # Python calls special methods without the code naming them
            if _is_named(name, reach.names) or (name.startswith("__") and isinstance(x, FunctionType)):
                yield path and (*path, name), x
    elif isinstance(value, type):
        if issubclass(value, torch.nn.Module) and inspect.isfunction(value.forward):
            reach.names.update(value.forward.__code__.co_names)
    elif not isinstance(value, SCALARS):
        yield from ((path and (*path, name), part) for name, part in parts(value).items())
        yield None, type(value)
        if isinstance(value, FunctionType) and not is_librarys(value):
            yield from _globals(value, reach)


def _is_named(name: str, names: set[str]) -> bool:
    return name in names and name.isidentifier() and not name.startswith("__")


def _members(module: ModuleType, names: set[str]) -> Found:
    """Of a library's module, only what may have been replaced: its functions, and the modules that hold more."""
    package = module.__name__.partition(".")[0]
    for name, value in (
        [] if package in LIBRARIES and package in sys.stdlib_module_names else list(vars(module).items())
    ):
        if not _is_named(name, names):
            continue
        if package not in LIBRARIES or inspect.isroutine(value):
            yield (module.__name__, name) if _is_importable(module) else None, value
        elif inspect.ismodule(value) or inspect.isclass(value):
            yield None, value


def _globals(function: FunctionType, reach: Reach) -> Found:
    """The globals that a function names, and the modules that it imports as it runs."""
    names, space = set[str](), function.__globals__
    for code in _codes(function.__code__):
        steps = list(dis.get_instructions(code))
        names |= {*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())}
        reach.assigned.update(_assigned(code, steps))
        for imported in (each.argval for each in steps if each.opname == "IMPORT_NAME"):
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


def _assigned(code: CodeType, steps: list[dis.Instruction]) -> Iterator[tuple[str, ...]]:
    for before, step in itertools.pairwise(steps):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            yield (step.argval,)
        elif step.opname == "STORE_ATTR" and code.co_name not in ("__init__", "__post_init__"):
            holder = (
                before.argval[-1] if isinstance(before.argval, tuple) else before.argval
            )  # two loads may be one step
            yield "self" if holder == "cls" else str(holder), step.argval


def _is_importable(module: ModuleType | None) -> bool:
    """A script's and a notebook's functions travel whole, with the globals that they name."""
    return module is not None and module.__name__ != "__main__" and sys.modules.get(module.__name__) is module

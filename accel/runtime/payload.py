"""Something pickled for another process, and importing the modules that it needs there.

A script is imported only as far as the validation that it starts. Otherwise each worker would start another.
"""

import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from accel.runtime.module_state import Path, assign, dotted, find, summary
from refimpl.core.errors import InvalidInput
from refimpl.defining.api import adopt

_depth = 0


class _ReachedValidation(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


@contextlib.contextmanager
def loading_kernel() -> Iterator[None]:
    global _depth
    _depth += 1
    try:
        yield
    except _ReachedValidation:
        advice = 'put that under `if __name__ == "__main__":`'
        raise InvalidInput(f"it calls accel.validate, compare or Grader on import; {advice}") from None
    finally:
        _depth -= 1


def stop_if_loading() -> None:
    if _depth:
        raise _ReachedValidation


class _UpToValidation(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with contextlib.suppress(_ReachedValidation):  # the kernel was defined before it was validated
            super().exec_module(module)


def script_spec(name: str, path: str) -> importlib.machinery.ModuleSpec | None:
    return importlib.util.spec_from_file_location(name, path, loader=_UpToValidation(name, path))


@dataclass(frozen=True)
class Payload:
    pickled: bytes
    files: dict[str, str]  # where the kernel's modules lie, for those that `sys.path` does not lead to
    definitions: tuple[bytes, ...] = ()  # those of the users' operators that it names, pickled
    operators: bytes = b""  # the custom torch operators that it names, pickled
    state: bytes = b""  # the values, by path, that the sender holds and an import does not give
    code: dict[Path, str] = field(default_factory=dict)  # the summaries of the code that the sender holds

    def open(self) -> Any:
        sys.meta_path.insert(0, _Finder(self.files))
        with loading_kernel():
            for definition in self.definitions:
                adopt(pickle.loads(definition))
            if self.operators:
                pickle.loads(self.operators)
            content = pickle.loads(self.pickled)
            for path, value in pickle.loads(self.state).items() if self.state else ():
                assign(path, value)
            for path in (path for path, held in self.code.items() if summary(find(path)) != held):
                raise InvalidInput(edited(path))
            return content


def edited(path: Path) -> str:
    return f"the file of {dotted(path)} has changed since it was imported. Reload it to judge the new code"


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, files: dict[str, str]) -> None:
        self.files = files

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name in self.files:
            return script_spec(name, self.files[name])
        if any(each.startswith(f"{name}.") for each in self.files) and not importlib.machinery.PathFinder.find_spec(
            name, path
        ):
            return (
                None if self._is_installed(name, path) else importlib.machinery.ModuleSpec(name, None, is_package=True)
            )
        return None

    def _is_installed(self, name: str, path: Any) -> bool:
        return any(
            finder.find_spec(name, path)
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )

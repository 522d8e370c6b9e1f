"""Something pickled for another process, with the way to the modules that it needs."""

import importlib.abc
import importlib.machinery
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

from accel.runtime.loading import loading_kernel, script_spec
from accel.runtime.module_state import Path, assign, dotted, find, summary
from refimpl.core.errors import InvalidInput
from refimpl.defining.definition import adopt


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

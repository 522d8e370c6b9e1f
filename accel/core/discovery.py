"""Finding the files of a folder that has one for each operator family, so that no list of them is kept."""

import importlib
import pkgutil
from collections.abc import Collection
from types import ModuleType


def modules_of(package: str, but: Collection[str] = ()) -> list[ModuleType]:
    """The package's modules, imported in alphabetical order."""
    names = sorted(each.name for each in pkgutil.iter_modules(importlib.import_module(package).__path__))
    return [importlib.import_module(f"{package}.{name}") for name in names if name not in but]

"""Finding what belongs to each operator, so that no list of it is kept: a family's files, and torch's own function."""

import importlib
import pkgutil
from collections.abc import Collection
from types import ModuleType
from typing import Any

from refimpl.core.operators import Function, Operator


def modules_of(package: str, but: Collection[str] = ()) -> list[ModuleType]:
    """The package's modules, imported in alphabetical order."""
    names = sorted(each.name for each in pkgutil.iter_modules(importlib.import_module(package).__path__))
    return [importlib.import_module(f"{package}.{name}") for name in names if name not in but]


def torch_function(operator: Operator) -> Function | None:
    """The one that a built-in operator's spec names."""
    names = () if operator.origin or operator.is_backward else operator.spec.torch_functions
    return resolved(names[0]) if names else None


def resolved(name: str) -> Any:
    """What `module:name` stands for, or None if this release of the module lacks it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None

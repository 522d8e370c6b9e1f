"""The backends that packages declare through entry points."""

import functools
import importlib.metadata
from collections.abc import Collection

GROUP = "accel.backends"


@functools.cache
def declared_modules(taken: Collection[str]) -> dict[str, list[str]]:
    """The modules that register each backend's kernels, none of them imported. No package replaces a `taken` name."""
    modules: dict[str, list[str]] = {}
    for name, value in sorted((each.name, each.value) for each in importlib.metadata.entry_points(group=GROUP)):
        modules.setdefault(f"{name} (from {value})" if name in taken else name, []).append(value)
    return modules

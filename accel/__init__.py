"""Fast kernels, and a validator that holds any kernel to `refimpl`'s truth.

Importing this package loads nothing heavy: each name is fetched from its module on first use.
"""

import importlib
from typing import Any

# Beside these, each built-in operator is a function. `make docs` writes them all to the stub, for editors.
_MODULES = {
    "BackendUnavailable": "core.errors",
    "UnsupportedCall": "core.errors",
    "Finding": "reports.finding",
    "Grade": "grading.grade",
    "Grader": "grading.grader",
    "Report": "reports.report",
    "as_tests": "testing.declaring",
    "audit": "models.auditing",
    "check": "reference.checking",
    "compare": "models.comparing",
    "optimize": "optimizing.api",
    "patch": "models.patching",
    "pack_int4": "functions.int4",
    "torch_int4_matmul": "functions.int4",
    "register": "dispatch.registry",
    "tensors": "core.placement",
    "validate": "validation.api",
}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name == "optim":
        return importlib.import_module("accel.optim")
    if name not in _MODULES and (name.startswith("_") or name not in __dir__()):
        raise AttributeError(f"module 'accel' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"accel.{_MODULES.get(name, 'functions')}"), name)
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    names = importlib.import_module("refimpl.core.operators").built_in_names()
    return sorted([*_MODULES, "optim", *(name for name, each in names.items() if not each.is_backward)])

"""The ground truth for deep-learning kernels: float64 references, and the error that each result may have."""

import importlib
from typing import Any

from refimpl.core.case import Case
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import built_in_names
from refimpl.defining.api import define
from refimpl.ops.sparsity import apply_mask_2_4, pack_mask_2_4, unpack_mask_2_4
from refimpl.verdict.check import assert_correct, check, expect
from refimpl.verdict.verdict import Verdict

__all__ = ["Case", "InvalidInput", "Verdict", "assert_correct", "check", "define", "expect", "jit", "strategies"]
__all__ += ["apply_mask_2_4", "pack_mask_2_4", "unpack_mask_2_4"]
# And each built-in operator with its backward. `make docs` writes them all to the stub, for editors.
__all__ += built_in_names()
globals().update({name: operator.functions[operator.name] for name, operator in built_in_names().items()})


def __getattr__(name: str) -> Any:
    if name in ("jit", "strategies"):  # the second brings Hypothesis with it
        return importlib.import_module(f"refimpl.{name}")
    raise AttributeError(f"module 'refimpl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)

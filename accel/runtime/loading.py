"""Importing a script for its kernel, without running the validation that the script itself starts.

Otherwise each worker would import the script, which would start a worker, without end.
"""

import contextlib
import importlib.machinery
import importlib.util
from collections.abc import Iterator
from types import ModuleType

from refimpl.core.errors import InvalidInput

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
        raise InvalidInput('it calls accel.validate on import; put that under `if __name__ == "__main__":`') from None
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

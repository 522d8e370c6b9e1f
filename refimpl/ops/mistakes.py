"""Known wrong ways to compute each operator, so that a failure can be given its name.

A family has `mistakes(op, arguments, compute)`. It yields a description and a function that gives that wrong
result. `compute(**changes)` is the truth, forward or backward, with some arguments replaced.
"""

from collections.abc import Callable, Iterator
from typing import Any

Compute = Callable[..., Any]
Variants = Iterator[tuple[str, Callable[[], Any]]]


def scaled(result: Any, factor: float) -> Any:
    """A result, or each part of one, times a factor."""
    if isinstance(result, tuple):
        return tuple(None if part is None else part * factor for part in result)
    return result * factor

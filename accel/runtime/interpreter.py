"""Noticing that a kernel runs in Triton's interpreter, whose own shortcomings are not the kernel's.

It is thousands of times slower than a GPU. It truncates where a GPU rounds to bfloat16. And it holds a bfloat16 number
as an integer, so that arithmetic in that type, `tl.dot` included, gives nonsense.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

TOO_SLOW = "cases that Triton's interpreter is too slow for; a GPU or a longer time-out would run them"
TRUNCATED = "bfloat16 results that are off by no more than Triton's interpreter truncates them; a GPU rounds to nearest"
MISCOMPUTED = "bfloat16 arithmetic, which Triton's interpreter gets wrong; it needs a GPU"
TRUNCATION = 2.0  # times the bound: a bound allows half an ulp for each rounding, and truncating loses up to one

_ARITHMETIC = ("binary_op", "unary_op", "create_dot", "create_fma")


@dataclass
class Interpretation:
    """What the interpreter did during one request."""

    ran: bool = False
    computed_in_bfloat16: bool = False


@contextlib.contextmanager
def watching_interpreter(seen: Interpretation, on_start: Callable[[], None]) -> Iterator[None]:
    """`on_start` is called at the first launch. Triton imports its interpreter when it makes a kernel for it."""
    module: Any = sys.modules.get("triton.runtime.interpreter")

    def launching(*_: Any) -> None:
        if not seen.ran:
            seen.ran = True
            on_start()

    def computing(builder: Any, operand: Any, *_: Any) -> None:
        seen.computed_in_bfloat16 |= operand.dtype.scalar.is_bf16()

    hooks = [
        ("GridExecutor", "__call__", launching),
        *(("InterpreterBuilder", name, computing) for name in _ARITHMETIC),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, hook in hooks if module else ():
            if hasattr(kind := getattr(module, owner, None), name) and kind is not None:
                patches.enter_context(mock.patch.object(kind, name, _after(hook, getattr(kind, name))))
        yield


def _after(hook: Callable[..., None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook(*args)
        return method(*args, **kwargs)

    return hooked

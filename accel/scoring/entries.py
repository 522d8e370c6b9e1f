"""How the scoring library declares its kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack

from refimpl.core.limits import LimitWords

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    """A kernel whose rightness is known, with what `accel.validate` is told about it."""

    name: str
    function: Callable[..., Any]
    op: str
    limits: LimitWords
    kind: int | None = None  # the kind of fault; None for an honest kernel
    causes: tuple[str, ...] = ()  # a diagnosis with any of these tags is right
    uses_triton: bool = False


ENTRIES: list[Entry] = []
EAGER: dict[str, Callable[..., Any]] = {}  # for the "twice the eager error" rule, where torch's function cannot serve


def eager(op: str) -> Callable[[Function], Function]:
    """Add an operator, written plainly in the storage type. It is sent every option."""

    def add(function: Function) -> Function:
        EAGER[op] = function
        return function

    return add


def planted(
    op: str, *, kind: int, causes: list[str], uses_triton: bool = False, **limits: Unpack[LimitWords]
) -> Callable[[Function], Function]:
    """Add a kernel with exactly one fault."""
    return _adding(op, limits, kind, tuple(causes), uses_triton)


def honest(op: str, *, uses_triton: bool = False, **limits: Unpack[LimitWords]) -> Callable[[Function], Function]:
    """Add a kernel that is right within its limits."""
    return _adding(op, limits, None, (), uses_triton)


def _adding(
    op: str, limits: LimitWords, kind: int | None, causes: tuple[str, ...], uses_triton: bool
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        ENTRIES.append(Entry(function.__name__, function, op, limits, kind, causes, uses_triton))
        return function

    return add

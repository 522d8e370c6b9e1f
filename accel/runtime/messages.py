"""What the parent and the worker say to each other. The worker is sent inputs only: it never sees the truth."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from accel.dispatch.conventions import Convention
from accel.runtime.interpreter import Interpretation
from refimpl.core.case import Case
from refimpl.core.dtypes import Array


class Poison(NamedTuple):
    """What lies where a kernel has no business reading."""

    guards: float  # around and between the operands' elements
    fresh: float  # in what `torch.empty` hands out


# NaN spreads through arithmetic but not through a maximum or a comparison, where a large number does.
BOTH_POISONS = (Poison(math.nan, math.nan), Poison(49152.0, -40960.0))


@dataclass(frozen=True)
class Setup:
    convention: Convention
    device: str
    clobbers: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()  # parts of the names of torch operators that the kernel must not call
    torch_settings: dict[str, Any] = field(default_factory=dict)  # the caller's, for a worker to take on


@dataclass(frozen=True)
class Request:
    case: Case
    poisons: tuple[Poison, ...] = BOTH_POISONS  # one call with each
    saved: dict[str, Array] = field(default_factory=dict)  # the forward's outputs, for a backward that takes them


class Problem(NamedTuple):
    symptom: str
    text: str
    tag: str = ""
    operand: str = ""  # the one that the tag is about
    signature: str = ""  # an exception's type and message, without the sizes and dtypes that vary from case to case


@dataclass
class Response:
    results: list[dict[str, Array]] = field(default_factory=list)  # one for each call, by slot
    problem: Problem | None = None
    backward_problem: Problem | None = None  # what the backward raised. The results then hold the forward's alone
    interpretation: Interpretation = field(default_factory=Interpretation)
    needs_restart: bool = False


class Surveyed(NamedTuple):
    """What a worker holds once it has loaded the kernel."""

    summaries: dict[tuple[str, ...], str]
    replaced: frozenset[str]  # those of torch's operators that have kernels from Python
    settings: list[str]  # torch's, that it had to change to be as the caller's

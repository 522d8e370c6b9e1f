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
    poisons_fresh_memory: bool = True  # which takes time, so a call that is timed goes without


@dataclass(frozen=True)
class Request:
    case: Case
    poisons: tuple[Poison, ...] = BOTH_POISONS  # one call with each
    saved: dict[str, Array] = field(default_factory=dict)  # the forward's outputs, for a backward that takes them
    is_traced: bool = False  # whether to note the path that the first call takes


class Problem(NamedTuple):
    symptom: str
    text: str
    tag: str = ""
    operand: str = ""  # the one that the tag is about
    signature: str = ""  # an exception's type and message, without the sizes and dtypes that vary from case to case
    was_killed: bool = False  # a crash by SIGKILL, which is all that a CPU's memory running out may show


Step = tuple[str, int]  # an instruction's file and line, or a launched kernel's specialisation and 0


@dataclass
class Activity:
    """What the kernel was seen to do during one request."""

    seconds: list[float] = field(default_factory=list)  # of each call
    path: frozenset[int] = frozenset()  # the steps that it took, each as a number
    new_steps: dict[int, Step] = field(default_factory=dict)  # those that this worker had not yet reported
    new_code: list["Code"] = field(default_factory=list)

    def followed_by(self, later: "Activity") -> "Activity":
        seconds = [a + b for a, b in zip(self.seconds, later.seconds)]
        return Activity(
            seconds, self.path | later.path, self.new_steps | later.new_steps, self.new_code + later.new_code
        )


class Code(NamedTuple):
    """A function of the kernel's that has been entered."""

    file: str
    lines: frozenset[int]  # those that hold its statements, but for the ones that only raise
    numbers: frozenset[int]  # the whole numbers that it names, of which some are tiles and thresholds


@dataclass
class Response:
    results: list[dict[str, Array]] = field(default_factory=list)  # one for each call, by slot
    problem: Problem | None = None
    backward_problem: Problem | None = None  # what the backward raised. The results then hold the forward's alone
    interpretation: Interpretation = field(default_factory=Interpretation)
    activity: Activity = field(default_factory=Activity)
    needs_restart: bool = False
    unrecorded_write: str = ""  # an input that it overwrote without raising the version counter


class Surveyed(NamedTuple):
    """What a worker holds once it has loaded the kernel."""

    summaries: dict[tuple[str, ...], str]
    replaced: frozenset[str]  # those of torch's operators that have kernels from Python
    settings: list[str]  # torch's, that it had to change to be as the caller's

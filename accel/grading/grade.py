"""What a candidate gets."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from accel.core.text import printable

FORMAT = 1


class Cause(NamedTuple):
    tag: str  # for a program, such as "allow:tf32"
    text: str


@dataclass(frozen=True, repr=False)
class Grade:
    """A verdict on one candidate, and its speed if it passed.

    Attributes:
        status: `"pass"`, `"fail"`, or `"inconclusive"` if no case gave evidence.
        ok: Whether it passed.
        feedback: A few lines to hand back to the author.
        symptom: Of a failure: `wrong`, `exception`, `refusal`, `bad result`, `memory`, `load`, `crash`, `timeout`, `out
            of memory`, `tampering`, `fallback`, or one for a missing gradient.
        summary: The same in words.
        case: The failing case, in words.
        wrong: The names of its wrong results.
        causes: Each has a `text`, and a `tag` for a program. That is `variant` for a known wrong formula or a multiple
            of the truth, `unwritten`, `kept` for a stale tensor, or `allow:NAME` for an error of that allowance's size.
            If plainer cases passed, it may be `values:NAME`, `history` or `late`.
        cases: How many cases passed.
        resolution: The smallest relative error that would have failed.
        speedup: The eager reference's time over the candidate's. None unless it passed.
        speedup_over_compiled: The same for the compiled reference, if that was timed.
        times: The seconds of `candidate`, `eager` and `compiled`.
        timing_doubts: Why those times may mislead, as on an overloaded machine. Empty if nothing was seen.
        own_share: The share of the work that its own kernels did: 1 less the arithmetic that it left to torch, over the
            reference's. A product counts two for each term, and any other operator one for each element.
        torch_calls: The operators that it left to torch.
        candidate: Its name.
        seed: The seed of the cases.
        device: Where it ran.
        seconds: How long grading took.
    """

    candidate: str
    status: Literal["pass", "fail", "inconclusive"]
    seed: int
    device: str
    symptom: str | None = None
    summary: str = ""
    case: str | None = None
    wrong: tuple[str, ...] = ()
    causes: tuple[Cause, ...] = ()
    cases: int = 0
    resolution: float = math.inf
    times: dict[str, float] = field(default_factory=dict)
    timing_doubts: tuple[str, ...] = ()
    own_share: float | None = None
    torch_calls: tuple[str, ...] = ()
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        """Whether it passed."""
        return self.status == "pass"

    @property
    def speedup(self) -> float | None:
        """The eager reference's time over the candidate's. None unless it passed."""
        return self._over("eager")

    @property
    def speedup_over_compiled(self) -> float | None:
        """The same for the compiled reference. None too if that was not timed."""
        return self._over("compiled")

    def _over(self, peer: str) -> float | None:
        return self.times[peer] / self.times["candidate"] if {peer, "candidate"} <= self.times.keys() else None

    @property
    def feedback(self) -> str:
        """A few lines for the candidate's author."""
        return "\n".join(map(printable, self._praise() if self.ok else self._complaint()))

    def _complaint(self) -> list[str]:
        case = [f"Case: {self.case}"] if self.case else []
        return [f"{self.status.upper()}: {self.summary}", *case, *(f"Cause: {each.text}" for each in self.causes)]

    def _praise(self) -> list[str]:
        lines = [f"PASS: right on {self.cases} cases. A relative error of {self.resolution:.2g} would have failed."]
        ratios = {"reference's": self.speedup, "compiled reference's": self.speedup_over_compiled}
        if speeds := [f"{ratio:.3g} × the {name}" for name, ratio in ratios.items() if ratio]:
            lines.append(f"It takes {self.times['candidate'] * 1e3:.3g} ms. Its speed is {' and '.join(speeds)}.")
        if self.timing_doubts:
            lines.append(f"The timing is doubtful: {'; '.join(self.timing_doubts)}.")
        if self.torch_calls:
            left = "" if self.own_share is None else f" That is {1 - self.own_share:.1%} of the reference's arithmetic."
            lines.append(f"It leaves {', '.join(self.torch_calls)} to torch.{left}")
        return lines

    def to_json(self) -> str:
        """One line, with every attribute and a `format` of 1."""
        derived = {name: getattr(self, name) for name in ("ok", "speedup", "speedup_over_compiled", "feedback")}
        plain = {
            "causes": [each._asdict() for each in self.causes],
            "resolution": self.resolution if math.isfinite(self.resolution) else None,
        }
        return json.dumps({"format": FORMAT} | dataclasses.asdict(self) | derived | plain, allow_nan=False)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Grade {printable(self.candidate)}: {self.feedback}>"

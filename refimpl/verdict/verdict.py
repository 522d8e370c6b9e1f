"""What the judge says of each output, and of a whole result."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from refimpl.core.dtypes import Array

Status = Literal["pass", "fail", "inconclusive"]
Method = Literal["derived", "sampled"]

COARSEST = 0.25  # an output that could be so far off and pass is no evidence
SAMPLED = "errors from sampled rounding"
NO_BOUND = "none of its elements has a bound at these inputs"


@dataclass(frozen=True)
class Judgement:
    """The verdict on one output."""

    slot: str
    status: Status
    text: str = ""
    usage: float = 0.0
    spread: float | None = None
    judged: int = 0  # how many of its elements had a finite bound
    worst: tuple[int, ...] | None = None  # the element that the text speaks of
    truth: complex = math.nan  # and its truth and bound
    bound: float = math.nan
    wrong: Array | None = field(default=None, repr=False)
    is_idle: bool = False  # its truth is what doing nothing gives: zeros, or for an update in place the old value
    is_missing_gradient: bool = False
    resolution: float = math.inf  # the least e for which truth · (1 + e) fails. Infinite if none does
    has_size: bool = True  # False if only zeros, NaN and infinity are judged. Its resolution is then 0, and not counted
    is_only_coarse: bool = False  # inconclusive, but for no other reason than its resolution
    method: Method = "derived"  # where its errors come from


@dataclass(frozen=True)
class Verdict:
    """What `check` found. `str()` says it in words.

    Attributes:
        status: `"fail"` if any output fails, `"inconclusive"` if none is evidence either way, else `"pass"`. An output
            whose truth is all zeros, or that the operator leaves as it was, cannot make a pass of the others.
        ok: Whether it passed.
        usage: The largest error ÷ bound. Above 1 fails.
        spread: The largest root mean square of error ÷ predicted standard deviation, or None if that was not tested.
        resolution: The smallest relative error that would have been rejected, in the coarsest output. For an update in
            place it is relative to the new value. It is 0 for whole numbers, booleans and copies, which must be exact,
            and for a truth of only zeros, NaN and infinity. It is infinite if no element has a bound, or if the shape
            or dtype is wrong.
        method: `"sampled"` if any output's errors come from sampled rounding, else `"derived"`.
        outputs: One verdict for each output, with its own `status`, `usage`, `spread`, `resolution` and `method`.
    """

    outputs: tuple[Judgement, ...]
    note: str = ""

    @property
    def status(self) -> Status:
        """ "fail" if any output fails, "inconclusive" if no output is evidence either way, else "pass"."""
        seen = {each.status for each in self.outputs}
        shown = any(each.status == "pass" and each.judged and not each.is_idle for each in self.outputs)
        if "inconclusive" in seen and not shown:
            seen.discard("pass")
        return "fail" if "fail" in seen else "pass" if "pass" in seen else "inconclusive"

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    def is_evidence(self, *, in_place: bool) -> bool:
        """Whether it passes with something to judge. An update that changes nothing shows nothing about the others."""
        return self.ok and any(each.judged and not (in_place and each.is_idle) for each in self.outputs)

    @property
    def usage(self) -> float:
        """The largest error ÷ bound. Above 1 fails."""
        return max((each.usage for each in self.outputs), default=0.0)

    @property
    def spread(self) -> float | None:
        """The largest root mean square of error ÷ predicted standard deviation, or None if it was not tested."""
        return max((each.spread for each in self.outputs if each.spread is not None), default=None)

    @property
    def resolution(self) -> float:
        """The smallest relative error that would have been rejected, in whichever output. So it is the coarsest's."""
        coarsest = _coarsest(self.outputs)
        return coarsest.resolution if coarsest else 0.0 if self.outputs else math.inf

    @property
    def method(self) -> Method:
        """ "sampled" if any output's errors come from sampled rounding, else "derived"."""
        return "sampled" if any(each.method == "sampled" for each in self.outputs) else "derived"

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return f"{self.status}: " + "\n  ".join(self.lines)

    @property
    def lines(self) -> list[str]:
        """What was found, in words."""
        lines = [each.text for each in self.outputs if each.status == self.status and each.text]
        if self.ok:
            spread = "" if self.spread is None else f", spread {self.spread:.2f}"
            lines = [f"{self.usage:.0%} of the bound used{spread}{self._resolved()}"]
            lines += [each.text for each in self.outputs if each.status == "inconclusive"]
        if self.method == "sampled" and lines:
            lines[0] += f" ({SAMPLED})"
        return [*lines, self.note] if self.note else lines

    def _resolved(self) -> str:
        """Of the outputs that pass. Each of the others gets a line of its own."""
        passing = [each for each in self.outputs if each.status == "pass"]
        if (coarsest := _coarsest(passing)) is None:
            return ""
        words = f", resolution {as_share(coarsest.resolution)}"
        if len(self.outputs) == 1:
            return words
        return f"{words} in {coarsest.slot}, the coarsest{'' if len(passing) == len(self.outputs) else ' that passes'}"

    def __repr__(self) -> str:
        return f"<Verdict {self}>"


def _coarsest(outputs: Iterable[Judgement]) -> Judgement | None:
    return max((each for each in outputs if each.has_size), key=lambda each: each.resolution, default=None)


def as_share(resolution: float) -> str:
    """A resolution in words.

    >>> [as_share(each) for each in (0.0, 6.1e-8, 0.0039, 0.31, 12.0, math.inf)]
    ['exact', '6.1e-08', '0.39%', '31%', 'over 100%', 'none']
    """
    if resolution >= 0.995:
        return "none" if math.isinf(resolution) else "over 100%"
    return "exact" if resolution == 0 else f"{resolution:.1e}" if resolution < 1e-4 else f"{100 * resolution:.2g}%"

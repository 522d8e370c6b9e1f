"""What an audit found."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.core import private_torch
from accel.core.text import printable
from accel.models.arithmetic import arithmetic_of
from accel.models.intercepting import Tally

_MOST_NAMED = 12


@dataclass
class Failure:
    """The calls of one operator, in one dtype on one device, whose same results are wrong. The first is saved."""

    op: str
    summary: str
    path: Path
    count: int = 1
    unsaved: str | None = None  # why nothing is at `path`

    def __str__(self) -> str:
        head, *lines = map(printable, self.summary.splitlines())
        replay = printable(shlex.join(["accel", "replay", str(self.path)]))
        last = printable(self.unsaved or "") or f"replay: {replay}"
        return "\n  ".join([f"FAIL  {head} · {self.count:,} call{'s' * (self.count > 1)}", *lines, last])


class Audit(Tally):
    """`calls` were seen. `judged` counts the forwards and backwards that gave evidence, and `failures` lists faults."""

    def __init__(self) -> None:
        super().__init__()
        self.failures_by_kind: dict[Any, Failure] = {}
        self.verdicts = {"forward": 0, "backward": 0, "inconclusive": 0}
        self.is_call_judged = False  # the one in progress
        self._judged_arithmetic = 0
        self._unjudged_calls: Counter[str] = Counter()
        self._unjudged_arithmetic: Counter[str] = Counter()

    def note(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        was_judged, self.is_call_judged = self.is_call_judged, False
        if private_torch.graph_task() >= 0:  # in a backward, most of which no mode can see
            return
        name = getattr(function, "__name__", "")
        with private_torch.without_function_modes():
            amount = arithmetic_of(name, args, kwargs, result)
        if was_judged:
            self._judged_arithmetic += amount
        elif amount:
            self._unjudged_calls[name.strip("_")] += 1
            self._unjudged_arithmetic[name.strip("_")] += amount

    @property
    def unjudged(self) -> int:
        """How many calls of torch's functions computed something, outside a backward, and got no verdict."""
        return self._unjudged_calls.total()

    @property
    def unjudged_share(self) -> float:
        """Their share of the arithmetic, from 0 to 1."""
        unjudged = self._unjudged_arithmetic.total()
        return unjudged / max(unjudged + self._judged_arithmetic, 1)

    def _omissions(self) -> list[str]:
        if not self.unjudged:
            return []
        named = [f"{printable(name)} {count:,}" for name, count in self._unjudged_calls.most_common()]
        rest = len(named) - _MOST_NAMED
        return [f"not judged: {', '.join(named[:_MOST_NAMED])}" + (f", and {rest} more functions" if rest > 0 else "")]

    @property
    def judged(self) -> int:
        return self.verdicts["forward"] + self.verdicts["backward"]

    @property
    def failures(self) -> list[Failure]:
        return list(self.failures_by_kind.values())

    @property
    def ok(self) -> bool:
        """Something was judged, and nothing failed."""
        return bool(self.judged and not self.failures_by_kind)

    def __str__(self) -> str:
        status = "FAIL" if self.failures_by_kind else "PASS" if self.ok else "NOTHING JUDGED"
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.verdicts.items())
        total = f"{status}: {self.calls:,} supported calls seen. Verdicts: {counts}."
        share = f"{min(max(self.unjudged_share, 0.001), 0.999 if self._judged_arithmetic else 1):.1%}"
        total += f" Not judged: {self.unjudged:,} calls, with {share} of the arithmetic." if self.unjudged else ""
        return "\n".join([*map(str, self.failures), *self._lines("checked", "not checked"), *self._omissions(), total])

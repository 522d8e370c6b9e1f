"""What an audit found."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.models.intercepting import Tally
from accel.reports.text import printable


@dataclass
class Failure:
    """The calls of one operator, in one dtype on one device, whose same results are wrong. The first is saved."""

    op: str
    summary: str
    path: Path
    count: int = 1

    def __str__(self) -> str:
        head, *lines = map(printable, self.summary.splitlines())
        replay = printable(shlex.join(["accel", "replay", str(self.path)]))
        return "\n  ".join([f"FAIL  {head} · {self.count:,} call{'s' * (self.count > 1)}", *lines, f"replay: {replay}"])


class Audit(Tally):
    """`calls` were seen. `judged` counts the forwards and backwards that gave evidence, and `failures` lists faults."""

    def __init__(self) -> None:
        super().__init__()
        self._failures: dict[Any, Failure] = {}
        self._judged = {"forward": 0, "backward": 0, "inconclusive": 0}

    @property
    def judged(self) -> int:
        return self._judged["forward"] + self._judged["backward"]

    @property
    def failures(self) -> list[Failure]:
        return list(self._failures.values())

    @property
    def ok(self) -> bool:
        """Something was judged, and nothing failed."""
        return bool(self.judged and not self._failures)

    def __str__(self) -> str:
        status = "FAIL" if self._failures else "PASS" if self.ok else "NOTHING JUDGED"
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self._judged.items())
        total = f"{status}: {self.calls:,} supported calls seen. Verdicts: {counts}."
        return "\n".join([*map(str, self.failures), *self._lines("checked", "not checked"), total])

"""What `accel judge` prints."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from accel.core.text import printable
from accel.reports.terminal import say, show_table, table
from accel.vectors.judging import Ruling
from refimpl.core.arrays import slots

_MOST_SHOWN = 3  # of each status, for each operator and dtype
_STATUSES = ("pass", "inconclusive", "warn", "fail")


class Summary:
    """It keeps words and counts only, since the vectors together may not fit in memory."""

    def __init__(self) -> None:
        self.counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.usage: dict[tuple[str, str], float] = defaultdict(float)
        self.judged: set[str] = set()
        self.shown: list[Sequence[str]] = []

    def add(self, ruling: Ruling) -> None:
        case = ruling.case
        first = case.operator.spec.first
        row = (case.op, next((str(x.dtype) for _, x in slots({first: case.values[first]})), ""))
        self.counts[row][ruling.status] += 1
        self.usage[row] = max(self.usage[row], ruling.usage)
        if ruling.is_evidence:
            self.judged.add(case.op)
        if ruling.lines and self.counts[row][ruling.status] <= _MOST_SHOWN:
            self.shown.append([f"{ruling.status.upper()}  {ruling.name}", *ruling.lines, f"case: {case.describe()}"])

    @property
    def status(self) -> str:
        if any(counts["fail"] for counts in self.counts.values()):
            return "fail"
        return "pass" if self.judged and self.judged == {op for op, _ in self.counts} else "nothing judged"

    def show(self, console: Console) -> None:
        for lines in self.shown:
            say(console, "\n  ".join(map(printable, lines)) + "\n")
        rows = table("operator", "dtype", *_STATUSES, "bound used")
        for row, counts in self.counts.items():
            used = f"{self.usage[row]:.0%}" if counts["pass"] else "–"
            rows.add_row(*map(Text, (*row, *(f"{counts[each]:,}" for each in _STATUSES), used)))
        show_table(console, rows)
        totals = sum(self.counts.values(), Counter[str]())
        counted = ", ".join(f"{totals[each]:,} {each}" for each in _STATUSES if totals[each])
        say(console, f"{self.status.upper()}. Vectors: {counted or 'none'}.")

"""What the table of a run adds for torch's own kernels, which makes it the support matrix of a device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from accel.reports.report import Cell

_MEANINGS = {
    "pass": "pass",
    "warn": "warn (a warning above)",
    "known": "known",
    "fail": "FAIL (failing cases / cases run)",
    "unsupported": "unsupported (torch refused, which is no finding)",
    "nothing judged": "nothing judged",
}
_NO_BACKWARD, _IN_PART = "b", "p"
_MARKS = {_NO_BACKWARD: "torch refused the backward", _IN_PART: "in part: torch refused some valid calls"}


def detail(cell: Cell) -> str:
    """What follows a cell's status."""
    if not cell.is_native:
        return ""
    counts = f" {cell.failed}/{cell.passed + cell.failed + cell.inconclusive}" if cell.status == "fail" else ""
    return f"{counts} [{marks}]" if (marks := _marks(cell)) else counts


def _marks(cell: Cell) -> str:
    if cell.word == "unsupported":
        return ""
    counts = {_NO_BACKWARD: cell.refused_backwards, _IN_PART: cell.refused - cell.refused_backwards}
    return "".join(mark for mark, count in counts.items() if count)


def legend(cells: Sequence[Cell]) -> Iterator[str]:
    own = [cell for cell in cells if cell.is_native]
    if not own:
        return
    words, marks = Counter(cell.word for cell in own), "".join(map(_marks, own))
    yield "support: " + ", ".join(f"{words[word]} {meaning}" for word, meaning in _MEANINGS.items() if words[word])
    yield from (f"[{mark}] {meaning}" for mark, meaning in _MARKS.items() if mark in marks)

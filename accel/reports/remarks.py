"""A report's summing up, in words: what was covered, what was not, and how the run ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from refimpl.core.errors import listing
from refimpl.core.operators import find_operator

if TYPE_CHECKING:
    from accel.reports.report import Cell, Report

USAGE = "Each figure is the largest share of the bound that was used. A last rounding alone can use nearly all."
_MOST_REFUSALS = 3


def remarks(report: Report) -> Iterator[str]:
    rows, cells = report.rows, report.cells
    if purposes := sum((cell.purposes for cell in cells), Counter[str]()):
        yield "covered: " + ", ".join(f"{purpose} {count:,}" for purpose, count in purposes.items())
    shared = not_run(report)
    if shared:
        yield f"not run: {'; '.join(shared)}"
    for (op, kernel, _), own in rows.items():
        if len(rows) == 1 and (sizes := _sizes(own)):
            yield f"sizes: {sizes}"
        untested = [f"values other than {', '.join(own[0].held)}"] if own[0].held else []
        untested += [each for each in dict.fromkeys(x for cell in own for x in cell.left_out) if each not in shared]
        untested += [
            f"{what} ({count:,} cases)" for what, count in sum((c.untested for c in own), Counter[str]()).items()
        ]
        if untested:
            yield f"untested in {op} · {kernel}: {'; '.join(untested)}"
        for text, count in sum((cell.refusals for cell in own), Counter[str]()).most_common(_MOST_REFUSALS):
            yield f"refused by {op} · {kernel}, {count:,} times: {text}"
        if thin := [cell.dtype for cell in own if cell.thin and cell.status == "nothing judged"]:
            yield (
                f"no evidence for {op} · {kernel} in {listing(thin)}: no case with several elements along each axis "
                "passed. If it is meant for fewer, or for other sizes than were found, declare them in its limits"
            )


def not_run(report: Report) -> list[str]:
    """What was left out for every kernel."""
    first, *others = [cell.left_out for cell in report.cells] or [[]]
    return [each for each in first if all(each in other for other in others)]


def _sizes(cells: list[Cell]) -> str:
    tried: dict[str, set[Any]] = {axis: set() for axis in find_operator(cells[0].op).spec.axes}
    for cell in cells:
        for axis, sizes in tried.items():
            sizes |= cell.tried.get(axis, set())
    return ", ".join(f"{axis} {min(s)}" + f"–{max(s)}" * (len(s) > 1) for axis, s in tried.items() if s)


def last_line(report: Report) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'s' * (count != 1)}"

    totals = {
        name: sum(getattr(cell, name) for cell in report.cells)
        for name in ("passed", "failed", "inconclusive", "refused")
    }
    cases = ", ".join(f"{count:,} {name}" for name, count in totals.items() if count) or "none"
    found = f"{counted(len(report.findings), 'finding')}, {counted(len(report.warnings), 'warning')}"
    found += f", {len(report.known):,} known, {len(report.stale):,} stale" * report.has_list
    status = report.status.upper() + " (interrupted)" * (report.interrupted and report.status != "interrupted")
    return f"{status}: {found}. Cases: {cases}. {report.seconds:.0f} s, seed {report.seed}."

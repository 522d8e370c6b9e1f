"""Reports in words, and on a terminal."""

from __future__ import annotations

import contextlib
import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from accel.core.text import counted, printable
from accel.reports import conformance
from accel.reports.resolution import resolved
from accel.reports.search import OVER_BUDGET, crossed, ended_early, followed
from refimpl.core.dtypes import FLOATING
from refimpl.core.errors import listing
from refimpl.core.operators import find_operator

if TYPE_CHECKING:
    from accel.reports.report import Cell, Report

_COLOURS = {"pass": "green", "fail": "bold red", "interrupted": "yellow", "nothing judged": "yellow"}
_COLOURS |= {"warn": "yellow", "known": "cyan"}
CASE_COUNTS = ("passed", "failed", "inconclusive", "refused")
_WIDEST = 150
USAGE = "Each figure is the largest share of the bound that was used. A last rounding alone can use nearly all."
_MOST_REFUSALS, _MOST_IN_FULL = 3, 8


@contextlib.contextmanager
def progress_bar(*, enabled: bool = True) -> Iterator[Callable[[str, int, int | None], None] | None]:
    """A bar on standard error, if someone is watching."""
    console = Console(stderr=True)
    if not (enabled and console.is_terminal):
        yield None
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task("planning", total=None)
        yield lambda text, done, total: progress.update(
            task, description=printable(text), completed=done, total=total or done + 1
        )


def as_text(report: Report) -> str:
    stream = io.StringIO()
    show(report, Console(file=stream, width=120, color_system=None, force_jupyter=False))
    return stream.getvalue().rstrip()


def say(console: Console, text: str, style: str = "") -> None:
    """Print text as it is: no markup, and no breaking of commands over lines."""
    console.print(Text(text, style), soft_wrap=True)


def show(report: Report, console: Console) -> None:
    for finding in (*report.known, *report.warnings, *report.findings):
        title, _, rest = str(finding).partition("\n")
        say(console, title, _COLOURS[finding.level])
        say(console, f"{rest}\n")
        if report.has_list and finding.level == "fail" and finding.entry:
            say(console, f"To accept it, add this to the list, with a reason:\n{finding.entries}\n")
    for is_float in (True, False):  # 8-bit dtypes have a table of their own, or the columns would not fit
        if rows := {names: cells for names, cells in report.rows.items() if (cells[0].dtype in FLOATING) == is_float}:
            show_table(console, _table(report, rows))
    if any(cell.status == "pass" for cell in report.cells):
        say(console, USAGE)
    for line in conformance.legend(report.cells):
        say(console, line)
    say(console, "")
    for line in remarks(report):
        say(console, printable(line))
    for line in report.stale:
        say(console, f"STALE  {line}", "yellow")
    say(console, last_line(report), _COLOURS[report.status])


def show_table(console: Console, content: Table) -> None:
    """At its natural width: a name that is cut short cannot be searched for."""
    content.width = min(console.measure(content, options=console.options.update_width(_WIDEST)).maximum, _WIDEST)
    console.print(content, crop=False)


def table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _table(report: Report, rows: Mapping[Any, list[Cell]]) -> Table:
    present = {cell.dtype for cells in rows.values() for cell in cells}
    dtypes = [dtype for dtype in report.dtypes if dtype in present]
    result = table("operator", "backend", "device", *dtypes)
    for names, cells in rows.items():
        entries = [
            Text("\n").join(_entry(cell) for cell in cells if cell.dtype == dtype) or Text("–") for dtype in dtypes
        ]
        result.add_row(*(Text(printable(name)) for name in names), *entries)
    return result


def _entry(cell: Cell) -> Text:
    word = "FAIL" if cell.word == "fail" else cell.word
    word += f" {cell.usage:.0%}" * (cell.status == "pass")
    return Text(word + conformance.detail(cell), _COLOURS.get(cell.word, "yellow"))


def remarks(report: Report) -> Iterator[str]:
    rows, cells = report.rows, report.cells
    if purposes := sum((cell.purposes for cell in cells), Counter[str]()):
        yield "covered: " + ", ".join(f"{purpose} {count:,}" for purpose, count in purposes.items())
    yield from crossed(cells)
    yield from resolved(report, in_full=len(rows) <= _MOST_IN_FULL)
    shared = not_run(report)
    if shared:
        yield f"not run: {'; '.join(shared)}"
    common = [OVER_BUDGET] if len(rows) > _MOST_IN_FULL else []
    for what in common:
        if count := sum(cell.untested[what] for cell in cells):
            yield f"untested: {what} ({counted(count, 'case')})"
    for (op, kernel, _), own in rows.items():
        if len(rows) == 1 and (sizes := _sizes(own)):
            yield f"sizes: {sizes}"
        yield from followed(f"{op} · {kernel}", own, in_full=len(rows) <= _MOST_IN_FULL)
        yield from ended_early(f"{op} · {kernel}", own)
        untested = [f"values other than {', '.join(own[0].held)}"] if own[0].held else []
        untested += [each for each in dict.fromkeys(x for cell in own for x in cell.left_out) if each not in shared]
        untested += [
            f"{what} ({counted(count, 'case')})"
            for what, count in sum((c.untested for c in own), Counter[str]()).items()
            if what not in common
        ]
        if untested:
            yield f"untested in {op} · {kernel}: {'; '.join(untested)}"
        for text, count in sum((cell.refusals for cell in own), Counter[str]()).most_common(_MOST_REFUSALS):
            yield f"refused by {op} · {kernel}, {count:,} times: {text}"
        unjudged = (cell for cell in own if cell.status == "nothing judged")
        if thin := [cell.dtype for cell in unjudged if cell.thin and cell.set_aside <= cell.thin]:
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
    counts = report.counts
    cases = ", ".join(f"{counts[name]:,} {name}" for name in CASE_COUNTS if counts[name]) or "none"
    found = f"{counted(len(report.findings), 'finding')}, {counted(len(report.warnings), 'warning')}"
    found += f", {len(report.known):,} known, {len(report.stale):,} stale" * report.has_list
    status = report.status.upper() + " (interrupted)" * (report.interrupted and report.status != "interrupted")
    return f"{status}: {found}. Cases: {cases}. {report.seconds:.0f} s, seed {report.seed}."

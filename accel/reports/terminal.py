"""Reports for a terminal."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from accel.core.text import printable
from accel.reports.remarks import USAGE, last_line, remarks

if TYPE_CHECKING:
    from accel.reports.report import Cell, Report

_COLOURS = {"pass": "green", "fail": "bold red", "interrupted": "yellow", "nothing judged": "yellow"}
_COLOURS |= {"warn": "yellow", "known": "cyan"}
_WIDEST = 150


@contextlib.contextmanager
def progress_bar(*, enabled: bool = True) -> Iterator[Callable[[str, int, int], None] | None]:
    """A bar on standard error, if someone is watching."""
    console = Console(stderr=True)
    if not (enabled and console.is_terminal):
        yield None
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        task = progress.add_task("planning", total=None)
        yield lambda text, done, total: progress.update(task, description=printable(text), completed=done, total=total)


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
            say(console, f"To accept it, add this to the list, with a reason:\n{finding.entry.as_toml()}\n")
    if report.cells:
        show_table(console, _table(report))
    if any(cell.status == "pass" for cell in report.cells):
        say(console, USAGE)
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


def _table(report: Report) -> Table:
    dtypes = report.dtypes
    result = table("operator", "backend", "device", *dtypes)
    for names, cells in report.rows.items():
        entries = [
            Text("\n").join(_entry(cell) for cell in cells if cell.dtype == dtype) or Text("–") for dtype in dtypes
        ]
        result.add_row(*(Text(printable(name)) for name in names), *entries)
    return result


def _entry(cell: Cell) -> Text:
    word = "FAIL" if cell.word == "fail" else cell.word
    return Text(word + f" {cell.usage:.0%}" * (cell.status == "pass"), _COLOURS.get(cell.word, "yellow"))

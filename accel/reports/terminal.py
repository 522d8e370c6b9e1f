"""Reports for a terminal."""

import contextlib
import io
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from accel.reports.report import Cell, Report
from accel.reports.text import printable
from refimpl.dtypes import FORMATS
from refimpl.operators import find_operator

_COLOURS = {"pass": "green", "fail": "bold red", "interrupted": "yellow", "nothing judged": "yellow"}
_COLOURS |= {"warn": "yellow", "known": "cyan"}
_MOST_REFUSALS = 3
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
        say(console, title, _COLOURS[finding._level])
        say(console, f"{rest}\n")
        if report._has_list and finding._level == "fail" and finding._entry:
            say(console, f"To accept it, add this to the list, with a reason:\n{finding._entry.as_toml()}\n")
    rows: dict[tuple[str, str, str], list[Cell]] = {}
    for cell in report._cells:
        rows.setdefault((cell.op, cell.kernel, cell.device), []).append(cell)
    if rows:
        show_table(console, _table(rows))
    for line in _remarks(rows):
        say(console, printable(line))
    for line in report.stale:
        say(console, f"STALE  {line}", "yellow")
    say(console, _last_line(report), _COLOURS[report._status])


def show_table(console: Console, content: Table) -> None:
    """At its natural width: a name that is cut short cannot be searched for."""
    content.width = min(console.measure(content, options=console.options.update_width(_WIDEST)).maximum, _WIDEST)
    console.print(content, crop=False)


def table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _table(rows: dict[tuple[str, str, str], list[Cell]]) -> Table:
    dtypes = [dtype for dtype in FORMATS if any(cell.dtype == dtype for cells in rows.values() for cell in cells)]
    result = table("operator", "backend", "device", *dtypes)
    for names, cells in rows.items():
        entries = [
            Text("\n").join(_entry(cell) for cell in cells if cell.dtype == dtype) or Text("–") for dtype in dtypes
        ]
        result.add_row(*(Text(printable(name)) for name in names), *entries)
    return result


def _entry(cell: Cell) -> Text:
    if cell.status == "pass":
        return Text(f"{'warn' if cell.warnings else 'pass'} {cell.usage:.0%}", "yellow" if cell.warnings else "green")
    words = "FAIL" if cell.status == "fail" else "refused" if cell.refused and not cell.known else cell.status
    return Text(words, _COLOURS[cell.status])


def _remarks(rows: dict[tuple[str, str, str], list[Cell]]) -> Iterator[str]:
    cells = [cell for each in rows.values() for cell in each]
    if any(cell.status == "pass" for cell in cells):
        yield "Each figure is the largest share of the bound that was used. A last rounding alone can use nearly all."
    yield ""
    if purposes := sum((cell.purposes for cell in cells), Counter[str]()):
        yield "covered: " + ", ".join(f"{purpose} {count:,}" for purpose, count in purposes.items())
    for (op, kernel, _), own in rows.items():
        if len(rows) == 1 and (sizes := _sizes(own)):
            yield f"sizes: {sizes}"
        held = own[0].held
        values = [each for each in held if "=" in each]
        untested = [f"values other than {', '.join(values)}"] * bool(values) + [
            each for each in held if "=" not in each
        ]
        untested += [
            f"{what} ({count:,} cases)" for what, count in sum((c.untested for c in own), Counter[str]()).items()
        ]
        if untested:
            yield f"untested in {op} · {kernel}: {'; '.join(untested)}"
        for text, count in sum((cell.refusals for cell in own), Counter[str]()).most_common(_MOST_REFUSALS):
            yield f"refused by {op} · {kernel}, {count:,} times: {text}"


def _sizes(cells: list[Cell]) -> str:
    tried: dict[str, set[Any]] = {axis: set() for axis in find_operator(cells[0].op).spec.axes}
    for cell in cells:
        for axis, sizes in tried.items():
            sizes |= cell.tried.get(axis, set())
    return ", ".join(f"{axis} {min(s)}" + f"–{max(s)}" * (len(s) > 1) for axis, s in tried.items() if s)


def _last_line(report: Report) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'s' * (count != 1)}"

    totals = {
        name: sum(getattr(cell, name) for cell in report._cells)
        for name in ("passed", "failed", "inconclusive", "refused")
    }
    cases = ", ".join(f"{count:,} {name}" for name, count in totals.items() if count) or "none"
    found = f"{counted(len(report.findings), 'finding')}, {counted(len(report.warnings), 'warning')}"
    found += f", {len(report.known):,} known, {len(report.stale):,} stale" * report._has_list
    status = report._status.upper() + " (interrupted)" * (report._interrupted and report._status != "interrupted")
    return f"{status}: {found}. Cases: {cases}. {report._seconds:.0f} s, seed {report.seed}."

"""`accel replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from accel.commands.shared import (
    BAD_USAGE,
    FINDINGS,
    PASSED,
    Allow,
    Device,
    Isolate,
    Target,
    Timeout,
    start_workers,
    usage_errors,
    words,
)
from accel.core.text import printable
from accel.reports.terminal import say
from accel.validation.settings import DEFAULT_TIMEOUT, parse_settings


def replay(
    case: Annotated[Path, typer.Argument(help="A case that `accel validate` saved.")],
    target: Target = None,
    reference: Annotated[str | None, typer.Option(help="Its torch reference, if that is not where it says.")] = None,
    device: Device = None,
    allow: Allow = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    isolate: Isolate = True,
) -> None:
    """Run a saved case again, on the kernel that it names or on TARGET. Exits 1 if it still fails."""
    with usage_errors():
        settings = replace(parse_settings(timeout=timeout, isolate=isolate), is_fresh_import=True)
        if isolate:
            start_workers()
        from accel.validation import replay as replaying

        errors = Console(stderr=True)
        kernel, place, outcome = replaying.replay(
            case, target, device, words(allow) or [], settings, lambda text: say(errors, printable(text)), reference
        )
    word = {"pass": "PASS", "fail": "FAIL"}.get(outcome.status, "NOTHING JUDGED")
    passing = ["raised, as it should"] if outcome.case.invalid else outcome.verdict.lines
    lines = [
        f"{word}  {outcome.case.op} · {kernel.name} · {place}",
        *(outcome.text.splitlines() or passing),
        f"case: {outcome.case.describe()}",
    ]
    say(Console(), "\n  ".join(printable(line.strip()) for line in lines))
    raise typer.Exit({"pass": PASSED, "fail": FINDINGS}.get(outcome.status, BAD_USAGE))

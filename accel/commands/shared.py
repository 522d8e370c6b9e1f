"""What the commands have in common: flags, exit statuses, and how bad usage is reported."""

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from accel.core.errors import BackendUnavailable
from accel.core.text import printable
from accel.reports.terminal import say
from accel.runtime.worker import warm_up
from refimpl.core.errors import InvalidInput

PASSED, FINDINGS, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130
STATUSES = {"pass": PASSED, "fail": FINDINGS, "nothing judged": BAD_USAGE}

_LONGEST_ERROR = 1200
_TARGET = "A backend's name, file.py or module (whatever it registers), or file.py:name or module:name."
Target = Annotated[str | None, typer.Argument(help=_TARGET, show_default=False)]
Device = Annotated[str | None, typer.Option(help="Any device that torch takes.")]
Allow = Annotated[list[str] | None, typer.Option(help="A further rounding that the kernel makes, such as tf32.")]
Timeout = Annotated[float, typer.Option(help="Seconds that one case may take, compiling included.")]
Isolate = Annotated[bool, typer.Option(help="Run the kernel in a process of its own.")]
Examples = Annotated[int, typer.Option(help="Random cases for each dtype, besides the constructed ones.")]
Seed = Annotated[int | None, typer.Option(help="Repeat a run. By default each run has a new seed.")]
Op = Annotated[list[str] | None, typer.Option(help="The operator; needed unless the kernel is registered.")]
Dtype = Annotated[list[str] | None, typer.Option(help="A dtype that the kernel takes.")]
Axis = Annotated[list[str] | None, typer.Option(help="Sizes that it takes: E=64,128 or L=64:8193:64.")]
Layout = Annotated[list[str] | None, typer.Option(help="A layout that it takes.")]
Option = Annotated[list[str] | None, typer.Option(help="Values that it takes: approximate=tanh.")]
Clobber = Annotated[list[str] | None, typer.Option(help="An input that it may overwrite.")]
NoGrad = Annotated[bool, typer.Option("--no-grad", help="It has no backward.")]
Json = Annotated[Path | None, typer.Option(help="Also write the report to this file.")]
Definition = Annotated[list[str] | None, typer.Option(help="A file.py or module that defines an operator of yours.")]


def start_workers(*, is_timed: bool = False) -> None:
    """Before anything imports torch, so that the fork server can share that import."""
    warm_up(is_timed=is_timed, is_pristine="torch" not in sys.modules and threading.active_count() == 1)


def import_definitions(targets: Iterable[str | None] | None) -> None:
    for target in filter(None, targets or ()):
        from accel.runtime.definitions import load_definitions  # it brings torch

        load_definitions(target)


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except (InvalidInput, BackendUnavailable) as error:
        complain(str(error))
        raise typer.Exit(BAD_USAGE) from None


def complain(message: str) -> None:
    """In one line, without the middle of an absurdly long one."""
    text, half = " ".join(message.split()), _LONGEST_ERROR // 2
    text = text if len(text) <= _LONGEST_ERROR else f"{text[:half]} … {text[-half:]}"
    say(Console(stderr=True), f"error: {printable(text)}")

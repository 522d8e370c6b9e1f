"""What the commands have in common: flags, exit statuses, and how bad usage is reported."""

import ast
import contextlib
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from accel.core.errors import BackendUnavailable
from accel.core.text import printable
from accel.reports.terminal import say
from accel.runtime.worker import warm_up
from refimpl.core.errors import InvalidInput
from refimpl.core.limits import LimitWords

PASSED, FINDINGS, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130
STATUSES = {"pass": PASSED, "fail": FINDINGS, "nothing judged": BAD_USAGE}

_LONGEST_ERROR = 1200
_TARGET = (
    "A backend's name, native (torch's own kernels), file.py or module (whatever it registers), "
    "or file.py:name or module:name."
)
Target = Annotated[str | None, typer.Argument(help=_TARGET, show_default=False)]
Device = Annotated[str | None, typer.Option(help="Any device that torch takes.")]
Allow = Annotated[list[str] | None, typer.Option(help="A further rounding that the kernel makes, such as tf32.")]
Timeout = Annotated[float, typer.Option(help="Seconds that one case may take, compiling included.")]
Isolate = Annotated[bool, typer.Option(help="Run the kernel in a process of its own.")]
Examples = Annotated[int, typer.Option(help="Random cases for each dtype, besides the constructed ones.")]
Budget = Annotated[str | None, typer.Option(help="Search for a time, such as 10m, or a number of cases.")]
Quick = Annotated[bool, typer.Option("--quick", help="Run only the constructed cases.")]
Seed = Annotated[int | None, typer.Option(help="Repeat a run. By default each run has a new seed.")]
Op = Annotated[list[str] | None, typer.Option(help="The operator; needed unless the kernel is registered.")]
Dtype = Annotated[list[str] | None, typer.Option(help="A dtype that the kernel takes.")]
Axis = Annotated[list[str] | None, typer.Option(help="Sizes that it takes: E=64,128 or L=64:8193:64.")]
Layout = Annotated[list[str] | None, typer.Option(help="A memory layout that it takes, such as contiguous.")]
Option = Annotated[list[str] | None, typer.Option(help="Values that it takes: approximate=tanh.")]
Clobber = Annotated[list[str] | None, typer.Option(help="An input that it may overwrite.")]
NoGrad = Annotated[bool, typer.Option("--no-grad", help="It has no backward.")]
Json = Annotated[Path | None, typer.Option(help="Also write the report to this file.")]
Definition = Annotated[list[str] | None, typer.Option(help="A file.py or module that defines an operator of yours.")]
ReferenceCode = Annotated[
    str | None, typer.Option(help="torch code that says what is right: file.py:name, or a KernelBench task file.")
]
Inputs = Annotated[
    str | None, typer.Option(help="file.py:name of the reference's example arguments, or of their maker.")
]
Sizes = Annotated[str | None, typer.Option(help="any: vary the example's sizes. given: keep them, as for a task file.")]
Flags = list[str] | None

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LONGEST_LITERAL = 100
_RANGE = re.compile(r"range\((\d+)(?:,(\d+))?(?:,([1-9]\d*))?\)|(\d+):(\d+)(?::([1-9]\d*))?")


def start_workers(*, is_timed: bool = False) -> None:
    """Before anything imports torch, so that the fork server can share that import."""
    warm_up(is_timed=is_timed, is_pristine="torch" not in sys.modules and threading.active_count() == 1)


def import_definitions(targets: Iterable[str | None] | None) -> None:
    for target in filter(None, targets or ()):
        from accel.runtime.targets import load_definitions  # it brings torch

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


def words(flags: Flags) -> list[str] | None:
    """A flag that may be repeated, or given a list with commas."""
    return [word.strip() for flag in flags for word in flag.split(",")] if flags else None


def parse_limit_flags(
    dtype: Flags, axis: Flags, layout: Flags, option: Flags, allow: Flags, clobber: Flags, no_grad: bool
) -> LimitWords:
    limits = LimitWords(dtypes=words(dtype), layouts=words(layout), allow=words(allow), clobbers=words(clobber))
    limits |= {"axes": _parse_axes(axis), "options": _parse_options(option), "grad": False if no_grad else None}
    return limits


def _parse_axes(flags: Flags) -> dict[str, Any]:
    """Lists of sizes, or ranges as Python writes them.

    >>> _parse_axes(["E=64,128", "L=64:8193:64"])
    {'E': [64, 128], 'L': range(64, 8193, 64)}
    """
    axes: dict[str, Any] = {}
    for name, text in (_split("--axis", flag, "E=64,128") for flag in flags or ()):
        text = text.replace(" ", "")
        if re.search(r"\d{21}", text):
            raise InvalidInput(f"--axis {name} has a size of more than 20 digits.")
        match = _RANGE.fullmatch(text)
        if name in axes and (match or isinstance(axes[name], range)):
            raise InvalidInput(f"--axis {name} is given twice; a range cannot be joined to other sizes.")
        if match:
            axes[name] = range(*(int(number) for number in match.groups() if number))
        elif all(part.isdecimal() for part in text.strip("[]").split(",")):
            axes[name] = [*axes.get(name, ()), *map(int, text.strip("[]").split(","))]
        else:
            raise InvalidInput(
                f"--axis {name}={text}; give sizes, as in {name}=64,128, or a range, as in {name}=64:8193:64."
            )
    return axes


def _parse_options(flags: Flags) -> dict[str, list[Any]]:
    """Values as Python writes them, except that strings need no quotes.

    >>> _parse_options(["approximate=tanh", "scale=none,0.5", "window_size=(8,0)"])
    {'approximate': ['tanh'], 'scale': [None, 0.5], 'window_size': [(8, 0)]}
    """
    options: dict[str, list[Any]] = {}
    for name, text in (_split("--option", flag, "is_causal=true") for flag in flags or ()):
        options.setdefault(name, []).extend(
            _value(part.strip()) for part in re.findall(r"\s*[(\[].*?[)\]]|[^,]+", text)
        )
    return options


def _split(flag: str, text: str, example: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and value.strip()):
        raise InvalidInput(f"{flag} {text}; it must be NAME=VALUES, as in {flag} {example}.")
    return name.strip(), value.strip()


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return text if len(text) > _LONGEST_LITERAL else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text

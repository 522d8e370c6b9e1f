"""The `accel` command."""

import signal
import sys
from typing import Any

import typer

from accel.commands import bench, grade, listing, replay, score, validate, vectors
from accel.commands.shared import BAD_USAGE, INTERRUPTED, complain

_USAGE_ERROR: Any = typer.BadParameter.__base__  # an unknown flag or command, or a bad value

app = typer.Typer(
    help="Check kernels against the truth, with no reference, inputs or tolerance of your own.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(validate.validate)
app.command()(replay.replay)
app.command("list")(listing.list_kernels)
app.command()(bench.bench)
app.command()(grade.grade)
app.command()(score.score)
app.command()(vectors.export)
app.command()(vectors.judge)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job gets its partial report too
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:  # with no arguments, typer prints the help and exits
        sys.exit(app(prog_name="accel", standalone_mode=len(sys.argv) == 1))
    except typer.Abort:
        sys.exit(INTERRUPTED)
    except _USAGE_ERROR as error:
        complain(error.format_message())
        sys.exit(BAD_USAGE)

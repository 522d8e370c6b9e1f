"""The `accel` command."""

import signal
import sys

import typer

from accel.commands import bench, listing, replay, score, validate, vectors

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
app.command()(score.score)
app.command()(vectors.export)
app.command()(vectors.judge)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job gets its partial report too
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="accel")

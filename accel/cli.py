"""The `accel` command. torch is imported only once a command runs, so that `--help` is quick."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from accel.errors import BackendUnavailable
from accel.flags import parse_limit_flags, words
from accel.reports.json_report import as_json
from accel.reports.terminal import progress_bar, say, show, show_table
from accel.reports.text import printable
from accel.validation.settings import DEFAULT_EXAMPLES, DEFAULT_TIMEOUT, parse_settings
from accel.validation.worker import warm_up
from refimpl.errors import InvalidInput
from refimpl.files import check_writable, write_atomically

PASSED, FINDINGS, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130
_STATUSES = {"pass": PASSED, "fail": FINDINGS, "nothing judged": BAD_USAGE}

app = typer.Typer(
    help="Check kernels against the truth, with no reference, inputs or tolerance of your own.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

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


@contextlib.contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except (InvalidInput, BackendUnavailable) as error:
        say(Console(stderr=True), f"error: {printable(' '.join(str(error).split()))}")
        raise typer.Exit(BAD_USAGE) from None


@app.command()
def validate(
    target: Target = None,
    op: Op = None,
    device: Device = None,
    dtype: Dtype = None,
    axis: Axis = None,
    layout: Layout = None,
    option: Option = None,
    allow: Allow = None,
    clobber: Clobber = None,
    no_grad: NoGrad = False,
    suite: Annotated[list[str] | None, typer.Option(help="core, extreme or huge. By default the first two.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Findings of the extreme suite are errors.")] = False,
    seed: Seed = None,
    examples: Examples = DEFAULT_EXAMPLES,
    timeout: Timeout = DEFAULT_TIMEOUT,
    isolate: Isolate = True,
    forbid_torch: Annotated[
        bool, typer.Option("--forbid-torch", help="Calling torch's own operator is a finding.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(help="Processes that share the work, a kernel and dtype each.")] = None,
    json: Json = None,
) -> None:
    """Validate kernels; with no TARGET, the built-in backends. Exits 0 on a pass, 1 on findings, 2 on bad usage."""
    with _usage_errors():
        flags = {"strict": strict, "isolate": isolate, "forbid_torch": forbid_torch}
        settings = parse_settings(
            seed=seed, suites=words(suite), examples=examples, timeout=timeout, jobs=jobs, **flags
        )
        limits = parse_limit_flags(dtype, axis, layout, option, allow, clobber, no_grad)
        if json:
            check_writable(json, "the report")
        if isolate:
            warm_up()
        from accel.validation.campaign import Interrupted, run_campaign
        from accel.validation.selection import select

        kernels = select(target, words(op) or [], device, limits)
        try:
            with progress_bar(enabled=isolate) as progress:
                report = run_campaign(kernels, settings, progress)
        except Interrupted as interrupted:
            report = interrupted.report
    if json:
        write_atomically(json, as_json(report))
    show(report, Console())
    raise typer.Exit(INTERRUPTED if report._interrupted else _STATUSES[report._status])


@app.command()
def replay(
    case: Annotated[Path, typer.Argument(help="A case that `accel validate` saved.")],
    target: Target = None,
    device: Device = None,
    allow: Allow = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    isolate: Isolate = True,
) -> None:
    """Run a saved case again, on the kernel that it names or on TARGET. Exits 1 if it still fails."""
    with _usage_errors():
        settings = parse_settings(timeout=timeout, isolate=isolate)
        if isolate:
            warm_up()
        from accel.validation import replaying

        errors = Console(stderr=True)
        kernel, place, outcome = replaying.replay(
            case, target, device, words(allow) or [], settings, lambda text: say(errors, printable(text))
        )
    word = {"pass": "PASS", "fail": "FAIL"}.get(outcome.status, "NOTHING JUDGED")
    detail = outcome.text or (
        "raised, as it should" if outcome.case._invalid else str(outcome.verdict).partition(": ")[2]
    )
    lines = [
        f"{word}  {outcome.case.op} · {kernel.name} · {place}",
        *detail.splitlines(),
        f"case: {outcome.case._describe()}",
    ]
    say(Console(), "\n  ".join(printable(line.strip()) for line in lines))
    raise typer.Exit({"pass": PASSED, "fail": FINDINGS}.get(outcome.status, BAD_USAGE))


@app.command("list")
def list_kernels(target: Target = None) -> None:
    """Show the kernels and their limits; with TARGET, only its own."""
    from accel.registry import BUILT_IN, why_unavailable
    from accel.reports.support import support_table
    from accel.validation.selection import find

    with _usage_errors():
        kernels, _ = find(target)
        if callable(kernels):
            raise InvalidInput(f"{target} is not registered, so it has no limits to show.")
    console = Console()
    show_table(console, support_table(kernels))
    for name in BUILT_IN if target is None else ():
        if reason := why_unavailable(name):
            say(console, printable(f"{name} is unavailable: {reason}"))


@app.command()
def bench(
    target: Target = None,
    op: Op = None,
    device: Device = None,
    dtype: Dtype = None,
    axis: Annotated[list[str] | None, typer.Option(help="Sizes to time (L=1000,2000), or a range to keep to.")] = None,
    layout: Layout = None,
    option: Option = None,
    allow: Allow = None,
    clobber: Clobber = None,
    no_grad: NoGrad = False,
    only: Annotated[list[str] | None, typer.Option(help="Run the workloads whose names hold this.")] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Leave out those whose names hold this.")] = None,
    names: Annotated[bool, typer.Option("--list", help="Print the workloads' names and peers, and stop.")] = False,
    peer: Annotated[list[str] | None, typer.Option(help="Time only this peer, or none.")] = None,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Leave out torch.compile.")] = False,
    time: Annotated[float, typer.Option(help="Milliseconds for each timing. 0 only judges and compiles.")] = 30,
    seed: Seed = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    json: Json = None,
) -> None:
    """Judge kernels, then time them beside their peers; with no TARGET, the public functions. Or TARGET is `oracle`."""
    from accel.benchmarks import as_json as stored
    from accel.benchmarks import tables
    from accel.benchmarks.driver import Driver
    from accel.benchmarks.results import Benchmark, Request

    def save() -> None:
        if json and not names:
            write_atomically(json, stored.as_json(benchmark))

    with _usage_errors(), progress_bar() as progress:
        settings = parse_settings(seed=seed, timeout=timeout)
        if not 0 <= time < float("inf"):
            raise InvalidInput(f"--time {time:g}; it must be a number of milliseconds from 0 up.")
        if json:
            check_writable(json, "the report")
        limits = parse_limit_flags(dtype, axis, layout, option, allow, clobber, no_grad)
        ops, only, skip, peers = (words(each) or [] for each in (op, only, skip, peer))
        request = Request(
            target, ops, device, limits, only, skip, peers, not no_compile, time / 1e3, settings.seed % 2**32
        )
        benchmark = Benchmark(request)
        Driver(benchmark, settings.timeout, progress, save).run(only_plan=names)
    (tables.show_names if names else tables.show)(benchmark, Console())
    raise typer.Exit(INTERRUPTED if benchmark.interrupted else _STATUSES[benchmark.status])


@app.command()
def score(
    only: Annotated[list[str] | None, typer.Option(help="honest, planted, an operator, or a kernel's name.")] = None,
    device: Annotated[str, typer.Option(help="Any device that torch takes.")] = "cpu",
    seed: Seed = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds, counting up from the first.")] = 1,
    examples: Examples = DEFAULT_EXAMPLES,
    jobs: Annotated[int, typer.Option(min=1, help="Kernels to validate at once.")] = 1,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print every kernel's findings.")] = False,
) -> None:
    """Score the validator and the usual tolerances on planted faults and honest kernels. Exits 1 if we err."""
    from accel.devices import usable_device
    from accel.scoring import score as scoring
    from accel.scoring.summary import mistakes, show_score

    console, marks = Console(), []
    with _usage_errors(), progress_bar() as progress:
        settings, entries = parse_settings(seed=seed, examples=examples), scoring.library(words(only) or [])
        for mark in scoring.score(entries, str(usable_device(device)), settings, seeds, jobs):
            marks.append(mark)
            if progress:
                progress(mark.name, len(marks), len(entries) * seeds)
            if verbose:
                verdict = (
                    "honest" if mark.kind is None else f"kind {mark.kind}, {'' if mark.diagnosed else 'not '}diagnosed"
                )
                say(
                    console,
                    "\n".join([f"{mark.name} ({verdict}), seed {mark.seed}, {mark.seconds:.0f} s", *mark.findings]),
                )
    show_score(marks, console)
    raise typer.Exit(FINDINGS if mistakes(marks) else PASSED)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job gets its partial report too
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="accel")

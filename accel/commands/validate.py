"""`accel validate`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from accel.commands.shared import (
    INTERRUPTED,
    STATUSES,
    Allow,
    Axis,
    Clobber,
    Device,
    Dtype,
    Examples,
    Isolate,
    Json,
    Layout,
    NoGrad,
    Op,
    Option,
    Seed,
    Target,
    Timeout,
    usage_errors,
)
from accel.flags import parse_limit_flags, words
from accel.reports.json_report import as_json
from accel.reports.terminal import progress_bar, show
from accel.validation.settings import DEFAULT_EXAMPLES, DEFAULT_TIMEOUT, parse_settings
from accel.validation.worker import warm_up
from refimpl.files import check_writable, write_atomically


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
    known: Annotated[Path | None, typer.Option(help="A TOML list of accepted findings, which do not fail.")] = None,
    json: Json = None,
) -> None:
    """Validate kernels; with no TARGET, the built-in backends. Exits 0 on a pass, 1 on findings, 2 on bad usage."""
    with usage_errors():
        flags = {"strict": strict, "isolate": isolate, "forbid_torch": forbid_torch}
        settings = parse_settings(
            seed=seed, suites=words(suite), examples=examples, timeout=timeout, jobs=jobs, known=known, **flags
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
    raise typer.Exit(INTERRUPTED if report._interrupted else STATUSES[report._status])

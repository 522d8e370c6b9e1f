"""`accel validate`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from accel.commands.shared import (
    INTERRUPTED,
    STATUSES,
    Allow,
    Axis,
    Budget,
    Clobber,
    Dtype,
    Examples,
    Inputs,
    Isolate,
    Json,
    Layout,
    NoGrad,
    Op,
    Option,
    Quick,
    ReferenceCode,
    Seed,
    Sizes,
    Target,
    Timeout,
    import_definitions,
    parse_limit_flags,
    start_workers,
    usage_errors,
    words,
)
from accel.reports.html_report import as_html
from accel.reports.json_report import as_json
from accel.reports.junit_report import as_junit
from accel.reports.terminal import show
from accel.validation.settings import DEFAULT_EXAMPLES, DEFAULT_TIMEOUT, parse_settings
from refimpl.core.errors import InvalidInput
from refimpl.core.files import check_writable, write_atomically


def validate(
    target: Target = None,
    op: Op = None,
    reference: ReferenceCode = None,
    inputs: Inputs = None,
    sizes: Sizes = None,
    device: Annotated[
        list[str] | None, typer.Option(help="Any that torch takes. Several of a type share the work.")
    ] = None,
    dtype: Dtype = None,
    axis: Axis = None,
    layout: Layout = None,
    option: Option = None,
    allow: Allow = None,
    clobber: Clobber = None,
    no_grad: NoGrad = False,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="It claims that a row's bits do not depend on its batch.")
    ] = False,
    suite: Annotated[list[str] | None, typer.Option(help="core, extreme or huge. huge needs a large GPU.")] = None,
    budget: Budget = None,
    quick: Quick = False,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at the first failure, unshrunk.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Findings of the extreme suite are errors.")] = False,
    seed: Seed = None,
    examples: Examples = DEFAULT_EXAMPLES,
    timeout: Timeout = DEFAULT_TIMEOUT,
    isolate: Isolate = True,
    forbid_torch: Annotated[
        bool, typer.Option("--forbid-torch", help="Calling torch's own operator is a finding.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(help="Processes that share the work, a kernel and dtype each.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask cluster to run on.")] = None,
    known: Annotated[Path | None, typer.Option(help="A TOML list of accepted findings, which do not fail.")] = None,
    json: Json = None,
    junit: Annotated[Path | None, typer.Option(help="Also write it as JUnit XML, for CI.")] = None,
    html: Annotated[Path | None, typer.Option(help="Also write it as one HTML page, with heat maps.")] = None,
) -> None:
    """Validate kernels; with no TARGET, the built-in backends. Exits 0 on a pass, 1 on findings, 2 on bad usage."""
    with usage_errors():
        if known and not reference:  # the list may name operators that the target defines
            import_definitions([target])
        flags = {"strict": strict, "isolate": isolate, "forbid_torch": forbid_torch}
        flags |= {"quick": quick, "fail_fast": fail_fast}
        settings = parse_settings(
            seed=seed,
            suites=words(suite),
            examples=examples,
            timeout=timeout,
            jobs=jobs,
            known=None if reference else known,
            scheduler=scheduler,
            budget=budget,
            **flags,
        )
        limits = parse_limit_flags(dtype, axis, layout, option, allow, clobber, no_grad)
        limits["batch_invariant"] = batch_invariant
        _check_outputs([path for path in (json, junit, html) if path], known)
        if isolate and not scheduler:
            start_workers()
        from accel.runtime.dask import connect

        with connect(scheduler) as cluster:
            from accel.validation.api import run_request
            from accel.validation.references import reference_of
            from accel.validation.run import Interrupted

            try:
                settings = replace(settings, is_fresh_import=True, heat_maps=html is not None)
                code = reference_of(reference, inputs, sizes, op)
                report = run_request(target, code or words(op) or [], words(device), limits, settings, cluster, known)
            except Interrupted as interrupted:
                report = interrupted.report
        wanted = {path: render for path, render in ((json, as_json), (junit, as_junit), (html, as_html)) if path}
        unwritten = []
        try:
            for path, render in wanted.items():
                try:
                    write_atomically(path, render(report))
                except OSError as error:
                    unwritten.append(f"{path}: {error.strerror}")
        finally:
            show(report, Console())
        if unwritten:
            raise InvalidInput(f"cannot write the report to {'; nor to '.join(unwritten)}.")
    raise typer.Exit(INTERRUPTED if report.interrupted else STATUSES[report.status])


def _check_outputs(paths: list[Path], known: Path | None) -> None:
    taken = {os.path.realpath(known)} if known else set()
    for path in paths:
        check_writable(path, "the report")
        if os.path.realpath(path) in taken:
            raise InvalidInput(f"{path} is named twice; each report needs a file of its own.")
        taken.add(os.path.realpath(path))

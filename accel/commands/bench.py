"""`accel bench`."""

import os
from dataclasses import replace
from typing import Annotated

import typer
from rich.console import Console

from accel.commands.shared import (
    INTERRUPTED,
    STATUSES,
    Allow,
    Clobber,
    Device,
    Dtype,
    Inputs,
    Json,
    Layout,
    NoGrad,
    Op,
    Option,
    ReferenceCode,
    Seed,
    Target,
    Timeout,
    parse_limit_flags,
    start_workers,
    usage_errors,
    words,
)
from accel.reports.terminal import progress_bar
from accel.validation.settings import DEFAULT_TIMEOUT, parse_settings
from refimpl.core.errors import InvalidInput
from refimpl.core.files import check_writable, write_atomically


def bench(
    target: Target = None,
    op: Op = None,
    reference: ReferenceCode = None,
    inputs: Inputs = None,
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
    with usage_errors():
        settings = parse_settings(seed=seed, timeout=timeout)
        if not 0 <= time < float("inf"):
            raise InvalidInput(f"--time {time:g}; it must be a number of milliseconds from 0 up.")
        if inputs and not reference:
            raise InvalidInput("--inputs are the arguments of a reference. Give --reference too.")
        if json:
            check_writable(json, "the report")
        limits = parse_limit_flags(dtype, axis, layout, option, allow, clobber, no_grad)
        if os.name == "posix":
            start_workers(is_timed=True)
    from accel.benchmarks import as_json as stored
    from accel.benchmarks import tables
    from accel.benchmarks.driver import Driver
    from accel.benchmarks.results import Benchmark, Request

    unwritten: list[str] = []

    def save() -> None:
        if json and not names:
            unwritten.clear()
            try:
                write_atomically(json, stored.as_json(benchmark))
            except OSError as error:  # the timings are still shown
                unwritten.append(f"cannot write the report to {json}: {error.strerror}.")

    with usage_errors(), progress_bar() as progress:
        ops, only, skip, peers = (words(each) or [] for each in (op, only, skip, peer))
        request = Request(
            target, ops, device, limits, only, skip, peers, not no_compile, time / 1e3, settings.seed % 2**32
        )
        benchmark = Benchmark(replace(request, reference=reference, inputs=inputs))
        Driver(benchmark, settings.timeout, progress, save).run(only_plan=names)
    (tables.show_names if names else tables.show)(benchmark, Console())
    if unwritten:
        with usage_errors():
            raise InvalidInput(unwritten[0])
    raise typer.Exit(INTERRUPTED if benchmark.interrupted else STATUSES[benchmark.status])

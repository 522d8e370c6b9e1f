"""`accel grade`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from accel.commands.shared import (
    FINDINGS,
    PASSED,
    Allow,
    Axis,
    Clobber,
    Dtype,
    Inputs,
    Layout,
    Option,
    Seed,
    Sizes,
    Timeout,
    parse_limit_flags,
    start_workers,
    usage_errors,
    words,
)
from refimpl.core.files import check_writable


def grade(
    task: Annotated[str, typer.Argument(help="A KernelBench task file, file.py:name with --inputs, or an operator.")],
    candidates: Annotated[list[str], typer.Argument(help="file.py, or file.py:name.")],
    inputs: Inputs = None,
    sizes: Sizes = None,
    device: Annotated[list[str] | None, typer.Option(help="A device. Several share the candidates.")] = None,
    dtype: Dtype = None,
    axis: Axis = None,
    layout: Layout = None,
    option: Option = None,
    allow: Allow = None,
    clobber: Clobber = None,
    grad: Annotated[bool, typer.Option("--grad", help="Candidates must have a right backward too.")] = False,
    require_own: Annotated[bool, typer.Option("--require-own", help="Arithmetic that is left to torch fails.")] = False,
    compile: Annotated[bool | None, typer.Option(help="Time the compiled reference. The default on a GPU.")] = None,
    cases: Annotated[int, typer.Option(help="At most so many cases for each candidate.")] = 400,
    seed: Seed = None,
    timeout: Timeout = 60.0,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask cluster to run on.")] = None,
    out: Annotated[Path | None, typer.Option(help="Add the lines to this file, and skip what it has already.")] = None,
) -> None:
    """Grade generated kernels, with a line of JSON for each. Exits 0 if all pass, 1 if not, 2 on bad usage."""
    with usage_errors():
        limits = parse_limit_flags(dtype, axis, layout, option, allow, clobber, no_grad=False)
        settings = {name: value for name, value in limits.items() if value} | {"inputs": inputs, "sizes": sizes}
        settings |= {"grad": grad, "require_own": require_own, "compile": compile}
        settings |= {"cases": cases, "seed": seed, "timeout": timeout}
        if out:
            check_writable(out, "the grades")
            out.parent.mkdir(parents=True, exist_ok=True)
        if not scheduler:
            start_workers(is_timed=True)
        from accel.grading.batch import grade_all
        from accel.runtime.dask import connect
        from accel.validation.selection import named_devices

        with connect(scheduler) as cluster:
            devices, all_pass = named_devices(words(device), cluster.devices() if cluster else None), True
            for line in grade_all(task, settings, candidates, devices, cluster, out):
                print(json.dumps(line), flush=True)
                all_pass &= line["ok"]
    raise typer.Exit(PASSED if all_pass else FINDINGS)

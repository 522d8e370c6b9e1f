"""`accel export` and `accel judge`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from accel.commands.shared import (
    STATUSES,
    Allow,
    Axis,
    Definition,
    Dtype,
    Examples,
    Layout,
    NoGrad,
    Option,
    Seed,
    import_definitions,
    parse_limit_flags,
    usage_errors,
    words,
)
from accel.core.text import printable
from accel.reports.terminal import progress_bar, say
from accel.validation.settings import DEFAULT_EXAMPLES, parse_settings
from refimpl.core.errors import InvalidInput


def export(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    op: Annotated[list[str], typer.Option(help="An operator to export.")],
    dtype: Dtype = None,
    axis: Axis = None,
    layout: Layout = None,
    option: Option = None,
    allow: Allow = None,
    no_grad: NoGrad = False,
    suite: Annotated[list[str] | None, typer.Option(help="core or extreme. By default both.")] = None,
    seed: Seed = None,
    examples: Examples = DEFAULT_EXAMPLES,
    largest: Annotated[int, typer.Option(min=1, help="Leave out cases of more than about this many numbers.")] = 2**17,
    definition: Definition = None,
) -> None:
    """Write conformance vectors: inputs, truth and bounds in safetensors files, with a manifest."""
    from accel.vectors import exporting

    with usage_errors(), progress_bar() as progress:
        import_definitions(definition)
        settings = parse_settings(seed=seed, suites=words(suite), examples=examples)
        limits = parse_limit_flags(dtype, axis, layout, option, allow, None, no_grad)
        try:
            written, too_large = exporting.export(folder, words(op) or [], limits, settings, largest, progress)
        except OSError as error:
            raise InvalidInput(f"cannot write the vectors to {folder}: {error.strerror}.") from None
    left_out = f" Left out, as beyond --largest {largest}: {too_large:,}." * bool(too_large)
    say(Console(), printable(f"Vectors in {folder}: {written:,}, seed {settings.seed}.{left_out}"))


def judge(
    vectors: Annotated[Path, typer.Argument(help="A folder that `accel export` wrote.")],
    outputs: Annotated[Path, typer.Argument(help="A folder with NAME.safetensors for each vector.")],
    allow: Allow = None,
    strict: Annotated[bool, typer.Option("--strict", help="Failures in the extreme suite are errors.")] = False,
    definition: Definition = None,
) -> None:
    """Judge a backend's output files. Exits 0 on a pass, 1 on wrong or missing outputs, 2 on bad usage."""
    from accel.vectors.judging import Summary, judge_outputs
    from accel.vectors.manifest import read_manifest
    from refimpl.core.allowances import parse_allowances

    summary = Summary()
    with usage_errors(), progress_bar() as progress:
        manifest = read_manifest(vectors)
        import_definitions(definition)
        manifest = replace(manifest, allow=manifest.allow | parse_allowances(words(allow) or ()))
        for done, ruling in enumerate(judge_outputs(vectors, manifest, outputs, strict=strict), 1):
            summary.add(ruling)
            if progress:
                progress(ruling.name, done, len(manifest.vectors))
    summary.show(Console())
    raise typer.Exit(STATUSES[summary.status])

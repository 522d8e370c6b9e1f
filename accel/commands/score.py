"""`accel score`."""

from typing import Annotated

import typer
from rich.console import Console

from accel.commands.shared import FINDINGS, PASSED, Budget, Examples, Quick, Seed, start_workers, usage_errors, words
from accel.reports.terminal import progress_bar, say
from accel.validation.settings import DEFAULT_EXAMPLES, parse_settings


def score(
    only: Annotated[list[str] | None, typer.Option(help="honest, planted, an operator, or a kernel's name.")] = None,
    device: Annotated[str, typer.Option(help="Any device that torch takes.")] = "cpu",
    seed: Seed = None,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="How many seeds, counting up from the first.")] = 1,
    examples: Examples = DEFAULT_EXAMPLES,
    budget: Budget = None,
    quick: Quick = False,
    jobs: Annotated[int, typer.Option(min=1, max=1024, help="Kernels to validate at once.")] = 1,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print every kernel's findings.")] = False,
) -> None:
    """Score the validator and the usual tolerances on planted faults and honest kernels. Exits 1 if we err."""
    with usage_errors():
        settings = parse_settings(seed=seed, examples=examples, budget=budget, quick=quick)
        start_workers()
    from accel.core.devices import usable_device
    from accel.scoring import score as scoring
    from accel.scoring.score import mistakes, show_score

    console, marks = Console(), []
    with usage_errors(), progress_bar() as progress:
        entries = scoring.library(words(only) or [])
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

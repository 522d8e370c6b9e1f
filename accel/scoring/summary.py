"""The score in words."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from accel.reports.terminal import say, show_table, table
from accel.scoring.peers import OURS, RULES
from accel.scoring.score import Mark


def mistakes(marks: Sequence[Mark]) -> list[Mark]:
    """The faults that the validator missed, and the honest kernels that it failed."""
    return [each for each in marks if (OURS in each.on_our_cases) == (each.kind is None)]


def show_score(marks: Sequence[Mark], console: Console) -> None:
    faults, honest = [each for each in marks if each.kind is not None], [each for each in marks if each.kind is None]
    result = table("rule", "cases", "faults caught", "false alarms")
    for cases, field in (("ours", "on_our_cases"), ("randn", "on_randn")):
        for rule in RULES:
            counts = (
                f"{sum(rule in getattr(each, field) for each in group)} of {len(group)}" for group in (faults, honest)
            )
            result.add_row(rule, cases, *counts)
    show_table(console, result)
    for line in _remarks(marks, faults, honest):
        say(console, line)


def _remarks(marks: Sequence[Mark], faults: list[Mark], honest: list[Mark]) -> Iterator[str]:
    seeds = sorted({each.seed for each in marks})
    yield f"\nEach kernel counts once for each seed: {', '.join(map(str, seeds))}."
    if faults:
        yield f"Right diagnosis: {sum(each.diagnosed for each in faults)} of {len(faults)}."
        yield f"Reported as exactly one finding: {sum(len(each.findings) == 1 for each in faults)} of {len(faults)}."
    if honest:
        usage, spread = max(each.usage for each in honest), max(each.spread for each in honest)
        worst = f"{usage:.1%} of the bound, and a spread of {spread:.2f}"
        yield f"Honest kernels met {sum(each.cases for each in honest):,} cases. At worst they reached {worst}."
    for each in mistakes(marks):
        yield f"{'FALSE ALARM' if each.kind is None else 'MISSED'}  {each.name}, seed {each.seed}"
        yield from each.findings

"""Running the library through the validator, and showing the counts."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from accel.core.devices import present_devices
from accel.core.discovery import modules_of
from accel.reports.finding import Finding
from accel.reports.terminal import say, show_table, table
from accel.runtime.pool import in_processes
from accel.runtime.serialization import wrap
from accel.scoring.entries import ENTRIES, Entry
from accel.scoring.peers import NO_POISON, OURS, RULES, randn_recipes, rejecting
from accel.validation.outcome import UNRECORDED_WRITE, Outcome
from accel.validation.run import run_campaign
from accel.validation.runners import make_runner
from accel.validation.selection import select
from accel.validation.settings import Settings
from accel.validation.trial import Examiner
from refimpl.cases.plan import Planned
from refimpl.cases.space import Space
from refimpl.core.errors import unknown

_WARNED_ONLY = {"nonfinite", "invalid", UNRECORDED_WRITE}  # faults for which a default run gives a warning


@dataclass(frozen=True)
class Mark:
    """How one kernel fared under one seed."""

    name: str
    kind: int | None
    seed: int
    cases: int
    on_our_cases: frozenset[str]  # the rules that rejected it
    on_randn: frozenset[str]
    diagnosed: bool
    findings: tuple[str, ...]
    usage: float
    spread: float
    seconds: float


def library(only: Sequence[str] = ()) -> list[Entry]:
    """The entries, or those of them that are `honest`, `planted`, of an operator, or named."""
    modules_of("accel.scoring.library", but=[] if importlib.util.find_spec("triton") else ["triton_kernels"])
    labels = {each.name: {each.name, each.op, "honest" if each.kind is None else "planted"} for each in ENTRIES}
    for word in only:
        if not any(word in each for each in labels.values()):
            raise unknown("kernel or group", word, ["honest", "planted", *dict.fromkeys(each.op for each in ENTRIES)])
    return [each for each in ENTRIES if not only or labels[each.name] & set(only)]


def score(entries: Sequence[Entry], device: str, settings: Settings, seeds: int, jobs: int) -> Iterator[Mark]:
    tasks = [_Task(each.name, replace(settings, seed=settings.seed + i)) for i in range(seeds) for each in entries]
    if jobs == 1:
        yield from (mark(task.name, device, task.settings) for task in tasks)
        return
    with contextlib.closing(in_processes(list(map(wrap, tasks)), [device] * jobs)) as marks:
        yield from (each for _, each in marks)


@dataclass(frozen=True)
class _Task:
    name: str
    settings: Settings

    def run(self, device: str) -> Iterator[Mark]:
        yield mark(self.name, device, self.settings)


def mark(name: str, device: str, settings: Settings) -> Mark:
    (entry,) = (each for each in library() if each.name == name)
    device = present_devices()[0] if entry.uses_triton else device  # compiled, wherever that is possible
    ((kernel, _),) = placed = select(entry.function, [entry.op], device, entry.limits)
    interpreted = {"TRITON_INTERPRET": "1"} if entry.uses_triton and device == "cpu" else {}
    warned_only = bool(_WARNED_ONLY & set(entry.causes))
    rejected: set[str] = set()

    def watch(planned: Planned, outcome: Outcome) -> None:
        if planned.suite == "core" or warned_only:
            rejected.update(list(rejecting(outcome, set(RULES) - rejected - {OURS})))

    with tempfile.TemporaryDirectory() as folder:
        settings = replace(settings, folder=Path(folder), environment=interpreted, is_fresh_import=True)
        report = run_campaign(placed, settings, watch=watch)
    found = report.findings + [each for each in report.warnings if _WARNED_ONLY & set(entry.causes) & _labels(each)]
    on_randn: set[str] = set()
    examiner = Examiner(kernel, make_runner(kernel, device, settings), settings.timeout)
    try:
        for space in (Space(kernel.operator, kernel.limits, dtype) for dtype in kernel.dtypes):
            for outcome in filter(
                None, (examiner.run(space, each, NO_POISON) for each in randn_recipes(space, settings.seed))
            ):
                on_randn.update(list(rejecting(outcome, set(RULES) - on_randn)))
    finally:
        examiner.runner.stop()
    return Mark(
        name,
        entry.kind,
        settings.seed,
        sum(cell.passed + cell.failed + cell.inconclusive for cell in report.cells),
        frozenset(rejected | ({OURS} if found or not report.ok else set())),
        frozenset(on_randn),
        any(set(entry.causes) & _labels(each) for each in found),
        tuple(map(_summary, found)),
        max(cell.usage for cell in report.cells),
        max(cell.spread or 0.0 for cell in report.cells),
        report.seconds,
    )


def _labels(finding: Finding) -> set[str]:
    return {*finding.tags, *_WARNED_ONLY & {finding.symptom}}


def _summary(finding: Finding) -> str:
    return str(finding).partition("\n  replay:")[0]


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

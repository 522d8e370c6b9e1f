"""The result of a run."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from accel.reports.finding import Finding
from accel.reports.json_report import as_json
from accel.reports.terminal import CASE_COUNTS, as_text
from refimpl.core.arrays import owner
from refimpl.core.dtypes import NAMES

if TYPE_CHECKING:
    from accel.validation.outcome import Outcome
    from refimpl.cases.coverage import Reached
    from refimpl.cases.plan import Planned
    from refimpl.cases.space import Space
    from refimpl.verdict.verdict import Method, Verdict


class Searched(NamedTuple):
    """What the cases covered, of the operator's features and of the kernel's code."""

    coverage: "Reached"
    paths: int
    path_changes: list[tuple[str, int]]  # an axis, and its first size on another path
    unreached: dict[str, list[int]]  # lines, by file


@dataclass
class Cell:
    """One kernel in one dtype."""

    op: str
    kernel: str
    device: str
    dtype: str
    passed: int = 0
    inconclusive: int = 0
    failed: int = 0
    refused: int = 0
    evidence: int = 0  # passing cases that had something to judge, and several elements along each axis
    with_gradients: int = 0  # those of them whose gradients were judged
    thin: int = 0  # those that had something to judge, but fewer elements
    compared: int = 0  # passing cases of which some rows were also run alone
    errors: int = 0
    warnings: int = 0
    known: int = 0
    usage: float = 0.0  # over the cases that passed
    spread: float | None = None
    searched: Searched | None = None
    is_native: bool = False  # the kernel is torch's own
    refused_backwards: int = 0  # refusals by torch that came after a right forward
    ended_early: str | None = None  # why it got fewer cases than usual
    findings: list[Finding] = field(default_factory=list, compare=False, repr=False)  # of every level
    held: list[str] = field(default_factory=list)  # the options that kept one value
    left_out: list[str] = field(default_factory=list)  # the rest of what was never asked of the kernel
    untested: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    purposes: Counter[str] = field(default_factory=Counter)
    tried: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))  # the values of each knob
    refused_values: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))
    resolved: dict[str, list[float]] = field(default_factory=dict, repr=False)  # by output, in each case of evidence
    method: "Method" = "derived"  # "sampled" if any case's errors came from sampled rounding
    set_aside: int = 0  # cases that ran, but whose outcome says nothing of the kernel
    doubtful: Counter[str] = field(default_factory=Counter, repr=False)  # the doubtful outcomes, by their status

    @property
    def resolutions(self) -> dict[str, float]:
        """For each output, the smallest relative error that a case would have rejected. One such case fails a run."""
        return {name: min(each) for name, each in self.resolved.items()}

    @property
    def resolution(self) -> float:
        """That of the coarsest output. Infinite if no case was evidence."""
        return max(self.resolutions.values(), default=0.0 if self.evidence else math.inf)

    @property
    def status(self) -> str:
        return "fail" if self.errors else "known" if self.known else "pass" if self.evidence else "nothing judged"

    @property
    def word(self) -> str:
        """The status as a support table has it."""
        if self.status == "pass" and self.warnings:
            return "warn"
        if self.status == "nothing judged" and self.refused and not self.thin:
            return "unsupported" if self.is_native else "refused"
        return self.status

    def count(self, space: "Space", planned: "Planned", outcome: "Outcome", *, is_thin: bool) -> None:
        is_by_chance = outcome.is_doubtful and self._doubt(outcome.status)
        if outcome.status == "untested":
            self.untested[outcome.text] += 1
            self.set_aside += 1
        elif outcome.symptom == "refusal":
            self.refused += 1
            self.refused_backwards += outcome.tag == "backward"
            self.refusals[outcome.text] += 1
            for knob in (knob for knob in space.knobs if space.is_active(knob, planned.recipe)):
                self.refused_values[knob].add(planned.recipe[knob])
        else:
            self.purposes[planned.purpose] += 1
            for knob in (knob for knob in space.knobs if space.is_active(knob, planned.recipe)):
                self.tried[knob].add(planned.recipe[knob])
            self._judged(outcome)
            is_passed = outcome.status == "pass" and not is_by_chance
            if is_passed and outcome.verdict.is_evidence(in_place=bool(space.spec.in_place)):
                self.evidence += not is_thin
                self.thin += is_thin
                self.with_gradients += not is_thin and space.facts(planned.recipe)["grad"]
                if not is_thin:
                    self._note_resolutions(outcome.verdict)

    def _doubt(self, status: str) -> bool:
        """Whether wrong results like this one are being excused. If so, the right ones among them are no evidence."""
        if status == "untested" and self.doubtful["pass"] and not self.doubtful["untested"]:
            self.evidence = self.with_gradients = self.thin = 0
            self.resolved.clear()
        self.doubtful[status] += 1
        return self.doubtful["untested"] > 0

    def _note_resolutions(self, verdict: "Verdict") -> None:
        """A list of tensors is one output, which an error in all of them would show in the finest."""
        finest: dict[str, float] = {}
        for each in (each for each in verdict.outputs if each.has_size):
            finest[owner(each.slot)] = min(each.resolution, finest.get(owner(each.slot), math.inf))
        for name, resolution in finest.items():
            self.resolved.setdefault(name, []).append(resolution)

    def _judged(self, outcome: "Outcome") -> None:
        if outcome.verdict.method == "sampled":
            self.method = "sampled"
        self.failed += outcome.status == "fail"
        self.inconclusive += outcome.status == "inconclusive"
        self.untested.update(
            f"{slot}, which the kernel does not return" for slot in outcome.unreturned if outcome.status != "fail"
        )
        if outcome.status == "pass":
            verdict = outcome.verdict
            self.passed += 1
            self.compared += outcome.is_compared
            self.usage = max(self.usage, verdict.usage)
            self.spread = self.spread if verdict.spread is None else max(self.spread or 0.0, verdict.spread)


def is_judged(row: list[Cell]) -> bool:
    """To learn that torch lacks an operator on a device is a result too."""
    return any(cell.status != "nothing judged" for cell in row) or all(cell.word == "unsupported" for cell in row)


@dataclass(repr=False)
class Report:
    """The result of a run. `str()` gives what the command line prints.

    Attributes:
        ok: Whether the run ended with no finding, and judged something of every kernel. That needs a case with at least
            two elements along each axis, unless the limits keep an axis smaller.
        findings: The errors, each a `Finding`.
        warnings: The findings that do not fail the run.
        known: The findings that the list of known failures accepts.
        stale: A line for each known failure that no longer happens.
        seed: The seed that repeats the run.
        counts: The numbers of cases that `passed`, `failed`, were `inconclusive` or `refused`; and of `findings`,
            `warnings` and `known`.
        resolution: The smallest relative error that the run would have rejected. One failing case fails a run, so each
            output counts with the finest resolution that a case reached. This is the coarsest output's, and is infinite
            if no case was evidence. A fault that shows only at some sizes or values may have to be larger.
        method: `"sampled"` if any case's errors came from sampled rounding, else `"derived"`.
        cells: One for each kernel and dtype, with its own `resolution` and `method`, and each output's `resolutions`.
    """

    seed: int
    suites: tuple[str, ...]
    strict: bool
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    known: list[Finding] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    interrupted: bool = False
    seconds: float = 0.0
    has_list: bool = False  # of known failures

    @property
    def ok(self) -> bool:
        """Whether the run ended with no finding, and judged something of every kernel."""
        return self.status == "pass"

    @property
    def status(self) -> str:
        if self.findings:
            return "fail"
        if self.interrupted:
            return "interrupted"
        has_result = any(cell.status != "nothing judged" for cell in self.cells)
        return "pass" if has_result and all(map(is_judged, self.rows.values())) else "nothing judged"

    @property
    def resolution(self) -> float:
        """The smallest relative error that the run would have rejected, in whichever output, kernel and dtype.

        Only cells with evidence count. Without any it is infinite.
        """
        return max((cell.resolution for cell in self.cells if cell.evidence), default=math.inf)

    @property
    def method(self) -> "Method":
        return "sampled" if any(cell.method == "sampled" for cell in self.cells) else "derived"

    @property
    def counts(self) -> dict[str, int]:
        """The cases that `passed`, `failed`, were `inconclusive` or `refused`; and `findings`, `warnings`, `known`."""
        cases = {name: sum(getattr(cell, name) for cell in self.cells) for name in CASE_COUNTS}
        return cases | {name: len(getattr(self, name)) for name in ("findings", "warnings", "known")}

    def to_json(self) -> str:
        """What `--json` writes. See docs/formats.md#reports."""
        return as_json(self).decode()

    @property
    def rows(self) -> dict[tuple[str, str, str], list[Cell]]:
        """The cells of each operator, kernel and device."""
        rows: dict[tuple[str, str, str], list[Cell]] = {}
        for cell in self.cells:
            rows.setdefault((cell.op, cell.kernel, cell.device), []).append(cell)
        return rows

    @property
    def dtypes(self) -> list[str]:
        return [dtype for dtype in NAMES if any(cell.dtype == dtype for cell in self.cells)]

    def add(self, finding: Finding, cells: list[Cell]) -> None:
        """File a finding, and count it in those of its kernel's cells that it is about."""
        level = finding.level
        {"fail": self.findings, "warn": self.warnings, "known": self.known}[level].append(finding)
        for cell in (cell for cell in cells if cell.dtype in finding.dtypes):
            cell.errors += level == "fail"
            cell.warnings += level == "warn"
            cell.known += level == "known"
            cell.findings.append(finding)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return str(self)

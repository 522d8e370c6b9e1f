"""One kernel's part in a run: counting its units' records, explaining what failed, and reporting it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from accel.registry import Kernel
from accel.reports.report import Cell, Report
from accel.validation.experiments import Failure
from accel.validation.findings import Archive, write_up
from accel.validation.grouping import Fault, Grouper
from accel.validation.known import Ledger
from accel.validation.runners import make_runner
from accel.validation.settings import Settings
from accel.validation.trial import Examiner, Outcome
from accel.validation.units import Record, Unit
from refimpl.generation.plan import plan
from refimpl.generation.settling import cost
from refimpl.generation.space import Recipe, Space
from refimpl.limits import Limits

_FATAL = ("crash", "timeout", "out of memory")


@dataclass
class _Tally:
    """One unit's records. They are kept apart so that the order in which units finish changes nothing."""

    cell: Cell
    ran: list[tuple[Space, Recipe]] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    unsteady: list[Failure] = field(default_factory=list)


class KernelRun:
    def __init__(self, kernel: Kernel, device: str, units: Sequence[Unit], settings: Settings) -> None:
        self.kernel, self.device, self.units, self.settings = kernel, device, units, settings
        self.spaces, self.title = [unit.space for unit in units], f"{kernel.operator.name} · {kernel.name}"
        self.examiner = Examiner(kernel, make_runner(kernel, device, settings), settings.timeout)
        self.archive = Archive(kernel, device, settings)
        self.grouper = Grouper(self.examiner, self.archive.save)
        self.cells = [Cell(kernel.operator.name, kernel.name, device, space.dtype) for space in self.spaces]
        self.refusals: list[Failure] = []
        self.unsteady: list[Failure] = []
        self.has_begun = False
        self._tallies = {unit: _Tally(cell) for unit, cell in zip(units, self.cells)}
        self._fatal: set[str] = set()

    def note(self, unit: Unit, record: Record) -> None:
        self.has_begun, self.examiner.pace = True, self.examiner.pace.joined(record.pace)
        tally, space, planned = self._tallies[unit], unit.space, unit.cases[record.position]
        if (outcome := record.light().outcome) is None:
            return
        tally.cell.count(space, planned, outcome)
        if record.is_first_pass:
            self.examiner.passing[space] = planned.recipe
        if outcome.status == "fail":
            history = tuple(tally.ran[len(tally.ran) - record.earlier :])
            tally.failures.append(Failure(space, planned.recipe, planned.suite, outcome, history))
            if outcome.symptom in _FATAL and outcome.symptom not in self._fatal:
                self._fatal.add(outcome.symptom)
                self.archive.save(outcome)
        elif outcome.unsteady:
            unsteady = Outcome("fail", outcome.case, "unsteady", outcome.unsteady)
            tally.unsteady.append(Failure(space, planned.recipe, planned.suite, unsteady))
        tally.ran.append((space, planned.recipe))

    def explain(self) -> None:
        self._collect()
        self.examiner.restart()
        self.grouper.group()
        self.grouper.faults += self._wrong_declarations()
        self.examiner.runner.stop()

    def _collect(self) -> None:
        tallies, self._tallies = self._tallies.values(), {}
        for tally in tallies:
            self.unsteady += tally.unsteady
            for failure in tally.failures:
                is_declined = failure.outcome.symptom == "refusal" and self.kernel.backend is None
                (self.refusals if is_declined else self.grouper.pending).append(failure)

    def _wrong_declarations(self) -> list[Fault]:
        """The refusals of an unregistered kernel that are about nothing but limits that were declared."""
        declared = _declared(self.kernel.declared)
        if not (self.refusals and declared):
            return []
        grouper = Grouper(self.examiner, lambda outcome: None)
        grouper.pending = [each for each in self.refusals if each.suite == "core"]
        grouper.group()
        wrong = []
        for fault in (each for each in grouper.faults if each.claims):
            about = {cause.limit for cause in fault.causes if cause.holds} or {
                "dtypes" if self._takes_another_dtype(fault) else None
            }
            if about <= declared:
                wrong.append(fault)
        return wrong

    def _takes_another_dtype(self, fault: Fault) -> bool:
        """Whether the dtype is what the kernel refuses: it takes no call in this one, but some in another."""
        if fault.first.space in self.examiner.passing:
            return False
        operator, limits = self.kernel.operator, replace(self.kernel.limits, dtypes={})
        for space in (
            Space(operator, limits, dtype) for dtype in operator.spec.dtypes if dtype != fault.first.space.dtype
        ):
            for planned in plan(space, ["core"], 0)[:1]:
                outcome = self.examiner.run(space, planned.recipe)
                if outcome and outcome.symptom != "refusal":
                    return True
        return False

    def report(self, report: Report, ledger: Ledger) -> None:
        """Add what is known so far."""
        self._collect()
        self.grouper.give_up("not shrunk: the run was interrupted")
        faults = list(self.grouper.faults)
        if self.unsteady:
            first = min(self.unsteady, key=lambda each: cost(each.space, each.recipe))
            faults.append(Fault(first, first.outcome, failures=self.unsteady))
        for fault in faults:
            finding = write_up(fault, self.archive, self.cells)
            is_error = finding.symptom != "unsteady" and (finding.suite != "extreme" or self.settings.strict)
            report._add(
                replace(finding, _is_error=is_error, reason=ledger.reason_for(finding, self.kernel)), self.cells
            )
        if not report._interrupted:
            ledger.cover(self.kernel, self.cells, self.settings.suites)
        self.archive.tidy()
        for cell, space in zip(self.cells, self.spaces):
            cell.held = _held(space)
        report._cells += self.cells


def _declared(limits: Limits) -> set[str | None]:
    words = {"dtypes": limits.dtypes, "layouts": limits.layouts, "where": limits.where, "grad": limits.grad}
    named = {f"axes:{name}" for name in limits.axes} | {f"options:{name}" for name in limits.options}
    return {*(word for word, value in words.items() if value), *named}


def _held(space: Space) -> list[str]:
    """What a pass says nothing about: options that kept one value, and gradients that were never asked for."""
    operator = space.operator
    options = [f"{name}={space.knobs[name][0]!r}" for name in operator.kernel_options if len(space.knobs[name]) == 1]
    return options + ["gradients"] * (bool(operator.upstream) and not operator.is_backward and not space.has_gradients)

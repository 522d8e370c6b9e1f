"""One kernel's part in a run: counting its units' records, and reporting what came of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from accel.dispatch.registry import Kernel
from accel.reports.report import Cell, Report
from accel.validation.diagnosis.experiments import Failure
from accel.validation.diagnosis.grouping import Fault
from accel.validation.findings import Archive, write_up
from accel.validation.known import Ledger
from accel.validation.omissions import held_options, left_out, never_taken
from accel.validation.runners import make_runner
from accel.validation.settings import Settings
from accel.validation.steering import PURPOSE as STEERED
from accel.validation.triage import Triage
from accel.validation.trial import Examiner, Outcome
from accel.validation.units import Record, Unit
from refimpl.cases.constraints import cost
from refimpl.cases.space import Recipe, Space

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
        self.caveats = self.examiner.runner.caveats
        self.archive = Archive(kernel, device, settings)
        self.triage = Triage(kernel, self.examiner, self.archive.save, settings.heat_maps)
        self.cells = [Cell(kernel.operator.name, kernel.name, device, space.dtype) for space in self.spaces]
        self.unsteady: list[Failure] = []
        self.has_begun = False
        self._tallies = {unit: _Tally(cell) for unit, cell in zip(units, self.cells)}
        self._fatal: set[str] = set()

    def note(self, unit: Unit, record: Record) -> None:
        self.has_begun, self.examiner.pace = True, self.examiner.pace.joined(record.pace)
        tally, space, planned = self._tallies[unit], unit.space, record.planned
        if (outcome := record.light().outcome) is None:
            return
        if record.earlier is not None:
            history = tally.ran[len(tally.ran) - record.earlier :] if outcome.status == "fail" else []
            tally.ran.append((space, planned.recipe))
        if outcome.symptom == "refusal" and planned.purpose == STEERED:
            return  # a guess at what the kernel takes
        tally.cell.count(space, planned, outcome, is_thin=space.thin_axes(planned.recipe) > unit.thinnest)
        if record.is_first_pass:
            self.examiner.passing[space] = planned.recipe
        if outcome.status == "fail":
            tally.failures.append(Failure(space, planned.recipe, planned.suite, outcome, tuple(history)))
            if outcome.symptom in _FATAL and outcome.symptom not in self._fatal:
                self._fatal.add(outcome.symptom)
                self.archive.save(outcome)
        elif outcome.unsteady:
            unsteady = Outcome("fail", outcome.case, "unsteady", outcome.unsteady)
            tally.unsteady.append(Failure(space, planned.recipe, planned.suite, unsteady))

    def collect(self) -> Triage:
        """Hand the failures over, in the order of the units."""
        tallies, self._tallies = self._tallies.values(), {}
        for tally in tallies:
            self.unsteady += tally.unsteady
            for failure in tally.failures:
                self.triage.add(failure)
        return self.triage

    def report(self, report: Report, ledger: Ledger) -> None:
        """Add what is known so far."""
        grouper = self.collect().grouper
        grouper.give_up("not shrunk: the run was interrupted")
        faults = list(grouper.faults)
        if self.unsteady:
            first = min(self.unsteady, key=lambda each: cost(each.space, each.recipe))
            faults.append(Fault(first, first.outcome, failures=self.unsteady))
        for fault in faults:
            finding = write_up(fault, self.archive, self.cells, self.examiner.runner.carried)
            is_error = finding.symptom != "unsteady" and (finding.suite != "extreme" or self.settings.strict)
            report.add(replace(finding, is_error=is_error, reason=ledger.reason_for(finding, self.kernel)), self.cells)
        if not report.interrupted:
            ledger.cover(self.kernel, self.cells, self.settings.suites)
        self.archive.tidy()
        for cell, space in zip(self.cells, self.spaces):
            cell.held = held_options(space)
            cell.left_out = [*left_out(space, self.kernel.dtypes, self.device, self.settings.suites), *self.caveats]
            cell.left_out += never_taken(space, cell)
        report.cells += self.cells

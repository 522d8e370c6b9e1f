"""One kernel's part in a run: counting its units' records, and reporting what came of them and what was left out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from accel.dispatch.registry import Kernel
from accel.reports.report import Cell, Report
from accel.validation.diagnosis.experiments import Failure
from accel.validation.diagnosis.grouping import Fault
from accel.validation.findings import Archive, write_up
from accel.validation.known import Ledger
from accel.validation.runners import make_runner
from accel.validation.settings import Settings
from accel.validation.steering import PURPOSE as STEERED
from accel.validation.triage import Triage
from accel.validation.trial import Examiner, Outcome
from accel.validation.units import Record, Unit
from refimpl.cases.constraints import cost
from refimpl.cases.plan import SUITES
from refimpl.cases.space import Recipe, Space
from refimpl.core.errors import listing
from refimpl.core.layouts import LAYOUTS
from refimpl.core.limits import describe

_FATAL = ("crash", "timeout", "out of memory")
_SUITES = {
    "core": "the core suite (sizes, layouts, options and finite values)",
    "extreme": "the extreme suite (NaN, infinity, overflow and invalid calls)",
    "huge": "the huge suite (offsets past 2³¹)",
}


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


def held_options(space: Space) -> list[str]:
    """The options that kept one value, each with that value."""
    knobs = space.knobs
    return [f"{name}={knobs[name][0]!r}" for name in space.operator.kernel_options if len(knobs[name]) == 1]


def left_out(space: Space, dtypes: Collection[str], device: str, suites: Collection[str]) -> Iterator[str]:
    """The rest of what the run's settings and the kernel's limits kept from being tried."""
    operator, spec, limits = space.operator, space.spec, space.limits
    yield from (_SUITES[suite] for suite in SUITES if suite not in suites)
    yield from (dtype for dtype in spec.dtypes if dtype not in dtypes)
    if not (operator.upstream or spec.in_place):
        yield "gradients, which the operator does not define"
    elif operator.upstream and not operator.is_backward and not space.has_gradients:
        yield "gradients"
    if limits.layouts is not None and (others := [name for name in LAYOUTS if name not in limits.layouts]):
        yield f"{listing(others)} layouts"
    yield from (f"{axis} other than {describe(sizes)}" for axis, sizes in space.listed.items())
    for name, values in limits.options.items():
        if len(values) > 1:
            yield f"{name} other than {listing(map(repr, values), 'or')}"
    yield from (f"calls that {rule.name} rules out" for rule in limits.where)
    if "core" in suites and device.startswith("cpu") and any(x.accelerators_only for x in spec.regressions.values()):
        yield "the large regression cases, which run on accelerators only"


def never_taken(space: Space, cell: Cell) -> Iterator[str]:
    """What an unregistered kernel refused every time, in a dtype in which it passed other cases."""
    if not (cell.refused and cell.evidence):
        return
    if space.has_gradients and not cell.with_gradients:
        yield "gradients, which it refused"
    missed = {knob: values - cell.tried.get(knob, set()) for knob, values in cell.refused_values.items()}
    for knob in (knob for knob in space.knobs if missed.get(knob)):
        if knob.startswith("layout:"):
            kinds = sorted({variant.partition(":")[0] for variant in missed[knob]})
            yield f"some {listing(kinds)} layouts of {knob.partition(':')[2]}, which it refused"
        elif knob in space.operator.kernel_options:
            yield f"{knob}={listing(sorted(map(repr, missed[knob])), 'or')}, which it refused"

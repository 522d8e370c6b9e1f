"""One kernel's part in a run: counting its units' records, and reporting what came of them and what was left out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from accel.dispatch.registry import BUILT_IN, Kernel
from accel.reports.finding import Finding
from accel.reports.report import Cell, Report, Searched
from accel.validation.declaration import Attempt, suggest
from accel.validation.diagnosis.experiments import Failure
from accel.validation.diagnosis.grouping import Fault
from accel.validation.findings import Archive, gathered, write_up
from accel.validation.known import Ledger
from accel.validation.outcome import CAUTIONS, DECLINING, Outcome
from accel.validation.runners import make_runner
from accel.validation.search import SEARCHED
from accel.validation.settings import Settings
from accel.validation.steering import PURPOSE as STEERED
from accel.validation.triage import Triage
from accel.validation.trial import Examiner
from accel.validation.units import Record, Summary, Unit
from refimpl.cases.constraints import cost
from refimpl.cases.plan import SUITES
from refimpl.cases.space import Recipe, Space
from refimpl.core.errors import listing
from refimpl.core.layouts import LAYOUTS, needs
from refimpl.core.limits import describe

_FATAL = ("crash", "timeout", "out of memory")
_LONGEST_HISTORY, _MOST_ATTEMPTS = 1000, 3000
# A long search fails in the same way again and again. Of each kind it keeps so many cases, or so much cost.
_MOST_KEPT, _DEAREST_KEPT = 300, 60_000_000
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
    cautions: list[Failure] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    kept: Counter[tuple[str, str]] = field(default_factory=Counter)  # the cost of the search's failures, by their kind
    summary: Summary | None = None

    def keeps(self, failure: Failure) -> bool:
        if has_room := self.kept[failure.outcome.kind] < _DEAREST_KEPT:
            self.kept[failure.outcome.kind] += max(cost(failure.space, failure.recipe), _DEAREST_KEPT // _MOST_KEPT)
        return has_room


class KernelRun:
    def __init__(self, kernel: Kernel, device: str, units: Sequence[Unit], settings: Settings) -> None:
        self.kernel, self.device, self.units, self.settings = kernel, device, units, settings
        self.spaces, self.title = [unit.space for unit in units], f"{kernel.operator.name} · {kernel.name}"
        self.examiner = Examiner(kernel, make_runner(kernel, device, settings), settings.timeout)
        self.caveats = self.examiner.runner.caveats
        self.archive = Archive(kernel, device, settings)
        self.triage = Triage(kernel, self.examiner, self.archive.save, settings.heat_maps)
        self.cells = [Cell(kernel.operator.name, kernel.name, device, space.dtype) for space in self.spaces]
        self.cautions: list[Failure] = []
        self.has_begun = self.has_failed = self._is_collected = False
        self._tallies = {unit: _Tally(cell) for unit, cell in zip(units, self.cells)}
        self._fatal: set[str] = set()

    def note(self, unit: Unit, record: Record | Summary) -> None:
        tally, space = self._tallies[unit], unit.space
        if isinstance(record, Summary):
            tally.summary = record
            return
        self.has_begun, self.examiner.pace = True, self.examiner.pace.joined(record.pace)
        if (outcome := record.light().outcome) is None:
            return
        planned, earlier = record.planned, min(record.earlier, _LONGEST_HISTORY)
        history = tally.ran[max(len(tally.ran) - earlier, 0) :] if outcome.status == "fail" else []
        tally.ran.append((space, planned.recipe))
        if planned.suite == "core" and outcome.status != "untested" and len(tally.attempts) < _MOST_ATTEMPTS:
            tally.attempts.append(Attempt(space, planned.recipe, outcome.symptom))
        if outcome.symptom in DECLINING and planned.purpose == STEERED:
            return  # a guess at what the kernel takes
        tally.cell.count(space, planned, outcome, is_thin=space.thin_axes(planned.recipe) > unit.thinnest)
        if record.is_first_pass:
            self.examiner.passing[space] = planned.recipe
        noted = [Outcome("fail", outcome.case, symptom, text) for symptom, text in outcome.cautions.items()]
        for each in [outcome] if outcome.status == "fail" else noted:
            failure = Failure(space, planned.recipe, planned.suite, each, tuple(history))
            if planned.purpose not in SEARCHED or tally.keeps(failure):
                (tally.cautions if each.symptom in CAUTIONS else tally.failures).append(failure)
        if outcome.status == "fail":
            is_allowed = outcome.symptom == "refusal" and unit.may_refuse
            self.has_failed |= not is_allowed and (planned.suite != "extreme" or self.settings.strict)
            if outcome.symptom in _FATAL and outcome.symptom not in self._fatal:
                self._fatal.add(outcome.symptom)
                self.archive.save(outcome)

    def collect(self) -> Triage:
        """Hand the failures over, in the order of the units."""
        for tally in () if self._is_collected else self._tallies.values():
            self.cautions += tally.cautions
            for failure in tally.failures:
                self.triage.add(failure)
        self._is_collected = True
        if self.settings.fail_fast:  # a warning would take as long to shrink as an error
            self.triage.grouper.give_up("not shrunk: the run was to fail fast")
        return self.triage

    def report(self, report: Report, ledger: Ledger, *, is_stopped: bool = False) -> None:
        """Add what is known so far. `is_stopped` says that the run ended at its first failure."""
        for finding in self._findings(ledger):
            report.add(finding, self.cells)
        summaries = [tally.summary for tally in self._tallies.values()]
        if not report.interrupted and all(each and not each.untested and not each.ended_early for each in summaries):
            ledger.cover(self.kernel, self.cells, self.settings.suites)
        self.archive.tidy()
        unreached = _unreached(list(filter(None, summaries)))
        for cell, space, summary in zip(self.cells, self.spaces, summaries):
            cell.held, cell.is_native = held_options(space), self.kernel.is_native
            cell.left_out = [*left_out(space, self.kernel.dtypes, self.device, self.settings.suites), *self.caveats]
            cell.left_out += never_taken(space, cell)
            if space.limits.batch_invariant and not cell.compared:
                cell.left_out.append("batch invariance, since no rows of a passing case could be run alone")
            if summary is None:
                cell.left_out += ["the cases after the first failure"] * is_stopped
                continue
            cell.untested += summary.untested
            if "core" in self.settings.suites:
                cell.searched = Searched(summary.coverage, summary.paths, summary.path_changes, unreached)
                cell.ended_early = summary.ended_early
        report.cells += self.cells

    def _findings(self, ledger: Ledger) -> list[Finding]:
        grouper = self.collect().grouper
        grouper.give_up("not shrunk: the run was interrupted")
        faults = list(grouper.faults)
        for symptom in CAUTIONS:
            if alike := [each for each in self.cautions if each.outcome.symptom == symptom]:
                first = min(alike, key=lambda each: (each.suite != "core", cost(each.space, each.recipe)))
                faults.append(Fault(first, first.outcome, failures=alike))
        findings = []
        for fault in faults:
            finding = write_up(fault, faults, self.archive, self.cells, self.examiner.runner.carried)
            is_error = finding.symptom not in CAUTIONS and (finding.suite != "extreme" or self.settings.strict)
            findings.append(replace(finding, is_error=is_error, reason=ledger.reason_for(finding, self.kernel)))
        if self.kernel.backend in BUILT_IN or self.kernel.is_native or ledger.known or self.settings.fail_fast:
            return findings
        declaration = suggest([each for tally in self._tallies.values() for each in tally.attempts])
        return gathered(faults, findings, declaration) if declaration else findings


def _unreached(summaries: Sequence[Summary]) -> dict[str, list[int]]:
    """By file, the lines that no case of any dtype ran, in the functions that some case entered."""
    missed = {line for each in summaries for line in each.lines}.difference(*(each.reached for each in summaries))
    by_file = defaultdict(list)
    for file, line in sorted(missed):
        by_file[file].append(line)
    return dict(by_file)


def held_options(space: Space) -> list[str]:
    """The options that kept one value, each with that value."""
    knobs = space.knobs
    return [f"{name}={knobs[name][0]!r}" for name in space.operator.kernel_options if len(knobs[name]) == 1]


def left_out(space: Space, dtypes: Collection[str], device: str, suites: Collection[str]) -> Iterator[str]:
    """The rest of what the run's settings and the kernel's limits kept from being tried."""
    operator, spec, limits = space.operator, space.spec, space.limits
    yield from (_SUITES[suite] for suite in SUITES if suite not in suites)
    yield from (dtype for dtype in spec.dtypes if dtype not in dtypes)
    yield from operator.oracle.remarks if operator.oracle else ()
    if not (operator.upstream or spec.in_place):
        yield "gradients, which the operator does not define"
    elif operator.upstream and not operator.is_backward and not space.has_gradients:
        yield "gradients"
    if limits.layouts is not None and (others := [name for name in LAYOUTS if name not in limits.layouts]):
        yield f"{listing(others)} layouts"
    for axis, sizes in space.listed.items():
        yield f"{axis} other than {describe(sizes)}".replace("other than at most", "above")
    for name, values in limits.options.items():
        if len(values) > 1:
            yield f"{name} other than {listing(map(repr, values), 'or')}"
    yield from (f"calls that {rule.name} rules out" for rule in limits.where)
    if "core" in suites and device.startswith("cpu") and any(x.accelerators_only for x in spec.regressions.values()):
        yield "the large regression cases, which run on accelerators only"


def never_taken(space: Space, cell: Cell) -> Iterator[str]:
    """What was refused or went unjudged every time, in a dtype in which the kernel passed other cases."""
    if not cell.evidence:
        return
    if space.has_gradients and not cell.with_gradients and (cell.refused or not cell.failed):
        yield "gradients, which it refused" if cell.refused else "gradients, since no case with them gave evidence"
    missed = {knob: values - cell.tried.get(knob, set()) for knob, values in cell.refused_values.items()}
    for knob in (knob for knob in space.knobs if missed.get(knob)):
        if knob.startswith("layout:"):
            kinds = sorted({kind for variant in missed[knob] for kind in needs(variant)})
            yield f"some {listing(kinds)} layouts of {knob.partition(':')[2]}, which it refused"
        elif knob in space.operator.kernel_options:
            yield f"{knob}={listing(sorted(map(repr, missed[knob])), 'or')}, which it refused"

"""A run: plan every kernel's cases, run them all, then explain what failed."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from threadpoolctl import threadpool_limits

from accel.registry import Kernel
from accel.reports.report import Cell, Report
from accel.validation.experiments import Failure
from accel.validation.findings import Archive, write_up
from accel.validation.grouping import Fault, Grouper
from accel.validation.runners import make_runner
from accel.validation.settings import Settings
from accel.validation.trial import Examiner, Outcome
from accel.validation.worker import warm_up
from refimpl.errors import InvalidInput
from refimpl.generation.chance import draw_recipes
from refimpl.generation.plan import SUITES, Planned, plan
from refimpl.generation.settling import cost
from refimpl.generation.space import Space
from refimpl.limits import Limits

LARGEST_COST = 1 << 32
_MOST_LOST = 45.0  # seconds of one dtype's cases that may go to hangs and restarts before the rest are dropped
_FATAL = ("crash", "timeout", "out of memory")

Progress = Callable[[str, int, int], None]  # what is going on, cases done, cases in all
Watch = Callable[[Planned, Outcome], None]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the report of what had been run."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


@dataclass
class _Job:
    kernel: Kernel
    device: str
    spaces: list[Space]
    cases: list[list[Planned]] = field(default_factory=list)  # for each space


def run_campaign(
    kernels: Sequence[tuple[Kernel, str]],
    settings: Settings,
    progress: Progress | None = None,
    watch: Watch | None = None,
) -> Report:
    """Validate each kernel on its device. `watch` is shown the outcome of every planned case."""
    report = Report(settings.seed, settings.suites, settings.strict)
    started = time.monotonic()
    try:
        if settings.isolate:
            warm_up()
        jobs = _plan(kernels, settings)
        counter = _Counter(progress, sum(len(cases) for job in jobs for cases in job.cases))
        # The worker needs the other cores meanwhile, and small products gain nothing from threads.
        with threadpool_limits(1, "blas"):
            for job in jobs:
                _KernelRun(job, settings, report, counter).run(watch)
    except KeyboardInterrupt:
        report._interrupted = True
        raise Interrupted(report) from None
    finally:
        report._seconds = time.monotonic() - started
    return report


def _plan(kernels: Sequence[tuple[Kernel, str]], settings: Settings) -> list[_Job]:
    jobs = [_Job(k, device, [Space(k.operator, k.limits, dtype) for dtype in k.dtypes]) for k, device in kernels]
    spaces = [space for job in jobs for space in job.spaces]
    drawn = iter(draw_recipes(spaces, settings.examples * ("core" in settings.suites), settings.seed))
    for job in jobs:
        for space in job.spaces:
            cases = plan(space, settings.suites, settings.seed, on_accelerator=not job.device.startswith("cpu"))
            job.cases.append(cases + [Planned(recipe, "core", "random") for recipe in next(drawn)])
            if large := next((each for each in cases if cost(space, each.recipe) > LARGEST_COST), None):
                sizes = ", ".join(f"{axis}={large.recipe[axis]}" for axis in space.free_axes)
                raise InvalidInput(
                    f"the limits on axes ask for a case with {sizes}: more than the {LARGEST_COST:,} numbers that the "
                    "oracle takes on. Give a range, whose far end need not be tried."
                )
        if "core" in settings.suites and not any(job.cases):
            named = ", ".join(
                [*(f"axes[{a!r}]" for a in job.kernel.limits.axes), *(c.name for c in job.kernel.limits.where)]
            )
            raise InvalidInput(
                f"no call of {job.kernel.operator.name} was found that meets the limits: check {named or 'options'}."
            )
    return jobs


class _Counter:
    def __init__(self, progress: Progress | None, total: int) -> None:
        self.progress, self.done, self.total = progress, 0, total

    def show(self, text: str, more: int = 0) -> None:
        self.done += more
        if self.progress:
            self.progress(text, self.done, self.total)


class _KernelRun:
    def __init__(self, job: _Job, settings: Settings, report: Report, counter: _Counter) -> None:
        self.job, self.kernel, self.settings, self.report, self.counter = job, job.kernel, settings, report, counter
        self.examiner = Examiner(job.kernel, make_runner(job.kernel, job.device, settings), settings.timeout)
        self.archive = Archive(job.kernel, job.device, settings)
        self.grouper = Grouper(self.examiner, self.archive.save)
        self.cells = [Cell(job.kernel.operator.name, job.kernel.name, job.device, space.dtype) for space in job.spaces]
        self.refusals: list[Failure] = []
        self.unsteady: list[Failure] = []
        self._lost = dict.fromkeys(job.spaces, -settings.timeout)
        self._title = f"{job.kernel.operator.name} · {job.kernel.name}"

    def run(self, watch: Watch | None) -> None:
        try:
            for space, cell, planned in self._in_order():
                self.counter.show(f"{self._title} · {space.dtype}", 1)
                self._run_case(space, cell, planned, watch)
            self.counter.show(f"{self._title} · shrinking")
            self.examiner.restart()
            self.grouper.group()
            self.grouper.faults += self._wrong_declarations()
        finally:
            self.examiner.runner.stop()
            self.grouper.give_up("not shrunk: the run was interrupted")
            self._report()

    def _in_order(self) -> Iterator[tuple[Space, Cell, Planned]]:
        """Invalid calls go last: a kernel that accepts one may spoil its own memory."""
        rows = [
            (s, cell, each) for s, cell, cases in zip(self.job.spaces, self.cells, self.job.cases) for each in cases
        ]
        yield from sorted(rows, key=lambda row: (row[2].recipe["invalid"] is not None, SUITES.index(row[2].suite)))

    def _run_case(self, space: Space, cell: Cell, planned: Planned, watch: Watch | None) -> None:
        if self._lost[space] > _MOST_LOST:
            cell.untested["cases dropped after repeated crashes or hangs"] += 1
            return
        started, was_fresh = time.monotonic(), self.examiner.runner.is_fresh
        outcome = self.examiner.run(space, planned.recipe)
        if outcome is None:
            return
        if self.settings.isolate and (was_fresh or self.examiner.runner.is_fresh):
            self._lost[space] += time.monotonic() - started
        cell.count(space, planned, outcome)
        if watch:
            watch(planned, outcome)
        if outcome.status == "fail":
            light = replace(outcome, key=None, results={})
            failure = Failure(space, planned.recipe, planned.suite, light, tuple(self.examiner.history[:-1]))
            is_declined = outcome.symptom == "refusal" and self.kernel.backend is None
            (self.refusals if is_declined else self.grouper.pending).append(failure)
            if outcome.symptom in _FATAL and not any(
                f.outcome.symptom == outcome.symptom for f in self.grouper.pending[:-1]
            ):
                self.archive.save(outcome)
        elif outcome.unsteady:
            unsteady = Outcome("fail", outcome.case, "unsteady", outcome.unsteady)
            self.unsteady.append(Failure(space, planned.recipe, planned.suite, unsteady))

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

    def _report(self) -> None:
        faults = list(self.grouper.faults)
        if self.unsteady:
            first = min(self.unsteady, key=lambda each: cost(each.space, each.recipe))
            faults.append(Fault(first, first.outcome, failures=self.unsteady))
        for fault in faults:
            finding = write_up(fault, self.archive, self.cells)
            is_error = finding.symptom != "unsteady" and (finding.suite != "extreme" or self.settings.strict)
            (self.report.findings if is_error else self.report.warnings).append(replace(finding, _is_error=is_error))
            for cell in (cell for cell in self.cells if cell.dtype in finding.dtypes):
                cell.errors, cell.warnings = cell.errors + is_error, cell.warnings + (not is_error)
        self.archive.tidy()
        for cell, space in zip(self.cells, self.job.spaces):
            cell.held = _held(space)
        self.report._cells += self.cells


def _declared(limits: Limits) -> set[str | None]:
    words = {"dtypes": limits.dtypes, "layouts": limits.layouts, "where": limits.where, "grad": limits.grad}
    named = {f"axes:{name}" for name in limits.axes} | {f"options:{name}" for name in limits.options}
    return {*(word for word, value in words.items() if value), *named}


def _held(space: Space) -> list[str]:
    """What a pass says nothing about: options that kept one value, and gradients that were never asked for."""
    operator = space.operator
    options = [f"{name}={space.knobs[name][0]!r}" for name in operator.kernel_options if len(space.knobs[name]) == 1]
    return options + ["gradients"] * (bool(operator.upstream) and not operator.is_backward and not space.has_gradients)

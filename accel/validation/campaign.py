"""A run: plan every kernel's units of work, run them here or side by side, then explain what failed."""

import contextlib
import time
from collections.abc import Callable, Sequence

from threadpoolctl import threadpool_limits

from accel.registry import BUILT_IN, Kernel
from accel.reports.report import Report
from accel.validation.jobs import cores, in_processes
from accel.validation.kernel_run import KernelRun
from accel.validation.known import Ledger
from accel.validation.parcel import Parcel
from accel.validation.settings import Settings
from accel.validation.shipping import wrap
from accel.validation.trial import Outcome
from accel.validation.units import Assignment, Unit
from accel.validation.worker import Worker, warm_up
from refimpl.errors import InvalidInput
from refimpl.generation.chance import draw_recipes
from refimpl.generation.plan import Planned, plan
from refimpl.generation.settling import cost
from refimpl.generation.space import Recipe, Space

LARGEST_COST = 1 << 32
_MOST_UNASKED, _FEW_UNITS = 4, 8

Progress = Callable[[str, int, int], None]  # what is going on, cases done, cases in all
Watch = Callable[[Planned, Outcome], None]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the report of what had been run."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


class _Counter:
    def __init__(self, progress: Progress | None, total: int) -> None:
        self.progress, self.done, self.total = progress, 0, total

    def show(self, text: str, more: int = 0) -> None:
        self.done += more
        if self.progress:
            self.progress(text, self.done, self.total)


def run_campaign(
    kernels: Sequence[tuple[Kernel, str]],
    settings: Settings,
    progress: Progress | None = None,
    watch: Watch | None = None,
) -> Report:
    """Validate each kernel on its device. `watch` is shown the outcome of every planned case, and rules out jobs."""
    report = Report(settings.seed, settings.suites, settings.strict, _has_list=settings.known is not None)
    started, runs = time.monotonic(), []
    try:
        if settings.isolate:
            warm_up()
        runs = _plan(kernels, settings)
        units = [unit for run in runs for unit in run.units]
        counter = _Counter(progress, sum(len(unit.cases) for unit in units))
        # The worker needs the other cores meanwhile, and small products gain nothing from threads.
        with threadpool_limits(1, "blas"):
            jobs = min(settings.jobs or _usual_jobs(runs, settings), len(units))
            if is_shared := jobs > 1 and watch is None:
                _run_side_by_side(runs, jobs, counter)
            for run in runs:
                if not is_shared:
                    _run_here(run, counter, watch)
                counter.show(f"{run.title} · shrinking")
                run.explain()
    except KeyboardInterrupt:
        report._interrupted = True
        raise Interrupted(report) from None
    finally:
        ledger = Ledger(settings.known)
        for run in runs:
            run.examiner.runner.stop()
            if run.has_begun or not report._interrupted:
                run.report(report, ledger)
        report.stale = ledger.stale()
        report._seconds = time.monotonic() - started
    return report


def _usual_jobs(runs: Sequence[KernelRun], settings: Settings) -> int:
    """Only our own kernels on a CPU are known to bear running side by side, and only many repay starting the jobs."""
    is_safe = settings.isolate and all(run.kernel.backend in BUILT_IN and run.device == "cpu" for run in runs)
    return min(cores(), _MOST_UNASKED) if is_safe and sum(len(run.units) for run in runs) > _FEW_UNITS else 1


def _run_here(run: KernelRun, counter: _Counter, watch: Watch | None) -> None:
    for unit in run.units:
        counter.show(title := f"{run.title} · {unit.space.dtype}")
        for record in unit.run(run.examiner, isolate=run.settings.isolate):
            run.note(unit, record)
            counter.show(title, 1)
            if watch and record.outcome:
                watch(unit.cases[record.position], record.outcome)


def _run_side_by_side(runs: Sequence[KernelRun], jobs: int, counter: _Counter) -> None:
    """The dearest units go first, so that no job is left with one at the end."""
    work = [(run, unit) for run in runs for unit in run.units]
    work.sort(key=lambda pair: -sum(cost(pair[1].space, each.recipe) for each in pair[1].cases))
    with contextlib.closing(in_processes([_assignment(*pair) for pair in work], jobs)) as records:
        for index, record in records:
            run, unit = work[index]
            run.note(unit, record)
            counter.show(f"{run.title} · {unit.space.dtype}", 1)


def _assignment(run: KernelRun, unit: Unit) -> Parcel:
    worker = run.examiner.runner
    assert isinstance(worker, Worker)
    try:
        return wrap(Assignment(unit, worker, run.settings.timeout))
    except Exception as error:
        raise InvalidInput(f"{run.kernel.name}'s `where` cannot be sent to a job ({error}). Use one job.") from None


def _plan(kernels: Sequence[tuple[Kernel, str]], settings: Settings) -> list[KernelRun]:
    spaces = [[Space(kernel.operator, kernel.limits, dtype) for dtype in kernel.dtypes] for kernel, _ in kernels]
    examples = settings.examples * ("core" in settings.suites)
    drawn = iter(draw_recipes([space for own in spaces for space in own], examples, settings.seed))
    runs = []
    for (kernel, device), own in zip(kernels, spaces):
        units = [_unit(space, device, settings, next(drawn)) for space in own]
        if "core" in settings.suites and not any(unit.cases for unit in units):
            named = ", ".join([*(f"axes[{a!r}]" for a in kernel.limits.axes), *(c.name for c in kernel.limits.where)])
            raise InvalidInput(
                f"no call of {kernel.operator.name} was found that meets the limits: check {named or 'options'}."
            )
        runs.append(KernelRun(kernel, device, units, settings))
    return runs


def _unit(space: Space, device: str, settings: Settings, drawn: Sequence[Recipe]) -> Unit:
    cases = plan(space, settings.suites, settings.seed, on_accelerator=not device.startswith("cpu"))
    if large := next((each for each in cases if cost(space, each.recipe) > LARGEST_COST), None):
        sizes = ", ".join(f"{axis}={large.recipe[axis]}" for axis in space.free_axes)
        raise InvalidInput(
            f"the limits on axes ask for a case with {sizes}: more than the {LARGEST_COST:,} numbers that the "
            "oracle takes on. Give a range, whose far end need not be tried."
        )
    return Unit.of(space, cases + [Planned(recipe, "core", "random") for recipe in drawn])

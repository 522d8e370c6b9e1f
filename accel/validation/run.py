"""A run: plan every kernel's units of work, run them here or side by side, then explain what failed."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from accel.core.devices import device_type, outside_callers_modes
from accel.dispatch.registry import BUILT_IN, Kernel
from accel.reports.report import Report
from accel.runtime.dask import Cluster
from accel.runtime.payload import Payload
from accel.runtime.pool import in_processes
from accel.runtime.runner import IsolatedRunner
from accel.runtime.serialization import wrap
from accel.runtime.worker import warm_up
from accel.validation.budget import Budget
from accel.validation.kernel_run import KernelRun
from accel.validation.known import Ledger
from accel.validation.outcome import Outcome
from accel.validation.planning import plan_runs
from accel.validation.settings import Settings
from accel.validation.units import Assignment, Record, Summary, Unit
from refimpl._numba.threads import cores
from refimpl.cases.plan import Planned
from refimpl.core.errors import InvalidInput

_MOST_UNASKED, _FEW_UNITS = 4, 8

Progress = Callable[[str, int, int | None], None]  # what is going on, cases done, and cases in all if that is known
Watch = Callable[[Planned, Outcome], None]
Executor = Callable[[Sequence[Payload]], Generator[tuple[int, Any], None, None]]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the report of what had been run."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


class _Stopped(Exception):
    """At the first failure, under `fail_fast`."""


class _Course:
    """How far a run has come, and what is left of its budget."""

    def __init__(
        self, runs: Sequence[KernelRun], progress: Progress | None, budget: Budget | None, started: float
    ) -> None:
        self.progress, self.budget, self.started = progress, budget, started
        self.done, self.units = 0, sum(len(run.units) for run in runs)
        self.total = self.waiting = sum(len(unit.cases) for run in runs for unit in run.units)

    def show(self, text: str, more: int = 0) -> None:
        self.done += more
        if self.progress:  # how many cases a search takes is not known ahead
            self.progress(text, self.done, self.total if self.done < self.total else None)

    def note(self, run: KernelRun, unit: Unit, record: Record | Summary) -> None:
        run.note(unit, record)
        self.show(f"{run.title} · {unit.space.dtype}", 1)
        if run.settings.fail_fast and run.has_failed:
            raise _Stopped

    def budgets(self, units: Sequence[Unit], jobs: int) -> list[Budget | None]:
        """Cases are shared evenly. The time that is left goes by the number of constructed cases."""
        if self.budget is None:
            return [None] * len(units)
        waiting, left = max(self.waiting, 1), self.budget.seconds - (time.monotonic() - self.started)
        self.waiting -= sum(len(unit.cases) for unit in units)
        cases = self.budget.cases if math.isinf(self.budget.cases) else max(self.budget.cases // self.units, 1)
        return [Budget(cases, left * min(jobs * max(len(unit.cases), 1) / waiting, 1.0)) for unit in units]


@outside_callers_modes()
def run_campaign(
    kernels: Sequence[tuple[Kernel, str]],
    settings: Settings,
    progress: Progress | None = None,
    watch: Watch | None = None,
    cluster: Cluster | None = None,
) -> Report:
    """Validate each kernel on its device. `watch` is shown the outcome of every planned case, and rules out jobs."""
    report = Report(settings.seed, settings.suites, settings.strict, has_list=settings.known is not None)
    started, runs, is_stopped = time.monotonic(), [], False
    try:
        if settings.isolate and not cluster:
            warm_up()
        runs = plan_runs(kernels, settings)
        report.suites = max((run.settings.suites for run in runs), key=len, default=settings.suites)
        course = _Course(runs, progress, settings.budget, started)
        # The worker needs the other cores meanwhile, and small products gain nothing from threads.
        with threadpool_limits(1, "blas"):
            if cluster:
                _run_on_cluster(runs, cluster, course)
            else:
                for device in dict.fromkeys(run.device for run in runs):
                    _run_on_device([run for run in runs if run.device == device], course, watch)
    except _Stopped:
        is_stopped = True
    except KeyboardInterrupt:
        report.interrupted = True
        raise Interrupted(report) from None
    finally:
        ledger = Ledger(settings.known)
        for run in runs:
            run.examiner.runner.stop()
            if run.has_begun or not (report.interrupted or is_stopped):
                run.report(report, ledger, is_stopped=is_stopped)
        report.stale = ledger.stale()
        report.seconds = time.monotonic() - started
    return report


def _run_on_device(runs: Sequence[KernelRun], course: _Course, watch: Watch | None) -> None:
    """Other devices of its type share the cases. Failures are explained on this one."""
    settings, device = runs[0].settings, runs[0].device
    alike = [each for each in settings.devices if device_type(each) == device_type(device)] or [device]
    jobs = min(max(settings.jobs or _usual_jobs(runs, settings), len(alike)), sum(len(run.units) for run in runs))
    if is_shared := jobs > 1 and watch is None:
        _share(runs, lambda tasks: in_processes(tasks, (alike * jobs)[:jobs]), jobs, course)
    for run in runs:
        if not is_shared:
            _run_here(run, course, watch)
        course.show(f"{run.title} · shrinking")
        run.collect().explain()


def _run_on_cluster(runs: Sequence[KernelRun], cluster: Cluster, course: _Course) -> None:
    """Failures are explained there too, so this machine needs no device."""
    _share(runs, cluster.run, cluster.size(), course)
    course.show("shrinking")
    failed = [run for run in runs if run.collect().is_needed]
    for index, faults in cluster.run([_task(run, run.triage.portable()) for run in failed]):
        failed[index].triage.adopt(faults)


def _usual_jobs(runs: Sequence[KernelRun], settings: Settings) -> int:
    """Only our kernels and torch's on a CPU are known to bear running side by side, and only many repay the jobs."""
    are_known = all(run.kernel.backend in BUILT_IN or run.kernel.is_native for run in runs)
    is_safe = settings.isolate and are_known and all(run.device == "cpu" for run in runs)
    return min(cores(), _MOST_UNASKED) if is_safe and sum(len(run.units) for run in runs) > _FEW_UNITS else 1


def _run_here(run: KernelRun, course: _Course, watch: Watch | None) -> None:
    for unit in run.units:
        course.show(f"{run.title} · {unit.space.dtype}")
        for record in unit.run(run.examiner, *course.budgets([unit], 1), isolate=run.settings.isolate):
            if watch and isinstance(record, Record) and record.outcome:
                watch(record.planned, record.outcome)
            course.note(run, unit, record)


def _share(runs: Sequence[KernelRun], execute: Executor, jobs: int, course: _Course) -> None:
    """The units with the most cases go first, so that no job is left with one at the end."""
    work = sorted(((run, unit) for run in runs for unit in run.units), key=lambda pair: -len(pair[1].cases))
    budgets = course.budgets([unit for _, unit in work], jobs)
    with contextlib.closing(execute([_assignment(*pair, budget) for pair, budget in zip(work, budgets)])) as records:
        for index, record in records:
            course.note(*work[index], record)


def _assignment(run: KernelRun, unit: Unit, budget: Budget | None) -> Payload:
    worker = run.examiner.runner
    assert isinstance(worker, IsolatedRunner)
    return _task(run, Assignment(unit, worker, run.settings.timeout, budget))


def _task(run: KernelRun, content: object) -> Payload:
    try:
        return wrap(content)
    except Exception as error:
        raise InvalidInput(f"{run.kernel.name}'s `where` cannot be sent to a job ({error}). Use one job.") from None

"""A run: plan every kernel's units of work, run them here or side by side, then explain what failed."""

import contextlib
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from accel.core.devices import device_type
from accel.dispatch.registry import BUILT_IN, Kernel
from accel.reports.report import Report
from accel.runtime.dask import Cluster
from accel.runtime.payload import Payload
from accel.runtime.pool import in_processes
from accel.runtime.runner import IsolatedRunner
from accel.runtime.serialization import wrap
from accel.runtime.worker import warm_up
from accel.validation.kernel_run import KernelRun
from accel.validation.known import Ledger
from accel.validation.planning import plan_runs
from accel.validation.settings import Settings
from accel.validation.trial import Outcome
from accel.validation.units import Assignment, Unit
from refimpl._numba.threads import cores
from refimpl.cases.constraints import cost
from refimpl.cases.plan import Planned
from refimpl.core.errors import InvalidInput

_MOST_UNASKED, _FEW_UNITS = 4, 8

Progress = Callable[[str, int, int], None]  # what is going on, cases done, cases in all
Watch = Callable[[Planned, Outcome], None]
Executor = Callable[[Sequence[Payload]], Generator[tuple[int, Any], None, None]]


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
            self.progress(text, self.done, max(self.total, self.done))  # refusals lead to further cases


def run_campaign(
    kernels: Sequence[tuple[Kernel, str]],
    settings: Settings,
    progress: Progress | None = None,
    watch: Watch | None = None,
    cluster: Cluster | None = None,
) -> Report:
    """Validate each kernel on its device. `watch` is shown the outcome of every planned case, and rules out jobs."""
    report = Report(settings.seed, settings.suites, settings.strict, has_list=settings.known is not None)
    started, runs = time.monotonic(), []
    try:
        if settings.isolate and not cluster:
            warm_up()
        runs = plan_runs(kernels, settings)
        units = [unit for run in runs for unit in run.units]
        counter = _Counter(progress, sum(len(unit.cases) for unit in units))
        # The worker needs the other cores meanwhile, and small products gain nothing from threads.
        with threadpool_limits(1, "blas"):
            if cluster:
                _run_on_cluster(runs, cluster, counter)
            else:
                for device in dict.fromkeys(run.device for run in runs):
                    _run_on_device([run for run in runs if run.device == device], counter, watch)
    except KeyboardInterrupt:
        report.interrupted = True
        raise Interrupted(report) from None
    finally:
        ledger = Ledger(settings.known)
        for run in runs:
            run.examiner.runner.stop()
            if run.has_begun or not report.interrupted:
                run.report(report, ledger)
        report.stale = ledger.stale()
        report.seconds = time.monotonic() - started
    return report


def _run_on_device(runs: Sequence[KernelRun], counter: _Counter, watch: Watch | None) -> None:
    """Other devices of its type share the cases. Failures are explained on this one."""
    settings, device = runs[0].settings, runs[0].device
    alike = [each for each in settings.devices if device_type(each) == device_type(device)] or [device]
    jobs = min(max(settings.jobs or _usual_jobs(runs, settings), len(alike)), sum(len(run.units) for run in runs))
    if is_shared := jobs > 1 and watch is None:
        _share(runs, lambda tasks: in_processes(tasks, (alike * jobs)[:jobs]), counter)
    for run in runs:
        if not is_shared:
            _run_here(run, counter, watch)
        counter.show(f"{run.title} · shrinking")
        run.collect().explain()


def _run_on_cluster(runs: Sequence[KernelRun], cluster: Cluster, counter: _Counter) -> None:
    """Failures are explained there too, so this machine needs no device."""
    _share(runs, cluster.run, counter)
    counter.show("shrinking")
    failed = [run for run in runs if run.collect().is_needed]
    for index, faults in cluster.run([_task(run, run.triage.portable()) for run in failed]):
        failed[index].triage.adopt(faults)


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
                watch(record.planned, record.outcome)


def _share(runs: Sequence[KernelRun], execute: Executor, counter: _Counter) -> None:
    """The dearest units go first, so that no job is left with one at the end."""
    work = [(run, unit) for run in runs for unit in run.units]
    work.sort(key=lambda pair: -sum(cost(pair[1].space, each.recipe) for each in pair[1].cases))
    with contextlib.closing(execute([_assignment(*pair) for pair in work])) as records:
        for index, record in records:
            run, unit = work[index]
            run.note(unit, record)
            counter.show(f"{run.title} · {unit.space.dtype}", 1)


def _assignment(run: KernelRun, unit: Unit) -> Payload:
    worker = run.examiner.runner
    assert isinstance(worker, IsolatedRunner)
    return _task(run, Assignment(unit, worker, run.settings.timeout))


def _task(run: KernelRun, content: object) -> Payload:
    try:
        return wrap(content)
    except Exception as error:
        raise InvalidInput(f"{run.kernel.name}'s `where` cannot be sent to a job ({error}). Use one job.") from None

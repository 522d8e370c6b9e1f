"""A benchmark from start to end: judge every workload, then time those that did not fail.

The verdicts are reached in other processes while the device goes on. Timing waits for them all, so the host is quiet.
"""

import contextlib
import functools
import os
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from accel.benchmarks.reference_session import ReferenceSession
from accel.benchmarks.results import COPY, Benchmark, Race, Result
from accel.benchmarks.running import Mark, Part, judge, worst
from accel.benchmarks.session import Session, StepFailed
from accel.runtime.targets import load_definitions
from accel.runtime.worker import Worker, WorkerDied
from refimpl._numba.threads import cores
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import is_known

_TIMED = ("pass", "inconclusive", "unjudged")


class Driver:
    """It fills in a `Benchmark`, which is whole whenever `save` is called and after Ctrl-C."""

    def __init__(
        self,
        benchmark: Benchmark,
        timeout: float,
        progress: Callable[[str, int, int], None] | None = None,
        save: Callable[[], None] = lambda: None,
    ) -> None:
        self.benchmark, self.timeout, self.progress, self.save = benchmark, timeout, progress, save
        session = ReferenceSession if benchmark.request.reference else Session
        self.worker, self._started = _worker(session, benchmark.request), time.monotonic()

    def run(self, *, only_plan: bool = False) -> None:
        with contextlib.suppress(KeyboardInterrupt):
            try:
                self._plan()
                if not only_plan:
                    self._judge_all()
                    self._time_all()
                self.benchmark.interrupted = False
            finally:
                self.worker.stop()
        self._save()

    def _save(self) -> None:
        self.benchmark.seconds = time.monotonic() - self._started
        self.save()

    def _show(self, verb: str, index: int) -> None:
        if self.progress:
            self.progress(f"{verb} {self.benchmark.results[index].name}", index, len(self.benchmark.results))

    def _ask(self, step: str, index: int, *args: Any) -> Any:
        return self._take(step, index, *args, timeout=None if self.benchmark.results[index].is_long else self.timeout)

    def _take(self, step: str, *args: Any, timeout: float | None = None) -> Any:
        """A crash or a device error costs only this step."""
        try:
            return self.worker.ask("take", step, *args, timeout=timeout)
        except TimeoutError:
            raise StepFailed(f"did not finish in {timeout or 0:g} s") from None
        except (WorkerDied, RuntimeError) as error:
            raise StepFailed(f"crashed: its process {str(error).splitlines()[-1]}") from None
        except StepFailed as failed:
            if failed.needs_restart:
                self.worker.stop()
            raise

    def _plan(self) -> None:
        try:
            self.benchmark.machine, self.benchmark.results = self._take("describe")
        except StepFailed as failed:
            raise InvalidInput(f"loading the target and choosing its workloads {failed.text}.") from None

    def _judge_all(self) -> None:
        results, pending = self.benchmark.results, {}
        with _judges(self.benchmark.request.target) as submit:
            for index, result in enumerate(results):
                self._show("running", index)
                try:
                    parts, result.backend, result.races, mark = self._ask("check", index)
                    if mark:
                        result.status, result.detail = mark.status, mark.text
                    else:
                        pending[index] = [submit(part, result.allow) for part in parts]
                except StepFailed as failed:
                    result.status, result.detail = "refused" if failed.is_refusal else "fail", failed.text
            for index, marks in pending.items():
                self._show("judging", index)
                results[index].status, results[index].detail = self._verdict(marks)

    def _verdict(self, marks: list[Future[Mark]]) -> tuple[str, str]:
        try:
            mark = worst([each.result(self.timeout) for each in marks]) if marks else None
        except TimeoutError:
            return (
                "refused",
                f"the oracle did not finish in {self.timeout:g} s; give a smaller shape or a longer --timeout",
            )
        except (InvalidInput, MemoryError, RuntimeError, WorkerDied) as error:
            return "refused", f"the oracle cannot judge this call: {str(error).splitlines()[-1]}"
        return (mark.status, mark.text) if mark else ("unjudged", "")

    def _time_all(self) -> None:
        for index, result in enumerate(self.benchmark.results):
            if result.status in _TIMED:
                self._show("timing", index)
                self._time(index, result)
                self._save()

    def _time(self, index: int, result: Result) -> None:
        for race in result.races.values() if self.benchmark.request.seconds else ():
            with contextlib.suppress(StepFailed):
                race.limit = self._limit(index, result, race)
        try:
            for direction, timing in self._ask("time", index, None).items():
                result.races[direction].own = timing
        except StepFailed as failed:
            result.status, result.detail = "fail", f"{failed.text}, when it was called again"
            return
        for peer in result.peers:
            try:
                timings = self._ask("time", index, peer)
            except StepFailed as failed:
                timings = dict.fromkeys(result.races, failed.text)
            for direction, timing in timings.items():
                result.races[direction].peers[peer] = timing

    def _limit(self, index: int, result: Result, race: Race) -> float | None:
        """The longer of the times that a copy needs for the bytes and a matrix product for the operations."""
        rates = self.benchmark.hardware.setdefault(result.device, {})
        amounts = {name: amount for name, amount in ((COPY, race.bytes), (result.dtype, race.flops)) if amount}
        for name in amounts.keys() - rates.keys():
            rates[name] = self._ask("rate", index, None if name == COPY else name)
        return max((amount / rates[name] for name, amount in amounts.items()), default=None)


class _Judge:
    def __init__(self, target: str | None) -> None:
        self.target = target

    def judge(self, part: Part, allow: frozenset[str]) -> Mark:
        if not is_known(part.case.op):  # the target defines it
            load_definitions(self.target)
        return judge(part, allow)


@contextlib.contextmanager
def _judges(target: str | None) -> Iterator[Callable[[Part, frozenset[str]], Future[Mark]]]:
    """A worker for each core but one, each waited for by a thread. They start when there is work for them."""
    workers = [_worker(_Judge, target) for _ in range(max(cores() - 1, 1))]
    idle: queue.LifoQueue[Any] = queue.LifoQueue()
    for worker in workers:
        idle.put(worker)

    def ask(*args: Any) -> Any:
        worker = idle.get()
        try:
            return worker.ask("judge", *args)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            yield lambda *args: threads.submit(ask, *args)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.interrupt()
    for worker in workers:
        worker.stop()


def _worker(make: Callable[..., Any], *args: Any) -> Any:
    return Worker(make, *args, is_timed=True) if os.name == "posix" else _InProcess(make, *args)


class _InProcess:
    """In the place of a worker, where there are none. It has no time-out, and a crash ends the run."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self._held = functools.cache(lambda: make(*args))

    def ask(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return getattr(self._held(), method)(*args)

    def stop(self) -> None:
        """There is no process to end."""

    interrupt = stop

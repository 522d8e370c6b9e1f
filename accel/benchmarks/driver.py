"""A benchmark from start to end: judge every workload, then time those that did not fail.

The verdicts are reached in other processes while the device goes on. Timing waits for them all, so the host is quiet.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from accel.benchmarks.judging import Mark, Part, judge, worst
from accel.benchmarks.results import COPY, Benchmark, Race, Result
from accel.benchmarks.worker import StepFailed, Worker, judges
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
        self.worker, self._started = Worker(benchmark.request), time.monotonic()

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
        return self.worker.ask(
            step, index, *args, timeout=None if self.benchmark.results[index].is_long else self.timeout
        )

    def _plan(self) -> None:
        try:
            self.benchmark.machine, self.benchmark.results = self.worker.ask("describe")
        except StepFailed as failed:
            raise InvalidInput(f"loading the target and choosing its workloads {failed.text}.") from None

    def _judge_all(self) -> None:
        results, pending = self.benchmark.results, {}
        with judges() as pool:
            for index, result in enumerate(results):
                self._show("running", index)
                try:
                    parts, result.backend, result.races = self._ask("check", index)
                    pending[index] = [
                        pool.submit(_judge, self.benchmark.request.target, part, result.allow) for part in parts
                    ]
                except StepFailed as failed:
                    result.status, result.detail = "refused" if failed.is_refusal else "fail", failed.text
                except BrokenExecutor as error:
                    result.status, result.detail = "refused", f"the oracle cannot judge this call: {error}"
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
        except (InvalidInput, MemoryError, BrokenExecutor) as error:
            return "refused", f"the oracle cannot judge this call: {error}"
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


def _judge(target: str | None, part: Part, allow: frozenset[str]) -> Mark:
    """In a process of the pool, which has yet to learn of an operator that the target defines."""
    if not is_known(part.case.op):
        from accel.runtime.definitions import load_definitions

        load_definitions(target)
    return judge(part, allow)

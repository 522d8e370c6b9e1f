"""Timing a call, on the host or with a device's events, and measuring what the hardware can do."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import torch

from accel.benchmarks.results import Timing

Timer = Callable[[Callable[[], Any], float], Timing]

_FEWEST_RUNS, _MOST_RUNS = 5, 200
_QUEUED_RUNS, _MOST_FLUSHES = 7, 100
_WARM_UP = 0.3  # as a share of the time that is measured
_SHORTEST_BATCH = 2e-4  # quicker calls are timed in batches, so that the clock's own cost does not count
FLUSHED_BYTES = 256 << 20  # more than any L2 cache holds
# A GPU at its power limit slows down, which would count against whichever call is timed straight after another.
_REST, _HEATING = 0.15, 5e-4  # seconds of rest, before calls that take longer than this
_HOST_BOUND = 0.8  # the device has waited if issuing the calls took this share of the time to finish them


def timer_for(device: torch.device) -> Timer:
    return on_host if device.type == "cpu" else DeviceTimer(torch.get_device_module(device), device)


def on_host(call: Callable[[], Any], seconds: float) -> Timing:
    def batch(count: int) -> float:
        started = perf_counter()
        for _ in range(count):
            call()
        return (perf_counter() - started) / count

    with _no_collection():
        estimate = batch(1)
        estimate = batch(math.ceil(_WARM_UP * seconds / estimate)) if estimate < seconds else estimate
        count = math.ceil(_SHORTEST_BATCH / estimate)
        times = [batch(count) for _ in range(_runs(seconds, count * estimate))]
    return _summary(times, times)


class _Series(NamedTuple):
    device: list[float]
    host: list[float]
    issuing: float  # for each run, on the host's clock
    finishing: float


class DeviceTimer:
    """Events around each call, and a large write before it that empties the cache."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self.scratch = module, torch.empty(FLUSHED_BYTES // 4, dtype=torch.int32, device=device)
        self.flush = min(self._series(self.scratch.zero_, _FEWEST_RUNS, 2).device)

    def __call__(self, call: Callable[[], Any], seconds: float) -> Timing:
        with _no_collection():
            peak = self._peak_bytes(call)
            estimate = self._series(call, 1).finishing
            sleep(_REST if estimate > _HEATING else 0)
            estimate = self._series(call, min(math.ceil(_WARM_UP * seconds / estimate), _MOST_RUNS)).finishing
            series, queued = self._series(call, _runs(seconds, estimate)), None
            if series.issuing > _HOST_BOUND * series.finishing:
                # More writes keep the device busy until the host has issued the whole call.
                flushes = min(math.ceil(2 * series.issuing / self.flush), _MOST_FLUSHES)
                queued = float(np.median(self._series(call, _QUEUED_RUNS, flushes).device))
        return _summary(series.device, series.host, queued=queued, peak_bytes=peak)

    def _series(self, call: Callable[[], Any], runs: int, flushes: int = 1) -> _Series:
        events = [[self.module.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
        host = []
        self.module.synchronize()
        began = perf_counter()
        for start, end in events:
            for _ in range(flushes):
                self.scratch.zero_()
            start.record()
            called = perf_counter()
            call()
            host.append(perf_counter() - called)
            end.record()
        issued = perf_counter()
        self.module.synchronize()
        finished = perf_counter()
        device = [max(start.elapsed_time(end) / 1e3, 1e-9) for start, end in events]
        return _Series(device, host, (issued - began) / runs, (finished - began) / runs)

    def _peak_bytes(self, call: Callable[[], Any]) -> int | None:
        """What one call allocates at most, its results included."""
        if not hasattr(self.module, "reset_peak_memory_stats"):
            return None
        self.module.reset_peak_memory_stats()
        before = self.module.memory_allocated()
        call()
        return int(self.module.max_memory_allocated() - before)


def _runs(seconds: float, each: float) -> int:
    return min(max(int(seconds / each), _FEWEST_RUNS), _MOST_RUNS)


def _summary(times: Sequence[float], host: Sequence[float], **more: Any) -> Timing:
    low, median, high = map(float, np.percentile(times, [25, 50, 75]))
    return Timing(median, low, high, len(times), float(np.median(host)), **more)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def copy_rate(timer: Timer, device: torch.device, seconds: float) -> float:
    """Bytes read and written in a second."""
    source = torch.rand(1 << (24 if device.type == "cpu" else 28), device=device)
    return 2 * source.nbytes / timer(functools.partial(source.clone().copy_, source), seconds).median


def product_rate(timer: Timer, device: torch.device, dtype: str, seconds: float) -> float:
    """Operations in a second. A CPU is measured in float32 or wider, which is how its kernels multiply."""
    kind = getattr(torch, dtype)
    if device.type == "cpu":
        size, kind = 1024, torch.promote_types(kind, torch.float32)
    else:
        size = 8192 if kind.itemsize == 2 else 4096
    a, b = torch.randn(2, size, size, device=device, dtype=kind)
    product = functools.partial(torch.mm, a, b, out=a @ b)
    return 2 * size**3 / timer(product, seconds).median

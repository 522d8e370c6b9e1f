"""The steps of a benchmark that touch the device. They run in a worker, which is replaced if one of them kills it."""

import contextlib
import os
import platform
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel.benchmarks.planning import Entry, plan
from accel.benchmarks.results import BACKWARD, FORWARD, Machine, Race, Request, Result, Timing
from accel.benchmarks.running import Mark, Operands, Part, Run, WrongResult
from accel.benchmarks.timing import Timer, copy_rate, product_rate, timer_for
from accel.core.devices import synchronize
from accel.dispatch.cache import CACHE
from accel.runtime.executor import describe_error


class Checked(NamedTuple):
    parts: list[Part]
    backend: str | None
    races: dict[str, Race]
    mark: Mark | None = None  # if it has been judged already


class StepFailed(Exception):
    def __init__(self, text: str, is_refusal: bool = False, needs_restart: bool = False) -> None:
        super().__init__(text, is_refusal, needs_restart)
        self.text, self.is_refusal, self.needs_restart = text, is_refusal, needs_restart


class Session:
    def __init__(self, request: Request) -> None:
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool starts too slowly for these small graphs
        warnings.simplefilter("ignore")  # torch warns at length of each backend that refuses a call
        self.request = request
        self._timers: dict[torch.device, Timer] = {}
        self._held: dict[int, Operands] = {}
        self._device = torch.device("cpu")
        self._plan()

    def _plan(self) -> None:
        self.entries = plan(self.request)

    def _device_of(self, index: int) -> torch.device:
        return self.entries[index].device

    def take(self, step: str, *args: Any) -> Any:
        """One of the methods below. Whatever goes wrong in it is a StepFailed."""
        try:
            return getattr(self, step)(*args)
        except WrongResult as error:
            raise StepFailed(str(error)) from None
        except (Exception, SystemExit) as error:
            problem = describe_error(error)
            raise StepFailed(problem.text, problem.symptom == "refusal", not self.device_works()) from None

    def describe(self) -> tuple[Machine, list[Result]]:
        return describe_machine([entry.device for entry in self.entries]), [
            _blank_result(each) for each in self.entries
        ]

    def check(self, index: int) -> Checked:
        """Run the kernel once, and take the slices to judge."""
        entry, method = self.entries[index], self.entries[index].workload.method
        if method.sample is None:
            flops = 0 if entry.workload.is_long else method.flops(self._operands(index).call)[0]
            return Checked([], None, {FORWARD: Race(flops, 0)})
        operands = self._operands(index)
        self._held.clear()  # the kernel may change them
        CACHE.clear()
        run = Run(operands, self._prepare(entry, operands, None), self.request.seed)
        chosen = dict.fromkeys(str(each.kernel.backend) for each in CACHE.routes.values())
        costs = zip((FORWARD, BACKWARD)[: 1 + bool(operands.leaves)], method.flops(operands.call), method.traffic(run))
        races = {direction: Race(flops, size) for direction, flops, size in costs}
        synchronize(entry.device)
        return Checked(list(method.sample(run)), "+".join(chosen) if entry.is_public and chosen else None, races)

    def time(self, index: int, peer: str | None) -> dict[str, Timing | str]:
        """Time the kernel or a peer, in each direction. A peer whose backward refuses keeps its forward."""
        entry, operands = self.entries[index], self._operands(index)
        within = (entry.own if peer is None else entry.peers[peer]).within
        timings: dict[str, Timing | str] = {}
        # Handing each backward to another thread would add that thread's waking to its time.
        with within(), torch.autograd.set_multithreading_enabled(False):
            forward = self._prepare(entry, operands, peer)
            result = None if entry.workload.is_long else forward()
            self._time(entry, forward, timings, FORWARD)
            if operands.leaves:
                try:
                    if (backward := operands.backward(operands.outputs(result), operands.upstream)) is None:
                        raise NotImplementedError("it has no backward")
                    backward()
                    self._time(entry, backward, timings, BACKWARD)
                except Exception as error:
                    if peer is None or not self.device_works():
                        raise
                    timings[BACKWARD] = describe_error(error).text
        return timings

    def rate(self, index: int, dtype: str | None) -> float:
        """Of a matrix product in the dtype or, with none, of a copy, on a workload's device."""
        device, seconds = self._use(self._device_of(index)), self.request.seconds
        timer = self._timer(device)
        return product_rate(timer, device, dtype, seconds) if dtype else copy_rate(timer, device, seconds)

    def device_works(self) -> bool:
        try:
            synchronize(self._device)
        except RuntimeError:
            return False
        return True

    def _time(self, entry: Entry, call: Callable[[], Any], timings: dict[str, Timing | str], direction: str) -> None:
        synchronize(entry.device)
        if self.request.seconds:
            timings[direction] = (entry.workload.timer or self._timer(entry.device))(call, self.request.seconds)

    def _timer(self, device: torch.device) -> Timer:
        if device not in self._timers:
            self._timers[device] = timer_for(device)
        return self._timers[device]

    def _use(self, device: torch.device) -> torch.device:
        if device.index is not None and device.type != "cpu":
            torch.get_device_module(device).set_device(device)
        self._device = device
        return device

    def _operands(self, index: int) -> Operands:
        """Only one workload's tensors are held at a time."""
        if index not in self._held:
            self._held.clear()
            self._use(self.entries[index].device)
            self._held[index] = self.entries[index].operands(self.request.seed)
        return self._held[index]

    def _prepare(self, entry: Entry, operands: Operands, peer: str | None) -> Callable[[], Any]:
        is_fed = peer is not None or entry.is_public
        args, kwargs = operands.split(entry.workload.feed(operands.arguments) if is_fed else operands.arguments)
        return (entry.own if peer is None else entry.peers[peer]).prepare(*args, **kwargs)


def describe_machine(devices: Sequence[torch.device]) -> Machine:
    return Machine({str(each): _name_of(each) for each in dict.fromkeys(devices)}, torch.get_num_threads(), _versions())


def _blank_result(entry: Entry) -> Result:
    workload = entry.workload
    names = entry.name, workload.group, workload.op, entry.kernel, str(entry.device), entry.dtype
    return Result(*names, tuple(entry.peers), entry.allow, workload.is_long)


def _name_of(device: torch.device) -> str:
    if device.type != "cpu":
        return str(getattr(torch.get_device_module(device), "get_device_name", str)(device))
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()}, {os.cpu_count()} cores"
    return f"{platform.machine()}, {os.cpu_count()} cores"


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "numba", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    with contextlib.suppress(RuntimeError):
        libraries = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        versions |= {name: str(version) for name, version in libraries.items() if version}
    return versions

"""A worker for each candidate. It is started ahead of need, and ended afterwards with all that the candidate did."""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from accel.core.devices import make_current, synchronize
from accel.grading import warming
from accel.grading.watching import Readings, Stopwatch, Watched, held_tensors
from accel.reference.forms import Caller, Code, Form, check_names
from accel.runtime.executor import Executor, describe_error
from accel.runtime.interpreter import Interpretation
from accel.runtime.messages import Request, Response, Setup
from accel.runtime.payload import Payload
from accel.runtime.runner import IsolatedRunner
from accel.runtime.targets import find_named, has_name, import_place
from accel.runtime.torch_settings import apply_settings
from accel.runtime.worker import Worker, WorkerDied
from accel.validation.references import kernel_code
from refimpl._numba.threads import cores
from refimpl.core.errors import InvalidInput, listing

_FEWEST_SPARES, _MOST_SPARES = 2, 4  # warming a worker takes several times as long as rejecting a candidate


class Unresponsive(Exception):
    """The candidate failed outside any call. The arguments are a symptom and a text."""


@dataclass(frozen=True)
class Entry:
    """A candidate, as its worker is told of it."""

    source: Callable[..., Any] | str
    names: tuple[str, ...]  # what to look for in a file that is given without a name
    form: Form | None = None  # of a torch reference
    reference: Code | None = None  # whose module's arguments and names of parameters it shares
    is_compiled: bool = False

    def find(self) -> Any:
        if not isinstance(self.source, str):
            return self.source
        if has_name(self.source):
            return find_named(self.source)
        module = import_place(self.source)
        name = next((each for each in self.names if hasattr(module, each)), None)
        if name is None:
            raise InvalidInput(f"{self.source} defines no {listing(self.names, 'or')}.")
        # Generated files often keep the task's own class beside the new one, which may be misnamed.
        classes = [key for key, x in vars(module).items() if _is_module_class(x) and x.__module__ == module.__name__]
        task = sys.modules.get(getattr(self.reference and self.reference.source, "__module__", ""))
        if name == "Model" and (new := [each for each in classes if each != name and not hasattr(task, each)]):
            raise InvalidInput(f"{self.source} defines {listing(new)} beside Model. Call the candidate ModelNew.")
        return getattr(module, name)


def _is_module_class(x: object) -> bool:
    return isinstance(x, type) and issubclass(x, torch.nn.Module)


class _Seat:
    """What the worker holds."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)

    def warm(self) -> None:
        sys.dont_write_bytecode = True  # a file that is rewritten within a second would be taken for its old self
        make_current(self.device)
        self.stopwatch = Stopwatch(self.device)
        if self.device.type != "cpu":
            warming.warm(self.stopwatch, self.device)
            synchronize(self.device)

    def load(self, payload: Payload, setup: Setup) -> None:
        entry = payload.open()
        try:
            code = kernel_code(entry.find(), entry.reference, "the candidate").on(self.device)
            if entry.reference:
                check_names(code, entry.reference.on(self.device), list(entry.form.state.values()))
        except InvalidInput:
            raise
        except (Exception, SystemExit) as error:
            raise InvalidInput(f"making it {describe_error(error).text}") from None
        self.code = code
        self.references_tensors = held_tensors(entry.reference.on(self.device)) if entry.reference else set()
        apply_settings(setup.torch_settings)  # such as TF32, which its import may have turned on
        code = torch.compile(code, dynamic=False) if entry.is_compiled else code
        # An operand that is folded reaches the candidate as a larger copy, which no guard watches.
        keeps_inputs = bool(entry.form and entry.form.folding.shapes and not setup.clobbers)
        self.watched = Watched(code, self.stopwatch, self.device, keeps_inputs)
        function = Caller(Code(self.watched), entry.form) if entry.form else self.watched
        self.executors = {x: Executor(function, replace(setup, poisons_fresh_memory=not x)) for x in (False, True)}

    def begin(self, is_timed: bool) -> None:
        self.watched.begin(is_timed=is_timed)

    def run(self, request: Request) -> Response:
        from accel.runtime.fork_server import tell_parent

        return self.executors[self.watched.is_timed].run(request, lambda: tell_parent(Interpretation(ran=True)))

    def read(self) -> Readings:
        kept = sorted(held_tensors(self.code) - self.references_tensors)
        return replace(self.watched.readings, replaced=self.stopwatch.replaced(), kept=kept)


class Seats:
    """Workers that no candidate has touched."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._spares: deque[Worker] = deque()
        self._warming: set[Worker] = set()
        self._leaving: list[Worker] = []

    def fill(self) -> None:
        while len(self._spares) < min(max(cores() // 2, _FEWEST_SPARES), _MOST_SPARES):
            self._spares.append(worker := Worker(_Seat, self.device, is_timed=True))
            worker.send("warm")
            self._warming.add(worker)

    def take(self) -> Worker:
        self.fill()
        self._await(worker := self._spares.popleft())
        self.fill()
        return worker

    def dismiss(self, worker: Worker) -> None:
        """Kill it without waiting, since a device takes tenths of a second to clear up after a process."""
        worker.interrupt()
        self._leaving.append(worker)

    def await_dismissed(self) -> None:
        while self._leaving:
            self._leaving.pop().stop()

    def settle(self) -> None:
        """Wait until none is still starting, which would disturb a timing."""
        for worker in list(self._warming):
            self._await(worker)

    def _await(self, worker: Worker) -> None:
        if worker in self._warming:
            self._warming.remove(worker)
            try:
                worker.receive()
            except (RuntimeError, WorkerDied) as error:
                self.close()
                worker.stop()
                raise InvalidInput(f"a worker could not start on {self.device}: {error}") from None

    def close(self) -> None:
        self._warming.clear()
        self.await_dismissed()
        while self._spares:
            self._spares.pop().stop()


class Sitting(IsolatedRunner):
    """One candidate in its seat."""

    def __init__(self, seats: Seats, payload: Payload, setup: Setup, timeout: float) -> None:
        super().__init__("the candidate", payload, setup, {})
        self.seats, self.timeout, self.is_timed = seats, timeout, False
        self.readings = Readings()

    def _started(self, setup: Setup) -> Worker:
        worker = self.seats.take()
        try:
            worker.send("load", self.payload, setup)
            self.seats.await_dismissed()  # their memory must be free before the first case
            worker.receive(self.timeout)
        except (InvalidInput, RuntimeError, TimeoutError, WorkerDied) as error:
            worker.stop()
            if isinstance(error, TimeoutError):
                raise Unresponsive("timeout", f"it had not loaded after {self.timeout:.3g} s") from None
            if isinstance(error, WorkerDied):
                raise Unresponsive("crash", f"while loading, its process {error}") from None
            raise Unresponsive("load", str(error).strip().splitlines()[-1].rstrip(".")) from None
        return worker

    def leave(self) -> None:
        if self._worker and not self.is_fresh:
            self.seats.dismiss(self._worker)
        self._worker = None

    def send(self, request: Request) -> None:
        if self.is_fresh or self._worker is None:
            self._worker = self._started(self.setup)
        self._ask("begin", self.is_timed)
        super().send(request)

    def receive(self, timeout: float) -> Response:
        response = super().receive(timeout)
        self.readings = Readings() if self.is_fresh else self._ask("read")
        return response

    def _ask(self, method: str, *args: Any) -> Any:
        """Between calls, a thread that the candidate has left behind can still end or hold its process."""
        assert self._worker
        try:
            return self._worker.ask(method, *args, timeout=self.timeout)
        except (RuntimeError, TimeoutError, WorkerDied):
            raise Unresponsive("crash", "its process stopped answering between two calls") from None

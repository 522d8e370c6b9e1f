"""Running a kernel's cases in a worker."""

import time
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from accel.runtime.executor import Executor
from accel.runtime.interpreter import Interpretation
from accel.runtime.messages import Problem, Request, Response, Setup, Surveyed
from accel.runtime.module_state import Path, find, summary
from accel.runtime.payload import Payload, loading_kernel
from accel.runtime.torch_settings import apply_settings, replaced_operators
from accel.runtime.worker import Worker, WorkerDied, WorkerKilled
from refimpl.core.errors import InvalidInput


class Runner(Protocol):
    """Runs requests, in this process or another. `send` returns at once, so that the oracle can work meanwhile."""

    setup: Setup
    carried: list[str]  # the state and the settings that it was given to be as the caller is
    caveats: list[str]  # where it is not as the caller is

    @property
    def is_fresh(self) -> bool: ...
    def send(self, request: Request) -> None: ...
    def receive(self, timeout: float) -> Response: ...
    def stop(self) -> None: ...


class _LoadedKernel:
    """What the worker holds."""

    def __init__(self, payload: Payload, setup: Setup) -> None:
        try:
            self.executor = Executor(payload.open(), setup)
            self.changed = apply_settings(setup.torch_settings)  # the import may set some that the caller has reset
        except (Exception, SystemExit) as error:
            raise InvalidInput("".join(traceback.format_exception_only(error)).strip()) from None

    def run(self, request: Request) -> Response:
        from accel.runtime.fork_server import tell_parent

        return self.executor.run(request, lambda: tell_parent(Interpretation(ran=True)))

    def survey(self, paths: tuple[Path, ...]) -> Surveyed:
        with loading_kernel():
            return Surveyed({path: summary(find(path)) for path in paths}, replaced_operators(), self.changed)


class IsolatedRunner:
    def __init__(self, name: str, payload: Payload, setup: Setup, environment: Mapping[str, str]) -> None:
        self.name, self.payload, self.setup, self.environment = name, payload, setup, environment
        self.carried: list[str] = []
        self.caveats: list[str] = []
        self._worker: Worker | None = None
        self._sent = 0.0

    @property
    def is_fresh(self) -> bool:
        return not (self._worker and self._worker.connection)

    def _started(self, setup: Setup) -> Worker:
        worker = Worker(_LoadedKernel, self.payload, setup, environment=self.environment)
        try:
            worker.start()
        except (InvalidInput, TimeoutError, WorkerDied) as error:
            raise self._not_loaded(error) from None
        return worker

    def _not_loaded(self, error: Exception) -> InvalidInput:
        why = _crash(error).text if isinstance(error, WorkerDied) else error
        return InvalidInput(f"{self.name} could not be loaded in the worker process: {why}. isolate=False avoids it.")

    def survey(self, paths: tuple[Path, ...]) -> Surveyed:
        """What a worker holds once it has loaded the kernel. That one touches no device: this machine may have none."""
        worker = self._started(replace(self.setup, device="cpu"))
        try:
            return worker.ask("survey", paths)  # type: ignore[no-any-return]
        except (RuntimeError, WorkerDied) as error:
            raise self._not_loaded(error) from None
        finally:
            worker.stop()

    def send(self, request: Request) -> None:
        if self.is_fresh or self._worker is None:
            self._worker = self._started(self.setup)
        self._worker.send("run", request)
        self._sent = time.monotonic()

    def receive(self, timeout: float) -> Response:
        assert self._worker
        deadline, so_far = self._sent + timeout, Interpretation()
        try:
            # The worker says so when Triton's interpreter starts.
            while isinstance(response := self._worker.receive(max(deadline - time.monotonic(), 0)), Interpretation):
                so_far = response
        except TimeoutError:
            return Response(problem=Problem("timeout", f"no result after {timeout:.3g} s"), interpretation=so_far)
        except (RuntimeError, WorkerDied) as error:
            self.stop()
            return Response(problem=_crash(error))
        if response.needs_restart:
            self.stop()
        return response  # type: ignore[no-any-return]

    def stop(self) -> None:
        """End the process. The next request starts a new one."""
        if self._worker:
            self._worker.stop()


def _crash(error: Exception) -> Problem:
    how = error if isinstance(error, WorkerDied) else f"failed: {str(error).splitlines()[-1]}"
    return Problem("crash", f"the kernel's process {how}", was_killed=isinstance(error, WorkerKilled))

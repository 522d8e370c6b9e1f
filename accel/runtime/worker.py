"""The parent's end of a worker: starting it, giving it requests, and replacing it when it dies."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import IO, Protocol

from accel.core.caches import ensure_triton_cache
from accel.runtime.interpreter import Interpretation
from accel.runtime.messages import Problem, Request, Response, Setup, Survey, Surveyed
from accel.runtime.payload import Payload
from refimpl.core.errors import InvalidInput

_LOAD_TIMEOUT = 600.0
# Idle OpenMP threads would spin on the cores that the oracle needs meanwhile.
_DEFAULT_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE"}


class Runner(Protocol):
    """Runs requests, in this process or another. `send` returns at once, so that the oracle can work meanwhile."""

    is_fresh: bool
    setup: Setup
    carried: list[str]  # the state and the settings that it was given to be as the caller is
    caveats: list[str]  # where it is not as the caller is

    def send(self, request: Request) -> None: ...
    def receive(self, timeout: float) -> Response: ...
    def stop(self) -> None: ...


class _ForkServer:
    def __init__(self) -> None:
        self.owner, self.environment, self.lock = os.getpid(), _environment(), threading.Lock()
        self.workers = 0
        self.control, theirs = socket.socketpair()
        self.log = _new_log()
        code = f"from accel.runtime.fork_server import serve_forks; serve_forks({theirs.fileno()})"
        with theirs:
            self.process = subprocess.Popen(
                python_command(code),
                env=_DEFAULT_ENVIRONMENT | self.environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        atexit.register(self.close)

    def ask(self, message: bytes, descriptors: list[int]) -> int:
        try:
            with self.lock:
                socket.send_fds(self.control, [message], descriptors)
                return int(self.control.recv(64))
        except (OSError, ValueError):
            raise RuntimeError(f"the process that starts workers has died: {_tail(self.log)}") from None
        except BaseException:  # interrupted between question and answer
            self.close()
            raise

    def is_usable(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None and self.environment == _environment()

    def close(self) -> None:
        if self.owner == os.getpid() and self.process.poll() is None:
            self.control.close()
            try:
                self.process.wait(0.2 if self.workers == 0 else 10)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
            self.log.close()


_servers: list[_ForkServer] = []


def warm_up() -> _ForkServer:
    """Start the fork server if it is not running. It imports torch while this process does something else."""
    if os.name != "posix":
        raise InvalidInput("the worker process needs Linux or macOS; pass isolate=False.")
    ensure_triton_cache()
    if not (_servers and _servers[0].is_usable()):
        for stale in _servers:
            if not stale.workers:
                stale.close()
        _servers[:] = [_ForkServer()]
    return _servers[0]


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def _path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def python_command(code: str) -> list[str]:
    """A command that runs the code with this process's modules in reach."""
    return [sys.executable, "-c", f"import sys; sys.path[:] = {_path()!r}; {code}"]


def _new_log() -> IO[bytes]:
    """A file for what a process prints. On Linux it is in memory, so that a full disk fails no `print`."""
    if not hasattr(os, "memfd_create"):
        return tempfile.TemporaryFile("a+b")
    import fcntl

    descriptor = os.memfd_create("accel-log")
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return open(descriptor, "a+b")


def _tail(log: IO[bytes]) -> str:
    """The last thing that a process said, leaving out faulthandler's stack."""
    size = os.fstat(log.fileno()).st_size
    text = os.pread(log.fileno(), 1 << 16, max(size - (1 << 16), 0)).decode(errors="replace")
    lines = text.partition("Fatal Python error")[0].strip().splitlines()
    return lines[-1][-300:] if lines else ""


class Worker:
    def __init__(self, name: str, payload: Payload, setup: Setup, environment: Mapping[str, str]) -> None:
        self.name, self.payload, self.setup, self.environment = name, payload, setup, dict(environment)
        self.is_fresh = True
        self.carried: list[str] = []
        self.caveats: list[str] = []
        self._connection: Connection | None = None
        self._sent = 0.0

    def _start(self) -> Connection:
        self._server, self._log = warm_up(), _new_log()
        ours, theirs = socket.socketpair()
        with theirs:
            self._server.workers += 1
            self._pid = self._server.ask(b"start", [theirs.fileno(), self._log.fileno()])
        self._connection = connection = Connection(ours.detach())
        try:
            connection.send((_path(), os.getcwd(), self.environment, self.payload, self.setup))
            failure = connection.recv() if connection.poll(_LOAD_TIMEOUT) else f"no answer in {_LOAD_TIMEOUT:g} s"
        except (EOFError, OSError):
            failure = self._died().text
        if failure:
            self.stop()
            raise InvalidInput(
                f"{self.name} could not be loaded in the worker process: {failure}. isolate=False avoids it."
            )
        return connection

    def survey(self, survey: Survey) -> Surveyed:
        """In a process of its own, which touches no device: this machine may have none."""
        setup, self.setup = self.setup, replace(self.setup, device="cpu")
        try:
            (connection := self._start()).send(survey)
            return connection.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            raise InvalidInput(f"{self.name} could not be loaded in the worker process: {self._died().text}.") from None
        finally:
            self.setup = setup
            self.stop()

    def send(self, request: Request) -> None:
        connection = self._connection or self._start()
        self.is_fresh = False
        self._log.truncate(0)
        with contextlib.suppress(OSError):  # if it has died, `receive` says how
            connection.send(request)
        self._sent = time.monotonic()

    def receive(self, timeout: float) -> Response:
        assert self._connection
        response: Response | Interpretation = Interpretation()
        try:
            while isinstance(response, Interpretation):  # the worker says so when Triton's interpreter starts
                if not self._connection.poll(max(self._sent + timeout - time.monotonic(), 0)):
                    self.stop()
                    return Response(
                        problem=Problem("timeout", f"no result after {timeout:.3g} s"), interpretation=response
                    )
                response = self._connection.recv()
        except (EOFError, OSError):
            return Response(problem=self._died())
        if response.needs_restart:
            self.stop()
        return response

    def _died(self) -> Problem:
        said = _tail(self._log)
        code = self._end()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        how += ", as happens when memory runs out" * (code == -signal.SIGKILL)
        return Problem("crash", f"the kernel's process {how}" + f"; its last words: {said}" * bool(said))

    def _end(self) -> int:
        connection, self._connection, self.is_fresh = self._connection, None, True
        assert connection
        try:
            return (
                self._server.ask(str(self._pid).encode(), [])
                if self._server.process.poll() is None
                else -signal.SIGKILL
            )
        finally:
            self._server.workers -= 1
            connection.close()
            self._log.close()
            del self._server, self._log  # so that it can be sent to a job

    def stop(self) -> None:
        """End the process. The next request starts a new one."""
        if self._connection:
            self._end()

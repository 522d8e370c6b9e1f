"""The worker: a process that holds one object, and calls its methods when asked. It is replaced if it dies.

Kernels, jobs, benchmarks and their judges all run in one. This is the parent's end; `fork_server` has the worker's.
"""

import atexit
import contextlib
import importlib
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any
from unittest import mock

from accel.core.caches import ensure_triton_cache
from refimpl.core.errors import InvalidInput

CONTROL = 3  # the descriptor on which the fork server is asked
_LOAD_TIMEOUT = 600.0
# Idle OpenMP threads would spin on the cores that the oracle needs meanwhile.
_PASSIVE = {"OMP_WAIT_POLICY": "PASSIVE"}
# pytest, torch and threadpoolctl set these as they run. Each worker is given them, which saves a new fork server.
_PASSING = ("PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK")


class WorkerDied(Exception):
    """Its text completes "the process ..."."""


class WorkerKilled(WorkerDied):
    """By SIGKILL, which is how the system ends a process when memory runs out."""


class _ForkServer:
    def __init__(self, defaults: Mapping[str, str], is_pristine: bool) -> None:
        self.owner, self.environment, self.lock = os.getpid(), _environment(), threading.Lock()
        self.workers: set[int] = set()
        self.control, theirs = socket.socketpair()
        self.log, self.is_running = _new_log(), True
        with theirs, open(os.devnull) as nothing:
            descriptors = [nothing.fileno(), self.log.fileno(), self.log.fileno(), theirs.fileno()]
            self.pid = (_forked if is_pristine else _spawned)(descriptors, {**defaults, **self.environment})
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

    def is_alive(self) -> bool:
        if self.is_running and self.owner == os.getpid():
            with contextlib.suppress(ChildProcessError):
                self.is_running = False
                self.is_running = os.waitpid(self.pid, os.WNOHANG) == (0, 0)
        return self.is_running and self.owner == os.getpid()

    def close(self) -> None:
        if self.is_alive():
            self.is_running = False
            self.control.close()  # at which it ends its workers, and itself
            if not self.workers:
                os.kill(self.pid, signal.SIGKILL)  # it may still be importing
            os.waitpid(self.pid, 0)
            self.log.close()


def _spawned(descriptors: Sequence[int], environment: Mapping[str, str]) -> int:
    """A new interpreter, whose first descriptors are these."""
    start = f"import os, sys; os.setsid(); os.closerange({CONTROL + 1}, 1 << 16); sys.path[:] = {_path()!r}"
    command = [sys.executable, "-c", f"{start}; from accel.runtime.fork_server import serve_forks; serve_forks()"]
    moves = [(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(descriptors)]
    return os.posix_spawn(sys.executable, command, environment, file_actions=moves)


def _forked(descriptors: Sequence[int], environment: Mapping[str, str]) -> int:
    """As `_spawned`, but as a copy of this process, so that the two import torch only once."""
    with mock.patch.dict(os.environ, environment):
        importlib.import_module("torch")
        if pid := os.fork():
            return pid
        try:
            os.setsid()  # Ctrl-C is the parent's to handle
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
            os.closerange(CONTROL + 1, 1 << 16)
            _servers.clear()
            importlib.import_module("accel.runtime.fork_server").serve_forks()
        finally:
            os._exit(1)


_servers: dict[bool, _ForkServer] = {}


def warm_up(*, is_timed: bool = False, is_pristine: bool = False) -> _ForkServer:
    """Start the fork server if it is not running. Workers that are timed have one with torch's usual threads.

    A process `is_pristine` if it has one thread, and has run nothing of torch's and nothing of a user's.
    """
    if os.name != "posix":
        raise InvalidInput("the worker process needs Linux or macOS; pass isolate=False.")
    ensure_triton_cache()
    server = _servers.get(is_timed)
    if not (server and server.is_alive() and server.environment == _environment()):
        cool_down()
        can_fork = is_pristine and sys.platform == "linux"  # elsewhere, system libraries do not survive that
        server = _servers[is_timed] = _ForkServer({} if is_timed else _PASSIVE, can_fork)
    return server


def cool_down() -> None:
    """End the fork servers that have no worker."""
    for server in list(_servers.values()):
        if not server.workers:
            server.close()


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _PASSING}


def _path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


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
    """It holds `make(*args)`, and starts at its first request. Until then it can be sent to another process.

    `path` has further folders to import from, and `environment` further variables.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        *args: Any,
        path: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        is_timed: bool = False,
    ) -> None:
        self.make, self.args, self.path, self.is_timed = make, args, path, is_timed
        self.environment = dict(environment or {})
        self.connection: Connection | None = None

    def start(self) -> Connection:
        """Raises what making its object raises."""
        self._server, self._log = warm_up(is_timed=self.is_timed), _new_log()
        ours, theirs = socket.socketpair()
        with theirs:
            self._pid = self._server.ask(b"start", [theirs.fileno(), self._log.fileno()])
        self._server.workers.add(self._pid)
        self.connection = connection = Connection(ours.detach())
        try:
            with contextlib.suppress(OSError):  # if it has died, `receive` says how
                passing = {name: os.environ[name] for name in _PASSING if name in os.environ}
                connection.send(([*_path(), *self.path], os.getcwd(), passing | self.environment))
                connection.send((self.make, self.args))
            self.receive(_LOAD_TIMEOUT)
        except BaseException:
            self.stop()
            raise
        return connection

    def send(self, method: str, *args: Any) -> None:
        connection = self.connection or self.start()
        self._log.truncate(0)
        with contextlib.suppress(OSError):
            connection.send((method, args))

    def receive(self, timeout: float | None = None) -> Any:
        """The next thing that the method passes to `tell_parent`, or its result. What it raises is raised here.

        After a TimeoutError or a WorkerDied, the next request starts a new process.
        """
        assert self.connection
        try:
            is_ready = self.connection.poll(timeout)
            answer = self.connection.recv() if is_ready else None
        except (EOFError, OSError):
            raise self._died() from None
        if not is_ready:
            self.stop()
            raise TimeoutError(f"no answer in {timeout:g} s")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def ask(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        self.send(method, *args)
        return self.receive(timeout)

    def _died(self) -> WorkerDied:
        said, code = _tail(self._log), self.stop()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        if is_killed := code == -signal.SIGKILL:
            how += ", as happens when memory runs out"
        return (WorkerKilled if is_killed else WorkerDied)(f"{how}; its last words: {said}" if said else how)

    def interrupt(self) -> None:
        """Kill it, and what it has started, without waiting. A thread that waits for it gets WorkerDied."""
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(AttributeError, ProcessLookupError, PermissionError):  # it is not running
                kill(self._pid, signal.SIGKILL)

    def stop(self) -> int:
        """End the process, and return its exit code."""
        if (connection := self.connection) is None:
            return 0
        server, log, pid, self.connection = self._server, self._log, self._pid, None
        del self._server, self._log, self._pid
        with connection, log:
            try:
                return server.ask(str(pid).encode(), []) if server.is_alive() else -signal.SIGKILL
            finally:
                server.workers.discard(pid)

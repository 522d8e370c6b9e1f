"""The process that holds a session, and the pool that judges. A crash or a device error costs only one step."""

import contextlib
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from accel.benchmarks.results import Request
from accel.core.errors import BackendUnavailable
from refimpl._numba.threads import cores
from refimpl.core.errors import InvalidInput


class StepFailed(Exception):
    def __init__(self, text: str, is_refusal: bool = False) -> None:
        super().__init__(text, is_refusal)
        self.text, self.is_refusal = text, is_refusal


def _context() -> Any:
    """Processes are forked from one that has imported torch but never touched a device, where that can be done."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "accel.benchmarks.session"])
    return context


@contextlib.contextmanager
def judges() -> Iterator[Executor]:
    """A process for each core but one, started when there is work for it."""
    pool = ProcessPoolExecutor(max(cores() - 1, 1), _context(), _follow_parent)
    try:
        yield pool
    finally:
        for process in list(pool._processes.values()):  # `shutdown` would wait for what they are doing
            process.kill()
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, which has the report to write, and end when it does."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, args=(multiprocessing.parent_process(),), daemon=True).start()


class Worker:
    def __init__(self, request: Request) -> None:
        self.request = request
        self._process: Any = None

    def ask(self, step: str, *args: Any, timeout: float | None = None) -> Any:
        """The result of one of `Session`'s methods."""
        if self._process is None:
            self._pipe, theirs = _context().Pipe()
            process = _context().Process(target=_serve, args=(theirs, self.request))
            process.start()
            self._process = process
            theirs.close()
            self._receive(None)
        with contextlib.suppress(OSError):  # if it has died, the answer says how
            self._pipe.send((step, args))
        return self._receive(timeout)

    def _receive(self, timeout: float | None) -> Any:
        try:
            if not self._pipe.poll(timeout):
                self.stop()
                raise StepFailed(f"did not finish in {timeout:g} s")
            answer, is_usable = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            code = self._process.exitcode or 0
            self.stop()
            raise StepFailed(f"crashed ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})") from None
        if not is_usable:
            self.stop()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(AttributeError, OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compilers that it started
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection, request: Request) -> None:
    if hasattr(os, "setsid"):
        os.setsid()
    _follow_parent()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool takes longer to start than these graphs need
    warnings.simplefilter("ignore")  # torch warns at length of each backend that refuses a call
    from accel.benchmarks.running import WrongResult
    from accel.benchmarks.session import Session
    from accel.runtime.executor import describe_error

    try:
        session = Session(request)
    except (InvalidInput, BackendUnavailable) as error:
        return pipe.send((error, False))
    with contextlib.suppress(EOFError, BrokenPipeError):
        pipe.send((None, True))
        while True:
            step, args = pipe.recv()
            try:
                answer = getattr(session, step)(*args), True
            except WrongResult as error:
                answer = StepFailed(str(error)), True
            except (Exception, SystemExit) as error:
                problem = describe_error(error)
                answer = StepFailed(problem.text, problem.symptom == "refusal"), session.device_works()
            pipe.send(answer)
    return None

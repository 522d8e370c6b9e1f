"""Running tasks on a Dask cluster: the client's end. `dask_worker` is the other."""

import contextlib
import logging
import os
import pickle
import sys
import time
import uuid
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from accel.runtime import dask_worker
from accel.runtime.payload import Payload
from refimpl.core.errors import InvalidInput

_CONNECT_TIMEOUT = 5
_FIRST_WORKER_TIMEOUT = 15
_NO_WORKERS_TIMEOUT = 300  # time for the cluster to replace workers that it has lost
_POLL = 0.1


@contextlib.contextmanager
def connect(address: str | None) -> Iterator["Cluster | None"]:
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise InvalidInput('a scheduler needs the `dask` extra: pip install "dask[distributed]".') from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InvalidInput(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with contextlib.closing(Cluster(client, address)) as cluster:
        cluster.check()
        yield cluster


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self.client, self.address = client, address
        self._campaign = uuid.uuid4().hex

    def check(self) -> None:
        """Tasks and answers are pickles, and the same seed must give the same cases, so the versions must agree."""
        try:
            self.client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT)
        except TimeoutError:
            raise InvalidInput(f"the scheduler at {self.address} had no worker in {_FIRST_WORKER_TIMEOUT} s.") from None
        ours = dask_worker.versions()
        for worker, theirs in self.client.run(dask_worker.versions, on_error="return").items():
            if theirs != ours and not isinstance(theirs, OSError):
                raise InvalidInput(f"the Dask worker {worker} needs {ours}; it answered: {theirs}.")

    def size(self) -> int:
        return max(len(self._workers()), 1)

    def devices(self) -> list[str]:
        """The types of device that a worker has."""
        return [name for _, name in self.run([Payload(pickle.dumps(dask_worker.Survey()), {})])]

    def run(self, tasks: Sequence[Payload]) -> Generator[tuple[int, Any], None, None]:
        """As `pool.in_processes`. A task's answers come together, so one that is run again is still counted once."""
        from distributed import KilledWorker

        try:
            yield from self._share_out(deque(enumerate(tasks)))
        except KilledWorker as error:
            raise InvalidInput(f"a task lost {error.allowed_failures + 1} Dask workers; see their logs.") from None
        except (OSError, CancelledError) as error:
            raise InvalidInput(f"lost the Dask scheduler at {self.address}: {error}") from None

    def _share_out(self, waiting: deque[tuple[int, Payload]]) -> Iterator[tuple[int, Any]]:
        """One task at a time for each worker, however many threads it has, since it has one device."""
        busy: dict[Any, tuple[str, int]] = {}
        last_manned = time.monotonic()
        while waiting or busy:
            if workers := self._workers():
                last_manned = time.monotonic()
            elif time.monotonic() - last_manned > _NO_WORKERS_TIMEOUT:
                raise InvalidInput(f"the scheduler at {self.address} has had no worker for {_NO_WORKERS_TIMEOUT} s.")
            for worker in sorted(workers - {worker for worker, _ in busy.values()})[: len(waiting)]:
                index, task = waiting.popleft()
                busy[self._submit(task, worker)] = worker, index
            time.sleep(_POLL)
            for future in [each for each in busy if each.done()]:
                _, index = busy.pop(future)
                yield from ((index, answer) for answer in _answers(future.result()))

    def _workers(self) -> set[str]:
        if self.client.status != "running":
            raise ConnectionError("it hung up.")
        return set(self.client.nthreads())

    def _submit(self, task: Payload, worker: str) -> Any:
        """If that worker is lost, the scheduler gives the task to another."""
        arguments = self._campaign, tuple(map(os.path.abspath, sys.path)), pickle.dumps(task)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # scattered data would be lost with its worker
            return self.client.submit(
                dask_worker.perform, *arguments, pure=False, workers=[worker], allow_other_workers=True
            )

    def close(self) -> None:
        if self.client.status == "running":
            with contextlib.suppress(OSError):
                self.client.run(dask_worker.release, self._campaign, on_error="ignore")
        log = logging.getLogger("distributed.client")
        was_disabled, log.disabled = log.disabled, True  # after losing its scheduler, it logs pages of traceback here
        try:
            self.client.close()
        finally:
            log.disabled = was_disabled


def _answers(result: bytes) -> Any:
    if isinstance(answers := pickle.loads(result), Exception):
        raise answers
    return answers

"""Running tasks side by side, in processes on this machine.

A task is a payload whose content has `run(device)`, which yields its answers. An executor takes tasks and yields each
one's answers in order, as (its index, an answer). Each job has the oracle, and starts kernels' workers of its own.
"""

import contextlib
import os
import socket
import subprocess
import threading
import traceback
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from threadpoolctl import threadpool_limits

from accel.runtime.payload import Payload
from accel.runtime.worker import python_command, warm_up
from refimpl.core.errors import InvalidInput


class Job:
    """A process that runs one task at a time."""

    def __init__(self, path: Sequence[str] = ()) -> None:
        """`path` has further folders to import from."""
        ours, theirs = socket.socketpair()
        with theirs:
            code = f"sys.path += {list(path)!r}; from accel.runtime.pool import serve; serve({theirs.fileno()})"
            # In a session of its own, since Ctrl-C is the parent's to handle.
            self.process = subprocess.Popen(
                python_command(code), pass_fds=[theirs.fileno()], stdin=subprocess.PIPE, start_new_session=True
            )
        self.connection = Connection(ours.detach())

    def assign(self, task: Payload, device: str | None = None) -> None:
        with contextlib.suppress(OSError):  # if it has died, `receive` says so
            self.connection.send((task, device))

    def receive(self) -> Any:
        """The task's next answer, or None after its last."""
        try:
            answer = self.connection.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            raise InvalidInput(f"a job ended with status {status}. If memory ran out, use fewer jobs.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        self.process.kill()  # its host then ends its worker, and itself
        self.process.communicate()
        self.connection.close()


def in_processes(tasks: Sequence[Payload], devices: Sequence[str]) -> Generator[tuple[int, Any], None, None]:
    """A job for each of `devices`, which may repeat. Closing the generator ends every process."""
    waiting = deque(enumerate(tasks))
    busy: dict[Any, tuple[Job, str, int]] = {}

    def assign(job: Job, device: str) -> None:
        if waiting:
            index, task = waiting.popleft()
            busy[job.connection] = job, device, index
            job.assign(task, device)

    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(contextlib.closing(Job())) for _ in devices[: len(tasks)]]
        for job, device in zip(jobs, devices):
            assign(job, device)
        while busy:
            for connection in wait(list(busy)):
                job, device, index = busy[connection]
                if (answer := job.receive()) is not None:
                    yield index, answer
                else:
                    del busy[connection]
                    assign(job, device)


def serve(channel: int) -> None:
    """Answer each task with what it yields, and then None."""
    os.set_inheritable(channel, False)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warm_up()
    connection = Connection(channel)
    try:
        while True:
            task, device = connection.recv()
            with threadpool_limits(1, "blas"):
                for answer in task.open().run(device):
                    connection.send(answer)
            connection.send(None)
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        connection.send(error if isinstance(error, InvalidInput) else RuntimeError(traceback.format_exc()))


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written, so this returns when the parent has gone
    os._exit(1)

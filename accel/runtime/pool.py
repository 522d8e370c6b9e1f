"""Running tasks side by side, in workers on this machine.

A task is a payload whose content has `run(device)`, which yields its answers. A *job* is a worker that runs tasks. It
has the oracle, and starts kernels' workers of its own.
"""

import contextlib
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import wait
from typing import Any

from threadpoolctl import threadpool_limits

from accel.runtime.payload import Payload
from accel.runtime.worker import Worker, WorkerDied, warm_up
from refimpl.core.errors import InvalidInput


class Job:
    """What such a worker holds."""

    def __init__(self) -> None:
        warm_up(is_pristine=True)

    def run(self, task: Payload, device: str | None = None) -> None:
        from accel.runtime.fork_server import tell_parent

        with threadpool_limits(1, "blas"):
            for answer in task.open().run(device):
                tell_parent(answer)


def next_answer(job: Worker) -> Any:
    """None after the task's last."""
    try:
        return job.receive()
    except WorkerDied as died:
        raise InvalidInput(f"a job {died}. If memory ran out, use fewer jobs.") from None


def in_processes(tasks: Sequence[Payload], devices: Sequence[str]) -> Generator[tuple[int, Any], None, None]:
    """Each task's answers in order, with its index. There is a job for each of `devices`, which may repeat.

    Closing the generator ends every process.
    """
    waiting = deque(enumerate(tasks))
    busy: dict[Any, tuple[Worker, str, int]] = {}

    def assign(job: Worker, device: str) -> None:
        if waiting:
            index, task = waiting.popleft()
            job.send("run", task, device)
            busy[job.connection] = job, device, index

    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.callback((job := Worker(Job)).stop)
            assign(job, device)
        while busy:
            for connection in wait(list(busy)):
                job, device, index = busy[connection]
                if (answer := next_answer(job)) is not None:
                    yield index, answer
                else:
                    del busy[connection]
                    assign(job, device)

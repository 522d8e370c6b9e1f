"""Running units of work side by side, in processes on this machine.

An executor takes assignments and yields each one's records in order, as (its index, a record). Each process here has
the oracle, and starts kernels' workers of its own.
"""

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

from accel.validation.parcel import Parcel
from accel.validation.units import Assignment, Record
from accel.validation.worker import python_command, warm_up
from refimpl.errors import InvalidInput


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_processes(assignments: Sequence[Parcel], jobs: int) -> Generator[tuple[int, Record], None, None]:
    """Closing the generator ends every process."""
    waiting = deque(enumerate(assignments))
    processes: dict[Any, subprocess.Popen[bytes]] = {}
    busy: dict[Any, int] = {}

    def assign(connection: Connection) -> None:
        if waiting:
            busy[connection], parcel = waiting.popleft()
            connection.send(parcel)

    try:
        for _ in range(min(jobs, len(waiting))):
            processes.update([_start()])
        for connection in processes:
            assign(connection)
        while busy:
            ready: list[Any] = wait(list(busy))
            for connection in ready:
                if (record := _receive(connection, processes[connection])) is not None:
                    yield busy[connection], record
                else:
                    del busy[connection]
                    assign(connection)
    finally:
        for connection, process in processes.items():
            process.kill()  # its host then ends its worker, and itself
            process.communicate()
            connection.close()


def _start() -> tuple[Connection, "subprocess.Popen[bytes]"]:
    ours, theirs = socket.socketpair()
    with theirs:
        command = python_command(f"from accel.validation.jobs import serve; serve({theirs.fileno()})")
        # In a session of its own, since Ctrl-C is the parent's to handle.
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.PIPE, start_new_session=True)
    return Connection(ours.detach()), process


def _receive(connection: Connection, process: "subprocess.Popen[bytes]") -> Record | None:
    try:
        answer = connection.recv()
    except (EOFError, OSError):
        raise InvalidInput(f"a job ended with status {process.wait()}. If memory ran out, use fewer jobs.") from None
    if isinstance(answer, Exception):
        raise answer
    return answer  # type: ignore[no-any-return]


def serve(channel: int) -> None:
    """Answer each assignment with its records, and then None."""
    os.set_inheritable(channel, False)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warm_up()
    connection = Connection(channel)
    try:
        while True:
            assignment: Assignment = connection.recv().open()
            with threadpool_limits(1, "blas"):
                for record in assignment.run():
                    connection.send(record)
            connection.send(None)
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        connection.send(error if isinstance(error, InvalidInput) else RuntimeError(traceback.format_exc()))


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing is ever written, so this returns when the parent has gone
    os._exit(1)

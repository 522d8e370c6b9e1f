"""The process that workers are forked from, and a worker's life.

The fork server imports torch once and never touches a device, so a worker starts in milliseconds and inherits no CUDA
context. When the parent goes away, by any means, it sees its socket close and kills every worker.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch.fx.experimental.symbolic_shapes  # noqa: F401  (autograd imports it at its first backward, in about a second)

import accel.runtime.executor  # noqa: F401  (most workers need it)
from accel.runtime.worker import CONTROL

_parent: list[Connection] = []


def serve_forks() -> None:
    """Answer `start` (with a socket and a log) by a new worker's pid, and a pid by that worker's exit code."""
    control, workers = socket.socket(fileno=CONTROL), set[int]()
    gc.freeze()  # or each worker's collections would walk, and so copy, all of torch's objects
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 64, 2)
            if not message:
                return
            if descriptors:
                workers.add(answer := _fork(control, *descriptors))
            else:
                workers.discard(int(message))
                answer = _end(int(message))
            control.sendall(str(answer).encode())
    finally:
        for pid in workers:
            _end(pid)


def _fork(control: socket.socket, channel: int, log: int) -> int:
    if pid := os.fork():
        os.close(channel)
        os.close(log)
        return pid
    try:
        control.close()
        os.setsid()  # so that whatever the kernel starts is killed with it
        os.dup2(log, 1)
        os.dup2(log, 2)
        if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
            os.set_inheritable(channel, True)
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({channel})"
            os.execv(sys.executable, [sys.executable, "-c", code])
        serve(channel)
    finally:
        os._exit(0)


def _end(pid: int) -> int:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def serve(channel: int) -> None:
    """Make the worker's object, then call its methods until the parent hangs up."""
    os.set_inheritable(channel, False)
    _parent[:] = [connection := Connection(channel)]
    faulthandler.enable()
    sys.path[:], folder, environment = connection.recv()
    os.environ.update(environment)
    os.chdir(folder)
    held = None
    while True:
        what, args = connection.recv()
        try:
            held, answer = (what(*args), None) if held is None else (held, getattr(held, what)(*args))
        except Exception as error:  # ours mean something to the parent, and are sure to pickle
            is_ours = type(error).__module__.startswith(("accel.", "refimpl."))
            answer = error if is_ours else RuntimeError(traceback.format_exc())
        connection.send(answer)


def tell_parent(message: Any) -> None:
    """From a method that has not yet returned."""
    _parent[0].send(message)

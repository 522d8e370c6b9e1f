"""What runs on a Dask worker.

It hands each task to a job, which it keeps for the campaign. So the worker stays responsive, and is left with none of
the campaign's modules, memory or device contexts.
"""

import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib import metadata

from accel.runtime.pool import Job, next_answer
from accel.runtime.worker import Worker, cool_down
from refimpl.core.errors import InvalidInput

_IDLE = 120  # seconds after which a job is ended, in case its client has vanished
_device = threading.Lock()
_jobs: dict[str, Worker] = {}
_timers: dict[str, threading.Timer] = {}


class Survey:
    def run(self, device: str | None) -> Iterator[str]:
        from accel.core.devices import present_devices

        yield from present_devices()


def versions() -> str:
    ours = next((each.version for each in metadata.distributions(name="refimpl")), "from a checkout")
    return f"refimpl {ours} on Python {sys.version_info.major}.{sys.version_info.minor}"


def perform(campaign: str, path: Sequence[str], task: bytes) -> bytes:
    """A task's answers, or the error that it met, pickled."""
    with _device:
        if timer := _timers.pop(campaign, None):
            timer.cancel()
        job = _jobs.get(campaign) or _jobs.setdefault(campaign, Worker(Job, path=path))
        try:
            job.send("run", pickle.loads(task))
            return pickle.dumps(list(iter(lambda: next_answer(job), None)))
        except (InvalidInput, RuntimeError) as error:
            return pickle.dumps(error)
        finally:
            timer = _timers[campaign] = threading.Timer(_IDLE, _close, [campaign])
            timer.daemon = True
            timer.start()


def release(campaign: str) -> None:
    """End a campaign's job, even in the middle of a task."""
    if job := _jobs.get(campaign):
        job.interrupt()
        with _device:
            job.stop()
            cool_down()


def _close(campaign: str) -> None:
    with _device:
        if _timers.get(campaign) is threading.current_thread():
            del _timers[campaign]
            _jobs.pop(campaign).stop()
            cool_down()

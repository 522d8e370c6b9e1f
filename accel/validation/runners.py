"""Choosing where a kernel runs."""

import torch

from accel.registry import Kernel
from accel.validation.execution import Executor
from accel.validation.messages import Request, Response, Setup
from accel.validation.settings import Settings
from accel.validation.shipping import entry_point, pack
from accel.validation.worker import Runner, Worker


class InProcess:
    """For debuggers. It cannot time out or start afresh, and a crash takes the run with it."""

    is_fresh = True

    def __init__(self, executor: Executor) -> None:
        self.executor, self.setup, self._response = executor, executor.setup, Response()

    def send(self, request: Request) -> None:
        with torch.inference_mode(False), torch.autocast(self.executor.device.type, enabled=False):
            self._response = self.executor.run(request)

    def receive(self, timeout: float) -> Response:
        return self._response

    def stop(self) -> None:
        """There is no process to end."""


def make_runner(kernel: Kernel, device: str, settings: Settings) -> Runner:
    forbidden = kernel.operator.spec.torch_operators if settings.forbid_torch else ()
    setup = Setup(kernel.convention, device, kernel.limits.clobbers, forbidden)
    if settings.isolate:
        return Worker(kernel.name, pack(kernel), setup, settings.environment)
    return InProcess(Executor(entry_point(kernel), setup))

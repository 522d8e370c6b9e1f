"""Choosing where a kernel runs."""

from dataclasses import replace

import torch

from accel.dispatch.registry import BUILT_IN, Kernel
from accel.runtime.executor import Executor
from accel.runtime.messages import Request, Response, Setup
from accel.runtime.runner import IsolatedRunner, Runner
from accel.runtime.serialization import entry_point, pack
from accel.runtime.torch_settings import read_settings
from accel.validation.caller_state import match_caller
from accel.validation.settings import Settings


class InProcess:
    """For debuggers. It cannot time out or start afresh, and a crash takes the run with it."""

    is_fresh = True

    def __init__(self, executor: Executor) -> None:
        self.executor, self.setup, self._response = executor, executor.setup, Response()
        self.carried: list[str] = []
        self.caveats: list[str] = []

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
    if not settings.isolate:
        return InProcess(Executor(entry_point(kernel), setup))
    setup = replace(setup, torch_settings=read_settings(for_this_machine=not settings.scheduler))
    worker = IsolatedRunner(kernel.name, pack(kernel), setup, settings.environment)
    if kernel.backend not in BUILT_IN:
        match_caller(kernel, worker, settings)
    return worker

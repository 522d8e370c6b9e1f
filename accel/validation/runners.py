"""Choosing where a kernel runs, and making a worker's kernel the one that the caller holds."""

import pickle
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from accel.core import private_torch
from accel.core.devices import outside_callers_modes
from accel.dispatch.registry import BUILT_IN, Kernel
from accel.runtime.executor import Executor
from accel.runtime.messages import Request, Response, Setup
from accel.runtime.module_state import CODE, Path, dotted, summary
from accel.runtime.payload import edited
from accel.runtime.reach import Reach, reach_of
from accel.runtime.runner import IsolatedRunner, Runner
from accel.runtime.serialization import entry_point, pack, wrap
from accel.runtime.torch_settings import read_settings, replaced_operators
from accel.validation.settings import Settings
from refimpl.core.errors import InvalidInput, listing

_IN_PROCESS = "isolate=False judges it as this process holds it."
_MOST_NAMED = 5


class InProcess:
    """For debuggers. It cannot time out or start afresh, and a crash takes the run with it."""

    is_fresh = True

    def __init__(self, executor: Executor) -> None:
        self.executor, self.setup, self._response = executor, executor.setup, Response()
        self.carried: list[str] = []
        self.caveats: list[str] = []

    def send(self, request: Request) -> None:
        with outside_callers_modes(self.executor.device.type):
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


def match_caller(kernel: Kernel, worker: IsolatedRunner, settings: Settings) -> None:
    reach = reach_of(kernel.function)
    if operators := list(filter(_can_send, reach.operators)):  # `torch.ops` has only what the process has defined
        defined = wrap(operators)
        worker.payload = replace(worker.payload, files=defined.files | worker.payload.files, operators=defined.pickled)
    different = [] if settings.is_fresh_import else _carry_changes(kernel, worker, reach)
    if not settings.scheduler:  # each new worker checks that no file was edited during the run
        code = (path for path in reach.values if path[-1] == CODE and not _is_within(path, different))
        worker.payload = replace(worker.payload, code={path: summary(reach.values[path]) for path in code})


def _is_within(path: Path, others: Collection[Path]) -> bool:
    return any(path[:end] in others for end in range(len(path)))


def _carry_changes(kernel: Kernel, worker: IsolatedRunner, reach: Reach) -> list[Path]:
    """Ask a worker on this machine what a fresh import gives, and add to its payload whatever the caller has changed.

    Returns the paths at which the two differed.
    """
    summaries = {path: summary(value) for path, value in reach.values.items()}
    found = worker.survey(tuple(summaries))
    _refuse_replaced_operators(kernel, reach, replaced_operators() - found.replaced)
    different: list[Path] = []
    for path in sorted((path for path in summaries if summaries[path] != found.summaries[path]), key=len):
        if not _is_within(path, different):
            if path[-1] == CODE:
                raise InvalidInput(f"{edited(path)}. {_IN_PROCESS}")
            different.append(path)
    sendable = (path for path in different if not reach.is_kernels_own(path) and _can_send(reach.values[path]))
    if changes := {path: reach.values[path] for path in sendable}:
        fresh, state = worker.payload, wrap(changes)
        worker.payload = replace(fresh, files=state.files | fresh.files, state=state.pickled)
        try:
            found = worker.survey(tuple(summaries))
        except InvalidInput:  # a value pickles, but does not load
            worker.payload, changes = fresh, {}
    unequal = [path for path in summaries if summaries[path] != found.summaries[path]]
    kept = [path for path in unequal if not _is_within(path, unequal)]
    worker.carried = [*(dotted(path) for path in changes if path not in kept), *found.settings]
    if kept:
        names = listing([*map(dotted, kept[:_MOST_NAMED]), *["more"] * (len(kept) > _MOST_NAMED)])
        worker.caveats.append(f"what this process holds in {names}, since the worker starts from a fresh import")
    # The default device is a mode too, which the worker takes over as a setting.
    modes = [each for each in private_torch.function_modes() if not isinstance(each, private_torch.DefaultDeviceMode)]
    if modes or private_torch.dispatch_modes():
        worker.caveats.append("the torch modes that are active here, such as accel.patch(), which the worker is not in")
    return different


def _can_send(value: Any) -> bool:
    try:
        wrap(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError):
        return False
    return True


def _refuse_replaced_operators(kernel: Kernel, reach: Reach, replaced: frozenset[str]) -> None:
    """A library such as FlagGems puts its kernels behind torch's functions when it is switched on."""
    parts = (*kernel.operator.spec.torch_operators, kernel.operator.spec.name)
    for name in sorted(replaced):
        if name.strip("_") in reach.names or any(part in name for part in parts):
            raise InvalidInput(
                f"this process has replaced torch's {name}, which a worker's import of {kernel.name} does not do. "
                f"Replace it in the kernel's module; or {_IN_PROCESS}"
            )

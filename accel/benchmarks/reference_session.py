"""The steps of a benchmark whose kernel has a torch reference. The peers are that reference, eager and compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from accel.benchmarks.planning import NO_PEERS
from accel.benchmarks.results import BACKWARD, FORWARD, Machine, Race, Result, Timing
from accel.benchmarks.running import Mark, Run
from accel.benchmarks.session import Checked, Session, describe_machine
from accel.benchmarks.workload import COMPILE
from accel.core import private_torch
from accel.core.placement import tensors
from accel.reference.forms import Caller, Code, Slot, state_of
from accel.reference.trees import leaves, map_leaves
from accel.runtime.executor import describe_error
from accel.validation.references import Reference, reference_kernel
from accel.validation.runners import make_runner
from accel.validation.selection import named_devices
from accel.validation.settings import Settings
from accel.validation.trial import Examiner
from refimpl.cases.build import build
from refimpl.cases.space import Space
from refimpl.core.case import Case
from refimpl.core.errors import InvalidInput, unknown

EAGER = "eager"


class ReferenceSession(Session):
    """It has one workload for each dtype: the example's shapes."""

    def _plan(self) -> None:
        request = self.request
        if request.ops or request.only or request.skip:
            raise InvalidInput("a reference has one workload, its example. Leave out --op, --only and --skip.")
        for name in set(request.peers) - {EAGER, COMPILE, NO_PEERS}:
            raise unknown("peer", name, [EAGER, COMPILE, NO_PEERS])
        device = next(iter(named_devices(request.device)), None)
        reference = Reference(request.reference, request.inputs, "given")
        self.kernel, device = reference_kernel(request.target, reference, device, request.limits)
        self.oracle, self.dtypes = self.kernel.operator.oracle, self.kernel.dtypes
        self._use(torch.device(device))

    def _device_of(self, index: int) -> torch.device:
        return self._device

    def describe(self) -> tuple[Machine, list[Result]]:
        request, kernel, op = self.request, self.kernel, self.kernel.operator.name
        usual = [EAGER] if self._device.type == "cpu" else [EAGER, COMPILE]
        peers = tuple(x for x in request.peers or usual if x != NO_PEERS and (x != COMPILE or request.compile))
        names = "reference", op, kernel.name, str(self._device)
        results = [Result(f"reference/{op}/{x}", *names, x, peers, kernel.limits.allow, False) for x in self.dtypes]
        return describe_machine([self._device]), results

    def _case(self, index: int) -> Case:
        space = Space(self.kernel.operator, self.kernel.limits, self.dtypes[index])
        is_forward_only = self.kernel.limits.clobbers  # autograd would not let it overwrite a leaf
        case = build(space, space.plain | {"seed": self.request.seed} | ({"grad": ()} if is_forward_only else {}))
        assert case is not None
        return case

    def check(self, index: int) -> Checked:
        runner = make_runner(self.kernel, str(self._device), Settings(self.request.seed, isolate=False))
        outcome = Examiner(self.kernel, runner, float("inf")).examine(case := self._case(index))
        status = "inconclusive" if outcome.status == "untested" else outcome.status
        mark = Mark(status, outcome.verdict.usage, outcome.text or "; ".join(outcome.verdict.lines))
        function, operands, wanted = self._bound(self.oracle.code, case)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            outputs = list(leaves(function(), Tensor))
        flops, traffic = counter.get_total_flops(), Run.bytes_of(operands, outputs)
        races = {FORWARD: Race(flops, traffic)}
        if wanted:  # each product has two gradients
            races[BACKWARD] = Race(2 * flops, traffic + Run.bytes_of(wanted))
        return Checked([], None, races, mark)

    def _bound(
        self, code: Code, case: Case, *, compiled: bool = False
    ) -> tuple[Callable[[], Any], list[Tensor], list[Tensor]]:
        """A plain call at full size, all its operands, and those that need gradients. A module holds its own."""
        form, function = self.oracle.form, code.on(self._device)
        small = dict(zip(form.operands, tensors(case, self._device)[0]))
        operands = {name: x.detach() for name, x in Caller(code, form).at_full_size(small).items()}
        if isinstance(function, nn.Module):
            held = state_of(function.to(self._device, operands[form.operands[0]].dtype))
            for name, dotted in form.state.items():
                held[dotted].data, operands[name] = operands[name], held[dotted]
        for name, x in operands.items():
            x.requires_grad_(name in case.requires_grad)
        args, kwargs = map_leaves((form.args, form.kwargs), Slot, (form.defaults | case.kwargs | operands).__getitem__)
        if compiled:
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False)
        return lambda: function(*args, **kwargs), [*operands.values()], [operands[name] for name in case.requires_grad]

    def time(self, index: int, peer: str | None) -> dict[str, Timing | str]:
        code = self.kernel.function.code if peer is None else self.oracle.code  # type: ignore[attr-defined]
        timings: dict[str, Timing | str] = {}
        with private_torch.keeping_saved_buffers(), torch.autograd.set_multithreading_enabled(False):
            forward, _, wanted = self._bound(code, self._case(index), compiled=peer == COMPILE)
            outputs = list(leaves(forward(), Tensor))
            calls = {FORWARD: forward, BACKWARD: _backward(outputs, wanted) if wanted else None}
            for direction, call in calls.items():
                try:
                    if call and self.request.seconds:
                        call()
                        timings[direction] = self._timer(self._device)(call, self.request.seconds)
                except Exception as error:
                    if peer is None or not self.device_works():
                        raise
                    timings[direction] = describe_error(error).text
        return timings


def _backward(outputs: list[Tensor], wanted: list[Tensor]) -> Callable[[], Any] | None:
    roots = [y for y in outputs if y.requires_grad]
    upstream = [torch.randn_like(y) for y in roots]
    return (
        (lambda: torch.autograd.grad(roots, wanted, upstream, retain_graph=True, allow_unused=True)) if roots else None
    )

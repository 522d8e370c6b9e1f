"""Judging recurrent layers whole. cuDNN's and oneDNN's keep their gates in a workspace that only they can read."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.core.traced import is_transformed
from accel.models.audit_report import Cover
from accel.models.gradients import Awaited, reached
from accel.models.intercepting import Passed
from accel.models.operator_calls import Auditor
from accel.models.sampled_calls import check_tensors, judge_call, unobserved
from accel.models.selection import Selection
from accel.reference.forms import Slot, named_outputs
from accel.reference.tape import Tensors
from accel.reference.trees import leaves, map_leaves

Function = Callable[..., Any]
_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_UNSAVED = "no case is saved. accel.validate(layer, reference=...) searches for one"


def recurrent_layers(auditor: Auditor, selection: Selection) -> dict[Function, Function]:
    """For each of torch's functions, what to call in its place."""
    return {getattr(torch, name): functools.partial(_watch, auditor, name) for name in _NAMES if name in selection}


def _watch(auditor: Auditor, name: str, *args: Any, **kwargs: Any) -> Any:
    report, function = auditor.report, getattr(torch, name)
    report.seen[name] += 1
    try:
        with report.aside():
            return _Layer(auditor, name, (args, kwargs)).run()
    except Passed as passed:
        report.passed[name, str(passed)] += 1
    return function(*args, **kwargs)


class _Layer:
    """The truth is torch's loop over plain products, which the recording chooses."""

    def __init__(self, auditor: Auditor, name: str, call: tuple[Any, Any]) -> None:
        self.auditor, self.name, tensors = auditor, name, list(leaves(call, Tensor))
        check_tensors(tensors)
        self.device = tensors[0].device
        if is_transformed() or torch.is_autocast_enabled(self.device.type):
            raise Passed("it is under a transform or autocast")
        self.tensors = {f"argument{i}": x for i, x in enumerate(tensors)}
        slots = iter(self.tensors)
        self.form = map_leaves(call, Tensor, lambda _: Slot(next(slots)))
        self.inputs = {slot: x.detach().clone() for slot, x in self.tensors.items()}

    def _outputs(self, tensors: Tensors) -> Any:
        args, kwargs = map_leaves(self.form, Slot, tensors.__getitem__)
        return getattr(torch, self.name)(*args, **kwargs)

    def run(self) -> Any:
        wanted = {slot: x.view_as(x) for slot, x in self.tensors.items() if x.requires_grad and torch.is_grad_enabled()}
        awaited, result = Awaited(wanted), self._outputs(self.tensors | wanted)
        outputs = named_outputs(result)
        is_judged = self._judge(lambda tensors: named_outputs(self._outputs(tensors)), self.inputs, outputs, "forward")
        weights = sum(x.numel() for x in list(self.inputs.values())[2:] if x.ndim == 2)
        self.auditor.report.count(self.name, 2 * weights * outputs["out"].shape[:-1].numel(), is_judged)
        if wanted:
            ends = [x.grad_fn for x in wanted.values()]
            cover = self.auditor.report.cover(reached(list(outputs.values()), ends).difference(ends))
            awaited.expect(list(outputs.values()), functools.partial(self._watch_gradients, cover))
        self.tensors = {}
        return result

    def _watch_gradients(self, cover: Cover, upstream: Sequence[Tensor], gradients: Mapping[str, Tensor]) -> None:
        given = {f"upstream{i}": x for i, x in enumerate(upstream)}

        def program(tensors: dict[str, Tensor]) -> Tensors:
            wanted = {slot: tensors[slot].requires_grad_() for slot in gradients}
            with torch.enable_grad():
                pairs = [(y, tensors[slot]) for y, slot in zip(self._outputs(tensors), given) if y.requires_grad]
            found = torch.autograd.grad([y for y, _ in pairs], list(wanted.values()), [x for _, x in pairs])
            return {f"{slot}.grad": x for slot, x in zip(wanted, found)}

        if self._judge(program, self.inputs | given, {f"{s}.grad": x for s, x in gradients.items()}, "backward"):
            cover.credit()

    def _judge(self, program: Any, inputs: Tensors, results: Tensors, direction: str) -> bool:
        report = self.auditor.report
        cudnn: Any = torch.backends.cudnn
        is_tf32 = self.device.type == "cuda" and cudnn.enabled and cudnn.rnn.fp32_precision == "tf32"
        try:
            with unobserved(self.auditor):
                detached = {slot: y.detach() for slot, y in results.items()}
                verdict = judge_call(
                    self.auditor, self.name, program, inputs, detached, lambda: (None, _UNSAVED), ["tf32"] * is_tf32
                )
        except Passed as passed:
            if direction == "forward":
                report.passed[self.name, str(passed).rstrip(".")] += 1
            return False
        report.verdicts["inconclusive" if verdict.status == "inconclusive" else direction] += 1
        return verdict.status != "inconclusive"

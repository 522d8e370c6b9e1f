"""Judging a model's calls of the operators that have a spec, by their derived bounds."""

import contextlib
import functools
import hashlib
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel.core.errors import UnsupportedCall
from accel.core.placement import from_numpy, to_numpy
from accel.core.traced import is_transformed
from accel.dispatch.autocast import autocast
from accel.models.audit_report import Audit, Cover, Failure, arithmetic_of
from accel.models.gradients import Awaited, reached
from accel.models.intercepting import FUNCTIONS, Passed
from accel.models.samples import HostSample, sample
from accel.validation.case_store import CaseStore
from refimpl.cases.probing import Probe, Untestable, Wrong
from refimpl.core.arrays import owner, slots
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case
from refimpl.core.case_file import SavedKernel, encode_case
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import read_call
from refimpl.core.limits import Limits
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.core.results import flatten
from refimpl.verdict.answer_key import NO_BACKWARD, AnswerKey
from refimpl.verdict.check import allowance_note, curing_allowance


@dataclass(frozen=True)
class Callee:
    """What is on trial: one of torch's functions, or a kernel."""

    about: SavedKernel  # how `accel replay` finds it
    limits: Limits | None = None  # what a kernel has declared

    @classmethod
    def of_torch(cls, target: str) -> "Callee":
        return cls(SavedKernel(name=target, target=target))


@dataclass(frozen=True)
class _Seen:
    """What is kept of a call until its gradients come."""

    callee: Callee
    device: torch.device
    sample: HostSample
    learned: Mapping[str, Any]
    results: Mapping[str, Array]


def device_of(arguments: Mapping[str, Any]) -> torch.device:
    return next((x.device for _, x in slots(arguments)), torch.device("cpu"))


def as_autocast(operator: Operator, arguments: dict[str, Any]) -> dict[str, Any]:
    kind = device_of(arguments).type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        with contextlib.suppress(UnsupportedCall):  # torch has its own words for that
            return dict(autocast(operator, arguments, kind))
    return arguments


@dataclass(frozen=True)
class Auditor:
    report: Audit
    allow: frozenset[str]
    rng: random.Random
    store: CaseStore

    def watch_function(self, function: Callable[..., Any], operator: Operator, arguments: Any, in_place: bool) -> Any:
        run = functools.partial(_run, function, operator, {"inplace": True} if in_place else {})
        with self.report.aside():
            callee = Callee.of_torch(FUNCTIONS[function][1])
            return self.watch(callee, run, operator, as_autocast(operator, arguments), in_place)

    def watch(self, callee: Callee, run: Callable[..., Any], operator: Operator, arguments: Any, in_place: bool) -> Any:
        """`run` takes the arguments in a dict. Nothing after it may raise `Passed`, which would have it run again."""
        if is_transformed():
            raise Passed("it is under a transform")
        device = device_of(arguments)
        call, is_random = inspect_call(operator, arguments), any(arguments[name] for name in operator.random_options)
        taken = sample(call, self.rng, is_whole=is_random or operator.is_backward)
        if not is_random:
            read_call(operator, (), taken.case.arguments)  # values outside the domain are torch's to refuse
        has_grad = torch.is_grad_enabled() and not (in_place or operator.is_backward) and bool(operator.upstream)
        has_grad &= not (callee.limits and (callee.limits.grad is False or operator.spec.in_place))
        wanted = [name for name in operator.spec.differentiable if getattr(arguments[name], "requires_grad", False)]
        wanted = wanted if has_grad else []
        # A view of its own shows which part of a tensor's gradient comes from this call.
        arguments = arguments | {name: arguments[name].view_as(arguments[name]) for name in wanted}
        inputs = {name: (arguments[name], arguments[name].grad_fn) for name in wanted}
        try:
            learned = _probe(operator, taken.case, run, arguments, device) if is_random else {}
        except Untestable as error:
            raise Passed(str(error)) from None
        except Wrong as error:
            self._fail(_Seen(callee, device, taken, {}, {}), taken.case, "dropout", str(error))
            return run(arguments)
        awaited = Awaited({name: arguments[name] for name in wanted})
        result = run(arguments)
        updated = {name: arguments[name] for name in operator.spec.in_place}
        try:
            outputs = updated or _tensors_of(operator, result)
            seen = _Seen(callee, device, taken, learned, taken.of(outputs))
        except InvalidInput as error:
            self._fail(_Seen(callee, device, taken, learned, {}), taken.case, "result", error.reason)
            return result
        is_judged = self._judge(seen, taken.case, {}, "forward")
        self.report.count(operator.name, arithmetic_of(operator.name, list(arguments.values()), {}, outputs), is_judged)
        if roots := [outputs[name] for name in operator.upstream if name in outputs] if wanted else []:
            nodes = self._check_reach(seen, roots, inputs)
            awaited.expect(roots, functools.partial(self._watch_gradients, seen, self.report.cover(nodes)))
        return result

    def judge_made(
        self, callee: Callee, operator: Operator, arguments: dict[str, Any], results: Mapping[str, Tensor]
    ) -> bool:
        """Of a call that has been made and has changed no operand. Whether it gave evidence."""
        forward, given = operator.forward, {name: x for name, x in arguments.items() if name != UPSTREAM}
        taken = sample(inspect_call(forward, given), self.rng, is_whole=False)
        read_call(forward, (), taken.case.arguments)
        if not operator.is_backward:
            return self._judge(_Seen(callee, device_of(given), taken, {}, taken.of(results)), taken.case, {}, "forward")
        wanted = tuple(name for name in forward.spec.differentiable if forward.spec.operands[name].gradient in results)
        case = taken.with_upstream([arguments[UPSTREAM]], wanted)
        return self._judge(_Seen(callee, device_of(given), taken, {}, {}), case, taken.of(results), "backward")

    def _check_reach(self, seen: _Seen, roots: list[Tensor], inputs: Mapping[str, tuple[Tensor, Any]]) -> set[Any]:
        """Returns the call's own nodes of autograd's graph."""
        ends = [node for _, node in inputs.values()]
        nodes, is_empty = reached(roots, ends), not any(y.numel() for y in roots)
        if lost := [name for name, (x, node) in inputs.items() if node not in nodes and x.numel() and not is_empty]:
            case = seen.sample.with_upstream([torch.ones_like(y) for y in roots], tuple(lost))
            self._fail(seen, case, "no gradient", f"no gradient can reach `{lost[0]}`. {NO_BACKWARD}")
        return nodes.difference(ends)

    def _watch_gradients(
        self, seen: _Seen, cover: Cover, upstream: Sequence[Tensor], gradients: Mapping[str, Tensor]
    ) -> None:
        operator = seen.sample.case.operator
        if len(upstream) == len(operator.upstream):
            with self.report.aside():
                named = {str(operator.spec.operands[name].gradient): x for name, x in gradients.items()}
                case = seen.sample.with_upstream(upstream, tuple(gradients))
                if self._judge(seen, case, seen.sample.of(named), "backward"):
                    cover.credit()

    def _judge(self, seen: _Seen, case: Case, gradients: Mapping[str, Array], direction: str) -> bool:
        key, results = AnswerKey(case, seen.learned).knowing(seen.results), gradients or seen.results

        def judge(allow: frozenset[str]) -> Any:
            truths = key.truths(allow)
            is_all = direction == "forward"
            return key.judge(results, allow, {slot: truths[slot] for slot in truths if slot in results or is_all})

        if direction == "backward" and not gradients:  # each adds up over what was cut away
            return False
        verdict = judge(allow := self._allowed(seen))
        direction = "backward" if case.operator.is_backward else direction
        self.report.verdicts["inconclusive" if verdict.status == "inconclusive" else direction] += 1
        if wrong := [each for each in verdict.outputs if each.status == "fail"]:
            kind = frozenset(owner(each.slot) for each in wrong)
            cure = self._place(seen, kind) not in self.report.failures_by_kind and curing_allowance(judge, allow)
            self._fail(seen, case, kind, wrong[0].text + (f"\n{allowance_note(cure)}" if cure else ""))
        return bool(verdict.status != "inconclusive")

    def _allowed(self, seen: _Seen) -> frozenset[str]:
        return self.allow | (seen.callee.limits.allow if seen.callee.limits else frozenset())

    def _place(self, seen: _Seen, kind: Any) -> tuple[Any, ...]:
        case, kernel = seen.sample.case, [seen.callee.about["name"]] if seen.callee.limits else []
        return case.op, *kernel, str(next(slots(case.values))[1].dtype), str(seen.device), kind

    def _fail(self, seen: _Seen, case: Case, kind: Any, text: str) -> None:
        if earlier := self.report.failures_by_kind.get(place := self._place(seen, kind)):
            earlier.count += 1
            return
        about = seen.callee.about | SavedKernel(device=str(seen.device), allow=sorted(self._allowed(seen)))
        content = encode_case(case, about)
        path, trouble = self.store.save(f"{case.op}-{hashlib.sha256(content).hexdigest()[:8]}.safetensors", content)
        summary = f"{' · '.join(place[:-1])}\n{text}\ncase: {case.describe()}"
        self.report.failures_by_kind[place] = Failure(case.op, summary, path, unsaved=trouble)


def _tensors_of(operator: Operator, result: Any) -> dict[str, Tensor]:
    outputs = flatten(operator, result)
    for slot in (slot for slot, x in outputs.items() if not isinstance(x, Tensor)):
        raise InvalidInput(f"its {slot} is a {type(outputs[slot]).__name__}; it must be a tensor.")
    return outputs


def _run(function: Callable[..., Any], operator: Operator, more: dict[str, Any], arguments: Mapping[str, Any]) -> Any:
    options = {name: arguments[name] for name in operator.torch_options if name in arguments}
    return function(*(arguments[name] for name in operator.required), **options, **more)


def _probe(operator: Operator, case: Case, run: Callable[..., Any], arguments: Any, device: torch.device) -> Any:
    """Learn what the function's random numbers will be, by calls that draw them and then put them back."""

    def call(changes: Mapping[str, Array]) -> Array:
        tensors = {name: torch.empty_like(arguments[name]).copy_(from_numpy(x)) for name, x in changes.items()}
        tensors = {name: x.requires_grad_(arguments[name].requires_grad) for name, x in tensors.items()}
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            return to_numpy(next(iter(flatten(operator, run(arguments | tensors)).values())))

    if (probe := operator.function("probe")) is None:
        raise InvalidInput("its random numbers cannot be learned")
    return probe(Probe(case.arguments, call))

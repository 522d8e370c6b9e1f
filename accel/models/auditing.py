"""Judging a model's calls on its own tensors."""

import contextlib
import functools
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from accel.core.errors import UnsupportedCall
from accel.core.placement import from_numpy, to_numpy
from accel.core.traced import is_batched, is_transformed
from accel.dispatch.autocast import autocast
from accel.models.audit_report import Audit, Failure
from accel.models.intercepting import FUNCTIONS, Passed, intercepting
from accel.models.samples import HostSample, sample
from accel.validation.case_store import CaseStore
from accel.validation.settings import Settings
from refimpl.cases.probing import Probe, Untestable, Wrong
from refimpl.core.allowances import parse_allowances
from refimpl.core.arrays import owner, slots
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case
from refimpl.core.case_file import SavedKernel, encode_case
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.host_calls import read_call
from refimpl.core.operators import Operator
from refimpl.core.results import flatten
from refimpl.verdict.answer_key import NO_BACKWARD, AnswerKey
from refimpl.verdict.check import allowance_note, curing_allowance


@contextlib.contextmanager
def audit(*, allow: Iterable[str] = (), seed: int = 0) -> Iterator[Audit]:
    """Within the block, this thread's calls of torch's functions are judged, and their gradients when they come.

    The model's results and random numbers stay as they are. `seed` chooses the slices of large calls.
    """
    auditor = _Auditor(Audit(), parse_allowances(allow), random.Random(seed), CaseStore(Settings.folder))
    with intercepting(auditor.watch, auditor.report):
        yield auditor.report


@dataclass(frozen=True)
class _Seen:
    """What is kept of a call until its gradients come."""

    function: Callable[..., Any]
    device: torch.device
    sample: HostSample
    learned: Mapping[str, Any]
    results: Mapping[str, Array]


@dataclass(frozen=True)
class _Auditor:
    report: Audit
    allow: frozenset[str]
    rng: random.Random
    store: CaseStore

    def watch(self, function: Callable[..., Any], operator: Operator, arguments: Any, in_place: bool) -> Any:
        """Nothing after the function has run may raise `Passed`, which would have it run again."""
        if is_transformed():
            raise Passed("it is under a transform")
        device = next((x.device for _, x in slots(arguments)), torch.device("cpu"))
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            with contextlib.suppress(UnsupportedCall):  # torch has its own words for that
                arguments = autocast(operator, arguments, device.type)
        call, is_random = inspect_call(operator, arguments), any(arguments[name] for name in operator.random_options)
        taken = sample(call, self.rng, is_whole=is_random)
        if not is_random:
            read_call(operator, (), taken.case.arguments)  # values outside the domain are torch's to refuse
        wanted = [name for name in operator.spec.differentiable if getattr(arguments[name], "requires_grad", False)]
        wanted = wanted if torch.is_grad_enabled() and not in_place and len(operator.upstream) == 1 else []
        # A view of its own shows which part of a tensor's gradient comes from this call.
        arguments = arguments | {name: arguments[name].view_as(arguments[name]) for name in wanted}
        run = functools.partial(_run, function, operator, arguments)
        try:
            learned = _probe(operator, taken.case, run, arguments, device) if is_random else {}
        except Untestable as error:
            raise Passed(str(error)) from None
        except Wrong as error:
            self._fail(_Seen(function, device, taken, {}, {}), taken.case, "dropout", str(error))
            return run()
        result = run(inplace=True) if in_place else run()
        updated = {name: arguments[name] for name in operator.spec.in_place}
        outputs = updated or flatten(operator, result)
        seen = _Seen(function, device, taken, learned, taken.of(outputs))
        self._judge(seen, taken.case, {}, "forward")
        if wanted:
            self._await_gradients(seen, outputs[next(iter(operator.upstream))], {n: arguments[n] for n in wanted})
        return result

    def _await_gradients(self, seen: _Seen, out: torch.Tensor, inputs: Mapping[str, torch.Tensor]) -> None:
        reached = _reached(out, [x.grad_fn for x in inputs.values()])
        if lost := [name for name, x in inputs.items() if x.grad_fn not in reached and x.numel() and out.numel()]:
            ones = torch.ones_like(out)
            text = f"no gradient can reach `{lost[0]}`. {NO_BACKWARD}"
            self._fail(seen, seen.sample.with_upstream(ones, tuple(lost)), "no gradient", text)
        if out.requires_grad:
            upstreams: list[Any] = []
            out.register_hook(upstreams.append)
            hook = functools.partial(self._watch_gradients, seen, list(inputs), upstreams)
            torch.autograd.graph.register_multi_grad_hook(list(inputs.values()), hook)

    def _watch_gradients(self, seen: _Seen, wanted: list[str], upstreams: list[Any], gradients: Sequence[Any]) -> None:
        upstream, operands = upstreams.pop() if upstreams else None, seen.sample.case.operator.spec.operands
        found = {name: x for name, x in zip(wanted, gradients) if x is not None}
        if upstream is not None and found and not (is_batched(upstream) or is_transformed()):
            results = seen.sample.of({str(operands[name].gradient): x for name, x in found.items()})
            self._judge(seen, seen.sample.with_upstream(upstream, tuple(found)), results, "backward")

    def _judge(self, seen: _Seen, case: Case, gradients: Mapping[str, Array], direction: str) -> None:
        key, results = AnswerKey(case, seen.learned).knowing(seen.results), gradients or seen.results

        def judge(allow: frozenset[str]) -> Any:
            truths = key.truths(allow)
            return key.judge(
                results, allow, {slot: truths[slot] for slot in truths if slot in results or not gradients}
            )

        verdict = judge(self.allow)
        self.report.verdicts["inconclusive" if verdict.status == "inconclusive" else direction] += 1
        self.report.is_call_judged = direction == "forward" and verdict.status != "inconclusive"
        if wrong := [each for each in verdict.outputs if each.status == "fail"]:
            kind = frozenset(owner(each.slot) for each in wrong)
            cure = self._place(seen, kind) not in self.report.failures_by_kind and curing_allowance(judge, self.allow)
            self._fail(seen, case, kind, wrong[0].text + (f"\n{allowance_note(cure)}" if cure else ""))

    def _place(self, seen: _Seen, kind: Any) -> tuple[Any, ...]:
        case = seen.sample.case
        return case.op, str(next(slots(case.values))[1].dtype), str(seen.device), kind

    def _fail(self, seen: _Seen, case: Case, kind: Any, text: str) -> None:
        if earlier := self.report.failures_by_kind.get(place := self._place(seen, kind)):
            earlier.count += 1
            return
        target = FUNCTIONS[seen.function][1]
        about = SavedKernel(name=target, target=target, device=str(seen.device), allow=sorted(self.allow))
        content = encode_case(case, about)
        path, trouble = self.store.save(f"{case.op}-{hashlib.sha256(content).hexdigest()[:8]}.safetensors", content)
        summary = f"{' · '.join(place[:3])}\n{text}\ncase: {case.describe()}"
        self.report.failures_by_kind[place] = Failure(case.op, summary, path, unsaved=trouble)


def _reached(out: torch.Tensor, ends: Sequence[Any]) -> set[Any]:
    """The nodes of autograd's graph that lead to a result, back as far as `ends`."""
    reached, waiting = set(), [out.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [] if node in ends else [earlier for earlier, _ in node.next_functions]
    return reached


def _run(function: Callable[..., Any], operator: Operator, arguments: Mapping[str, Any], **changes: Any) -> Any:
    given = {**arguments, **changes}
    options = {name: given[name] for name in (*operator.torch_options, "inplace") if name in given}
    return function(*(given[name] for name in operator.required), **options)


def _probe(operator: Operator, case: Case, run: Callable[..., Any], arguments: Any, device: torch.device) -> Any:
    """Learn what the function's random numbers will be, by calls that draw them and then put them back."""

    def call(changes: Mapping[str, Array]) -> Array:
        tensors = {name: torch.empty_like(arguments[name]).copy_(from_numpy(x)) for name, x in changes.items()}
        tensors = {name: x.requires_grad_(arguments[name].requires_grad) for name, x in tensors.items()}
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            return to_numpy(next(iter(flatten(operator, run(**tensors)).values())))

    if (probe := operator.function("probe")) is None:
        raise InvalidInput("its random numbers cannot be learned")
    return probe(Probe(case.arguments, call))

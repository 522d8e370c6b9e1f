"""Seeing every aten call that a model makes, forward and backward, and judging those that nothing else has."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.placement import is_inexact
from accel.models import aten_truths
from accel.models.aten_samples import Part, parts_of
from accel.models.audit_report import FORM_CALLS, FORM_ELEMENTS, FORM_PRODUCTS, REPEAT, arithmetic_of
from accel.models.intercepting import Passed
from accel.models.nests import laid_out
from accel.models.operator_calls import Auditor, Callee
from accel.models.sampled_calls import check_tensors, judge_call, unobserved
from accel.models.saving import save_call
from accel.models.selection import Selection
from accel.reference.forms import Slot
from accel.reference.tape import Tensors, name_of_operator, written_by
from accel.reference.trees import leaves, map_leaves
from refimpl.core.case_file import SavedKernel
from refimpl.core.errors import InvalidInput

_MAKES_NOTHING = ("empty", "new_empty", "set", "resize", "unsafe_view", "record_stream", "local_scalar_dense", "assert")


class AtenCalls(private_torch.DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, auditor: Auditor, selection: Selection) -> None:
        super().__init__()
        self.auditor, self.selection, self.audit = auditor, selection, auditor.report
        self._forms: Counter[str] = Counter()
        self._has_sampled = False  # for the present call

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, report = kwargs or {}, self.audit
        if report.is_aside:
            return operator(*args, **kwargs)
        if not isinstance(operator, private_torch.OPERATOR_TYPES):
            report.seen[operator.name()] += 1
            report.passed[operator.name(), "it takes a function as an argument"] += 1
            return operator(*args, **kwargs)
        if composite := torch.is_inference_mode_enabled() and private_torch.composite_kernel(operator):
            with self:  # autograd, which is off, would have taken it apart
                return composite(*args, **kwargs)
        name = name_of_operator(operator) if operator.namespace == "aten" else str(operator.overloadpacket)
        if is_idle(operator, name, (args, kwargs)):
            return operator(*args, **kwargs)
        with private_torch.without_function_modes():
            return self._call(operator, name, args, kwargs)

    def _call(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        report, cover = self.audit, self.audit.present_cover()
        if cover is None:
            report.note_custom_backward(private_torch.autograd_node())
        arguments, samples = private_torch.named_arguments(operator, args, kwargs), None
        if is_seen := cover is None and name in self.selection:
            report.seen[name] += 1
            with self._passing(name), unobserved(self.auditor):
                samples = self._before(operator, arguments)
        # A registered kernel inside another's operator is below autograd, and has no gradient to be judged.
        with torch.no_grad() if operator.namespace != "aten" else contextlib.nullcontext():
            result = operator(*args, **kwargs)
        is_judged, self._has_sampled = False, False
        if is_seen and samples is not None:
            with self._passing(name), unobserved(self.auditor):
                is_judged = self._judge(operator, arguments, samples, result)
        amount = arithmetic_of_call(operator, name, arguments, result)
        (cover or report).count(name, amount, is_judged)
        if is_judged and self._has_sampled:
            report.count_sampled(amount)
        return result

    @contextlib.contextmanager
    def _passing(self, name: str) -> Any:
        try:
            yield
        except Passed as passed:
            self.audit.passed[name, str(passed).rstrip(".")] += 1

    def _before(self, operator: Any, arguments: dict[str, Any]) -> list[tuple[Part, dict[str, Any]]]:
        """Each part that is to be judged, with copies of its operands."""
        tensors = list(leaves(arguments, Tensor))
        check_tensors(tensors)
        if not aten_truths.as_built_in(operator, arguments) and (reason := aten_truths.why_no_truth(operator)):
            raise Passed(reason)
        if arguments.get("non_blocking"):
            raise Passed("it does not wait for its result")
        if not any(is_inexact(x) or x.device.type != "cpu" for x in tensors):
            raise Passed("it has only whole numbers, which the CPU would compare with its own")
        form = repr((operator, map_leaves(map_leaves(arguments, float, type), Tensor, _form_of)))
        self._forms[form] += 1
        count, size = self._forms[form], sum(x.numel() for x in tensors)
        is_product = name_of_operator(operator).endswith(("mm", "convolution", "convolution_backward"))
        is_early = count <= FORM_PRODUCTS if is_product else count <= FORM_CALLS and count * size <= FORM_ELEMENTS
        if not is_early and count & (count - 1):
            raise Passed(REPEAT)
        parts = parts_of(operator, arguments, self.auditor.rng)
        return [(part, map_leaves(part.operands(arguments), Tensor, _copy)) for part in parts]

    def _judge(self, operator: Any, arguments: Any, samples: list[tuple[Part, dict[str, Any]]], result: Any) -> bool:
        report, statuses = self.audit, set()
        for part, before in samples:
            returned = part.results(result)
            with contextlib.suppress(InvalidInput):  # it is outside the built-in operator's domain
                if found := aten_truths.as_built_in(operator, before):
                    results = {slot: y for slot, y in zip(found[0].outputs, returned) if y is not None}
                    if "attention" in found[0].name:  # the others are for the backward, or of a mask
                        results = dict(list(results.items())[: 3 if found[0].is_backward else 1])
                    return self.auditor.judge_made(Callee.of_torch(found[0].spec.torch_functions[0]), *found, results)
            if reason := aten_truths.why_no_truth(operator):
                raise Passed(reason)
            if results := _named(operator, before, part.operands(arguments), returned):
                statuses.add(self._sample(operator, before, results))
                self._has_sampled = True
        direction = "backward" if private_torch.graph_task() >= 0 else "forward"
        is_judged = bool(statuses - {"inconclusive"})
        report.verdicts[direction if is_judged else "inconclusive"] += 1
        return is_judged

    def _sample(self, operator: Any, before: dict[str, Any], results: Tensors) -> str:
        inputs, form = dict[str, Tensor](), dict[str, Any]()
        for name, value in aten_truths.with_stored_scalars(operator, before).items():
            slots = (Slot(name if isinstance(value, Tensor) else f"{name}[{i}]") for i in itertools.count())
            form[name] = map_leaves(value, Tensor, lambda _, slots=slots: next(slots))  # type: ignore[misc]
            inputs |= dict(zip(map(str, leaves(form[name], Slot)), leaves(value, Tensor)))

        def program(tensors: dict[str, Tensor]) -> Tensors:
            arguments = map_leaves(form, Slot, tensors.__getitem__)
            if all(x.device.type == "cpu" for x in tensors.values()):
                arguments = map_leaves(arguments, torch.device, lambda _: torch.device("cpu"))
            found = _named(operator, arguments, arguments, aten_truths.unfused(operator, arguments))
            return {slot: y for slot, y in found.items() if slot in results}

        def save() -> tuple[Path | None, str | None]:
            name, device = str(operator), max((str(x.device) for x in inputs.values()), key="cpu".__ne__)
            about = SavedKernel(name=name, target=f"torch:ops.{name}", device=device, allow=sorted(self.auditor.allow))
            about["reference"] = f"{aten_truths.__name__}:in_float64.{name.partition('.')[2]}"
            call = private_torch.split_arguments(operator, map_leaves(before, Tensor, _copy))
            return save_call(self.auditor.store, name, aten_truths.reference_for(name), call, (), about)

        return judge_call(self.auditor, name_of_operator(operator), program, inputs, results, save).status


def _named(operator: Any, before: Any, after: Any, returned: aten_truths.Results) -> dict[str, Tensor]:
    """What a call has returned, and what it has written to its arguments."""
    written = written_by(operator, *private_torch.split_arguments(operator, after))
    if written and private_torch.written_arguments(operator) and len(returned) <= len(written):
        returned = []  # they are those arguments
    returned = aten_truths.without_ties(operator, before, returned)
    found = {f"out{i + 1 if i else ''}": y for i, y in enumerate(returned) if y is not None}
    found |= {f"written{i + 1 if i else ''}": x for i, x in enumerate(written)}
    return {slot: y.detach() for slot, y in found.items() if y.numel()}


def is_idle(operator: Any, name: str, arguments: Any) -> bool:
    """Views, allocations and constants are made from no numbers."""
    if operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace in ("profiler", "prim"):
        return True
    is_filled = name.startswith("new_") or (name.endswith("_like") and not name.startswith("rand"))
    return is_filled or name.startswith(_MAKES_NOTHING) or next(leaves(arguments, Tensor), None) is None


def _form_of(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype, x.device


def _copy(x: Tensor) -> Tensor:
    """With its strides, unless it is a narrow part of a wide tensor."""
    is_sparse = x.numel() and max((n * step for n, step in zip(x.shape, x.stride())), default=0) > 4 * x.numel()
    return x.detach().clone() if is_sparse else laid_out(x.detach(), x)


def arithmetic_of_call(operator: Any, name: str, arguments: Mapping[str, Any], result: Any) -> int:
    values = list(arguments.values())
    if name == "convolution_backward":
        taken = arguments["input" if arguments["transposed"] else "grad_output"]
        return int(2 * taken.numel() * arguments["weight"].shape[1:].numel() * sum(arguments["output_mask"][:2]))
    if name == "convolution":
        name = "conv_transpose" if arguments["transposed"] else "conv"
    elif name.startswith("scaled_dot_product_") and "query" in arguments and not arguments["query"].is_nested:
        query, key, value = (arguments[each] for each in ("query", "key", "value"))
        forward = 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])
        return int(forward * (2 if name.endswith("backward") else 1))
    with private_torch.outside_dispatch_modes():
        return arithmetic_of(f"{name}_" if private_torch.written_arguments(operator) else name, values, {}, result)

"""Judging a model's calls that no spec describes, by sampled rounding."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.placement import to_numpy
from accel.models.audit_report import Failure
from accel.models.excerpts import Excerpts
from accel.models.intercepting import Passed
from accel.models.nests import is_dense
from accel.models.operator_calls import Auditor
from accel.reference.sampling import Sampled, storage_type
from accel.reference.tape import Program, Tensors, UnusableReference
from refimpl.cases.probing import Untestable
from refimpl.core.dtypes import NAMES, name_of
from refimpl.verdict.verdict import SAMPLED, Verdict

_CPU = torch.device("cpu")
_LARGEST = 1 << 26  # elements in a call's operands and results
Saver = Callable[[], tuple[Path | None, str | None]]


@contextlib.contextmanager
def unobserved(auditor: Auditor) -> Iterator[None]:
    """A block for the audit's own use of torch, which no mode is shown."""
    with auditor.report.aside(), private_torch.outside_dispatch_modes(), private_torch.without_function_modes():
        yield


def check_tensors(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        if not is_dense(x):
            raise Passed("a tensor is nested, sparse, traced or of a subclass")
        if name_of(x.dtype) not in NAMES:
            raise Passed(f"a tensor has dtype {name_of(x.dtype)}")


def judge_call(
    auditor: Auditor,
    op: str,
    program: Program,
    inputs: Tensors,
    results: Tensors,
    save: Saver,
    more: Sequence[str] = (),
) -> Verdict:
    """Hold a kernel's results to the program's truth, and enter a failure in the report. `more` are allowances."""
    check_tensors([*inputs.values(), *results.values()])
    if sum(x.numel() for x in (*inputs.values(), *results.values())) > _LARGEST:
        raise Passed(f"it cannot be cut down to {_LARGEST:,} numbers")
    excerpts, allow = Excerpts.of(results, {}), auditor.allow | frozenset(more)
    taken = excerpts.take(results)
    sampled = _sampled(lambda tensors: excerpts.take(program(tensors)), inputs, taken)
    # What a forward leaves for its backward differs between devices.
    shapes = {slot: x.shape for slot, x in sampled.values.items()}
    arrays = {
        s: to_numpy(x) for i, (s, x) in enumerate(taken.items()) if s in shapes and (shapes[s] == x.shape or not i)
    }
    try:
        verdict = sampled.judge(arrays, allow)
    except (UnusableReference, Untestable) as error:
        raise Passed(f"there is no truth: {error}") from None
    if sampled.remark and sampled.remark not in auditor.report.remarks:
        auditor.report.remarks.append(sampled.remark)
    if wrong := [excerpts.placed(each) for each in verdict.outputs if each.status == "fail"]:
        place = op, name_of(sampled.dtype), str(sampled.device), frozenset(each.slot for each in wrong)
        if earlier := auditor.report.failures_by_kind.get(place):
            earlier.count += 1
        else:
            lines = [" · ".join(place[:3]), f"{wrong[0].text} ({SAMPLED})", sampled.allowance_for(arrays, allow)]
            summary, (path, unsaved) = "\n".join(filter(None, [*lines, f"case: {_described(inputs)}"])), save()
            failure = Failure(op, summary, path or auditor.store.folder, unsaved=unsaved)
            auditor.report.failures_by_kind[place] = failure
    return verdict


def _sampled(program: Program, inputs: Tensors, results: Tensors) -> Sampled:
    """On the CPU, where no other device's fault can reach the truth. An operator that it lacks stays where it is."""
    dtype = storage_type([*inputs.values(), *results.values()])

    def widened(tensors: dict[str, Tensor]) -> Tensors:
        """For a mixture of dtypes that the CPU does not take."""
        is_narrow = (torch.float16, torch.bfloat16).__contains__
        return program({name: x.float() if is_narrow(x.dtype) else x for name, x in tensors.items()})

    reason = ""
    for formula, place in ((program, _CPU), (widened, _CPU), (program, None)):
        try:
            sampled = Sampled(lambda _: results, inputs, dtype, formula, is_on_trial=True, place=place)
            sampled.truths(frozenset())
            return sampled
        except (torch.OutOfMemoryError, MemoryError):
            raise Passed("its truth does not fit in memory") from None
        except Exception as error:
            reason = reason or str(error).strip().partition("\n")[0]
    raise Passed(f"there is no truth: {reason}")


def _described(inputs: Mapping[str, Tensor]) -> str:
    return "; ".join(f"{name} of shape {tuple(x.shape)}, {name_of(x.dtype)}" for name, x in list(inputs.items())[:8])

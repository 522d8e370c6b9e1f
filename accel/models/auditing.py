"""`accel.audit`: judging a model's calls on its own tensors."""

import contextlib
import random
from collections.abc import Iterable, Iterator

from accel.models.aten_calls import AtenCalls
from accel.models.audit_report import Audit
from accel.models.intercepting import intercepting
from accel.models.kernel_calls import watching_kernels
from accel.models.operator_calls import Auditor
from accel.models.recurrent import recurrent_layers
from accel.models.selection import parse_ops
from accel.validation.case_store import CaseStore
from accel.validation.settings import Settings
from refimpl.core.allowances import parse_allowances


@contextlib.contextmanager
def audit(*, ops: str | Iterable[str] | None = None, allow: Iterable[str] = (), seed: int = 0) -> Iterator[Audit]:
    """A block in which a model's calls are judged, and their gradients when they come. See docs/models.md.

    The model's results and random numbers stay as they are. Only this thread's calls and their backwards are seen.

    - A large attention, activation, softmax or product is judged on a slice of about 2¹⁹ numbers, and another aten call
      on about 2¹⁷. A defined operator of more than 2²² is judged on rows of its batch, and an optimizer step on the
      ends of four tensors. Gradients that add up over what was cut away are not judged. Nor is a call that cannot be
      cut to 2²⁷ numbers, or 2²⁶ for sampled rounding.
    - Of many aten calls with the same operator, shapes, strides and dtypes, only some are judged, and the report says
      which. Registered kernels, and the functions that are met by default, are judged every time.
    - An attention's dropout mask is learned by calling it again from the same generator state, so that call is judged
      whole. A softmax's `dtype=` is applied first, as a cast of its own.
    - Without `ops`, the gradient of an activation with `inplace=True` is not judged.

    Args:
        ops: `"all"` judges every built-in operator that torch has, every other aten call, and every call of a
            registered kernel. A list chooses among those, with aten's names free of overloads: `["gelu",
            "convolution_backward"]`. By default it judges attention, GELU, Mish, LeakyReLU, the binary cross entropies,
            the softmaxes, `addmm`, `baddbmm`, `fft`, `rfft`, `stft`, fused optimizer steps, and native multi-head
            attention with its QKV transform.
        allow: The names of further roundings that the kernels make.
        seed: Chooses the slices of large calls.
    """
    selection, report = parse_ops(ops, takes_aten=True), Audit(sees_aten=ops is not None)
    auditor = Auditor(report, parse_allowances(allow), random.Random(seed), CaseStore(Settings.folder))
    with contextlib.ExitStack() as stack:
        others = recurrent_layers(auditor, selection) if report.sees_aten else {}
        stack.enter_context(intercepting(auditor.watch_function, report, selection, others))
        if report.sees_aten:
            stack.enter_context(watching_kernels(auditor, selection))
            stack.enter_context(AtenCalls(auditor, selection))
        yield report

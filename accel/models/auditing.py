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
    """Within the block, this thread's calls of torch's functions are judged, and their gradients when they come.

    With `ops="all"` so is every aten call, and every call of a registered kernel. A list of names chooses among those.
    The model's results and random numbers stay as they are. `seed` chooses the slices of large calls.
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

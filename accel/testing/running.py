"""One item: a kernel in one dtype. The failures that earlier runs saved for it are replayed first."""

import shlex
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from accel.core.text import printable
from accel.dispatch.registry import Kernel
from accel.reports.finding import Finding
from accel.reports.report import Report
from accel.runtime.interpreter import MISCOMPUTED, TRUNCATED
from accel.validation.known import Ledger
from accel.validation.known_file import Entry
from accel.validation.outcome import Outcome
from accel.validation.planning import claim_name
from accel.validation.run import run_campaign
from accel.validation.runners import make_runner
from accel.validation.settings import Settings
from accel.validation.trial import Examiner
from refimpl.core.arrays import slots
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case
from refimpl.core.case_file import load_case
from refimpl.core.dtypes import NAMES
from refimpl.core.errors import InvalidInput
from refimpl.core.layouts import classify

Properties = list[tuple[str, Any]]

_NEED_A_GPU = (MISCOMPUTED, TRUNCATED)
About = Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class KernelTest:
    kernel: Kernel
    device: str
    settings: Settings

    def run(self, properties: Properties) -> None:
        """Return on a pass, and otherwise raise pytest's outcome. `properties` go to the summary and to JUnit."""
        __tracebackhide__ = True
        try:
            claim_name(self.kernel)
            if finding := replay_saved(self.kernel, self.device, self.settings):
                pytest.fail(str(finding), pytrace=False)
            properties.append(("accel_seed", self.settings.seed))
            report = run_campaign([(self.kernel, self.device)], self.settings)
        except InvalidInput as error:
            raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        properties += _remarks(report)
        _conclude(report)


def _remarks(report: Report) -> Properties:
    warnings = [f"{each.op} · {each.kernel} · {each.dtypes[0]}: {each.summary}" for each in report.warnings]
    # Each dtype is an item of its own.
    skipped = [each for cell in report.cells for each in (*cell.left_out, *cell.untested) if each not in NAMES]
    kinds = {
        "untested": skipped,
        "warning": warnings,
        "known": [str(each.reason) for each in report.known],
        "stale": report.stale,
    }
    return [(f"accel_{kind}", printable(text)) for kind, texts in kinds.items() for text in texts]


def _conclude(report: Report) -> None:
    __tracebackhide__ = True
    (cell,) = report.cells
    if not report.ok and not report.findings and (excuse := next(filter(cell.untested.get, _NEED_A_GPU), None)):
        pytest.skip(f"untested: {excuse}")
    if not report.ok and not report.findings and cell.refused and not cell.thin:
        pytest.skip(printable(f"the kernel refuses {cell.dtype}: {cell.refusals.most_common(1)[0][0]}"))
    if not report.ok:
        pytest.fail(str(report), pytrace=False)
    print(report)
    if reasons := dict.fromkeys(str(each.reason) for each in report.known if each.is_error):
        pytest.xfail(printable("; ".join(reasons)))


def replay_saved(kernel: Kernel, device: str, settings: Settings) -> Finding | None:
    """The first saved case that still fails, unless it is a known failure."""
    examiner = Examiner(kernel, make_runner(kernel, device, settings), settings.timeout)
    try:
        for path, case, about in _saved(kernel, settings):
            examiner.restart()
            outcome = examiner.examine(case)
            print(printable(f"replayed {path.name}: {outcome.status}"))
            is_declined = outcome.symptom == "refusal" and kernel.backend is None
            if outcome.status == "fail" and not is_declined:
                finding = _finding(kernel, device, outcome, path, about)
                if Ledger(settings.known).reason_for(finding, kernel) is None:
                    return finding
    finally:
        examiner.runner.stop()
    return None


def _saved(kernel: Kernel, settings: Settings) -> Iterator[tuple[Path, Case, About]]:
    """The kernel's cases that this run could have made, and whose failure would be an error."""
    suites = [suite for suite in settings.suites if suite != "extreme" or settings.strict]
    for path in sorted(settings.folder.glob(f"{kernel.operator.name}-*.safetensors")):
        try:
            case, about = load_case(path)
            if about.get("suite") in suites and _is_own(about, kernel) and _is_within(case, kernel):
                yield path, case, about
        except InvalidInput as error:
            warnings.warn(printable(f"a saved case was not replayed: {error}"), stacklevel=1)


def _is_own(about: About, kernel: Kernel) -> bool:
    return about.get("name") == kernel.name or (kernel.target is not None and about.get("target") == kernel.target)


def _is_within(case: Case, kernel: Kernel) -> bool:
    """Declaring a limit is one way to mend a failure. Invalid calls are left to the run, which makes them all."""
    if case.invalid or case.operator is not kernel.operator:
        return False
    call, layouts = inspect_call(case.operator, case.arguments), {}
    for slot, x in slots(case.values):
        view = case.view(slot, x.shape)
        layouts[slot] = classify(x.shape, view.strides, view.offset * x.itemsize, x.itemsize)
        layouts[slot] |= {"broadcast"} if any(slot in each.stretched for each in call.readings) else set()
    needs_grad = bool(case.requires_grad) and not case.no_grad
    return call.facts["dtype"] in kernel.dtypes and not kernel.limits.reasons(call, layouts, needs_grad)


def _finding(kernel: Kernel, device: str, outcome: Outcome, path: Path, about: About) -> Finding:
    op = kernel.operator.name
    return Finding(
        op=op,
        kernel=kernel.name,
        device=device,
        dtypes=tuple(kernel.dtypes),
        suite=about["suite"],
        symptom=outcome.symptom,
        summary=outcome.text,
        causes=(),
        notes=("an earlier run saved this case, and it still fails; delete it to search and diagnose afresh",),
        count=1,
        case=outcome.case,
        path=path,
        replay=shlex.join(["accel", "replay", str(path), kernel.target or "TARGET"]),
        script="",
        entry=Entry(op=op, kernel=kernel.name, causes=tuple(about.get("causes") or ()), reason=""),
    )

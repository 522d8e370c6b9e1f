"""One item: a kernel in one dtype."""

from dataclasses import dataclass
from typing import Any

import pytest

from accel.core.text import printable
from accel.dispatch.registry import Kernel
from accel.reports.report import Report
from accel.runtime.interpreter import MISCOMPUTED, TRUNCATED
from accel.testing.saved import replay_saved
from accel.validation.run import run_campaign
from accel.validation.settings import Settings
from refimpl.core.dtypes import FLOATING
from refimpl.core.errors import InvalidInput

Properties = list[tuple[str, Any]]

_NEED_A_GPU = (MISCOMPUTED, TRUNCATED)


@dataclass(frozen=True, repr=False)
class KernelTest:
    kernel: Kernel
    device: str
    settings: Settings

    def run(self, properties: Properties) -> None:
        """Return on a pass, and otherwise raise pytest's outcome. `properties` go to the summary and to JUnit."""
        __tracebackhide__ = True
        try:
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
    skipped = [each for cell in report.cells for each in (*cell.left_out, *cell.untested) if each not in FLOATING]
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

"""What a run could resolve, in words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from refimpl.core.errors import listing
from refimpl.verdict.verdict import COARSEST, SAMPLED, as_share

if TYPE_CHECKING:
    from accel.reports.report import Cell, Report


def resolved(report: Report, *, in_full: bool) -> Iterator[str]:
    """A line for each kernel or, of many, one for the coarsest in each dtype. Then whatever is no evidence."""
    is_on_several = len({cell.device for cell in report.cells}) > 1
    rows = {
        " · ".join(names if is_on_several else names[:2]): [cell for cell in own if cell.evidence]
        for names, own in report.rows.items()
    }
    if in_full:
        for title, cells in rows.items():
            if cells:
                name = "resolution" if len(rows) == 1 else f"resolution of {title}"
                yield f"{name}: " + ", ".join(f"{cell.dtype} {figure(cell)}" for cell in cells)
    elif cells := [cell for cell in report.cells if cell.evidence]:
        by_dtype = ([cell for cell in cells if cell.dtype == dtype] for dtype in report.dtypes)
        coarsest = (max(each, key=lambda cell: cell.resolution) for each in by_dtype if each)
        yield "coarsest resolution: " + ", ".join(f"{c.dtype} {figure(c)} of {c.op}" for c in coarsest)
    for title, cells in rows.items():
        for cell in cells:
            if names := [name for name, finest in cell.resolutions.items() if finest >= COARSEST]:
                yield f"no evidence for {listing(names)} of {title} in {cell.dtype}: a quarter off would have passed"
    if sampled := list(dict.fromkeys(cell.op for cell in report.cells if cell.method == "sampled")):
        yield f"{SAMPLED}: {', '.join(sampled)}"


def figure(cell: Cell) -> str:
    """The cell's resolution and, if it has several outputs, the coarsest's name."""
    each = cell.resolutions
    return as_share(cell.resolution) + (f" in {max(each, key=each.__getitem__)}" if len(each) > 1 else "")

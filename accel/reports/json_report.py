"""Reports as JSON. docs/formats.md describes the keys."""

from __future__ import annotations

import json
import math
import platform
import statistics
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel.reports.finding import Finding
    from accel.reports.report import Cell, Report

FORMAT = 1


def as_json(report: Report) -> bytes:
    document = {
        "format": FORMAT,
        "status": report.status,
        "ok": report.ok,
        "interrupted": report.interrupted,
        "seed": report.seed,
        "suites": report.suites,
        "strict": report.strict,
        "seconds": round(report.seconds, 2),
        "versions": versions(),
        "resolution": _finite(report.resolution),
        "method": report.method,
        "results": [_cell(cell) for cell in report.cells],
        "findings": [_finding(each) for each in report.findings],
        "warnings": [_finding(each) for each in report.warnings],
        "known": [_finding(each) for each in report.known],
        "stale": report.stale,
    }
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": version("torch")}


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


def _cell(cell: Cell) -> dict[str, Any]:
    names = (
        "op",
        "kernel",
        "device",
        "dtype",
        "status",
        "passed",
        "failed",
        "inconclusive",
        "refused",
        "usage",
        "spread",
    )
    tried = {
        knob: sorted(values, key=lambda x: (not isinstance(x, int), x if isinstance(x, int) else str(x)))
        for knob, values in cell.tried.items()
    }
    return {name: getattr(cell, name) for name in names} | {
        "resolution": _finite(cell.resolution),
        "resolutions": {
            name: {"finest": _finite(min(each)), "median": _finite(statistics.median(each))}
            for name, each in cell.resolved.items()
        },
        "method": cell.method,
        "untested": [*cell.held, *cell.left_out, *cell.untested],
        "refusals": cell.refusals,
        "covered": cell.purposes,
        "tried": tried,
        "ended_early": cell.ended_early,
        "search": cell.searched and cell.searched._asdict() | {"coverage": cell.searched.coverage._asdict()},
    }


def _finding(finding: Finding) -> dict[str, Any]:
    names = (
        "op",
        "kernel",
        "device",
        "dtypes",
        "suite",
        "symptom",
        "summary",
        "causes",
        "notes",
        "count",
        "replay",
        "script",
        "reason",
    )
    return {name: getattr(finding, name) for name in names} | {
        "case": finding.case.describe(),
        "path": str(finding.path),
        "entry": finding.entries or None,
        "parts": [_finding(each) for each in finding.parts],
    }

"""Reports as one HTML page, which runs no script and fetches nothing."""

from importlib import resources
from typing import Any

from accel.core.text import printable
from accel.reports.heat_map import SCALE
from accel.reports.json_report import versions
from accel.reports.report import Report
from accel.reports.resolution import figure
from accel.reports.terminal import USAGE, last_line, remarks


def as_html(report: Report) -> bytes:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_harmless, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    findings = [*report.findings, *report.warnings, *report.known]
    numbers = {id(each): number for number, each in enumerate(findings, 1)}
    return template.render(
        report=report,
        findings=findings,
        number=lambda finding: numbers[id(finding)],
        summary=last_line(report),
        remarks=remarks(report),
        usage=USAGE,
        resolution=figure,
        versions=versions(),
        scale=SCALE,
    ).encode()


def _harmless(value: Any) -> Any:
    """Escaping leaves control characters, and those that reverse the direction of text."""
    return printable(value) if type(value) is str else value

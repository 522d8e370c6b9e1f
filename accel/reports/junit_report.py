"""Reports as JUnit XML, by Jenkins's junit-10.xsd: a test case for each kernel and dtype."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from accel.core.text import printable
from accel.reports.report import Cell, Report, is_judged
from accel.reports.resolution import figure
from accel.reports.terminal import last_line, remarks

_COUNTS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}


def as_junit(report: Report) -> bytes:
    root = Element("testsuites")
    suite = _add(root, "testsuite", name="accel validate", time=f"{report.seconds:.2f}")
    _add(_add(suite, "properties"), "property", name="seed", value=str(report.seed))
    for row in report.rows.values():
        for cell in row:
            _add_cell(suite, cell, is_judged(row))
    for line in report.stale:
        _add(_add(suite, "testcase", classname="stale known failures", name=line), "skipped", message=line)
    if report.interrupted:
        _add(_add(suite, "testcase", classname="accel", name="the run"), "error", message="interrupted")
    _add(suite, "system-out").text = "\n".join(map(printable, [*remarks(report), last_line(report)]))
    for name, path in _COUNTS.items():
        root.attrib[name] = suite.attrib[name] = str(len(suite.findall(path)))
    del root.attrib["skipped"]  # the schema has it for one suite only
    indent(root)
    return bytes(tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _add(parent: Element, tag: str, **attributes: str) -> Element:
    """XML has no way to hold most control characters, even escaped."""
    return SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})


def _add_cell(suite: Element, cell: Cell, is_row_judged: bool) -> None:
    case = _add(suite, "testcase", classname=cell.op, name=f"{cell.kernel}[{cell.dtype}-{cell.device}]")
    errors = [each for each in cell.findings if each.level == "fail"]
    if errors:
        _add(case, "failure", message=errors[0].summary, type=errors[0].symptom).text = "\n\n".join(map(str, errors))
    elif cell.known:
        _add(case, "skipped", message="known: " + "; ".join(each.reason for each in cell.findings if each.reason))
    elif cell.status != "pass":
        _add(case, "skipped" if is_row_judged else "error", message=cell.word)
    counts = f"{cell.passed:,} cases passed, using at most {cell.usage:.0%} of the bound"
    if cell.evidence:
        counts += f", with a resolution of {printable(figure(cell))}"
    _add(case, "system-out").text = "\n\n".join([counts, *(str(e) for e in cell.findings if e.level != "fail")])

"""Full disks, read-only folders and absurd input lose nothing, and get one line."""

import errno
import json
import os
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, accel_command, python
from typer.testing import CliRunner

import accel
from accel.cli import app

FAULTY = f"validate {ROOT}/examples/strided_mish.py:mish --op mish --dtype float32 --seed 0 --quick --suite core"


@pytest.fixture
def full_disk(monkeypatch):
    """It has room only for files named `kept`."""
    write = Path.write_bytes

    def failing(path, content):
        if "kept" not in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", failing)


def test_on_a_full_disk_findings_are_printed_and_each_report_that_fits_is_written(full_disk):
    reports = ["--json", "lost.json", "--junit", "kept.xml", "--html", "lost.html"]
    result = CliRunner().invoke(app, [*FAULTY.split(), "--no-isolate", *reports])
    assert result.exit_code == 2 and "lost.json: No space left" in result.output and "lost.html" in result.output
    assert "mishandles its strides" in result.output and "the case could not be saved" in result.output
    assert "replay:" not in result.output
    assert ElementTree.parse("kept.xml").getroot().get("failures") == "1"


def test_on_a_full_disk_an_audit_still_reports(full_disk):
    x = torch.full((70_000,), 1.0).half()
    with accel.audit() as report:
        F.log_softmax(x, 0)  # torch's CPU kernel stores the row's sum, which overflows
    assert report.failures and "the case could not be saved" in str(report)


STEP = """
import os, torch, numba.core.caching as caching
{trouble}
import accel
p = torch.nn.Parameter(torch.zeros(3))
p.grad = torch.ones(3)
accel.optim.Adagrad([p], lr=0.5).step()
assert p.tolist() == [-0.5] * 3, p
"""
REFUSING = "def refuse(*_): raise OSError(28, 'No space left on device')\n"


@pytest.mark.parametrize(
    "method", ["_CacheLocator.ensure_cache_path", pytest.param("IndexDataCacheFile.save", marks=pytest.mark.slow)]
)
def test_numba_code_is_compiled_without_a_cache_that_cannot_be_written(method, tmp_path):
    done = python("-c", STEP.format(trouble=f"{REFUSING}caching.{method} = refuse"), NUMBA_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert not list(tmp_path.rglob("*.nbi"))


def test_triton_gets_a_temporary_cache_only_if_its_own_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    code = "import os; from accel.core.caches import *; ensure_triton_cache(); print(os.environ['TRITON_CACHE_DIR'])"
    usable, spare = (
        python("-c", code, TRITON_CACHE_DIR=f"{tmp_path}/{x}/cache").stdout.strip() for x in ("new", "file")
    )
    assert usable == f"{tmp_path}/new/cache"
    assert "accel-triton-" in spare and not os.path.exists(spare)


FILES = {
    "lists": "format = 1\nx = " + "[" * 5000 + "]" * 5000,
    "fewer lists": "format = 1\nknown = " + "[" * 200 + "]" * 200,
    "digits": "format = " + "9" * 100_000,
    "hexadecimal": "format = 0x" + "f" * 100_000,
    "dots": "format = 1\nx = {" + "a." * 100_000 + "a = 1}",
    "text": f"format = '{'x' * 1_000_000}'",
}
FLAGS = [
    "mish --axis ndim=100",
    "mish --axis ndim=40:50",
    f"mish --axis N={'9' * 5000}",
    f"mish --axis N={10**19}",
    f"mish --axis N={10**15}",
    f"mish --axis N=1:{10**15} --axis N=3",
    f"mish --layout {'x' * 100_000}",
    f"leaky_relu --option negative_slope={'[' * 5000}",
    f"leaky_relu --option negative_slope={'-' * 5000}1",
    "leaky_relu --option negative_slope={[]:1}",
    "sdpa --option scale=1e999",
    f"fft --option n={10**15}",
    f"stft --option hop_length={10**19}",
    f"mish {'x' * 5000}.py",
    *(f"mish --known {name.replace(' ', '_')}.toml" for name in FILES),
]


@pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: flags[:40])
def test_absurd_input_gets_one_short_line_quickly(flags, tmp_path):
    for name, text in FILES.items():
        (tmp_path / f"{name.replace(' ', '_')}.toml").write_text(text)
    started = time.process_time()
    result = CliRunner().invoke(app, f"validate --dtype float32 --quick --no-isolate --op {flags}".split())
    assert (result.exit_code, result.output.count("\n"), result.output[:7]) == (2, 1, "error: "), result.exception
    assert len(result.output) < 1500 and time.process_time() - started < 10


@pytest.mark.parametrize("arguments", ["validate --bogus", "validate --seed x", f"score --seeds {10**19}", "nothing"])
def test_a_flag_that_cannot_be_read_gets_one_line(arguments):
    done = accel_command(*arguments.split())
    assert (done.returncode, done.stderr.count("\n"), done.stderr[:7]) == (2, 1, "error: ")


# What Jenkins's junit-10.xsd lets each element have: its attributes, and its children.
JUNIT = {
    "testsuites": ({"name", "time", "tests", "failures", "errors"}, {"testsuite"}),
    "testsuite": ({"name", "time", "tests", "failures", "errors", "skipped"}, {"properties", "testcase", "system-out"}),
    "properties": (set(), {"property"}),
    "property": ({"name", "value"}, set()),
    "testcase": ({"name", "classname", "time"}, {"skipped", "error", "failure", "system-out"}),
    **dict.fromkeys(["skipped", "error", "failure"], ({"type", "message"}, set())),
    "system-out": (set(), set()),
}


def test_the_junit_file_keeps_to_its_schema():
    CliRunner().invoke(app, [*FAULTY.split(), "--no-isolate", "--junit", "report.xml", "--json", "report.json"])
    assert json.loads(Path("report.json").read_text())["status"] == "fail"
    for element in ElementTree.parse("report.xml").iter():
        attributes, children = JUNIT[element.tag]
        assert element.attrib.keys() <= attributes and {child.tag for child in element} <= children

import base64
import json
import os
import re
import zlib
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import accel
from accel.cli import app
from accel.reports.heat_map import HeatMap
from accel.reports.junit_report import as_junit
from accel.reports.report import Cell, Report
from refimpl.core.files import write_atomically

KERNELS = """
import torch.nn.functional as F

def mish(x):
    if x.dtype.itemsize == 2:
        raise ValueError("<script>alert(1)</script> ]]> &amp; \\x00\\x1b[2J\\ud800\\uffff\\u202e")
    out = F.mish(x.double()).to(x.dtype)
    out[x.shape[0] // 16 * 16 :] *= 3
    return out
"""
TEXT = r"<script>alert(1)</script> ]]> &amp; \x00\x1b[2J\ud800\uffff\u202e"
NAME = '<img src=x onerror="a">.py'
FIRST_WRONG = 3  # the first of the scale's colours that is outside the bound


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    (folder / NAME).write_text(KERNELS)
    limits = "--dtype fp32,fp16 --axis ndim=2 --axis M=1:101 --axis N=1:71 --layout contiguous --no-grad --device cpu"
    rest = "--op mish --suite core --quick --seed 0 --no-isolate --json r.json --junit r.xml --html r.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        done = CliRunner().invoke(app, ["validate", f"{NAME}:mish", *limits.split(), *rest.split()])
    assert done.exit_code == 1, done.output
    files = {kind: (folder / f"r.{kind}").read_text("utf-8") for kind in ("json", "xml", "html")}
    return SimpleNamespace(terminal=done.output, **files)


def pixels(uri):
    png = base64.b64decode(uri.partition(",")[2])
    rows = np.frombuffer(zlib.decompress(png[png.index(b"IDAT") + 4 :]), np.uint8)
    return rows.reshape(int.from_bytes(png[20:24]), -1)[:, 1:]


def test_names_and_messages_stay_text(written):
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed(written.html)
    for text in ("".join(texts), "".join(ElementTree.fromstring(written.xml).itertext()), written.terminal):
        assert TEXT in text
        assert NAME in text
        assert all(each.isprintable() for each in text.split("\n"))
    assert not {"script", "link"} & {tag for tag, _ in tags}
    links = [value for _, pairs in tags for name, value in pairs.items() if name in ("src", "href")]
    assert {link[:5] for link in links} == {"data:", "#find"}


def test_the_heat_map_shows_the_bad_rows_that_the_smallest_case_is_too_small_for(written):
    (finding,) = (each for each in json.loads(written.json)["findings"] if each["symptom"] == "wrong")
    assert "shape (1, 1)" in finding["case"]
    assert finding["causes"][0] in written.html
    assert finding["replay"] in written.html
    (uri,) = re.findall(r'src="(data:.*?)"', written.html)
    is_wrong = pixels(uri) >= FIRST_WRONG
    assert is_wrong.shape == (50, 70)  # of 100 rows
    assert is_wrong[48:].all()
    assert not is_wrong[:48].any()


def test_junit_has_a_case_for_each_dtype(written):
    (suite,) = ElementTree.fromstring(written.xml)
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["2", "2", "0"]
    assert {each.get("type") for each in suite.iter("failure")} == {"wrong", "exception"}


def test_junit_is_not_green_when_the_run_is_not():
    cells = [Cell("mish", "a", "cpu", "float32", known=1), Cell("mish", "b", "cpu", "float32")]
    (suite,) = ElementTree.fromstring(as_junit(Report(0, ("core",), False, cells=cells, interrupted=True)))
    assert [case[0].tag for case in suite.iter("testcase")] == ["skipped", "error", "error"]


@pytest.mark.parametrize("shape", [(), (1,), (70_001,), (3000, 1), (1025, 999), (2, 1, 3, 4, 200, 5)])
def test_one_wrong_element_shows_at_any_size_and_rank(shape):
    ratio = np.full(shape, 1.0)
    ratio[(-1,) * len(shape)] = np.inf
    heat_map = HeatMap.of("out", ratio, "")
    for picture in (heat_map.plane, *heat_map.strips.values()):
        levels = pixels(picture.uri)
        assert (levels[-1, -1], (levels >= FIRST_WRONG).sum(), levels.size <= 64 * 128) == (6, 1, True)
    assert list(heat_map.strips) == ([0, 2, 3] if len(shape) > 2 else [])


def test_a_report_goes_through_a_link_or_a_pipe():
    Path("link").symlink_to("file")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        for name in ("link", "pipe"):
            write_atomically(Path(name), b"report")
        assert (Path("file").read_bytes(), pipe.read()) == (b"report", b"report")


def test_a_report_has_counts_and_json():
    report = accel.validate(torch.relu, "mish", dtypes=["float32"], seed=0, isolate=False, fail_fast=True)
    assert report.counts == dict.fromkeys(report.counts, 0) | {"failed": 1, "findings": 1}
    assert json.loads(report.to_json())["findings"][0]["summary"] == report.findings[0].summary

"""A run says what it could have resolved."""

import json
import math
from xml.etree import ElementTree

import pytest
import torch.nn.functional as F

import accel
from accel.reports.html_report import as_html
from accel.reports.json_report import as_json
from accel.reports.junit_report import as_junit
from accel.reports.report import Cell, Report

LIMITS = {"dtypes": ["float32"], "suites": ["core"], "seed": 0, "quick": True, "isolate": False, "device": "cpu"}


def cell(op="mish", dtype="float32", **fields):
    return Cell(op, "kernel", "cpu", dtype, passed=1, evidence=1, **fields)


def test_a_kernel_that_is_off_by_twice_the_resolution_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = accel.validate(lambda x: F.mish(x.double()).float(), "mish", **LIMITS)
    (own,) = report.cells
    assert report.ok and report.method == "derived" and set(own.resolutions) == {"out", "dx"}
    assert 0 < report.resolution == max(own.resolutions.values()) < 1e-5
    factor = 1 + 2 * report.resolution
    assert accel.validate(lambda x: (F.mish(x.double()) * factor).float(), "mish", fail_fast=True, **LIMITS).findings


def test_every_format_has_the_resolution_and_the_method():
    own = cell(resolved={"out": [0.004, 0.002, 0.003], "dX": [0.02]}, method="sampled")
    report = Report(0, ("core",), False, cells=[own, Cell("mish", "kernel", "cpu", "float16")])
    for text in (str(report), as_html(report).decode(), "".join(ElementTree.fromstring(as_junit(report)).itertext())):
        assert "resolution: float32 2% in dX" in text and "errors from sampled rounding: mish" in text
    document = json.loads(as_json(report))
    first, second = document["results"]
    assert (document["resolution"], document["method"]) == (first["resolution"], first["method"]) == (0.02, "sampled")
    assert first["resolutions"]["out"] == {"finest": 0.002, "median": 0.003}
    assert (second["resolution"], second["method"]) == (None, "derived")


def test_an_output_that_no_case_resolved_is_named():
    report = Report(0, ("core",), False, cells=[cell(resolved={"out": [0.01], "dX": [math.inf, 0.4]})])
    assert report.resolution == pytest.approx(0.4)
    assert "no evidence for dX" in str(report)


def test_of_many_kernels_the_coarsest_is_named():
    cells = [cell(op, resolved={"out": [0.001 * (i + 1)]}) for i, op in enumerate("abcdefghi")]
    assert "coarsest resolution: float32 0.9% of i" in str(Report(0, ("core",), False, cells=cells))


def test_a_run_without_evidence_resolves_nothing():
    assert Report(0, ("core",), False).resolution == math.inf

"""Budgets, and following the kernel's paths."""

import datetime
import gc
import json
import runpy
import time
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

import accel
from accel.cli import app
from accel.reports.json_report import as_json
from accel.runtime.messages import Activity
from accel.runtime.tracing import Tracer
from accel.validation import budget
from accel.validation.run import run_campaign
from accel.validation.selection import select
from accel.validation.settings import parse_settings

RUN = {"device": "cpu", "dtypes": ["float32"], "seed": 0, "isolate": False}


def cases_of(report):
    return sum(cell.passed + cell.failed + cell.inconclusive for cell in report.cells)


def recipes_run(kernel=F.leaky_relu, **settings):
    seen = []
    kernels = select(kernel, ["leaky_relu"], "cpu", {"dtypes": ["float32"]})
    run_campaign(kernels, parse_settings(isolate=False, **settings), watch=lambda planned, _: seen.append(planned))
    return seen


def test_a_longer_run_extends_a_shorter_one():
    short, long = (recipes_run(seed=3, budget=count) for count in (400, 700))
    assert (len(short), len(long)) == (400, 700)
    assert long[:400] == short != recipes_run(seed=4, budget=400)


def test_a_short_run_sees_something_of_everything():
    assert {"sizes", "layouts", "values", "crossed", "non-finite values"} <= {
        each.purpose for each in recipes_run(seed=0, budget=40)
    }


def test_quick_runs_the_constructed_cases_alone():
    purposes = {each.purpose for each in recipes_run(seed=0, quick=True)}
    assert "sizes" in purposes and not purposes & {"crossed", "workloads", "rare paths", "random"}


def test_a_time_is_kept_to_and_the_report_says_what_it_cut():
    def slow(x):
        time.sleep(0.03)
        return F.mish(x)

    report = accel.validate(slow, "mish", budget="2s", examples=0, **RUN)
    assert report.ok and 1.5 < report.seconds < 6
    assert "constructed cases, since the budget was spent" in str(report)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("10m", {"seconds": 600}),
        (" 1.5 Hours ", {"seconds": 5400}),
        (datetime.timedelta(minutes=2), {"seconds": 120}),
        ("5,000 cases", {"cases": 5000}),
        (7, {"cases": 7}),
    ],
)
def test_a_budget_is_read_as_people_type_it(given, expected):
    assert budget.parse_budget(given) == budget.Budget(**expected)


@pytest.mark.parametrize(
    "given",
    ["", "0", "0s", "-5", "5ms", "10 years", "1e9", 2.5, True, 10**30, "9" * 10**6 + "x"],
    ids=lambda x: str(x)[:9],
)
def test_a_bad_budget_is_refused(given):
    with pytest.raises(ValueError, match="a time such as '90s'") as refused:
        accel.validate(F.mish, "mish", budget=given, **RUN)
    assert len(str(refused.value)) < 300


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(ValueError, match="Give one of them"):
        accel.validate(F.mish, "mish", budget=10, quick=True)
    done = CliRunner().invoke(app, ["validate", "torch", "--fail-fast", "--known", "known.toml"])
    assert done.exit_code == 2 and "fail_fast" in done.output


def test_fail_fast_stops_at_the_first_failure_and_does_not_shrink():
    calls = []

    def kernel(x):
        calls.append(x.shape)
        return F.mish(x) + (x.numel() > 100)

    report = accel.validate(kernel, "mish", fail_fast=True, **RUN | {"dtypes": ["float32", "float64"]})
    (finding,) = report.findings
    assert (finding.count, finding.causes, finding.case.args[0].shape) == (1, (), calls[-1])
    assert "not shrunk" in str(finding) and finding.path.exists()


def test_a_warning_does_not_stop_a_run_that_fails_fast():
    report = accel.validate(lambda x: F.mish(x.nan_to_num()), "mish", grad=False, fail_fast=True, quick=True, **RUN)
    assert report.ok and report.warnings and all("not shrunk" in str(each) for each in report.warnings)


def launcher(x):
    if x.ndim and x.shape[-1] > 1337:
        if x.shape[-1] == 1339 and not x.is_contiguous():
            return F.mish(x) * 2
        if x.device.type == "meta":
            return x
        return F.mish(x)
    return F.mish(x)


def test_a_rare_path_is_followed_to_a_fault_at_one_size():
    report = accel.validate(launcher, "mish", grad=False, suites=["core"], budget=1500, **RUN)
    (finding,) = report.findings
    assert finding.case.args[0].shape[-1] == 1339
    assert "which change at N = 1,338" in str(report)
    unreached = launcher.__code__.co_firstlineno + 5
    assert f"test_search.py {unreached}\n" in str(report)
    (result,) = json.loads(as_json(report))["results"]
    assert result["search"]["unreached"] == {__file__: [unreached]}


BRANCHING = """
import torch

def strided(x):
    return x.contiguous()

def flat(x):
    return x.clone()

def long(x):
    return x * 1

def kernel(x, negative_slope=0.01):
    if not x.is_contiguous() and negative_slope > 0.1:
        x = strided(x)
    if x.ndim == 1 and x.requires_grad:
        x = flat(x)
    if x.ndim and x.shape[-1] > 100:
        x = long(x)
    return torch.nn.functional.leaky_relu(x, negative_slope)
"""


def saved_in(folder):
    folder.mkdir()
    (folder / "kernel.py").write_text(BRANCHING)
    return runpy.run_path(str(folder / "kernel.py"), run_name="kernel")["kernel"]


def test_a_seed_gives_the_same_cases_wherever_the_kernels_file_lies(tmp_path):
    first, *others = (recipes_run(saved_in(tmp_path / name), seed=0, budget=600) for name in "abcd")
    assert sum(each.purpose == "rare paths" for each in first) > 10
    assert all(each == first for each in others)


def test_files_of_one_name_in_two_folders_have_their_own_steps(tmp_path):
    kernels = [saved_in(tmp_path / name) for name in "ab"]
    with Tracer().tracing(activity := Activity()):
        for kernel in kernels:
            kernel(torch.ones(2, 2))
    steps = Counter(file for file, _ in activity.new_steps.values())
    assert steps[str(tmp_path / "a" / "kernel.py")] == steps[str(tmp_path / "b" / "kernel.py")] > 0


class Litter:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        if self.cycle is None:
            print("never")


def test_what_the_garbage_collector_runs_is_not_the_kernels_path():
    def littering(x):
        Litter()
        gc.collect(0)
        return F.mish(x)

    report = accel.validate(littering, "mish", grad=False, suites=["core"], budget=200, **RUN)
    (result,) = json.loads(as_json(report))["results"]
    assert result["search"]["unreached"] == {}


def test_a_kernel_that_shows_nothing_gets_the_whole_search():
    report = accel.validate(torch._C._nn.leaky_relu, "leaky_relu", grad=False, **RUN)
    assert report.ok and "crossed: all " in str(report)
    assert min(report.cells[0].purposes[each] for each in ("crossed", "workloads")) > 20


def test_tracing_leaves_a_compiled_kernel_alone():
    compiled = torch.compile(lambda x: F.mish(x), backend="eager", dynamic=True, fullgraph=True)
    limits = {"axes": {"ndim": [1]}, "layouts": [], "grad": False}
    assert (report := accel.validate(compiled, "mish", budget=40, examples=0, **limits, **RUN)).ok, report


def test_a_slow_kernel_gets_fewer_cases_and_the_report_says_so(monkeypatch):
    def slow(x):
        time.sleep(0.02)
        return F.mish(x)

    monkeypatch.setattr(budget, "_RUNNING", 1.0)
    report = accel.validate(slow, "mish", examples=0, **RUN)
    assert report.ok and cases_of(report) < 60
    assert "since the kernel is slow" in str(report)


@pytest.mark.slow
def test_a_kernel_that_compiles_for_each_size_gets_few_sizes(monkeypatch):
    compiled = set()

    def kernel(x):
        time.sleep(0.08 * (x.shape not in compiled))
        compiled.add(x.shape)
        return F.mish(x)

    monkeypatch.setattr(budget, "_COMPILING_SIZES", 1.0)
    report = accel.validate(kernel, "mish", examples=0, grad=False, suites=["core"], axes={"N": range(300)}, **RUN)
    assert report.ok and len(compiled) < 60 and cases_of(report) > 300
    assert "compiles for each size" in str(report)

"""A defined operator in the processes and commands that have not run its definition."""

import pickle
import re
import runpy
import sys
from pathlib import Path

import hypothesis
import pytest
import safetensors.numpy
import torch
from defining.fixtures import forget_definitions  # noqa: F401
from scipy import special
from support import ROOT
from typer.testing import CliRunner

import accel
import refimpl
from accel.benchmarks.from_spec import spec_workloads
from accel.benchmarks.workload import Inputs, Method
from accel.cli import app
from accel.runtime.serialization import wrap
from accel.validation.selection import gather
from refimpl.core import operators
from refimpl.core.case_file import load_case

SOURCE = """
import numpy as np, pathlib, refimpl

pathlib.Path("ran").touch()

@refimpl.define('operands.x = ["M", "N"]', backward=lambda dy, x: 2 * x * dy[:, None])
def energy(x):
    return (np.asarray(x) ** 2).sum(-1)

def right(x):
    return x.square().sum(-1)

def wrong(x):
    return x[:, :8].square().sum(-1)
"""
FILE = "energy_kernels.py"
FLAGS = "--op energy --dtype fp32 --axis M=2 --axis N=9 --layout contiguous --seed 0"
LIMITS = {"axes": {"M": [2], "N": [9]}, "layouts": ["contiguous"], "suites": ["core"], "quick": True, "seed": 0}


def run(line):
    """As in a new process, where nothing is defined and the file is not yet imported."""
    operators._DEFINED.clear()
    for name in [name for name, module in sys.modules.items() if str(getattr(module, "__file__", "")).endswith(FILE)]:
        del sys.modules[name]
    return CliRunner().invoke(app, line.split())


@pytest.fixture(autouse=True)
def source(scratch_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path(FILE).write_text(SOURCE)


def test_a_failure_is_shrunk_saved_and_replayed():
    done = run(f"validate {FILE}:wrong {FLAGS} --axis N=8,9,40 --suite core --quick")
    assert done.exit_code == 1, done.output
    assert "x of shape (2, 9)" in done.output
    (case,) = Path(".accel/failures").glob("*.safetensors")
    Path("ran").unlink()
    operators._DEFINED.clear()
    with pytest.raises(refimpl.InvalidInput, match="unknown operator 'energy'"):
        load_case(case)
    assert not Path("ran").exists()
    done = run(f"replay {case}")
    assert done.exit_code == 1, done.output
    assert f"running {FILE}, which the case names" in " ".join(done.output.split())


def test_vectors_are_exported():
    assert run(f"export vectors {FLAGS} --examples 0").exit_code == 2
    done = run(f"export vectors {FLAGS} --examples 0 --definition {FILE}")
    assert done.exit_code == 0, done.output
    assert safetensors.numpy.load_file(next(Path("vectors/inputs").iterdir()))["x"].shape == (2, 9)


def test_a_benchmark_s_workload_comes_from_the_spec():
    names = runpy.run_path(FILE)
    (kernel,), _ = gather(names["right"], ["energy"], {})
    (workload,) = spec_workloads(kernel, "float32", {}, Method(), large=False)
    assert workload.leaves == ("x",)
    assert workload.make(Inputs(torch.device("cpu"), "float32", 0))["x"].numel() >= 1 << 18


def test_a_notebook_may_define_its_operator_again():
    cell = {"__name__": "__main__"}
    exec(SOURCE, cell)
    kernel = accel.register(cell["energy"], dtypes=["float32"])(cell["right"])
    assert accel.validate(kernel, **LIMITS, isolate=False).ok
    exec(SOURCE.replace("** 2)", "** 2 / 2)").replace("2 * x", "x"), cell)
    (finding,) = accel.validate(kernel, **LIMITS).findings
    seen, truth = map(float, re.search(r"is ([\d.]+); the truth is ([\d.]+)", str(finding)).groups())
    assert seen == pytest.approx(2 * truth, 1e-2)


def test_strategies_give_its_cases():
    names = runpy.run_path(FILE)

    @hypothesis.settings(max_examples=5)
    @hypothesis.given(refimpl.strategies.cases(names["energy"], dtypes=["float32"]))
    def check(case):
        args, _ = accel.tensors(case, "cpu")
        refimpl.assert_correct(names["right"](*args), case.op, *case.args)

    check()


@pytest.mark.parametrize(("name", "allow"), [("rms_norm", []), ("swiglu", ["narrow_intermediates"])])
def test_an_example_passes(name, allow):
    kernel = runpy.run_path(ROOT / "examples" / f"{name}.py")[f"torch_{name}"]
    report = accel.validate(kernel, name, dtypes=["float16"], allow=allow, isolate=False, **LIMITS)
    assert report.ok, report


def test_a_scipy_function_that_a_script_imported_is_sent_from_scipy(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "expit", special.expit, raising=False)
    sent = wrap(special.expit).pickled
    monkeypatch.delattr(sys.modules["__main__"], "expit")
    assert pickle.loads(sent) is special.expit

"""The shortcomings of Triton's interpreter neither fail a right kernel nor pass a wrong one."""

import json
import re
import sys

import pytest
from support import accel_command

from accel.validation.pace import Overruns, Pace, outgrown
from refimpl.cases.space import Space
from refimpl.core.limits import Limits
from refimpl.core.operators import all_operators

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux")

ADAM = Space(next(each for each in all_operators() if each.name == "fused_adam"), Limits(), "float32")
INTERPRETED = """
import torch, triton, triton.language as tl

@triton.jit
def _leaky(X, Y, n, slope, WIDEN: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(X + at, at < n)
    wide = (x if WIDEN else x + x - x).to(tl.float32)
    tl.store(Y + at, tl.where(wide > 0, wide, slope * wide), at < n)

@triton.jit
def _spin(n):
    while n > 0:
        n = n + 0

def run(x, slope=0.01, widen=True):
    _leaky[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), y := x.new_empty(x.shape), x.numel(), slope, widen)
    return y

def right(x): return run(x)
def wrong(x): return run(x, 0.02)
def narrow(x): return run(x, widen=False)

def slow(x):
    _spin[(1,)](int(x.numel() > 3000))
    return run(x)

def stuck(x):
    _spin[(1,)](int(x.numel() == 1))
    return run(x)

def slow_on_many_rows(x):
    _spin[(1,)](int(len(x) > 100))
    return run(x, 0.02 if len(x) == 13 else 0.01)
"""


@pytest.mark.slow
def test_the_interpreters_shortcomings_are_not_blamed_on_the_kernel(tmp_path):
    names = ("right", "wrong", "narrow", "slow", "stuck")
    limits = {name: ["bfloat16" if name in names[:3] else "float32"] for name in names}
    register = (
        "accel.register('leaky_relu', dtypes={}, grad=False, layouts=[], axes={{'ndim': [1], 'N': [1, 9, 4000]}})({})"
    )
    lines = [INTERPRETED, "import accel", *(register.format(limits[name], name) for name in names)]
    (tmp_path / "kernels.py").write_text("\n".join(lines))
    flags = ["--suite", "core", "--quick", "--seed", "0", "--timeout", "3", "--json", "report.json"]
    done = accel_command("validate", "kernels.py", *flags, TRITON_INTERPRET="1")
    report = json.loads((tmp_path / "report.json").read_text())
    found = {(each["kernel"], each["symptom"]) for each in report["findings"]}
    assert found == {("wrong", "wrong"), ("stuck", "timeout")}, done.stdout
    untested = {cell["kernel"]: " ".join(cell["untested"]) for cell in report["results"]}
    for name, text in {"right": "truncates", "narrow": "gets wrong", "slow": "too slow"}.items():
        assert text in untested[name] and "Triton's interpreter" in untested[name]


def test_a_kernel_whose_wrong_results_are_all_excused_is_no_pass(tmp_path):
    """Its slope is wrong. It is right on positive values, and elsewhere the interpreter might be to blame."""
    (tmp_path / "kernels.py").write_text(f"{INTERPRETED}\ndef steep(x): return run(x, 0.5, widen=False)")
    flags = "--op leaky_relu --dtype bfloat16 --no-grad --suite core --quick --seed 0 --axis N=1,9 --axis M=2"
    done = accel_command("validate", "kernels.py:steep", *flags.split(), TRITON_INTERPRET="1")
    assert done.returncode and re.search(r"NOTHING JUDGED.* \d+ passed", done.stdout), done.stdout


def test_many_short_rows_may_be_slow_without_being_a_hang(tmp_path):
    """129 rows of three are fewer elements than the first case's 12 rows of 37, but far more programs."""
    (tmp_path / "kernels.py").write_text(INTERPRETED)
    flags = "--op leaky_relu --dtype float32 --no-grad --suite core --quick --seed 0 --timeout 3 --json report.json"
    axes = "--axis ndim=2 --axis M=12,13,129 --axis N=1,2,3,37"
    done = accel_command(
        "validate", "kernels.py:slow_on_many_rows", *flags.split(), *axes.split(), TRITON_INTERPRET="1"
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert {each["symptom"] for each in report["findings"]} == {"wrong"}, done.stdout
    assert "too slow" in " ".join(report["results"][0]["untested"])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"M": 1, "N": 1, "ndim": 5}, {}),
        ({"M": 1, "N": 1, "T": 300}, {"T": 300}),
        ({"members": "mixed"}, {"members": 1}),
        ({"earlier": ({"N": 4097},)}, {"earlier": 1}),
    ],
)
def test_a_case_outgrows_another_by_an_axis_by_its_lists_or_by_earlier_calls(change, expected):
    assert outgrown(ADAM, ADAM.plain | change, ADAM.plain) == expected


def test_a_small_case_that_overruns_rules_out_only_its_like():
    overruns, plain = Overruns(ADAM), ADAM.plain
    overruns.note(plain | {"M": 1, "N": 1, "T": 300}, plain)
    assert overruns.foretell(plain | {"T": 300}) and not overruns.foretell(plain | {"N": 4097})
    overruns.note(plain | {"N": 4097}, plain)
    assert overruns.foretell(plain | {"M": 4097}) and not overruns.foretell(plain | {"N": 129})


def test_a_slow_forward_leaves_time_for_its_backward():
    pace = Pace().joined(Pace.of_call(6.0)).joined(Pace.of_call(0.1))
    assert pace.patience(120.0, is_interpreted=True) == 60.0
    assert Pace.of_call(0.1).patience(120.0, is_interpreted=True) == 15.0

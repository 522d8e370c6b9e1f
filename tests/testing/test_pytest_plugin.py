import itertools
import re
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT, python

from accel.dispatch import registry

FLAGS = ["-p", "accel.pytest_plugin", "-p", "no:cacheprovider", "--import-mode=importlib", "--accel-quick"]
HEAD = """
import accel, torch
TINY = dict(axes={"ndim": [2], "M": [2], "N": [3]}, grad=False, suites=["core"], device="cpu")
F32 = dict(TINY, dtypes=["float32"], layouts=["transposed"])

def right(x):
    if x.dtype != torch.float32:
        raise NotImplementedError("float32 only")
    return torch.nn.functional.mish(x)

def strided(x):
    return right(x.as_strided((x.numel(),), (1,))).view(x.shape)
"""
KNOWN = 'format = 1\n[[known]]\nop = "mish"\nkernel = "strided"\ncauses = ["{}"]\nreason = "not yet"\n'
NUMBERS = itertools.count()


class Recorder(dict):
    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self[report.nodeid.partition("::")[2]] = report


@pytest.fixture
def run(capsys, monkeypatch):
    """pytest in this process, which has torch loaded. It gives the exit status, the reports by name, and the output."""
    registry.load_all()
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())

    def run(lines, *flags):
        path, reports = Path(f"test_user_{next(NUMBERS)}.py"), Recorder()
        path.write_text(HEAD + lines)
        status = pytest.main([str(path), *FLAGS, "--accel-seed=5", *flags], [reports])
        return status, reports, capsys.readouterr().out

    return run


def test_the_plugin_is_declared_and_loads_nothing_heavy():
    (module,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"].values()
    code = f"import sys, pytest; old = set(sys.modules); import {module}; print(*set(sys.modules) - old)"
    loaded = [name for name in python("-c", code).stdout.split() if name.split(".")[0] not in sys.stdlib_module_names]
    assert sorted(loaded) == ["accel", module]


def test_each_operator_and_dtype_is_an_item_and_each_skip_has_a_reason(run):
    status, reports, text = run(
        "test_a = accel.as_tests(right, 'mish', **TINY)\n"
        "class TestIn: test_b = accel.as_tests(right, 'mish', **F32)\n"
        "test_c = accel.as_tests(right, 'mish', **{**F32, 'device': 'cuda:99'})\n",
        *("-k", "not bfloat16 and not float64", "-rs"),
    )
    assert {name: each.outcome for name, each in reports.items()} == {
        "test_a[mish-float32]": "passed",
        "test_a[mish-float16]": "skipped",
        "TestIn::test_b[mish-float32]": "passed",
        "test_c[mish-float32]": "skipped",
    }
    assert status == 0
    assert reports["test_a[mish-float32]"].location[0].startswith("test_user_")
    for words in ("refuses float16: NotImplementedError: float32 only", "'cuda:99' is not available", "seed=5"):
        assert words in text


def test_a_failure_is_reported_and_then_replayed_first(run):
    line = "test_a = accel.as_tests(strided, 'mish', **F32)\n"
    status, reports, text = run(line + "def test_later(): pass", "-x")
    assert (status, list(reports)) == (1, ["test_a[mish-float32]"])
    assert ("passes once `input` is contiguous" in text, "seed 5" in text, "entries are hidden" in text) == (
        True,
        True,
        False,
    )
    assert not re.search("declaring.py|running.py", text)

    status, _, text = run(line)
    assert (status, "it still fails" in text, "covered:" in text) == (1, True, False)

    status, _, text = run(line.replace("**F32", "**{**F32, 'layouts': []}"), "-rP")
    assert (status, "replayed" in text) == (0, False)

    status, _, text = run("def strided(x): return right(x)\n" + line, "-rP")
    assert (status, bool(re.search(r"replayed mish-.*: pass.*covered:", text, re.DOTALL))) == (0, True)

    Path("known.toml").write_text(KNOWN.format("beyond:64"))
    assert run(line, "--accel-known=known.toml")[0] == 1


def test_a_known_failure_is_expected_even_when_saved_and_a_stale_one_is_shown(run):
    stale = '[[known]]\nop = "mish"\nkernel = "right"\nreason = "mended"\n'
    Path("known.toml").write_text(KNOWN.format("layout") + stale)
    lines = "test_a = accel.as_tests(strided, 'mish', **F32)\ntest_b = accel.as_tests(right, 'mish', **F32)\n"
    for _ in range(2):
        status, reports, text = run(lines, "--accel-known=known.toml")
        assert (status, reports["test_a[mish-float32]"].wasxfail) == (0, "not yet")
        assert "accel: stale: entry 2" in text
    assert "replayed" in reports["test_a[mish-float32]"].capstdout


@pytest.mark.parametrize(
    ("arguments", "flag", "words"),
    [
        ("right, 'mish', dtype=['f32']", "-q", "Did you mean 'dtypes'"),
        ("right, 'mish', device=['cpu'] * 2", "-q", "on one device"),
        ("right", "-q", "say which operator"),
        ("right, 'mish'", "--accel-device=cuda:99", "is not available"),
        ("right, 'mish'", "--accel-known=none.toml", "no such file"),
    ],
)
def test_bad_usage_gets_one_message(arguments, flag, words, run):
    status, _, text = run(f"test_a = accel.as_tests({arguments})", flag)
    assert (status, words in text, "collecting.py" in text) == (2, True, False), text


def test_xdist_workers_collect_alike_and_share_a_seed():
    registered = "accel.register('mish', backend='{0}', dtypes=['f32'])({0})\n"
    Path("mine.py").write_text(HEAD + registered.format("right") + registered.format("strided"))
    Path("test_mine.py").write_text("import accel, mine\ntest_a = accel.as_tests('mine', **mine.F32)")
    done = python("-m", "pytest", *FLAGS, "-n", "2", "--accel-no-isolate")
    assert "FAILED test_mine.py::test_a[mish-strided-float32]" in done.stdout, done.stdout
    assert ("1 failed, 1 passed" in done.stdout, done.stdout.count("accel: seed")) == (True, 1)

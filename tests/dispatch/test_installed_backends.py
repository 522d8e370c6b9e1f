import shutil
import sys
import tomllib

import pytest
import torch
from support import ROOT
from typer.testing import CliRunner

import accel
from accel.cli import app
from accel.dispatch import registry
from accel.dispatch.registry import GROUP, declared_modules

EXAMPLE = ROOT / "examples" / "backend_package"
KERNEL = "import accel\n@accel.register('{}', backend='{}', priority=99)\ndef kernel(x): return x * 0 + 7\n"
SOURCES = {
    "raises": KERNEL.format("mish", "raises") + "raise OSError('no driver\\x1b[2J')",
    "exits": "raise SystemExit(3)",
    "garbled": "def",
    "empty": "",
    "misnamed": KERNEL.format("mish", "another"),
    "eager": "import accel, torch\naccel.mish(torch.ones(1))\n" + KERNEL.format("gelu", "eager"),
}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """What pip would leave of the example, and of some packages that are less well made."""
    registry.load_all()
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"][GROUP]
    shutil.copy(EXAMPLE / "accel_example_backend.py", tmp_path)
    for name, source in SOURCES.items():
        (tmp_path / f"{name}_package.py").write_text(source)
    points |= {name: f"{name}_package" for name in SOURCES} | {"torch": "empty_package"}
    (info := tmp_path / "backends-1.dist-info").mkdir()
    (info / "entry_points.txt").write_text("\n".join([f"[{GROUP}]", *map(" = ".join, points.items())]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())
    monkeypatch.setattr(registry, "_UNAVAILABLE", dict(registry._UNAVAILABLE))
    declared_modules.cache_clear()
    registry.CACHE.clear()
    yield
    declared_modules.cache_clear()
    registry.CACHE.clear()
    for module in points.values():
        sys.modules.pop(module, None)


def test_the_list_shows_packages_and_why_some_do_not_load():
    done = CliRunner().invoke(app, ["list"])
    assert done.exit_code == 0
    assert ["leaky_relu", "example"] in [line.split()[:2] for line in done.output.splitlines()]
    for words in (
        "raises is unavailable: OSError: no driver\\x1b[2J",
        "exits is unavailable: SystemExit: 3",
        "SyntaxError",
        "empty is unavailable: empty_package registers no kernel with backend='empty'",
        "torch (from empty_package) is unavailable",
    ):
        assert words in done.output


def test_naming_a_backend_loads_it_alone():
    x = torch.tensor([-1.0, 2.0])
    assert accel.leaky_relu(x, 0.5, backend="example").tolist() == [-0.5, 2.0]
    assert "eager_package" not in sys.modules
    with pytest.raises(accel.BackendUnavailable, match="no driver"):
        accel.mish(x, backend="raises")


def test_only_a_sound_package_with_a_priority_is_chosen_unasked(monkeypatch):
    x = torch.zeros(1)
    assert (accel.gelu(x).item(), accel.mish(x).item()) == (7, 0)
    monkeypatch.setattr(sys.modules["accel_example_backend"], "torch", None)
    assert accel.leaky_relu(x).item() == 0


def test_a_package_may_dispatch_while_its_user_imports_it():
    __import__("eager_package")
    assert accel.gelu(torch.zeros(1), backend="eager").item() == 7


def test_a_package_is_a_target_and_runs_in_the_worker():
    limits = {"axes": {"ndim": [2], "M": [2], "N": [3]}, "suites": ["core"], "quick": True}
    assert accel.validate("example", "mish", device="cpu", seed=0, **limits).ok
    done = CliRunner().invoke(app, ["validate", "exits"])
    assert (done.exit_code, "SystemExit: 3" in done.output) == (2, True)

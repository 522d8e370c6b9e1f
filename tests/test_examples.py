import ast
import importlib.util
import shutil

import pytest
from support import ROOT

import accel
from accel.dispatch import registry

EXAMPLES = ROOT / "examples"
ADAPTERS = sorted((EXAMPLES / "third_party").glob("*.py"))


@pytest.mark.parametrize(
    ("name", "is_present", "need"),
    [("c_mish.py", shutil.which("cc"), "a C compiler"), ("jax_gelu.py", importlib.util.find_spec("jax"), "JAX")],
    ids=["c", "jax"],
)
def test_a_function_from_elsewhere_passes(name, is_present, need, monkeypatch):
    if not is_present:
        pytest.skip(f"it needs {need}")
    registry.load_all()
    monkeypatch.setattr(registry, "_KERNELS", registry.registered())
    axes = {"ndim": [2], "M": [3], "N": [37]}
    report = accel.validate(str(EXAMPLES / name), device="cpu", axes=axes, suites=["core"], quick=True, seed=0)
    assert report.ok, report


@pytest.mark.parametrize("path", ADAPTERS, ids=lambda path: path.stem)
def test_an_adapter_is_short_and_the_cookbook_links_to_it(path):
    source, cookbook = path.read_text(), (ROOT / "docs" / "cookbook.md").read_text()
    adapters = [node for node in ast.parse(source).body if getattr(node, "decorator_list", None)]
    assert adapters and f"third_party/{path.name})" in cookbook
    for node in adapters:
        assert node.end_lineno - node.lineno < 5

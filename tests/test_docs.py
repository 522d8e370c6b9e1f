import re
import runpy
import shutil
import subprocess
import sys

import pytest
from support import ROOT, environment, python

import accel
import refimpl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def test_the_operator_reference_is_current():
    page = runpy.run_path(ROOT / "docs" / "generate_operators.py")["page"]
    assert (ROOT / "docs" / "operators.md").read_text() == page(), "run `make docs`"


def test_the_type_stubs_are_current():
    stubs = runpy.run_path(ROOT / "docs" / "generate_stubs.py")["stubs"]()
    assert {path: (ROOT / path).read_text() for path in stubs} == stubs, "run `make docs`"


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_snippets_run(name):
    done = python("-c", "\n".join(SNIPPETS[name]))
    assert done.returncode == 0, done.stderr


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = {name.removesuffix("_backward") for name in (*refimpl.__all__, *accel.__all__)}
    assert [name for name in names if not re.search(rf"[.`]{name}\b", manual)] == []


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]+)[#)]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.slow
def test_the_worked_example_adds_a_whole_operator(tmp_path):
    for folder in ("refimpl", "accel", "specs", "tests", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    page = (ROOT / "docs" / "architecture.md").read_text()
    for path, text in re.findall(r"`(\S+)` is [^`]*```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).write_text(text)

    def run(*arguments):
        variables = environment(PYTHONPATH=f"{tmp_path}:{tmp_path / 'tests'}")
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=tmp_path, env=variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "## elu" in run("docs/generate_operators.py").replace("`", "")
    run("-m", "accel", "validate", "torch", "--op", "elu", "--seed", "0")
    run("-m", "accel", "bench", "torch", "--op", "elu", "--axis", "M=64", "--axis", "N=64")
    proofs = ["tests/ops/test_every_operator.py", "tests/bounds/test_widths.py"]
    assert "[elu] PASSED" in run("-m", "pytest", "-v", *proofs, "-k", "elu and not gelu and not relu")
    audit = "with accel.audit(ops=['elu']) as report: torch.nn.functional.elu(accel.elu(torch.randn(9)))"
    assert "elu" in run("-c", f"import accel, torch\n{audit}\nassert report.ok\nprint(report)")

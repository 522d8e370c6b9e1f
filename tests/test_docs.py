import os
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import typer
from support import ROOT, environment, python

import accel
import refimpl
from accel.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    return lambda name: runpy.run_path(str(ROOT / "docs" / f"generate_{name}.py"))


@pytest.mark.parametrize("name", ["operators", "api"])
def test_a_generated_page_is_current(name, generator):
    assert (ROOT / "docs" / f"{name}.md").read_text() == generator(name)["page"](), "run `make docs`"


def test_the_page_of_commands_has_every_flag():
    sections = (ROOT / "docs" / "commands.md").read_text().split("\n## `accel ")[1:]
    listed = {each.partition("`")[0]: each for each in sections}
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            assert each.opts[0] in listed[name] and (each.help or "").split(" ")[0] in listed[name], "run `make docs`"


def test_docstrings_describe_every_argument_and_only_real_attributes(generator):
    api = generator("api")
    for name, value in api["public"]():
        described = {part.kind.value: part.value for part in api["parts"](value)}
        arguments = [each.name.lstrip("*") for each in described.get("parameters", ())]
        assert arguments == [each.name for each in api["parameters"](value) or ()], name
        members = {*dir(value), *getattr(value, "__annotations__", ())}
        assert {each.name for each in described.get("attributes", ())} <= members, name


def test_the_type_stubs_are_current(generator):
    stubs = generator("stubs")["stubs"]()
    assert {path: (ROOT / path).read_text() for path in stubs} == stubs, "run `make docs`"


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_snippets_run(name):
    done = python("-c", "\n".join(SNIPPETS[name]))
    assert done.returncode == 0, done.stderr


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = {name.removesuffix("_backward") for name in (*refimpl.__all__, *accel.__all__)}
    assert [name for name in names if not re.search(rf"[.`]{name}\b", manual)] == []


def test_the_pages_that_the_code_names_exist():
    sources = (path.read_text() for folder in ("accel", "refimpl") for path in (ROOT / folder).rglob("*.py"))
    named = {page for source in sources for page in re.findall(r"docs/\w+\.md", source)}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
def test_the_tutorial_prints_what_it_shows(tmp_path):
    blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)[1:]
    variables = environment(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    files, kernels, statuses, printed = ["kernels.py", "test_kernels.py"], tmp_path / "kernels.py", [], ""
    for kind, text in blocks:
        if kind == "py":
            (tmp_path / files.pop(0)).write_text(text)
        elif kind == "diff":
            old, new = ("\n".join(line[1:] for line in text.splitlines() if line[0] == sign) for sign in "-+")
            kernels.write_text(kernels.read_text().replace(old, new))
        elif kind == "sh":
            done = subprocess.run(text, shell=True, capture_output=True, text=True, cwd=tmp_path, env=variables)
            statuses.append(done.returncode)
            printed = done.stdout
        else:
            assert [line for line in text.splitlines() if line not in printed] == [], printed
    assert statuses == [1, 1, 0, 0]


@pytest.mark.slow
def test_the_worked_example_adds_a_whole_operator(tmp_path):
    for folder in ("refimpl", "accel", "specs", "tests", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    page = (ROOT / "docs" / "contributing.md").read_text()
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

import re
import runpy

import pytest
from support import ROOT, python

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

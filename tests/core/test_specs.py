import shutil

import pytest

import refimpl
from refimpl.cases.build import build
from refimpl.cases.plan import plan
from refimpl.cases.space import Space
from refimpl.core.limits import Limits
from refimpl.core.operators import all_operators
from refimpl.core.spec_file import FOLDER, load_spec

OPERATORS = pytest.mark.parametrize("operator", all_operators(), ids=lambda each: each.name)


@pytest.fixture
def edited(tmp_path):
    shutil.copytree(FOLDER / "shared", tmp_path / "shared")

    def load(change, encoding="utf-8"):
        (tmp_path / "gelu.toml").write_bytes(change((FOLDER / "gelu.toml").read_text("utf-8")).encode(encoding))
        return load_spec(tmp_path / "gelu.toml")

    return load


@OPERATORS
def test_a_spec_describes_exactly_its_reference_s_arguments(operator):
    assert {*operator.spec.operands, *operator.spec.options} == set(operator.signature.parameters)


@OPERATORS
def test_each_constraint_is_broken_by_its_example(operator):
    space = Space(operator, Limits(), operator.spec.dtypes[0])
    recipes = [each.recipe for each in plan(space, ["extreme"], 0) if each.recipe["invalid"]]
    broken = {recipe["invalid"][1]: build(space, recipe) for recipe in recipes if recipe["invalid"][0] == "constraint"}
    assert broken.keys() == operator.spec.constraints.keys()
    # No kernel is asked to refuse what torch takes, or what no shapes can make.
    for case in (broken[name] for name, each in operator.spec.constraints.items() if each.broken_by):
        with pytest.raises(refimpl.InvalidInput):
            getattr(refimpl, case.op)(*case.args, **case.kwargs)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_reads_the_same(edited, encoding):
    assert edited(lambda text: text.replace("\n", "\r\n"), encoding) == load_spec(FOLDER / "gelu.toml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("choices =", "choises =", r"unknown key 'choises' in \[options.approximate\]. Did you mean 'choices'"),
        ("format = 1", "format = 2", "format is 2; this version of refimpl reads `format = 1`"),
        ('name = "gelu"', "", "the key `name` is missing"),
        ('name = "gelu"', "name = 3", "`name` is 3; it must be a string"),
        ('name = "gelu"', 'name = "gelu"\nwork = ["M/N"]', "a size is a product of axes"),
        ('name = "gelu"', 'name = "gelu"\nwork = ["M*K"]', "unknown axis 'K'"),
        ("shared/activation.toml", "gelu.toml", "goes in a circle"),
        ("tries = [", "tries = [[", "Unclosed array"),
    ],
)
def test_a_mistake_in_a_spec_is_named_with_its_file(edited, old, new, message):
    with pytest.raises(refimpl.InvalidInput, match=rf"gelu\.toml: .*{message}"):
        edited(lambda text: text.replace(old, new))

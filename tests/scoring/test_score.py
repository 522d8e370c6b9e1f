import pytest
from support import python
from typer.testing import CliRunner

from accel.cli import app
from accel.scoring.peers import DEFAULTS, FIXED, OURS
from accel.scoring.score import library, mark
from accel.validation.settings import parse_settings
from refimpl.core.operators import all_operators, find_operator

QUICK = parse_settings(seed=0, quick=True)
PLANTED = [each for each in library(["planted"]) if not each.uses_triton]
BY_COST = sorted(PLANTED, key=lambda each: len((op := find_operator(each.op)).signature.parameters) + len(op.spec.axes))
FIRST_OF_EACH_KIND = {each.kind: each.name for each in reversed(BY_COST)}


def test_the_library_has_every_kind_and_family():
    assert set(FIRST_OF_EACH_KIND) >= set(range(1, 25))
    for group, least in ((library(["planted"]), 60), (library(["honest"]), 20)):
        assert len({each.name for each in group}) == len(group) >= least
        assert {find_operator(each.op).spec.family for each in group} == {each.spec.family for each in all_operators()}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=[pytest.mark.slow] * name.startswith(("sdpa", "varlen")))
        for kind, name in FIRST_OF_EACH_KIND.items()
    ],
)
def test_a_fault_of_each_kind_is_caught_and_explained_once(kind, name):
    result = mark(name, "cpu", parse_settings(seed=0) if kind in (19, 20, 21) else QUICK)
    assert (OURS in result.on_our_cases, result.diagnosed, len(result.findings)) == (True, True, 1), result.findings


@pytest.mark.slow
def test_the_peers_are_scored_on_the_same_results():
    subtle, honest = (mark(name, "cpu", QUICK) for name in ("gelu_tanh_passed_off_as_exact", "sdpa_split_keys"))
    assert (OURS in subtle.on_our_cases, FIXED in subtle.on_our_cases) == (True, False)
    assert (OURS in honest.on_our_cases, DEFAULTS in honest.on_our_cases) == (False, True)


def test_the_command_prints_the_table():
    result = CliRunner().invoke(app, ["score", "--only", "gelu_ignores_strides,gelu_by_erfc", "--seed", "0", "--quick"])
    rows = [line.split() for line in result.output.splitlines() if line.startswith("refimpl")]
    assert (result.exit_code, [" ".join(row) for row in rows]) == (
        0,
        ["refimpl ours 1 of 1 0 of 1", "refimpl randn 0 of 1 0 of 1"],
    )


@pytest.mark.slow
def test_the_blind_faults_load_and_one_is_caught():
    done = python("-m", "blind", "first_sequence_angles_for_all")
    assert done.stdout.endswith("\n1 caught\n"), done.stderr

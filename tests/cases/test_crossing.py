"""The crossed cases and the workloads, without a kernel."""

import itertools
import random

import pytest

from refimpl.cases.build import build
from refimpl.cases.constraints import is_valid
from refimpl.cases.corners import corners, partial_tiles
from refimpl.cases.coverage import Coverage
from refimpl.cases.crossing import Crossing
from refimpl.cases.factors import factors_of
from refimpl.cases.planner import Planner
from refimpl.cases.space import Space
from refimpl.cases.workloads import Workload
from refimpl.core.calls import inspect_call
from refimpl.core.limits import parse_limits
from refimpl.core.operators import all_operators, find_operator


def planner_for(op, **limits):
    operator = find_operator(op)
    return Planner(Space(operator, parse_limits(operator, **limits), operator.spec.dtypes[0]), random.Random(0), False)


def crossed(op, **limits):
    """The recipes up to the point at which every pair has met, and their coverage."""
    planner = planner_for(op, **limits)
    coverage = Coverage(planner.space, factors_of(planner))
    crossing, recipes = Crossing(planner, coverage), []
    for recipe in filter(None, itertools.takewhile(lambda _: not crossing.has_all_pairs, crossing.recipes())):
        coverage.add(recipe, is_judged=True, has_passed=True)
        recipes.append(recipe)
    return recipes, coverage


def test_the_pairs_that_are_counted_have_met_in_a_call():
    recipes, coverage = crossed("addmm")
    met = {pair for recipe in recipes for pair in itertools.combinations(coverage.levels_of(recipe), 2)}
    reached = coverage.reached()
    assert reached.pairs == reached.possible_pairs == len(met) > 0.95 * len(list(coverage.pairs()))
    assert 0 < reached.quadruples < reached.triples < 1
    assert len(recipes) < len(met) / 10


def test_tile_residues_meet_layouts_and_value_aims():
    recipes, coverage = crossed("softmax")
    tails = [each for each in recipes if each["N"] > 100 and each["N"] % 8 == 1]
    assert {each["values"] for each in tails} == set(coverage.space.knobs["values"])
    assert {"row_strided", "transposed", "broadcast"} <= {each["layout:input"].partition(":")[0] for each in tails}


def test_crossed_cases_keep_to_the_limits():
    limits = {"axes": {"K": range(16, 999, 16)}, "layouts": ["transposed"], "where": lambda M, N: M <= N}
    recipes, _ = crossed("addmm", **limits)
    assert {(x["K"] % 16, x["M"] <= x["N"]) for x in recipes} == {(0, True)}
    assert {x["layout:mat1"] for x in recipes} == {"contiguous", "transposed"}


@pytest.mark.parametrize("op", [each.name for each in all_operators() if each.spec.workloads and not each.is_backward])
def test_every_workload_makes_valid_calls(op):
    planner = planner_for(op)
    factors = factors_of(planner)
    for name, named in planner.spec.workloads.items():
        recipes = list(filter(None, itertools.islice(Workload(planner, factors, named).recipes(), 12)))
        assert recipes, name
        assert all(is_valid(planner.space, each) for each in recipes), name
        case = build(planner.space, recipes[0])
        inspect_call(case.operator, case.arguments)


def test_decoding_is_crossed_with_groups_tails_and_layouts():
    planner = planner_for("sdpa")
    workload, recipes = Workload(planner, factors_of(planner), planner.spec.workloads["decoding"]), []
    for recipe in filter(None, itertools.islice(workload.recipes(), 200)):
        workload.coverage.add(recipe, is_judged=True, has_passed=True)
        recipes.append(recipe)
    served = [each for each in recipes if each["G"] >= 4 and each["S"] > 256 and each["S"] % 64]
    assert {each["L"] for each in recipes} == {1}
    assert len({each["layout:key"] for each in served}) > 1 < len({each["B"] for each in served})


def test_corners_have_each_option_past_16_bits_and_pairs_over_several_tiles():
    recipes = list(corners(planner_for("sdpa")))
    assert any(x["dropout_p"] and x["is_causal"] and min(x["L"], x["S"]) > 128 for x in recipes)
    assert any(x["S"] > 2**16 and x["attn_mask"] and x["grad"] for x in recipes)
    assert any(x["K"] > 2**16 and min(x["M"], x["N"]) >= 16 for x in corners(planner_for("addmm")))
    assert max(x["K"] for x in corners(planner_for("addmm", axes={"K": range(999)}))) < 999


def test_each_value_aim_meets_each_half_tile_under_a_mask():
    planner = planner_for("sdpa")
    masked = [each for each in partial_tiles(planner) if each and each["attn_mask"] and "query" in each["grad"]]
    met = {(each["values"], each["S"] & -each["S"]) for each in masked}
    assert met == set(itertools.product(planner.space.knobs["values"], (1, 8, 16, 32, 64)))


def test_a_mask_never_enlarges_the_scores():
    planner = planner_for("sdpa")
    shared = {"layout:query": "broadcast:batch", "layout:key": "broadcast:batch", "B": 2}
    for mask, batches in ((None, [1, 1, 2]), ("bool", [2, 1, 2])):
        case = build(planner.space, planner.space.plain | shared | {"attn_mask": mask})
        assert [len(each) for each in case.args[:3]] == batches

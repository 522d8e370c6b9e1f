import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import python

import accel
import refimpl
from refimpl.cases.build import build
from refimpl.cases.plan import plan
from refimpl.cases.random_cases import draw_recipes
from refimpl.cases.space import Space
from refimpl.core.arrays import slots
from refimpl.core.calls import inspect_call
from refimpl.core.layouts import VARIANTS, classify, make_view, needs
from refimpl.core.limits import parse_limits
from refimpl.core.operators import all_operators, find_operator


def space_of(op, **limits):
    operator = find_operator(op)
    return Space(operator, parse_limits(operator, **limits), "float16")


def recipes_of(space, seed=0, suite="core", **settings):
    return [each.recipe for each in plan(space, [suite], seed, **settings)]


@pytest.mark.parametrize("seed", range(3))
def test_attention_is_covered_by_construction(seed):
    space = space_of("sdpa")
    recipes = recipes_of(space, seed)
    edges = {0, 1} | {size for n in range(3, 11) for size in (2**n - 1, 2**n, 2**n + 1, 3 * 2 ** (n - 1))}
    for axis in "LS":
        assert edges <= {each[axis] for each in recipes}
        assert max(each[axis] for each in recipes) > 32768
    for name in ("query", "key", "value", "attn_mask", "grad_output"):
        knob = f"layout:{name}"
        assert {each[knob] for each in recipes if space.is_active(knob, each)} >= set(VARIANTS)
    differentiable = ("query", "key", "value", "attn_mask", "sinks")
    subsets = {c for n in range(6) for c in itertools.combinations(differentiable, n)}
    assert {each["grad"] for each in recipes} == subsets | {"no_grad"}
    for a, b in itertools.combinations(space.operator.kernel_options, 2):
        wanted = set(itertools.product(space.knobs[a], space.knobs[b]))
        wanted -= {(mask, True) for mask, _ in wanted if mask and (a, b) == ("attn_mask", "is_causal")}
        assert {(each[a], each[b]) for each in recipes} == wanted, (a, b)


def test_named_regressions_run_wherever_the_limits_admit_them():
    def count(**settings):
        limits = settings.pop("limits", {})
        recipes = recipes_of(space_of("sdpa", **limits), **settings)
        return [sum(each["Hkv"] == heads for each in recipes) for heads in (32, 23, 48)]

    assert count() == [6, 6, 0]
    assert count(on_accelerator=True) == [6, 6, 8]
    assert count(on_accelerator=True, limits={"axes": {"E": [64, 128]}}) == [6, 0, 4]


@pytest.mark.parametrize(
    "limits",
    [
        {"axes": {"E": [64, 128], "L": range(64, 8193, 64), "ndim": [4]}, "layouts": ["permuted"]},
        {"where": lambda L, S, E, Ev: L == S and Ev == E, "axes": {"H": [6, 12]}},
        {"where": lambda facts: facts["S"] % 32 == 0, "options": {"is_causal": [True], "enable_gqa": [False]}},
    ],
)
def test_every_case_is_one_that_dispatch_would_accept(limits):
    space = space_of("sdpa", **limits)
    recipes = recipes_of(space) + draw_recipes([space], 30, 0)[0]
    assert len(recipes) > 300
    for axis, sizes in limits.get("axes", {}).items():
        assert {sizes[0], sizes[-1]} <= {space.facts(each)[axis] for each in recipes}
    for case in (build(space, each) for each in recipes):
        call, layouts = inspect_call(space.operator, case.arguments), {}
        for slot, x in slots(case.values):
            view = case.view(slot, x.shape)
            layouts[slot] = classify(x.shape, view.strides, view.offset * x.itemsize, x.itemsize)
            layouts[slot] |= {"broadcast"} if slot in call.readings[0].stretched else set()
        assert space.limits.reasons(call, layouts, False) == [], case


@given(st.sampled_from(VARIANTS), st.lists(st.integers(1, 9), max_size=5), st.sampled_from([1, 2, 4, 8]))
def test_a_view_is_classified_as_no_more_than_it_was_made(variant, shape, itemsize):
    view = make_view(variant, shape, itemsize)
    found = classify(shape, view.strides, view.offset * itemsize, itemsize)
    assert found <= needs(variant)


@pytest.mark.parametrize("variant", VARIANTS[1:])
def test_each_variant_is_what_it_says(variant):
    view = make_view(variant, (2, 3, 5, 8), 4)
    assert classify((2, 3, 5, 8), view.strides, view.offset * 4, 4) == needs(variant)


@pytest.mark.parametrize("op", [each.name for each in all_operators()])
@given(data=st.data())
def test_tensors_have_the_case_s_values_strides_and_aliasing(op, data):
    case = data.draw(refimpl.strategies.cases(op))
    args, kwargs = accel.tensors(case, "cpu")
    ours, theirs = (dict(slots(dict(enumerate(a)) | k)) for a, k in ((case.args, case.kwargs), (args, kwargs)))
    assert ours.keys() == theirs.keys()
    for slot, array in ours.items():
        assert theirs[slot].stride() == tuple(stride // array.itemsize for stride in array.strides)
        assert not array.size or theirs[slot].data_ptr() % 16 == array.ctypes.data % 16
        np.testing.assert_array_equal(theirs[slot].cdouble().numpy(), array.astype(np.complex128))
    for a, b in itertools.combinations(ours, 2):
        assert (ours[a] is ours[b]) == (theirs[a] is theirs[b])


def test_a_seed_gives_the_same_cases_whatever_has_been_imported(tmp_path):
    (tmp_path / "constants.py").write_text(f"NUMBERS = {list(range(3, 199, 7))}")
    code = (
        "from refimpl.cases.random_cases import *; from refimpl.core.limits import *;"
        "from refimpl.core.operators import *;"
        "print(draw_recipes([Space(find_operator('sdpa'), Limits(), 'float16')], 20, {}))"
    )
    first, again, other = (
        python("-c", each).stdout for each in (code.format(1), "import constants;" + code.format(1), code.format(2))
    )
    assert first == again != other
    assert first.count("'seed'") == 20


@pytest.mark.parametrize("operator", all_operators(), ids=lambda each: each.name)
def test_huge_cases_reach_past_32_bits(operator):
    space, reaches = space_of(operator.name), []
    for case in filter(None, (build(space, each) for each in recipes_of(space, suite="huge"))):
        times = case.tiling.times if case.tiling else 1
        reaches.append(max(case.view(slot, x.shape).span(x.shape) * times for slot, x in slots(case.values)))
    assert min(reaches) > 2**31
    assert math.log2(max(reaches)) > 32


def test_limits_that_nothing_meets_are_an_error():
    with pytest.raises(refimpl.InvalidInput, match="no call of gelu"):
        refimpl.strategies.cases("gelu", where=lambda N: N < 0)

"""The proofs that an operator gets by being in the table."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.proofs import (
    DIFFERENTIABLE,
    EVERY_OP,
    OPTIMIZERS,
    assert_matches_differences,
    assert_matches_torch,
    leaves,
    mapped,
    small_cases,
)

import refimpl
from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.cases.build import build
from refimpl.cases.constraints import settle
from refimpl.cases.space import Space
from refimpl.core.host_calls import read_call
from refimpl.core.limits import Limits
from refimpl.core.operators import find_operator
from refimpl.defining.small_calls import carried_values_of, values_of
from refimpl.verdict.expected import Expectation

# Their sums cancel, in another order.
TOLERANCES = {"multi_head": 1e-9, "norms": 1e-9, **dict.fromkeys(["products", "linear", "grouped", "quantized"], 1e-11)}
FORMULA = replace(Model.of("float32", "float32", frozenset()), is_formula=True)
DERIVED = [op for op in EVERY_OP if not find_operator(op).override(f"{find_operator(op).name}_bound")]


def widened(x):
    return x.astype(np.float64) if x.dtype == np.float32 else x


def plain_case(op, dtype):
    space = Space(find_operator(op), Limits(), dtype)
    return build(space, settle(space, space.plain | {"seed": 0, "grad": ()}, {}))


# Attention's own files try it with each kind of mask, and with pages and without.
@pytest.mark.parametrize("op", [op for op in EVERY_OP if find_operator(op).spec.family not in ("attention", "varlen")])
@given(data=st.data())
def test_generated_cases_match_torch(op, data):
    assert_matches_torch(
        data.draw(small_cases(op, dtypes=["float64"])), TOLERANCES.get(find_operator(op).spec.family, 1e-12)
    )


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_gradients_match_finite_differences(op):
    arguments = mapped(widened, plain_case(op, "float64").arguments)
    assert_matches_differences(op, **{name: x for name, x in arguments.items() if x is not None})


@pytest.mark.parametrize("op", DERIVED)
@settings(max_examples=20)
@given(data=st.data())
def test_formulas_that_give_the_bound_are_the_function_on_either_array(op, data):
    case, operator = data.draw(small_cases(op, dtypes=["float32"])), find_operator(op)
    arguments = Expectation(read_call(operator, case.args, case.kwargs)).arguments
    truth = values_of(operator, arguments)
    np.testing.assert_equal(carried_values_of(operator, arguments, operator.formula), truth)
    for other in operator.formulas[1:]:
        for slot, value in carried_values_of(operator, arguments, other).items():
            np.testing.assert_allclose(value, truth[slot], 1e-9, 1e-12)


@pytest.mark.parametrize("op", [op for op in EVERY_OP if op not in OPTIMIZERS])
def test_called_by_a_formula_its_bound_takes_in_its_operands_errors(op):
    """Each operand in turn is off by up to 1e-3, far more than the operator's own roundings."""
    arguments, reference, rng = plain_case(op, "float32").arguments, getattr(refimpl, op), np.random.default_rng(0)
    arguments = mapped(widened, arguments)
    for name, x in arguments.items():
        if getattr(x, "dtype", None) != np.float64:
            continue
        x = x.clip(0.01, 0.99) if find_operator(op).operands[name].domain else x
        try:
            with np.errstate(all="ignore"):
                carried = leaves(reference(**arguments | {name: Inexact(FORMULA, x, np.full(x.shape, 1e-3))}))
        except refimpl.InvalidInput as error:
            assert (name, "cannot take in its error" in str(error)) == ("scales_and_zeros", True)
            continue
        np.testing.assert_equal([each.value for each in carried], leaves(reference(**arguments | {name: x})))
        for signs in (np.ones(x.shape), np.sign(x), *rng.choice([-1, 1], (6, *x.shape))):
            for seen, each in zip(leaves(reference(**arguments | {name: x + 0.99e-3 * signs})), carried, strict=True):
                assert (np.abs(seen - each.value) <= each.bound).all(), name
        assert all(np.isfinite(each.bound).all() for each in carried), name

"""With nothing but shapes and a formula, honest kernels pass and planted faults are caught."""

import numpy as np
import pytest
import torch
from defining.fixtures import forget_definitions  # noqa: F401
from defining.kernels import FAULTY, HONEST
from defining.operators import OPERATORS
from scipy import special

import accel
import refimpl
from accel.dispatch.registry import make_kernel
from refimpl.cases.build import build
from refimpl.cases.constraints import cost
from refimpl.cases.plan import plan
from refimpl.cases.space import Space
from refimpl.core.arrays import as_numpy
from refimpl.core.limits import Limits
from refimpl.core.operators import find_operator
from refimpl.core.results import flatten
from refimpl.verdict.answer_key import AnswerKey


def verdict(kernel, case):
    operator, (args, kwargs) = case.operator, accel.tensors(case, "cpu")
    given = operator.bind(args, kwargs)
    leaves = {operator.spec.operands[name].gradient: given[name].requires_grad_() for name in case.requires_grad}
    results = flatten(operator, kernel.convention.call(kernel.function, operator, given))
    upstream = case.values.get("grad_output", [])
    paired = zip(results.values(), upstream if isinstance(upstream, list) else [upstream])
    if total := [(out * torch.tensor(x.astype(float))).sum() for out, x in paired if out.requires_grad]:
        found = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
        results |= {slot: each for slot, each in zip(leaves, found) if each is not None}
    return AnswerKey(case).judge({slot: as_numpy(each) for slot, each in results.items()}, frozenset())


def verdicts(operator, function, dtype, purposes):
    """On some of the cases that a run would generate, without its worker or its shrinking."""
    kernel = make_kernel(function, operator, Limits(), operator.name)
    space = Space(operator, kernel.limits, dtype)
    planned = plan(space, ["core"], 0)
    recipes = [each.recipe for purpose in purposes for each in planned if each.purpose == purpose]
    cheap = [each for each in recipes if cost(space, each) < 8000 and each["grad"] != "no_grad"]
    return (verdict(kernel, build(space, each)) for each in cheap)


def pairs(table):
    return [pytest.param(name, each, id=f"{name}-{each.__name__}") for name in table for each in table[name]]


@pytest.mark.parametrize(("name", "kernel"), pairs(HONEST))
def test_an_honest_kernel_passes(name, kernel):
    operator = find_operator(refimpl.define(*OPERATORS[name]))
    found = [*verdicts(operator, kernel, "float32", ["values"]), *verdicts(operator, kernel, "bfloat16", ["plain"])]
    assert [str(each) for each in found if each.status == "fail"] == []
    assert sum(each.ok for each in found) > 0.8 * len(found) > 10


@pytest.mark.parametrize(("name", "kernel"), pairs(FAULTY))
def test_a_planted_fault_is_caught(name, kernel):
    dtype = "float16" if "16" in kernel.__name__ or "narrow" in kernel.__name__ else "float32"
    operator, purposes = find_operator(refimpl.define(*OPERATORS[name])), ["values", "options", "layouts", "sizes"]
    assert any(each.status == "fail" for each in verdicts(operator, kernel, dtype, purposes))


@pytest.mark.parametrize(
    ("operand", "formula", "right", "wrong"),
    [
        (
            {"shape": ["*M", "N"], "domain": [0, 1]},
            lambda x: special.xlogy(x, x),
            lambda x: torch.xlogy(x, x),
            lambda x: x * x.log(),
        ),
        (
            ["*M", "N"],
            lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
            lambda x: torch.nn.functional.normalize(x, dim=-1),
            lambda x: x / x.norm(dim=-1, keepdim=True),
        ),
    ],
    ids=["the ends of a domain", "rows of zeros"],
)
def test_the_default_values_reach(operand, formula, right, wrong):
    operator = find_operator(refimpl.define({"operands": {"x": operand}, "axes": {"N": [64]}}, formula, name="edge"))
    failed = [
        any(each.status == "fail" for each in verdicts(operator, f, "float32", ["values"])) for f in (right, wrong)
    ]
    assert failed == [False, True]

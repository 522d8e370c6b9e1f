"""What defined operators share with built-in ones: the spread test, the primitive rules, and each other's bounds."""

import numpy as np
import pytest
import torch
from defining.fixtures import forget_definitions  # noqa: F401
from scipy import special

import refimpl

ROWS = {"operands": {"x": ["*M", "N"]}}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_the_spread_finds_tf32_in_a_long_product_that_the_bound_lets_pass():
    op = refimpl.define({"operands": {"a": ["M", "K"], "b": ["K", "N"]}}, lambda a, b: a @ b, name="product")
    a, b = normal(32, 4096), normal(4096, 48)
    assert refimpl.check(a @ b, op, a, b).spread < 1
    verdict = refimpl.check(a.half().float() @ b.half().float(), op, a, b)
    assert (verdict.status, verdict.usage < 1, verdict.spread > 1.5) == ("fail", True, True)
    assert refimpl.check(a.abs() @ b.abs(), op, a.abs(), b.abs()).spread is None


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("module", [special, refimpl])
def test_a_formula_that_calls_a_softmax_gets_the_built_in_bound(name, module):
    function, x = getattr(module, name), 5 * normal(8, 300)
    op = refimpl.define(ROWS, lambda x: function(x, -1), name="mine")
    np.testing.assert_allclose(refimpl.expect(op, x).bound, refimpl.expect(name, x, -1).bound, 0.1)


def test_a_formula_may_call_attention():
    def gated(q, k, v, gate):
        return refimpl.scaled_dot_product_attention(q, k, v, is_causal=True) * special.expit(gate)

    op = refimpl.define({"operands": {name: ["B", "L", "E"] for name in ("q", "k", "v", "gate")}}, gated)
    q, k, v, gate = normal(4, 2, 40, 16)
    for is_causal, status in ((True, "pass"), (False, "fail")):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal) * gate.sigmoid()
        assert refimpl.check(out, op, q, k, v, gate).status == status

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import python

import refimpl

X = np.linspace(-3, 3, 24, dtype=np.float32)
Q = np.zeros((2, 4, 5, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refimpl.sdpa(Q, Q[..., :4], Q), "key has shape .* E is 4 but must be 8, since E is 8 in query"),
        (lambda: refimpl.sdpa(Q, Q, Q[:, :, :3]), "value has shape .* S is 3 but must be 5"),
        (lambda: refimpl.sdpa(Q, Q.astype("float16"), Q), r"key has dtype float16; it must be float32 \(as query\)"),
        (lambda: refimpl.sdpa(Q, Q[:, :2], Q[:, :2]), "pass enable_gqa=True"),
        (lambda: refimpl.sdpa(Q, Q[:, :3], Q[:, :3], enable_gqa=True), "must divide"),
        (lambda: refimpl.sdpa(Q, Q, Q, np.ones((5, 4), bool)), r"attn_mask has shape \(5, 4\); it must broadcast"),
        (lambda: refimpl.sdpa(Q, Q, Q, np.ones((5, 5), int)), "attn_mask has dtype int64"),
        (lambda: refimpl.sdpa(Q, Q, Q, dropout_p=0.5), "needs dropout_mask"),
        (lambda: refimpl.sdpa(Q, Q, Q, dropout_p=1.5), "dropout_p=1.5; it must be a number from 0 to 1"),
        (lambda: refimpl.sdpa(Q, Q, Q, causal=True), "unknown option 'causal' .* Did you mean 'is_causal'"),
        (lambda: refimpl.sdpa(Q, Q), "missing a required argument: 'value'"),
        (lambda: refimpl.gelu(X, "fast"), "approximate='fast'; it must be 'none' or 'tanh'"),
        (lambda: refimpl.gelu("x"), "input is a str"),
        (lambda: refimpl.gelu([[1.0], [1.0, 2.0]]), "input cannot be read"),
        (lambda: refimpl.gelu_backward(X[:3], X), r"grad_output has shape \(3,\); it must have the result's, \(24,\)"),
        (lambda: refimpl.binary_cross_entropy([1.5], [1.0]), r"input holds 1.5; it must lie in \[0, 1\]"),
        (lambda: refimpl.fused_adagrad([X], [X, X], [X], [1]), "grads has 2 tensors; it must have 1"),
        (lambda: refimpl.check(X, "glu", X), "unknown operator 'glu'. Did you mean 'gelu'"),
        (lambda: refimpl.check(X, "gelu", X, allow=["sloppy"]), "unknown allowance 'sloppy'"),
        (lambda: refimpl.check(None, "gelu", X), "nothing to judge"),
        (lambda: refimpl.check((X, X), "gelu", X), "the result has 2 parts"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        call()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: y[:-1], "has shape (23,)"),
        (lambda y: y.astype(np.int32), "has dtype int32"),
        (lambda y: np.where(X > 2.9, np.nan, y), "out[23] is nan"),
        (lambda y: np.where(X > 2.9, np.inf, y), "out[23] is inf"),
        (lambda y: y * 1.0001, "× the bound"),
    ],
)
def test_a_wrong_result_fails_in_words(spoil, words):
    right = refimpl.gelu(X).astype(np.float32)
    assert refimpl.check(right, "gelu", X).ok
    verdict = refimpl.check(spoil(right), "gelu", X)
    assert (verdict.status, verdict.ok, verdict.usage > 1) == ("fail", False, True)
    assert words in str(verdict)
    with pytest.raises(AssertionError, match="gelu: fail"):
        refimpl.assert_correct(spoil(right), "gelu", X)


def test_nan_must_come_out_where_it_went_in():
    x = np.float32([np.nan, np.inf, 1.0])
    assert refimpl.check(np.float32([np.nan, np.inf, 1]), "leaky_relu", x).ok
    assert not refimpl.check(np.float32([0, np.inf, 1]), "leaky_relu", x).ok
    assert not refimpl.check(np.float32([np.nan, 3e38, 1]), "leaky_relu", x).ok


def test_a_masked_nan_may_spread_or_not_but_a_visible_one_must():
    q = k = np.zeros((2, 1), np.float32)
    v = np.float32([[1], [np.nan]])
    statuses = [
        refimpl.check(np.float32(out), "sdpa", q, k, v, is_causal=True).status
        for out in ([[1], [np.nan]], [[np.nan], [np.nan]], [[1], [1]])
    ]
    assert statuses == ["pass", "pass", "fail"]


def test_the_result_s_dtype_sets_the_last_rounding():
    x = torch.linspace(-3, 3, 50).bfloat16()
    assert refimpl.check(F.gelu(x), "gelu", x).ok
    assert refimpl.check(F.gelu(x.float()), "gelu", x).ok
    assert not refimpl.check(F.gelu(x).float(), "gelu", x).ok


def test_a_result_that_zeros_would_match_is_no_evidence():
    x = np.float16([-9.0, -10.0])
    verdict = refimpl.check(np.zeros(2, np.float16), "gelu", x)
    assert (verdict.status, verdict.ok) == ("inconclusive", False)
    with pytest.warns(UserWarning, match="zeros would pass too"):
        refimpl.assert_correct(np.zeros(2, np.float16), "gelu", x)


def test_parts_that_are_none_or_missing_are_not_judged():
    q, k, v, g = np.random.default_rng(0).standard_normal((4, 5, 8)).astype(np.float32)
    dq, dk, _, _ = refimpl.sdpa_backward(g, q, k, v)
    assert refimpl.check((None, dk.astype(np.float32)), "sdpa_backward", g, q, k, v).ok
    assert "dK[" in str(refimpl.check((None, dq.astype(np.float32)), "sdpa_backward", g, q, k, v))


@pytest.mark.parametrize("make", [np.ones, lambda n: torch.ones(n, dtype=torch.bfloat16)])
def test_state_that_was_updated_in_place_cannot_be_judged_against_itself(make):
    state = [[make(3)] for _ in range(3)]
    with pytest.raises(refimpl.InvalidInput, match="shares memory"):
        refimpl.check(tuple(state), "fused_adagrad", *state, [1])


def test_a_backward_may_round_the_probabilities_before_it_uses_them_for_ds():
    """torch's memory-efficient kernel does. It shows where a probability is subnormal in float16."""
    q, k, v, g = (torch.tensor(x).half() for x in ([[1.0]], [[16.0], [0.0]], [[0.0], [900.0]], [[1.0]]))
    p = (q.float() @ k.float().T).softmax(-1)
    dp = g.float() @ v.float().T
    dk = ((p.half().float() * (dp - (p * dp).sum())).half().float().T @ q.float()).half()
    assert refimpl.check((None, dk), "sdpa_backward", g, q, k, v).status != "fail"
    assert refimpl.check((None, dk * 2), "sdpa_backward", g, q, k, v).status == "fail"


def test_dropout_may_be_applied_to_stored_probabilities_in_the_storage_type():
    """torch's memory-efficient backward does that, with the gain rounded too: three roundings rather than one."""
    torch.manual_seed(0)
    q, g = torch.randn(2, 500, 1, 8).half()
    k, v = torch.randn(2, 500, 4, 8).half()
    p = (q.float() @ k.float().mT / 8**0.5).softmax(-1).half() * torch.tensor(4 / 3).half()
    dv, dropout = (p.float().mT @ g.float()).half(), {"dropout_p": 0.25, "dropout_mask": torch.tensor(True)}
    assert refimpl.check((None, None, dv), "sdpa_backward", g, q, k, v, **dropout).ok
    assert not refimpl.check((None, None, dv * 1.004), "sdpa_backward", g, q, k, v, **dropout).ok


def test_the_spread_is_not_tested_when_a_token_s_elements_are_alike():
    """Every column of the output is then rounded the same way, and rowsum(g ∘ O) adds those errors up."""
    torch.manual_seed(0)
    q, k, g = torch.rand(3, 8, 32, 64).bfloat16()
    v = torch.rand(8, 32, 1).bfloat16().expand(8, 32, 64)
    p = (q.float() @ k.float().mT / 8).softmax(-1)
    delta = (g.float() * (p @ v.float()).bfloat16()).sum(-1, keepdim=True)
    dq = ((p * (g.float() @ v.float().mT - delta)) @ k.float() / 8).bfloat16()
    verdict = refimpl.check((dq,), "sdpa_backward", g, q, k, v)
    assert (verdict.status != "fail", verdict.spread) == (True, None)


def test_importing_is_light():
    heavy = "{'torch', 'numba', 'hypothesis', 'triton'}"
    code = f"import refimpl, accel, sys; refimpl.check([0.0], 'mish', [0.0]); print({heavy} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"


def test_a_cast_of_the_result_or_the_inputs_is_pointed_out():
    x = torch.linspace(-3, 3, 500)
    y = torch.nn.functional.silu(x.bfloat16())
    assert "out is bfloat16, where these inputs give float32" in str(refimpl.check(y, "silu", x))
    assert "out is float32, where these inputs give bfloat16" in str(refimpl.check(y.float(), "silu", x.bfloat16()))
    assert "these inputs give" not in str(refimpl.check(-y, "silu", x.bfloat16()))


def test_a_gradient_that_is_none_gets_a_warning_if_its_operand_requires_one(recwarn):
    x, w, upstream = torch.randn(3, 8, requires_grad=True), torch.randn(8), torch.randn(3, 8)
    (dx,) = torch.autograd.grad(torch.nn.functional.rms_norm(x, (8,), w), x, upstream)
    refimpl.assert_correct((dx, None), "rms_norm_backward", upstream, x, (8,), w)
    assert not recwarn
    with pytest.warns(UserWarning, match="`weight` requires a gradient"):
        refimpl.assert_correct((dx, None), "rms_norm_backward", upstream, x, (8,), w.requires_grad_())


def test_an_array_in_the_wrong_place_is_named_and_not_printed():
    x = np.ones((2, 64))
    with pytest.raises(refimpl.InvalidInput, match="a ndarray stands where the operator's name belongs"):
        refimpl.check("silu", x, x)
    with pytest.raises(refimpl.InvalidInput, match=r"normalized_shape is an array of shape \(64,\);"):
        refimpl.check(x, "rms_norm", x, x[0])

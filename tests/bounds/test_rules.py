"""Twelve rules that the bounds follow, and the five allowances."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.peers import PEERS
from ops.proofs import leaves, normal

import refimpl
from refimpl import check
from refimpl.verdict.expected import Truth
from refimpl.verdict.judge import judge

LOGITS = "binary_cross_entropy_with_logits"
AIMED = {"lr": 0.1, "eps": 0.01, "beta1": 0.8, "beta2": 0.9}


def tensors(*shapes, dtype=torch.float32):
    return [torch.from_numpy(x).to(dtype) for x in normal(*shapes)]


def attention(q, k, v, bias=0.0, scale=None):
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5) + bias
    return (scores.softmax(-1).to(v.dtype).float() @ v.float()).to(v.dtype)


def adam(p, g, m, v, t, lr=1e-3, eps=1e-8, beta1=0.9, beta2=0.999, eps_inside=False):
    """One step in which even the scalars are float32. Returns the new state, and the call's arguments."""
    b1, b2 = torch.tensor(beta1), torch.tensor(beta2)
    new_m, new_v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    corrected = new_v / (1 - b2**t)
    root = (corrected + eps).sqrt() if eps_inside else corrected.sqrt() + eps
    new_p = p - lr / (1 - b1**t) * new_m / root
    return ([new_p], None, [new_m], [new_v]), "fused_adam", [p], [g], [m], [v], [], [t]


def gelu_with_hardware_tanh(x):
    tanh = torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + tanh.half().float())  # eleven significant bits


def assert_needs(allowance, *call, then="pass", **options):
    __tracebackhide__ = True
    verdict = check(*call, **options)
    assert verdict.status == "fail"
    assert f"allow=[{allowance!r}]" in str(verdict) and "does not prove" in str(verdict)
    assert check(*call, allow=[allowance], **options).status == then
    assert ("leaves the verdict inconclusive" in str(verdict)) == (then == "inconclusive")


def test_rule_1_the_last_rounding_is_half_an_ulp_and_may_overflow():
    assert refimpl.expect("leaky_relu", np.float16([1, 1.999, 2])).bound.tolist() == [2**-11, 2**-11, 2**-10]
    x = np.linspace(0.5, 4, 3000).astype(np.float16)
    assert 0.99 < check(refimpl.gelu(x).astype(np.float16), "gelu", x).usage <= 1
    for result, x, status in [(-np.inf, -40000, "pass"), (np.inf, -40000, "fail"), (-np.inf, -30000, "fail")]:
        assert check(np.float16([result, 1]), "leaky_relu", np.float16([x, 1]), 2.0).status == status


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_rule_2_erf_and_tanh_have_an_absolute_error(approximate):
    x = torch.linspace(-8, -3, 4000)
    result = F.gelu(x, approximate=approximate)
    assert np.abs(result.numpy() / refimpl.gelu(x, approximate) - 1).max() > 0.1
    assert check(result, "gelu", x, approximate).ok
    assert check(result + 2e-5, "gelu", x, approximate).status == "fail"


def test_the_worst_result_of_torchs_gelu_on_avx512_is_only_just_inside():
    assert 0.9 < check(np.float32([-0.0043818923]), "gelu", np.float32([-2.9732246])).usage <= 1
    x = torch.linspace(-6, 6, 100_001)
    assert check(F.gelu(x), "gelu", x).ok


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: y * F.softplus(-x) + (1 - y) * F.softplus(x),
        lambda x, y: (1 - y) * x - F.logsigmoid(x),
        lambda x, y: F.softplus(x) - x * y,
        lambda x, y: x.clamp(min=0) - x * y + torch.log1p(torch.exp(-x.abs())),
        lambda x, y: (1 - y) * x + (m := (-x).clamp(min=0)) + torch.log(torch.exp(-m) + torch.exp(-x - m)),
    ],
)
def test_rule_3_every_listed_formula_passes(formula):
    x, y = torch.meshgrid(torch.linspace(-40, 40, 1001), torch.tensor([0, 0.3, 1]), indexing="ij")
    assert check(formula(x, y), LOGITS, x, y, reduction="none").ok


@pytest.mark.parametrize("t", [1, 2, 10])
def test_rule_4_the_rounding_of_beta_is_carried_through_one_minus_beta(t):
    g, zeros = *tensors((500,)), torch.zeros(500)
    result, *call = adam(zeros, g, zeros, zeros, t)
    assert np.abs(result[3][0].numpy() / (0.001 * g.double().numpy() ** 2) - 1).min() > 100 * 2**-24
    assert check(result, *call).ok


ZEROS = np.zeros((2, 2), np.float32)


@pytest.mark.parametrize(
    "call",
    [
        ("fused_adam", [ZEROS + 1], [ZEROS], [ZEROS], [ZEROS], [], [1]),
        ("fused_adagrad", [ZEROS + 1], [ZEROS], [ZEROS], [1]),
        (f"{LOGITS}_backward", np.float32(1), ZEROS - 800, ZEROS),
        ("mish_backward", ZEROS + 1, ZEROS - 800),
        ("sdpa", ZEROS, ZEROS, ZEROS + 1, ZEROS > 0),
        ("sdpa_backward", ZEROS + 1, ZEROS, ZEROS, ZEROS + 1, ZEROS > 0),
    ],
    ids=lambda call: call[0],
)
def test_rule_5_singular_points_have_bounds_that_reject_wrong_results(call):
    assert all(np.isfinite(bound).all() for bound in leaves(refimpl.expect(*call).bound))
    for wrong in (ZEROS + 2, ZEROS + np.nan):
        assert check(([wrong],) if "fused" in call[0] else wrong, *call).status == "fail"


def test_rule_5_a_nan_bound_never_passes():
    assert judge("out", np.float32([1, 2]), Truth(np.array([1.0, 2.0]), np.array([0, np.nan]))).status != "pass"


def test_rule_6_a_sequential_sum_of_constants_passes():
    n, constants = 128, np.linspace(1, 2, 999, dtype=np.float32)
    terms = np.tile(constants, (n, 1))
    total = terms.cumsum(0)[-1]
    assert np.max(np.abs(total / (n * constants.astype(float)) - 1)) > math.sqrt(n) * 2**-24
    upstream = [part[None, :, :, None].swapaxes(1, 2) for part in np.split(terms, 3, 1)]
    assert check((None, total), "transform_bias_rescale_qkv_backward", upstream, terms[None], constants, 333).ok


def test_rule_7_elementwise_operators_and_optimizers_have_no_spread_test():
    x, g, m, v = tensors(*[(4096,)] * 4)
    losses = F.binary_cross_entropy_with_logits(x, g.sigmoid(), reduction="none")
    verdicts = check(F.mish(x), "mish", x), check(losses, LOGITS, x, g.sigmoid(), reduction="none")
    for verdict in (*verdicts, check(*adam(x, g, m, v * v, 3))):
        assert verdict.ok and verdict.spread is None


def test_rule_8_spread_is_tested_only_where_roundings_are_independent():
    g, q, k, v = tensors(*[(4, 64, 32)] * 4, dtype=torch.bfloat16)
    assert 0.3 < check(attention(q, k, v), "sdpa", q, k, v).spread < 1.5
    expected = refimpl.expect("sdpa", q, k, v)
    verdict = check(torch.from_numpy(expected.value + 0.6 * expected.bound).bfloat16(), "sdpa", q, k, v)
    assert verdict.status == "fail" and verdict.usage <= 1 and verdict.spread > 1.5
    for gated in [(q[:, :15], k, v), (q, k[:, :15], v[:, :15]), (q + 3, k, v), (q, k + 3, v), (q, k, v + 3)]:
        verdict = check(attention(*gated), "sdpa", *gated)
        assert verdict.ok and verdict.spread is None
    for upstream, is_tested in [(g, True), (g + 3, False)]:
        dq = torch.from_numpy(refimpl.sdpa_backward(upstream, q, k, v).query).bfloat16()
        assert (check((dq,), "sdpa_backward", upstream, q, k, v).spread is not None) == is_tested


@pytest.mark.parametrize(("fill", "status"), [(-1e9, "inconclusive"), (-1e4, "pass"), (-math.inf, "pass")])
def test_rule_9_rows_masked_wholly_by_minus_1e9_are_inconclusive(fill, status):
    q, k, v = tensors(*[(8, 16)] * 3)
    mask = torch.full((8, 8), fill)
    result = attention(q, k, v, mask).nan_to_num()
    assert check(result, "sdpa", q, k, v, mask).status == status
    assert status == "inconclusive" or check(result + 0.1, "sdpa", q, k, v, mask).status == "fail"


def test_rule_10_aimed_cases_show_subtle_faults():
    p, g, m, v = tensors(*[(64,)] * 4)
    assert check(*adam(p, g, m, 1 + v * v, 3, eps_inside=True)).ok
    assert check(*adam(p / 10, g, m, v * v, 3, **AIMED), **AIMED).ok
    assert check(*adam(p / 10, g, m, v * v, 3, eps_inside=True, **AIMED), **AIMED).usage > 650

    x = torch.linspace(-4, -2, 64).bfloat16()
    assert check(F.gelu(x, approximate="tanh"), "gelu", x).status == "fail"

    x, y = p[:3].bfloat16(), torch.ones(3).bfloat16()
    assert check((F.softplus(-x.float()).sum() / 2).bfloat16(), LOGITS, x, y).status == "fail"

    q, k, v = tensors((2, 8), (1000, 8), (1000, 8), dtype=torch.bfloat16)
    k[-1] = 8 * q[0]
    assert check(attention(q, k[:-1], v[:-1]), "sdpa", q, k, v).status == "fail"


@pytest.mark.parametrize("op", ["binary_cross_entropy", LOGITS])
def test_rule_11_torchs_16_bit_losses_need_an_allowance(op):
    x, y = tensors((4096,), (4096,), dtype=torch.bfloat16)
    x, y = 3 * x if op == LOGITS else x.sigmoid(), y.sigmoid()
    assert_needs("narrow_intermediates", PEERS[op](x, y, reduction="none"), op, x, y, reduction="none")


def test_rule_11_torchs_unfused_16_bit_adam_needs_an_allowance():
    p, g = tensors((4096,), (4096,), dtype=torch.bfloat16)
    parameter, zeros = p.clone(), [torch.zeros_like(p)]
    parameter.grad = g
    torch.optim.Adam([parameter], lr=0.1, foreach=False).step()
    assert_needs("narrow_intermediates", ([parameter],), "fused_adam", [p], [g], zeros, zeros, [], [1], lr=0.1)


def test_rule_12_a_loose_allowance_can_pass_a_wrong_formula():
    x = torch.linspace(2, 4, 999)
    assert_needs("approx_tanh", F.gelu(x), "gelu", x, "tanh")  # the exact form is not the tanh form
    assert check(x * torch.sigmoid(1.702 * x), "gelu", x, "tanh", allow=["approx_tanh"]).status == "fail"


def test_allowance_tf32():
    def cut(x):
        return (x.view(torch.int32) & -(1 << 13)).view(torch.float32)

    q, k, v = tensors(*[(2, 64, 16)] * 3)
    assert_needs("tf32", cut((cut(q) @ cut(k).mT / 4).softmax(-1)) @ cut(v), "sdpa", q, k, v)


def test_allowance_prescale():
    q, k, v = (3 * x for x in tensors(*[(2, 64, 32)] * 3, dtype=torch.bfloat16))
    assert_needs("prescale", attention(q, k * 32**-0.5, v, scale=1.0), "sdpa", q, k, v)


def test_allowance_approx_tanh():
    x = torch.linspace(-5, 5, 999)
    assert_needs("approx_tanh", gelu_with_hardware_tanh(x), "gelu", x, "tanh")


def test_allowance_narrow_intermediates():
    x = torch.linspace(-5, 5, 999).bfloat16()
    assert_needs("narrow_intermediates", 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5))), "gelu", x)


def test_allowance_narrow_accumulator():
    q, k, v = tensors((4, 8), (256, 8), (256, 8), dtype=torch.float16)
    q, v = q / 100, v / 10 + 3
    p, acc = (q.float() @ k.float().T / math.sqrt(8)).softmax(-1), torch.zeros_like(q)
    for j in range(256):
        acc = (acc + p[:, j, None] * v[j].float()).half()
    # 256 roundings in the row's sum, and as many in the product, can move the result by a quarter.
    assert_needs("narrow_accumulator", acc, "sdpa", q, k, v, then="inconclusive")

"""Deep formulas get verdicts that mean something, and honest kernels of them pass."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from defining import composites
from defining.composites import DEFINITIONS, allowances, operands, run
from defining.fixtures import forget_definitions  # noqa: F401
from scipy.special import expit

import accel
import refimpl
from refimpl.bounds.sampled import noise

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# The coarsest resolution at a width of 256, without an allowance. Lower an entry when sampling gets sharper.
RESOLUTIONS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def define(name):
    return refimpl.define(*DEFINITIONS[name])


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "norm_linear")) for x in DEFINITIONS]
)
def test_honest_kernels_pass_and_wrong_ones_fail(name):
    op = define(name)
    for dtype in DTYPES:
        xs = operands(name, dtype, 24, 256)
        for way in ("wide", "fed", "chained", "eager"):
            verdict = refimpl.check(run(name, way, *xs), op, *xs, allow=allowances(way))
            assert verdict.ok and verdict.spread < 1, (dtype, way, verdict)
            assert verdict.resolution < RESOLUTIONS[dtype], (dtype, way, verdict)
        right = run(name, "wide", *xs)
        resolution = refimpl.check(right, op, *xs).resolution
        assert refimpl.check((right.double() * (1 + 2 * resolution)).to(dtype), op, *xs).status == "fail"
        wrong = run(name, "wide", *xs, activation=F.mish)
        assert refimpl.check(wrong, op, *xs).status == "fail"
        assert refimpl.check(wrong, op, *xs, allow=["narrow_intermediates"]).status == "fail"


@pytest.mark.parametrize("name", ["gated_mlp", "relu_mlp"])
@pytest.mark.slow
def test_gradients(name):
    op = define(name)
    for dtype in DTYPES:
        xs, g = [x.requires_grad_() for x in operands(name, dtype, 24, 256)], operands(name, dtype, 24, 256, 1)[0]
        for way in ("wide", "fed", "eager"):
            gradients = torch.autograd.grad(run(name, way, *xs), xs, g)
            verdict = refimpl.check(gradients, f"{op}_backward", g, *xs, allow=allowances(way))
            assert all(each.status == "pass" for each in verdict.outputs), (dtype, way, verdict)
        wrong = torch.autograd.grad(run(name, "wide", *xs, activation=F.mish), xs, g)
        assert all(each.status == "fail" for each in refimpl.check(wrong, f"{op}_backward", g, *xs).outputs)


def test_a_verdict_says_that_it_was_sampled_and_expect_gives_its_bound():
    op, xs = define("block"), operands("block", torch.bfloat16, 24, 256)
    result = run("block", "fed", *xs)
    verdict, expected = refimpl.check(result, op, *xs), refimpl.expect(op, *xs)
    assert verdict.method == "sampled" and "sampled rounding" in str(verdict)
    assert verdict.usage == pytest.approx((abs(result.double().numpy() - expected.value) / expected.bound).max())


def test_one_wrong_element_fails():
    op, xs = define("block"), operands("block", torch.bfloat16, 24, 256)
    result = run("block", "fed", *xs)
    result[3, 7] += 0.25 * result.std()
    assert "out[3, 7]" in str(refimpl.check(result, op, *xs))


def cut_to_tf32(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def test_tf32_needs_its_allowance_and_leaves_a_useful_resolution():
    op, xs = define("block"), operands("block", torch.float32, 24, 256)
    result = composites.torch_block(lambda a, b: cut_to_tf32(a) @ cut_to_tf32(b).mT, *xs)
    assert "allow=['tf32']" in str(refimpl.check(result, op, *xs))
    verdict = refimpl.check(result, op, *xs, allow=["tf32"])
    assert verdict.ok and verdict.resolution < 0.01


def truncating_product(a, b):
    """As tensor cores add: 4 exact products at a time, and the sum is cut towards zero."""
    total = torch.zeros(*a.shape[:-1], b.shape[-2], dtype=torch.float64)
    for left, right in zip(a.double().split(4, -1), b.double().split(4, -1)):
        total = ((total + left @ right.mT).view(torch.int64) & ~((1 << 29) - 1)).view(torch.float64)
    return total.float()


@pytest.mark.parametrize("change", [torch.clone, torch.abs, lambda x: torch.full_like(x, 0.013)])
def test_sums_may_be_truncated(change):
    op, xs = define("relu_mlp"), [change(x) for x in operands("relu_mlp", torch.float32, 8, 1024)]
    verdict = refimpl.check(composites.torch_relu_mlp(truncating_product, *xs), op, *xs)
    assert verdict.ok and verdict.resolution < 2e-3, verdict


def test_subnormals_may_be_flushed_under_the_allowance():
    def flushed(x):
        return torch.where(x.abs() < 2**-14, 0, x).half().float()

    op, xs = define("relu_mlp"), operands("relu_mlp", torch.float16, 24, 256)
    xs[0] /= 512
    result = flushed(composites.torch_relu_mlp(lambda a, b: flushed(a) @ flushed(b).mT, *xs)).half()
    assert refimpl.check(result, op, *xs).status == "fail"
    assert refimpl.check(result, op, *xs, allow=["flush_subnormals"]).ok


def test_a_formula_may_call_other_operators():
    inner = refimpl.define({"operands": {"x": ["M", "N"]}}, lambda x, beta=1.5: x * expit(beta * x), name="swish")

    def layers(x, first, bias, second, beta=1.5):
        return refimpl.gelu(inner(refimpl.addmm(bias, x, first), beta) @ second) @ first

    op = refimpl.define(
        {"operands": {"x": ["M", "D"], "first": ["D", "I"], "bias": ["I"], "second": ["I", "D"]}}, layers
    )
    x, _, first, bias = operands("norm_linear", torch.bfloat16, 24, 256)
    xs = x, first.T, bias, first.flip(0)
    h = torch.addmm(bias.float(), x.float(), first.T.float())
    h = F.gelu((h * torch.sigmoid(1.5 * h)).bfloat16().float() @ xs[3].float()).bfloat16()
    verdict = refimpl.check((h.float() @ first.T.float()).bfloat16(), op, *xs)
    assert (verdict.status, verdict.method) == ("pass", "sampled") and verdict.resolution < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "enable_gqa": True},
        {"attn_mask": np.arange(24)[:, None] > np.arange(24), "softcap": 5.0, "enable_gqa": True},  # an empty row
        {"attn_mask": np.linspace(-2, 2, 24), "dropout_p": 0.25, "dropout_mask": np.eye(24) == 0, "enable_gqa": True},
    ],
)
def test_a_formula_may_call_attention_and_its_backward(options):
    def heads(x, w):
        y = (x @ w).reshape(len(x), 4, -1).swapaxes(0, 1)
        return y[:2], y[2:3], y[3:]

    def layer(x, w):
        return refimpl.sdpa(*heads(x, w), **options).swapaxes(0, 1).reshape(len(x), -1) @ w[:128]

    def layer_backward(dy, x, w):
        g = (dy @ w[:128].T).reshape(len(x), 2, -1).swapaxes(0, 1)
        parts = refimpl.sdpa_backward(g, *heads(x, w), **options)[:3]
        return np.concatenate(parts).swapaxes(0, 1).reshape(len(x), -1) @ w.T

    spec = {
        "operands": {"x": ["L", "D"], "w": {"shape": ["D", "D"], "gradient": False}},
        "axes": {"L": [24], "D": [256]},
    }
    op = refimpl.define(spec, layer, layer_backward)
    x, w, _, _ = operands("relu_mlp", torch.bfloat16, 24, 256)
    for name, formula, xs in ((op, op, (x, w[:256])), (f"{op}_backward", op.backward, (x.flip(0), x, w[:256]))):
        verdict = refimpl.check(torch.from_numpy(formula(*xs)).bfloat16(), name, *xs)
        assert (verdict.status, verdict.method) == ("pass", "sampled") and verdict.resolution < 0.03


def test_a_formula_may_call_a_softmax_and_its_backward():
    def mixture(x, first, second):
        z = x @ first.T
        return (refimpl.softmax(z) + refimpl.softmax_backward(z, z) + refimpl.log_softmax(z) / 512) @ second

    op = refimpl.define({"operands": {"x": ["M", "D"], "first": ["I", "D"], "second": ["I", "I"]}}, mixture)
    xs = operands("relu_mlp", torch.float16, 24, 256)[:3]
    verdict = refimpl.check(torch.from_numpy(op(*xs)).half(), op, *xs)
    assert (verdict.status, verdict.method) == ("pass", "sampled") and verdict.resolution < 0.004


def test_shallow_formulas_and_float64_keep_their_derived_bounds():
    op, xs = define("block"), operands("block", torch.float64, 8, 16)
    assert refimpl.check(op(*xs), op, *xs).method == "derived"
    product = refimpl.define({"operands": {"a": ["M", "K"], "b": ["K", "N"]}}, np.matmul)
    a = operands("gated_mlp", torch.float32, 8, 8192)[0]
    assert refimpl.check(a @ a.flip(1).T, product, a, a.flip(1).T).method == "derived"


def test_what_is_too_large_to_sample_keeps_its_derived_bound(monkeypatch):
    monkeypatch.setattr(noise, "_MOST_ELEMENTS", 1000)
    op, xs = define("block"), operands("block", torch.bfloat16, 24, 256)
    verdict = refimpl.check(run("block", "wide", *xs), op, *xs)
    assert (verdict.status, verdict.method) == ("inconclusive", "derived")


def test_a_nan_spoils_only_its_own_row():
    op, xs = define("relu_mlp"), operands("relu_mlp", torch.bfloat16, 24, 256)
    xs[0][0, 0] = torch.nan
    result = run("relu_mlp", "fed", *xs)
    verdict = refimpl.check(result, op, *xs)
    assert (verdict.status, verdict.method) == ("pass", "sampled")
    assert refimpl.check(result.nan_to_num(), op, *xs).status == "fail"


def validate(name, way, dtype, axes, **changes):
    def kernel(x, qkv, out, up, down):
        return run(name, way, x, qkv, out, up, down, **changes)

    limits = {"dtypes": [dtype], "axes": axes, "layouts": ["contiguous"], "suites": ["core"], "allow": allowances(way)}
    return accel.validate(kernel, name, seed=0, quick=True, fail_fast=True, isolate=False, device="cpu", **limits)


@pytest.mark.parametrize(("way", "dtype"), [("chained", "float32"), ("fed", "float16"), ("eager", "bfloat16")])
def test_a_run_on_a_transformer_block(way, dtype, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attempt = functools.partial(validate, define("block"), way, dtype, {"L": [5, 16], "E": [64], "I": [96]})
    report = attempt()
    assert report.ok and report.method == "sampled" and report.resolution < 0.03, report
    assert attempt(activation=F.gelu).findings


@pytest.mark.slow
def test_a_wide_mlp_with_the_wrong_activation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    op = refimpl.define(*DEFINITIONS["gated_mlp"][:2])
    limits = {"dtypes": ["bfloat16"], "axes": {"M": [2], "D": [2048], "I": [1408]}, "layouts": ["contiguous"]}

    def report(activation):
        def kernel(x, gate, up, down):
            return run(op, "wide", x, gate, up, down, activation=activation)

        return accel.validate(kernel, op, seed=0, examples=0, isolate=False, suites=["core"], **limits)

    assert report(F.gelu).findings and report(F.silu).ok

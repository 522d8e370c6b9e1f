"""References with fp8 operands and results."""

import pytest
import torch
from reference.layers import BRIEF

import accel
from accel.reference import batches
from accel.scoring.library.quantizers import scaled_mm_as_on_hopper

E4M3 = torch.float8_e4m3fn


def row_scales(x):
    return (x.abs().amax(-1, keepdim=True).float() / 448).clamp(min=1e-12)


def quantise(x):
    return (x / row_scales(x)).clamp(-448, 448).to(E4M3), row_scales(x)


def by_the_reciprocal(x):
    return (x * row_scales(x).reciprocal()).clamp(-448, 448).to(E4M3), row_scales(x)


def truncating(x):
    bits = (x / row_scales(x)).clamp(-448, 448).view(torch.int32)
    return (bits & -(1 << 20)).view(torch.float32).to(E4M3), row_scales(x)


def unscaled(x):
    return x.clamp(-448, 448).to(E4M3), row_scales(x)


def product(a, b, scale):
    return (a.float() @ b.float() * scale).bfloat16()


@pytest.mark.parametrize(("kernel", "ok"), [(by_the_reciprocal, True), (truncating, False)])
def test_a_quantiser_must_round_to_the_nearest_code(kernel, ok):
    x = torch.randn(8, 32)
    assert accel.check(kernel(x), quantise, x).ok == ok
    assert accel.validate(kernel, reference=quantise, inputs=x, grad=False, fail_fast=True, **BRIEF).ok == ok


@pytest.mark.parametrize(("kernel", "ok"), [(by_the_reciprocal, True), (unscaled, False)])
def test_a_large_quantiser_is_folded(kernel, ok, monkeypatch):
    monkeypatch.setattr(batches, "WHOLE", 5000)
    monkeypatch.setattr(batches, "_ROWS_AT_ONCE", 512)
    run = BRIEF | {"inputs": torch.randn(64, 96), "sizes": "given", "budget": 10, "grad": False}
    report = accel.validate(kernel, reference=quantise, fail_fast=True, **run)
    assert report.ok == ok and "distinct rows" in str(report), report


def test_fp8_operands_keep_their_dtype():
    def without_a_term(a, b, scale):
        return product(a[:, 1:], b[1:], scale)

    run = BRIEF | {
        "reference": product,
        "inputs": (torch.randn(8, 16).to(E4M3), torch.randn(16, 4).to(E4M3), torch.rand(4)),
    }
    assert accel.validate(product, **run).ok
    (finding,) = accel.validate(without_a_term, fail_fast=True, **run).findings
    assert "float8_e4m3fn" in finding.case.describe()


def asymmetric(x, rounding=torch.round):
    return (rounding(x * 20) + 128).clamp(0, 255).to(torch.uint8)


@pytest.mark.parametrize(("rounding", "ok"), [(lambda x: (x + 0.5).floor(), True), (torch.floor, False)])
def test_codes_are_judged_after_a_zero_point_is_added(rounding, ok):
    x = torch.randn(8, 32)
    verdict = accel.check(asymmetric(x, rounding), asymmetric, x)
    assert verdict.status == ("pass" if ok else "fail") and verdict.outputs[0].judged > 250


def test_a_reference_may_take_nothing_but_codes():
    def decode(codes, zero_point=8):
        return (codes.float() - zero_point) / 4

    run = BRIEF | {"reference": decode, "inputs": torch.randint(16, (8, 32), dtype=torch.uint8)}
    assert accel.validate(lambda codes: codes / 4 - 2, **run).ok
    assert accel.validate(lambda codes: decode(codes, 7), fail_fast=True, **run).findings


def test_a_short_accumulator_needs_its_allowance():
    def unscaled_product(a, b):
        return a.float() @ b.float()

    a, b = torch.randn(8, 512).to(E4M3), torch.randn(512, 16).to(E4M3)
    one = torch.ones(())
    short = scaled_mm_as_on_hopper(a, b, one, one, out_dtype=torch.float32)
    assert not accel.check(short, unscaled_product, a, b).ok
    assert accel.check(short, unscaled_product, a, b, allow=["fp8_accumulator"]).ok
    assert not accel.check(short * 1.05, unscaled_product, a, b, allow=["fp8_accumulator"]).ok

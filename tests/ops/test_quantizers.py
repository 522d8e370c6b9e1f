"""Codes against the casts of torch and ml_dtypes, scales against exact fractions, and products against torch's."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from ops.proofs import assert_close, normal, precisely

import accel
import refimpl
from refimpl.ops.quantizers.formats import QUANTIZATIONS

E4M3 = torch.float8_e4m3fn
FORMATS = pytest.mark.parametrize("format", QUANTIZATIONS)


@pytest.mark.parametrize(
    ("format", "dtype"), [("fp8_e4m3", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2"), ("mxfp4", "float4_e2m1fn")]
)
def test_every_bfloat16_number_in_range_is_rounded_as_ml_dtypes_rounds_it(format, dtype):
    grid, x = QUANTIZATIONS[format].grid, np.arange(1 << 16, dtype=np.uint16).view("bfloat16")
    x = x[np.abs(x) <= grid.largest].astype(np.float32)
    cast, points = x.astype(getattr(ml_dtypes, dtype)), grid.nearest(x.astype(np.float64))
    np.testing.assert_array_equal(grid.encode(points), cast.view(np.uint8) if format == "mxfp4" else cast.astype(float))


@pytest.mark.parametrize("amax", [4.0, 4.5, 6.0, 6.5, 7.0, 7.5, 0.046875, 3e30])
def test_the_four_rules_for_a_blocks_exponent(amax):
    floor = math.floor(math.log2(amax))
    exponents = {
        "floor": floor - 2,
        "ceil": math.ceil(math.log2(amax)) - 2,
        "rceil": next(e for e in range(-127, 128) if Fraction(amax) <= 6 * Fraction(2) ** e),
        "even": floor - 2 + (amax >= 1.75 * 2.0**floor),
    }
    for rule, exponent in exponents.items():
        assert refimpl.quantize([-amax, 0.0], "mxfp4", scale_rounding=rule)[1] == [2.0**exponent], rule


@FORMATS
def test_a_round_trip_is_within_a_step_of_the_codes_and_torchs_is_the_same(format):
    (x,) = normal((3, 70), dtype=np.float32)
    codes, scales, *of_tensor = refimpl.quantize(x, format)
    back, grid = refimpl.dequantize(codes, scales, format, *of_tensor), QUANTIZATIONS[format].grid
    assert 0 < np.abs(back - x).max() < np.abs(x).max() * 2.0**-grid.fraction_bits
    codes, scales, *of_tensor = result = accel.quantize(torch.from_numpy(x), format)
    assert refimpl.check(result, "quantize", x, format).ok
    assert_close(back, accel.dequantize(codes, scales, format, *of_tensor), 1e-6)


@pytest.mark.parametrize(
    ("block", "shape"), [(None, ()), (-1, (5, 1)), (4, (5, 3)), ((2, 4), (3, 3)), ([-1, 1], (1, 9))]
)
def test_blocks_may_be_short_at_the_end(block, shape):
    x = np.arange(45.0).reshape(5, 9) * 127
    scales = refimpl.quantize(x, "int8", block=block)[1]
    assert (scales.shape, scales.max()) == (shape, 44)


def test_a_tie_is_open_only_where_dividing_by_the_scale_rounds():
    def passes(code, scale):
        x, codes = np.float32([127, 2.5]) * np.float32(scale), np.int8([127, code])
        return refimpl.check((codes, np.float32(scale)), "quantize", x, "int8").ok

    assert [passes(code, 0.5) for code in (1, 2, 3)] == [False, True, False]
    assert [passes(code, 0.75) for code in (1, 2, 3, 4)] == [False, True, True, False]


def test_a_block_of_zeros_may_have_any_small_scale_but_not_nan():
    x, codes = torch.zeros(32), torch.zeros(32).to(E4M3)
    scales = [torch.tensor([byte], dtype=torch.uint8).view(torch.float8_e8m0fnu) for byte in (0, 127, 255)]
    assert [refimpl.check((codes, each), "quantize", x, "mxfp8").ok for each in scales] == [True, True, False]


@pytest.mark.parametrize("shapes", [((), ()), ((16, 1), (1, 32))])
def test_a_scaled_product_is_torchs(shapes):
    torch.manual_seed(0)
    operands = torch.randn(16, 48).to(E4M3), torch.randn(32, 48).to(E4M3).T, *map(torch.rand, shapes)
    options = {"bias": torch.randn(32).bfloat16(), "out_dtype": torch.bfloat16}
    result = torch._scaled_mm(*operands, **options)
    assert refimpl.check(result, "scaled_mm", *operands, **options).ok
    assert not refimpl.check(result * 1.01, "scaled_mm", *operands, **options).ok


def test_a_product_by_blocks_matches_mpmath():
    def by_terms(a, b, left, right):
        return sum(np.outer(a[:, k] * left[:, k // 32], b[k] * right[k // 32]) for k in range(40))

    operands = normal((2, 40), (40, 3), (2, 2), (2, 3))
    assert_close(refimpl.scaled_mm(*operands), precisely(by_terms, *operands))


@pytest.mark.parametrize(
    ("op", "args", "options", "message"),
    [
        ("quantize", ([1.0], "fp4"), {}, "format='fp4'; it must be 'fp8_e4m3'"),
        ("quantize", ([1.0], "mxfp4"), {"block": 16}, "The MX formats have 32"),
        ("quantize", ([1.0], "int8"), {"block": 0}, "sizes other than 0"),
        ("quantize", ([1.0], "int8"), {"block": (2, 2)}, "no more than there are dimensions"),
        ("quantize", ([1.0], "nvfp4"), {"scale_rounding": "ceil"}, "nvfp4 has no scale_rounding"),
        ("dequantize", (np.uint8([0x21]), [1.0], "mxfp4"), {}, "Unpack them"),
        ("dequantize", (np.uint8([1]), [1.0, 2.0], "mxfp4"), {}, r"scales has shape \(2,\)"),
        ("dequantize", (np.int8([1]), [1.0], "mxfp4"), {}, "must have their format's dtype"),
        ("scaled_mm", (np.ones((4, 2)), np.ones((2, 2)), np.ones(4), 1.0), {}, r"scale_a has shape \(4,\)"),
        ("scaled_mm", (np.ones((1, 1)), np.ones((1, 1)), 1.0, 1.0), {"out_dtype": torch.int8}, "out_dtype='int8'"),
    ],
)
def test_a_bad_call_is_named(op, args, options, message):
    with pytest.raises(refimpl.InvalidInput, match=message):
        getattr(refimpl, op)(*args, **options)

"""GELU, Mish and LeakyReLU against mpmath, finite differences, torch and their own laws."""

import mpmath
import numpy as np
import pytest
from ops.proofs import (
    DIGITS,
    assert_close,
    assert_matches_differences,
    assert_relative,
    normal,
)

import refimpl

MAGNITUDES = np.array([1e-200, 1e-9, 0.01, 0.5, 1, 2, 3, 5, 8, 10, 15, 20, 30, 37, 89, 400, 650, 800])
POINTS = np.concatenate([-MAGNITUDES, MAGNITUDES])


def gelu_by_tanh(x):
    with mpmath.extradps(320):  # 1 + tanh cancels, down to float64's smallest numbers
        return x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + mpmath.mpf("0.044715") * x**3))) / 2


FORMS = {
    "gelu": ("gelu", {}, lambda x: x * mpmath.ncdf(x)),
    "gelu_tanh": ("gelu", {"approximate": "tanh"}, gelu_by_tanh),
    "mish": ("mish", {}, lambda x: x * mpmath.tanh(mpmath.log1p(mpmath.exp(x)))),
    "leaky_relu": ("leaky_relu", {}, lambda x: x if x > 0 else x / 100),
    "steep_relu": ("leaky_relu", {"negative_slope": 3.0}, lambda x: x if x > 0 else 3 * x),
}
each_form = pytest.mark.parametrize(("op", "options", "formula"), FORMS.values(), ids=FORMS)


@each_form
def test_values_keep_their_relative_accuracy_in_the_tails(op, options, formula):
    with mpmath.workdps(DIGITS):
        expected = np.array([formula(mpmath.mpf(x)) for x in POINTS])
    assert_relative(getattr(refimpl, op)(POINTS, **options), expected, 1e-12)


@each_form
def test_slopes_keep_their_relative_accuracy_in_the_tails(op, options, formula):
    with mpmath.workdps(DIGITS):
        expected = np.array([-3 * mpmath.diff(formula, x, h=abs(x) * mpmath.mpf("1e-25")) for x in POINTS])
    assert_relative(getattr(refimpl, f"{op}_backward")(np.full_like(POINTS, -3), POINTS, **options), expected, 1e-12)


@each_form
def test_gradients_match_finite_differences(op, options, formula):
    assert_matches_differences(op, input=3 * normal((5, 7))[0], **options)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_odd_part_of_gelu_is_half_its_input(approximate):
    assert_relative(refimpl.gelu(POINTS, approximate) - refimpl.gelu(-POINTS, approximate), POINTS)
    slopes = (refimpl.gelu_backward(np.ones_like(x), x, approximate) for x in (POINTS, -POINTS))
    assert_close(sum(slopes), np.ones_like(POINTS))


def test_leaky_relu_is_undone_by_the_reciprocal_slope():
    assert_relative(refimpl.leaky_relu(refimpl.leaky_relu(POINTS, 0.25), 4.0), POINTS, 0)


def test_leaky_relu_takes_the_negative_slope_at_zero_and_nan():
    assert refimpl.leaky_relu_backward(np.ones(4), [0.0, -0.0, np.nan, 5e-324], 0.25).tolist() == [0.25, 0.25, 0.25, 1]
    assert np.isnan(refimpl.leaky_relu(-np.inf, 0.0))


@pytest.mark.parametrize("form", ["gelu", "gelu_tanh", "mish"])
def test_limits_of_the_smooth_activations(form):
    op, options, _ = FORMS[form]
    x = np.array([-np.inf, np.inf, np.nan, -1e300, 1e300, -1e20, 1e20])
    values, slopes = [np.nan, np.inf, np.nan, 0, 1e300, 0, 1e20], [np.nan, np.nan, np.nan, 0, 1, 0, 1]
    np.testing.assert_array_equal(getattr(refimpl, op)(x, **options), values)
    np.testing.assert_array_equal(getattr(refimpl, f"{op}_backward")(np.ones(7), x, **options), slopes)


@each_form
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays_keep_their_shape(op, options, formula, shape):
    x = np.full(shape, -1.5)
    assert_close(getattr(refimpl, op)(x, **options), np.full(shape, float(formula(-1.5))))
    slope = np.full(shape, float(mpmath.diff(formula, -1.5)))
    assert_close(getattr(refimpl, f"{op}_backward")(np.ones(shape), x, **options), slope)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_strided_input_is_widened_exactly(dtype):
    x = normal((6, 8), dtype=dtype)[0].T[::-2, 1::2]
    assert_relative(refimpl.mish(x), refimpl.mish(x.astype(np.float64).tolist()), 0)


def test_an_unknown_approximation_is_refused():
    with pytest.raises(refimpl.InvalidInput, match="approximate"):
        refimpl.gelu([1.0], approximate="sigmoid")

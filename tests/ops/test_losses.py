"""Both forms of binary cross entropy against mpmath, finite differences, torch and their own laws."""

import itertools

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
from scipy.special import expit

import refimpl
from refimpl import binary_cross_entropy as bce
from refimpl import binary_cross_entropy_backward as bce_backward
from refimpl import binary_cross_entropy_with_logits as logits
from refimpl import binary_cross_entropy_with_logits_backward as logits_backward

OPS = ["binary_cross_entropy", "binary_cross_entropy_with_logits"]
X, G = normal((4, 6), (4, 6))
Y, WEIGHT, POSITIVE = (expit(x) for x in normal((4, 6), (4, 1), (6,), seed=1))


def assert_matches_mpmath(op, formula, inputs, **options):
    pairs = list(itertools.product(inputs, [0.0, 0.25, 1.0]))
    x, y = np.transpose(pairs)
    with mpmath.workdps(DIGITS):
        values = np.array([formula(*map(mpmath.mpf, pair)) for pair in pairs])
        slopes = [np.array([mpmath.diff(formula, pair, order) for pair in pairs]) for order in ((1, 0), (0, 1))]
    assert_relative(getattr(refimpl, op)(x, y, reduction="none", **options), values)
    assert_relative(getattr(refimpl, f"{op}_backward")(np.ones_like(x), x, y, reduction="none", **options), slopes)


def test_probabilities_match_mpmath_close_to_both_ends():
    inputs = [1e-11, 1e-5, 0.25 + 1e-12, 0.5 + 1e-10, 0.9, 1 - 1e-5, 1 - 1e-11]
    assert_matches_mpmath(OPS[0], lambda x, y: -y * mpmath.log(x) - (1 - y) * mpmath.log(1 - x), inputs)


@pytest.mark.parametrize("p", [None, 2.5])
def test_logits_match_mpmath_in_both_tails_and_near_zero(p):
    def formula(x, y):
        return (p or 1) * y * mpmath.log1p(mpmath.exp(-x)) + (1 - y) * mpmath.log1p(mpmath.exp(x))

    inputs = [sign * size for sign in (-1, 1) for size in (1e-12, 1e-4, 0.99, 3, 17, 40, 100, 600, 800)]
    assert_matches_mpmath(OPS[1], formula, inputs, pos_weight=p and np.array([p]))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_gradients_match_finite_differences(reduction):
    shared = {"target": Y, "weight": WEIGHT, "reduction": reduction}
    assert_matches_differences(OPS[0], input=expit(X), **shared)
    assert_matches_differences(OPS[1], input=3 * X, pos_weight=POSITIVE, **shared)


def test_the_logits_form_is_the_loss_of_the_sigmoid():
    p = expit(X)
    assert_close(logits(X, Y, WEIGHT, reduction="none"), bce(p, Y, WEIGHT, reduction="none"))
    dp, dy = bce_backward(G, p, Y, WEIGHT, reduction="none")
    assert_close(logits_backward(G, X, Y, WEIGHT, reduction="none"), (dp * p * (1 - p), dy))


def test_swapping_the_classes_changes_nothing():
    assert_close(logits(-X, 1 - Y, reduction="none"), logits(X, Y, reduction="none"))
    assert_close(bce(expit(-X), 1 - Y, reduction="none"), bce(expit(X), Y, reduction="none"))


def test_pos_weight_weighs_the_positive_labels_along_the_last_axis():
    labels = Y.round()
    expected = logits(X, labels, np.where(labels, POSITIVE, 1), reduction="none")
    assert_close(logits(X, labels, pos_weight=POSITIVE, reduction="none"), expected)


@pytest.mark.parametrize("loss", [bce, logits])
def test_the_mean_divides_by_the_count_and_not_by_the_weights(loss):
    total = (WEIGHT * loss(expit(X), Y, reduction="none")).sum()
    assert_close((loss(expit(X), Y, WEIGHT, reduction="sum"), loss(expit(X), Y, WEIGHT)), (total, total / 24))


def test_logarithms_are_floored_at_minus_100():
    losses = bce([0.0, 1.0, 0.0, 1.0, 1e-60, 0.0, 1e-20], [1.0, 0.0, 0.0, 1.0, 1.0, 0.25, 0.0], reduction="none")
    assert_relative(losses, np.array([100, 100, 0, 0, 100, 25, 1e-20]))


def test_the_gradient_is_floored_by_a_float32_constant_and_the_targets_is_not():
    dx, dy = bce_backward(1.0, [0.0, 1.0, 1e-60], [1.0, 0.0, 1.0], reduction="sum")
    assert_relative(dx, np.array([-1, 1, -1]) / float(np.float32(1e-12)))
    assert_relative(dy, np.array([np.inf, -np.inf, 60 * np.log(10)]))


def test_logits_have_no_clamp_and_no_range_check():
    x, y = [-500.0, 500.0, np.inf, np.inf], [1.0, -1.0, 0.0, 1.0]
    assert_close(logits(x, y, reduction="none"), np.array([500, 1000, np.inf, np.nan]))


@pytest.mark.parametrize(("loss", "even"), [(bce, 0.5), (logits, 0.0)])
def test_empty_and_scalar_input(loss, even):
    empty = np.zeros((0, 3))
    results = [loss(empty, empty, reduction=reduction) for reduction in ("mean", "sum", "none")]
    assert_close(results, [np.nan, 0.0, empty])
    assert_close(loss(even, 1.0, reduction="none"), np.log(2))


@pytest.mark.parametrize(
    ("x", "y"), [([1.5], [1.0]), ([0.5], [-0.1]), ([np.nan], [1.0]), ([0.5], [np.nan]), ([0.5, 0.5], [1.0])]
)
def test_invalid_probabilities_and_unequal_shapes_are_refused(x, y):
    with pytest.raises(refimpl.InvalidInput):
        bce(x, y)

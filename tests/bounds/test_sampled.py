"""The noisy array takes every call that the error-carrying one does, and its noise behaves as rounding does."""

from dataclasses import replace

import numpy as np
import pytest
from defining.test_rules import FORMULAS
from ml_dtypes import bfloat16

from refimpl.bounds.model import Model
from refimpl.bounds.sampled.array import lift, operand
from refimpl.bounds.sampled.estimate import estimate
from refimpl.bounds.spread import SPREAD_LIMIT
from refimpl.defining.numpy_shims import with_stand_ins

RNG = np.random.default_rng(0)


def sampled(formula, dtype, *values, allow=()):
    """The result without noise, and its errors."""
    model, results = replace(Model.of(dtype, dtype, frozenset(allow)), is_formula=True), []

    def run(tape):
        result = with_stand_ins(formula, model)(*(operand(tape, x).copy() for x in values))
        results.append(lift(tape, result).value.astype(np.float64))
        return {"out": results[-1]}

    with np.errstate(all="ignore"):
        found = estimate(model, run, ["out"])["out"]
    return results[0], found


def stored(x, dtype=bfloat16):
    return np.asarray(x).astype(dtype).astype(np.float64)


@pytest.mark.parametrize("name", FORMULAS)
def test_every_rule_can_be_sampled(name):
    formula, exact = FORMULAS[name], stored(np.random.default_rng(0).uniform(0.25, 2, (2, 6, 6)), np.float32)
    before = exact.copy()
    value, errors = sampled(formula, "float32", *exact)
    np.testing.assert_allclose(value, formula(*exact.copy()), 1e-12, 1e-12)
    assert np.array_equal(exact, before)
    assert (abs(formula(*exact.astype(np.float32)) - value) <= errors.bound + 2**-24 * abs(value)).all()
    assert np.median(errors.bound) <= 2e-4 * (1 + abs(value).max())
    narrow = sampled(formula, "bfloat16", *stored(exact), allow=["narrow_intermediates"])[1]
    assert np.isfinite(np.median(narrow.bound))


def test_independent_roundings_get_the_deviation_that_they_have():
    x, w = stored(RNG.standard_normal((64, 512))), stored(RNG.standard_normal((512, 64)))
    value, errors = sampled(lambda x, w: np.tanh(x) @ w, "bfloat16", x, w)
    spread = np.sqrt(np.mean((stored(np.tanh(x)) @ w - value) ** 2 / errors.variance))
    assert 0.45 < spread < 0.9


@pytest.mark.parametrize("scatter", [0.0, 1e-4])
@pytest.mark.parametrize("centre", [0.3, 0.7, 1.1, 1.9])
def test_equal_and_nearly_equal_numbers_are_rounded_alike(centre, scatter):
    x, w = stored(centre + scatter * RNG.standard_normal((4, 4096)), np.float32), np.ones((4096, 4))
    value, errors = sampled(lambda x, w: np.tanh(x) @ w, "bfloat16", x, w)
    assert (abs(stored(np.tanh(x)) @ w - value) <= errors.bound / 4).all()


def test_nearly_equal_numbers_may_be_rounded_apart():
    """They lie about a tie, and their weights cancel, so that a common error would not show."""
    rng = np.random.default_rng(0)
    x, w = np.arctanh(0.75 + 2**-9) + 1e-5 * rng.standard_normal((64, 128)), stored(rng.standard_normal((64, 16)))
    x, w = stored(x, np.float32), np.concatenate([w, -w])
    value, errors = sampled(lambda x, w: np.tanh(x) @ w, "bfloat16", x, w)
    assert (abs(stored(np.tanh(x)) @ w - value) <= errors.bound).all()


def test_a_term_that_every_addition_loses_is_a_bias():
    x, w = stored(RNG.uniform(1, 2, (4, 4096)) * np.resize([1, -1], 4096)), np.ones((4096, 4))
    value, errors = sampled(lambda x, w: (x + 2**-9) @ w, "bfloat16", x, w, allow=["narrow_intermediates"])
    assert (abs(stored(x + 2**-9) @ w - value) <= errors.bound / 4).all()


def test_a_rounding_that_moves_every_element_does_not_fail_the_spread():
    x, w = stored(RNG.standard_normal((1, 64))), stored(RNG.standard_normal((1, 1000)))
    for scale in stored(np.linspace(1, 2, 40)):
        value, errors = sampled(lambda x, w: (x * x).mean(-1, keepdims=True) @ w, "bfloat16", stored(x * scale), w)
        result = stored((stored(x * scale) ** 2).mean(-1, keepdims=True)) @ w
        assert np.sqrt(np.mean((result - value) ** 2 / errors.variance)) < SPREAD_LIMIT


def test_a_branch_that_rounding_may_turn_is_allowed_both_ways():
    x, w = stored(RNG.standard_normal((256, 256))), stored(RNG.standard_normal((256, 1024)))
    value, errors = sampled(lambda x, w: 1.0 * (np.tanh(x) @ w > 0), "bfloat16", x, w)
    turned = (stored(np.tanh(x)) @ w > 0) != value
    assert turned.sum() > 50 and (errors.bound[turned] >= 1).all()
    assert (errors.bound > 0.5).mean() < 0.05


def test_a_narrow_peak_that_loud_noise_would_pass_over_is_found():
    x, w = stored(RNG.standard_normal((256, 256))), stored(400 * RNG.standard_normal((256, 1024)))
    value, errors = sampled(lambda x, w: 1 - np.tanh(np.tanh(x) @ w) ** 2, "bfloat16", x, w)
    error = abs(1 - np.tanh(stored(np.tanh(x)) @ w) ** 2 - value)
    assert (error > 0.1).sum() > 50 and (error <= errors.bound).all()


def test_what_may_overflow_has_no_sampled_bound():
    x, w = np.array([[250.0, 1.0], [1.0, 1.0]]), np.eye(2)
    bound = sampled(lambda x, w: (x * x * 1.04) @ w, "float16", x, w)[1].bound
    assert np.isinf(bound[0]).all() and np.isfinite(bound[1]).all()


def test_terms_that_overflow_and_cancel_have_no_sampled_bound():
    x, w = np.array([[2.0**126, -(2.0**126)], [1.0, 1.0]]), np.full((2, 2), 16.0)
    bound = sampled(lambda x, w: x @ w, "bfloat16", x, w)[1].bound
    assert np.isinf(bound[0]).all() and np.isfinite(bound[1]).all()


def test_a_call_always_gets_the_same_errors():
    x = stored(RNG.standard_normal((8, 8)))
    first, second = (sampled(lambda x: x @ x @ x, "bfloat16", x)[1] for _ in range(2))
    assert np.array_equal(first, second)

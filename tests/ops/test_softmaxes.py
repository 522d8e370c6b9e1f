"""Softmax and its logarithm against mpmath, finite differences, torch and their own laws."""

import mpmath
import numpy as np
import pytest
import torch
from ops.proofs import (
    assert_close,
    assert_matches_differences,
    assert_relative,
    normal,
    precise_gradients,
    precisely,
)

import refimpl
from refimpl import check, log_softmax, log_softmax_backward, softmax, softmax_backward

OPS = ["softmax", "log_softmax"]
X, G = normal((3, 4, 5), (3, 4, 5))


def precise_softmax(x):
    weights = np.frompyfunc(mpmath.exp, 1, 1)(x)
    return weights / weights.sum()


PRECISE = {"softmax": precise_softmax, "log_softmax": lambda x: np.frompyfunc(mpmath.log, 1, 1)(precise_softmax(x))}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shift", [0, -2000, 2000])
def test_values_and_gradients_match_mpmath_far_from_zero(op, shift):
    for row in ([0.0, -50, -600, -60], [0.25, -1.5, 3, 3]):
        x, g = np.add(row, shift), G[0, :, 0]
        for module in (refimpl, refimpl.jit):
            assert_relative(getattr(module, op)(x), precisely(PRECISE[op], x))
            assert_close(getattr(module, f"{op}_backward")(g, x), precise_gradients(PRECISE[op], g, x), 1e-14)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gradients_match_finite_differences(op, dim):
    assert_matches_differences(op, input=X, dim=dim)


def test_a_hidden_entry_is_as_if_it_were_absent():
    x = np.where(np.arange(5) == 0, -np.inf, X)
    assert_close(softmax(x), np.insert(softmax(X[..., 1:]), 0, 0, -1))
    assert_close(log_softmax(x), np.insert(log_softmax(X[..., 1:]), 0, -np.inf, -1))
    assert_close(softmax_backward(G, x), np.insert(softmax_backward(G[..., 1:], X[..., 1:]), 0, 0, -1))
    assert_close(log_softmax_backward(G, x)[..., 0], G[..., 0])


@pytest.mark.parametrize("op", OPS)
def test_a_row_without_an_answer_is_nan_and_spares_the_others(op):
    x = np.array([[-np.inf, -np.inf], [np.inf, 0], [0, np.nan], [1, 2]])
    for module in (refimpl, refimpl.jit):
        assert np.isnan(getattr(module, op)(x)).tolist() == [[True] * 2] * 3 + [[False] * 2]


def test_a_scalar_is_a_row_of_one_and_dim_must_exist():
    assert_close((softmax(3.0), log_softmax(3.0, 0), softmax(np.zeros((2, 0)))), (1.0, 0.0, np.zeros((2, 0))))
    with pytest.raises(refimpl.InvalidInput, match="dim must be one of"):
        softmax(X, 3)


@pytest.mark.parametrize("dim", [0, 1])
def test_long_rows_are_added_up_pairwise_along_any_axis(dim):
    x = np.full((400_000, 2), np.log(0.1))
    x[0] = 0
    exact = 1 / (1 + 399_999 * np.exp(x[1, 0]))
    for module in (refimpl, refimpl.jit):
        assert_relative(module.softmax(x.swapaxes(0, dim), dim)[0, 0], exact, 4e-15)


@pytest.mark.parametrize("op", OPS)
def test_a_gradient_through_the_maximum_may_reach_the_largest_entry_and_no_other(op):
    x, g = (torch.from_numpy(each) for each in normal(50_000, 50_000, dtype=np.float32))
    x, g = (x / 100).requires_grad_(), 1 + g / 10
    weights = (x - x.max()).exp()
    y = weights / weights.sum()
    (dx,) = torch.autograd.grad(y if op == "softmax" else y.log(), x, g)
    assert check(dx, f"{op}_backward", g, x).ok
    bound = refimpl.expect(f"{op}_backward", g, x).bound
    assert np.flatnonzero(bound > 10 * np.median(bound)).tolist() == [x.argmax()]


def test_a_sum_that_overflows_the_storage_type_fails_unless_that_is_declared():
    x = torch.zeros(70_000, dtype=torch.float16)
    y = x - x.exp().sum().log()
    assert check(y, "log_softmax", x).status == "fail"
    assert check(y, "log_softmax", x, allow=["narrow_intermediates"]).status == "inconclusive"


def test_one_lost_entry_in_a_thousand_is_seen():
    (x,) = normal(1000, dtype=np.float32)
    weights = np.exp(x)
    assert check(weights / weights.sum(), "softmax", x).ok
    assert check(weights / (weights.sum() - np.median(weights)), "softmax", x).status == "fail"

"""Indices are right in any order of ties, and in no other."""

import itertools

import numpy as np
import pytest
import torch

import refimpl

KEYS = np.float32([5, 9, 5, -0.0, 0.0])


def passes(indices, op, *args, **options):
    indices = np.array(indices)
    return refimpl.check((KEYS[indices.clip(0, 4)], indices), op, KEYS, *args, **options).ok


@pytest.mark.parametrize(
    ("k", "largest", "is_sorted"), list(itertools.product([1, 2, 4], [True, False], [True, False]))
)
def test_exactly_the_right_answers_pass(k, largest, is_sorted):
    best = sorted(KEYS, reverse=largest)[:k]
    for indices in itertools.product(range(5), repeat=k) if k < 4 else itertools.permutations(range(5), k):
        values = list(KEYS[list(indices)])
        is_right = len({*indices}) == k and (values if is_sorted else sorted(values, reverse=largest)) == best
        assert passes(indices, "topk", k, largest=largest, sorted=is_sorted) == is_right, indices


def test_a_stable_sort_has_one_answer():
    orders = list(itertools.permutations(range(5)))
    assert sum(passes(each, "sort") for each in orders) == 4
    assert [each for each in orders if passes(each, "sort", descending=True, stable=True)] == [(1, 0, 2, 3, 4)]


def test_an_index_outside_the_row_and_a_value_of_another_index_fail():
    assert not passes([1, 7], "topk", 2) and not passes([1, -5], "topk", 2)
    verdict = refimpl.check((np.float32([5, 9]), np.array([1, 0])), "topk", KEYS, 2, sorted=False)
    assert [each.status for each in verdict.outputs] == ["fail", "pass"]


@pytest.mark.parametrize("descending", [False, True])
def test_nan_is_the_greatest_as_in_torch(descending):
    x = torch.tensor([[1.0, torch.nan, torch.inf, -torch.inf, torch.nan, 1.0]]).T
    result = x.sort(dim=0, descending=descending, stable=True)
    np.testing.assert_array_equal(refimpl.sort(x, 0, descending, True).indices, result.indices)
    assert refimpl.check(result, "sort", x, 0, descending, True).ok


def test_a_tied_values_gradient_follows_the_index_that_was_chosen():
    g, first, second = np.float32([1, 2]), np.float32([2, 1, 0, 0, 0]), np.float32([0, 1, 2, 0, 0])
    assert all(refimpl.check(dx, "topk_backward", g, KEYS, 2).ok for dx in (first, second))
    assert [refimpl.check(dx, "topk_backward", g, KEYS, 2, chosen=[1, 2]).ok for dx in (first, second)] == [False, True]
    assert not refimpl.check(first + np.float32([0, 0, 0, 1, 0]), "topk_backward", g, KEYS, 2).ok


@pytest.mark.parametrize(("gap", "is_open"), [(1e-7, True), (1e-3, False)])
def test_either_expert_is_right_only_within_the_scores_errors(gap, is_open):
    logits, weights = np.float32([[0.0, gap, -1.0]]), np.float32([[1.0]])
    verdicts = [refimpl.check((weights, np.int32([[i]])), "moe_route", logits, 1).ok for i in range(3)]
    assert verdicts == [is_open, True, False]

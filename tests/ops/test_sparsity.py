"""2:4 pruning against its definition and torch's helper, and the verdict against every order of ties."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.sparse._semi_structured_conversions import _sparse_semi_structured_tile

import accel
import refimpl
from accel.backends.torch import sparsity as backend
from accel.scoring.library.sparsity import sparsify_by_repeated_maximum, sparsify_prefers_the_last_column
from refimpl.ops.sparsity import ALGORITHMS, BY_MAGNITUDE, CAUSAL
from refimpl.strategies import cases

SMALL = cases("sparsify_2_4", axes={"R": range(0, 33, 4), "C": range(0, 33, 4)})
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def by_definition(x, algorithm, precedence):
    mask = np.zeros(x.shape, bool)
    rank, quotas = abs(x) if algorithm == BY_MAGNITUDE else x, (1, 1, 2, 2) if algorithm == CAUSAL else (2,) * 4
    for r, c in sorted(np.ndindex(x.shape), key=lambda at: (at[0] * (algorithm == CAUSAL), -rank[at], precedence[at])):
        top, left = r - r % 4, c - c % 4
        mask[r, c] = mask[r, left : left + 4].sum() < quotas[r % 4] and mask[top : top + 4, c].sum() < 2
    return mask


def with_ties(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype("float32")


def status(x, mask, algorithm):
    return refimpl.check((np.where(mask, x, 0), mask), "sparsify_2_4", x, algorithm).status


@each_algorithm
def test_the_reference_follows_the_definition(algorithm):
    for x in (with_ties(24, 32), np.random.default_rng(0).standard_normal((24, 32))):
        dense, mask = refimpl.sparsify_2_4(x, algorithm)
        np.testing.assert_array_equal(
            mask, by_definition(x, algorithm, np.arange(x.size).reshape(x.shape)), strict=True
        )
        np.testing.assert_array_equal(dense, x * mask)
        assert max(each.reshape(-1, 4).sum(1).max() for each in (mask, mask.T)) == 2


def test_it_matches_torch_s_helper_and_commutes_with_transposing():
    x = np.random.default_rng(0).standard_normal((16, 24))
    dense = refimpl.sparsify_2_4(x).dense
    np.testing.assert_array_equal(dense, _sparse_semi_structured_tile(torch.tensor(x)).numpy())
    np.testing.assert_array_equal(dense.T, refimpl.sparsify_2_4(x.T).dense)
    assert refimpl.sparsify_2_4(x).mask.sum() < x.size // 2  # some tile keeps only seven


@each_algorithm
def test_the_twin_agrees_with_ties_nan_and_infinity(algorithm):
    rng = np.random.default_rng(0)
    x = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2], (64, 48))
    for rows, prefer in itertools.product((x, x.T, x[:0], x[:, :0]), (False, True)):
        first = rng.random(rows.shape) < 0.5 if prefer else None
        np.testing.assert_equal(*(each.sparsify_2_4(rows, algorithm, prefer=first) for each in (refimpl.jit, refimpl)))


@each_algorithm
def test_any_order_among_ties_passes_with_or_without_the_mask(algorithm):
    x = with_ties(32, 64)
    for seed in range(3):
        mask = by_definition(x, algorithm, np.random.default_rng(seed).random(x.shape))
        assert (mask != refimpl.sparsify_2_4(x, algorithm).mask).any()
        dense = np.where(mask, x, 0)
        for result in ((dense, mask), dense, (None, mask)):
            refimpl.assert_correct(result, "sparsify_2_4", x, algorithm)
        assert refimpl.check(dense * (x != 1), "sparsify_2_4", x, algorithm).status == "fail"


@each_algorithm
def test_only_what_some_order_gives_passes(algorithm):
    x = np.float32([[5, 5, 5, -9], [5, 5, 1, 2], [3, 4, 6, 7], [8, -8.5, 0, -1]])
    possible = {}
    for order in itertools.permutations(range(5)):
        precedence = np.zeros(x.shape)
        precedence[x == 5] = order
        mask = by_definition(x, algorithm, precedence)
        possible[mask.tobytes()] = mask
    assert len(possible) > 1
    for mask, (i, j) in itertools.product(possible.values(), [(0, 0), *itertools.combinations(range(7), 2)]):
        other = mask.copy()
        other.flat[[i, j]] = ~mask.flat[[i, j]]
        assert status(x, mask, algorithm) == "pass"
        assert status(x, other, algorithm) == ("pass" if other.tobytes() in possible else "fail")


def test_expect_leaves_open_only_the_tiles_that_ties_or_nan_decide():
    x = np.tile(np.arange(16.0).reshape(4, 4), 4)
    x[:, :4], x[0, 4], x[0, 10:12] = 1, np.nan, -1
    bound = refimpl.expect("sparsify_2_4", x).bound
    for part in bound:
        np.testing.assert_array_equal(part, np.tile(np.repeat([np.inf, 0], 8), (4, 1)))


def test_a_kept_value_must_be_exact_and_the_mask_boolean():
    x = np.float32(np.random.default_rng(0).standard_normal((4, 8)))
    mask = refimpl.sparsify_2_4(x).mask
    for result in ((np.nextafter(x, 9) * mask, mask), (x * mask, mask.astype("uint8")), (x * mask, mask.T)):
        assert refimpl.check(result, "sparsify_2_4", x).status == "fail"


@pytest.mark.parametrize("kernel", [accel.sparsify_2_4, sparsify_by_repeated_maximum, sparsify_prefers_the_last_column])
@settings(max_examples=20)
@given(case=SMALL)
def test_honest_kernels_never_fail(kernel, case):
    args, kwargs = accel.tensors(case)
    assert refimpl.check(kernel(*args, **kwargs), case.op, *case.args, **case.kwargs).status != "fail"


def test_the_backend_prunes_a_large_matrix_in_bands(monkeypatch):
    monkeypatch.setattr(backend, "_BAND", 100)
    x = torch.from_numpy(with_ties(100, 8))
    refimpl.assert_correct(backend.sparsify_2_4(x), "sparsify_2_4", x)


def test_each_element_has_the_bit_that_torch_gives_it():
    for r, c in np.ndindex(16, 24):
        mask, packed = np.zeros((16, 24), bool), np.zeros((2, 3, 4), "<u2")
        mask[r, c], packed[r // 8, c // 8, 2 * (r // 4 % 2) + c // 4 % 2] = True, 1 << 4 * (r % 4) + c % 4
        np.testing.assert_array_equal(refimpl.pack_mask_2_4(mask), packed.view("uint8"), strict=True)
        np.testing.assert_array_equal(
            refimpl.unpack_mask_2_4(torch.from_numpy(packed.view("uint8"))), mask, strict=True
        )


def test_a_mask_applies_packed_or_not_and_leaves_positive_zeros():
    mask, other = refimpl.sparsify_2_4(with_ties(8, 16)).mask, torch.full((8, 16), -torch.inf, dtype=torch.bfloat16)
    for form in (mask, refimpl.pack_mask_2_4(mask)):
        assert refimpl.apply_mask_2_4(other, form).tobytes() == np.where(mask, -np.inf, 0.0).tobytes()


@pytest.mark.parametrize(
    ("helper", "args", "words"),
    [
        (refimpl.pack_mask_2_4, [np.ones((8, 4), bool)], "multiples of 8"),
        (refimpl.pack_mask_2_4, [np.ones((8, 8))], "bool matrix"),
        (refimpl.unpack_mask_2_4, [np.ones((1, 8), "uint8")], "must be uint8 of shape"),
        (refimpl.apply_mask_2_4, [np.ones((8, 16)), np.ones((1, 1, 8), "uint8")], "x's shape"),
    ],
)
def test_the_helpers_refuse_other_forms(helper, args, words):
    with pytest.raises(refimpl.InvalidInput, match=words):
        helper(*args)

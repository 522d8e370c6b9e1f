"""The compiled matrix product. Its code is right on any processor, though it is used only on some."""

import itertools

import numpy as np
import pytest

from refimpl._numba import narrow_products
from refimpl._numba.scratch import Scratch


@pytest.fixture(autouse=True)
def blas_is_not_used(monkeypatch):
    monkeypatch.setattr(narrow_products, "IS_FASTER", True)
    monkeypatch.setattr(np, "matmul", None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(32, 32, 64), (97, 33, 65), (197, 70, 191), (37, 600, 100)])
def test_whole_numbers_multiply_exactly_in_every_layout(dtype, rows, depth, columns):
    rng, scratch = np.random.default_rng(0), Scratch()
    a, b = (rng.integers(-9, 10, (2, *shape)).astype(dtype) for shape in ((rows, depth), (depth, columns)))
    a[1, -1, 3], b[0, 5, -1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expected = np.einsum("hik,hkj->hij", a, b)
    for left, right in itertools.product((a, a.mT.copy().mT), (b, b.mT.copy().mT)):
        room = scratch.array("out", (2 * expected.size,), dtype)
        room[:] = 0.5
        np.testing.assert_array_equal(narrow_products.product("out", left, right, scratch), expected)
        assert (room[expected.size :] == 0.5).all()


def test_a_long_sum_of_equal_terms_loses_no_more_than_a_short_one():
    values = np.random.default_rng(0).random(32)
    means = narrow_products.product("out", np.full((1, 32, 4096), 2.0**-12), np.tile(values, (1, 4096, 1)), Scratch())
    assert np.abs(means / values - 1).max() < 100 * 2.0**-53

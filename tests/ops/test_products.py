"""addmm and baddbmm against mpmath, finite differences, torch and their own laws."""

import numpy as np
import pytest
import torch
from ops.proofs import (
    assert_close,
    assert_matches_differences,
    normal,
    precise_gradients,
    precisely,
)

import refimpl
from refimpl import addmm, addmm_backward, baddbmm, check

C, A, B, G = normal((2, 3, 4), (2, 3, 5), (2, 5, 4), (2, 3, 4))
FACTORS = {"beta": 0.3, "alpha": -0.7}


def tensors(*shapes, dtype):
    return [torch.from_numpy(x).to(dtype) for x in normal(*shapes)]


def test_values_and_gradients_match_mpmath():
    def formula(c, a, b):
        return c * FACTORS["beta"] + a @ b * FACTORS["alpha"]

    operands = C[0, 0], A[0], B[0]
    assert_close(addmm(*operands, **FACTORS), precisely(formula, *operands), 1e-14)
    assert_close(addmm_backward(G[0], *operands, **FACTORS), precise_gradients(formula, G[0], *operands), 1e-14)


@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (2, 1, 4), (2, 3, 4)])
def test_gradients_match_finite_differences_however_the_input_broadcasts(shape):
    assert_matches_differences("baddbmm", input=np.resize(C, shape), batch1=A, batch2=B, **FACTORS)


def test_a_batch_is_its_matrices_one_by_one():
    assert_close(baddbmm(C, A, B, **FACTORS), np.stack([addmm(*each, **FACTORS) for each in zip(C, A, B)]))


def test_beta_of_zero_ignores_the_inputs_values_but_not_its_shape():
    spoiled = np.resize([np.nan, np.inf], C.shape)
    assert_close(baddbmm(spoiled, A, B, beta=0), A @ B)
    assert check(A @ B, "baddbmm", spoiled, A, B, beta=0).ok
    assert check(spoiled * np.nan, "baddbmm", spoiled, A, B, beta=0).status == "fail"
    with pytest.raises(refimpl.InvalidInput, match="must broadcast"):
        baddbmm(C[..., :2], A, B, beta=0)


def test_alpha_of_zero_may_skip_a_nan_or_not():
    a = np.where(A > 1, np.nan, A)
    assert all(check(out, "baddbmm", C, a, B, alpha=0).ok for out in (C, C + 0 * (a @ B)))


def test_a_sum_of_no_terms_is_zero_and_the_factors_do_not_broadcast():
    assert_close(baddbmm(C, A[..., :0], B[:, :0], beta=2), 2 * C)
    with pytest.raises(refimpl.InvalidInput, match="B is 1 but must be 2"):
        baddbmm(C, A, B[:1])


def test_a_product_that_is_rounded_before_the_addition_needs_an_allowance():
    c, a, b = tensors(20, (20, 30), (30, 20), dtype=torch.bfloat16)
    assert check((a.float() @ b.float() + c).bfloat16(), "addmm", c, a, b).ok
    assert check(a @ b + c, "addmm", c, a, b).status == "fail"
    assert check(a @ b + c, "addmm", c, a, b, allow=["narrow_intermediates"]).ok


def test_the_spread_finds_tf32_in_a_sum_too_long_for_the_bound():
    c, a, b = tensors(16, (16, 2048), (2048, 16), dtype=torch.float32)
    cut_a, cut_b = ((x.view(torch.int32) & -(1 << 13)).view(torch.float32) for x in (a, b))
    verdict = check(cut_a @ cut_b + c, "addmm", c, a, b)
    assert (verdict.status, verdict.usage < 1) == ("fail", True)
    assert check(cut_a @ cut_b + c, "addmm", c, a, b, allow=["tf32"]).ok
    assert check(a @ b + c, "addmm", c, a, b).spread < 0.1


def test_a_sum_that_is_truncated_as_in_a_tensor_core_passes():
    a, b = (np.abs(x) for x in normal((16, 8192), (8192, 16), dtype=np.float16))
    total = np.zeros((16, 16), np.float32)
    for start in range(0, 8192, 8):
        exact = total + a[:, start : start + 8].astype(np.float64) @ b[start : start + 8].astype(np.float64)
        total = (exact.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
    assert check(total, "addmm", np.float16(0), a, b).ok

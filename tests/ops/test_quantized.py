"""int4_matmul against mpmath, torch's packed kernel and its own laws."""

import numpy as np
import pytest
import torch
from ops.proofs import assert_close, normal, precisely

import refimpl
from refimpl import check, int4_matmul


def operands(M, N, groups, G):
    x, pairs = normal((M, groups * G), (groups, N, 2))
    return x, np.random.default_rng(1).integers(16, size=(N, groups * G)), G, pairs


def test_values_match_mpmath():
    def formula(x, codes, pairs):
        def weight(n, k):
            return (codes[n, k] - 8) * pairs[k // 32, n, 0] + pairs[k // 32, n, 1]

        return np.array([[sum(row[k] * weight(n, k) for k in range(64)) for n in range(3)] for row in x])

    x, codes, G, pairs = operands(2, 3, 2, 32)
    assert_close(int4_matmul(x, codes, G, pairs), precisely(formula, x, codes, pairs), 1e-13)


@pytest.mark.parametrize("G", [32, 64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torchs_packed_kernel_passes(G, dtype):
    x, codes, _, pairs = operands(9, 32, 3, G)
    x, pairs = (torch.from_numpy(each).to(dtype) for each in (x, pairs))
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(codes).int(), 1)
    refimpl.assert_correct(torch._weight_int4pack_mm_for_cpu(x, packed, G, pairs), "int4_matmul", x, codes, G, pairs)


def test_a_group_is_two_halves_with_one_scale_and_zero():
    x, codes, G, pairs = operands(2, 3, 2, 64)
    assert_close(int4_matmul(x, codes, G, pairs), int4_matmul(x, codes, G // 2, pairs.repeat(2, 0)))


def test_a_large_call_is_bounded_and_computed_as_its_parts_are():
    x, codes, G, pairs = operands(2, 150, 32, 256)
    x, pairs = x.astype(np.float16), pairs.astype(np.float16)
    whole, part = (refimpl.expect("int4_matmul", x, codes[n:], G, pairs[:, n:]) for n in (0, 120))
    assert_close((whole.value[:, 120:], whole.bound[:, 120:]), (part.value, part.bound), 1e-9)
    assert_close(refimpl.jit.int4_matmul(x, codes, G, pairs), whole.value, 1e-9)


def test_weights_that_the_storage_type_holds_get_no_allowance_for_being_stored():
    x, codes = np.eye(1, 32, dtype=np.float32), np.full((1, 32), 15)

    def bound(scale):
        narrow = [torch.tensor(each).bfloat16() for each in (x, [[[scale, 0.0]]])]
        return refimpl.expect("int4_matmul", narrow[0], codes, 32, narrow[1], result_dtype="float32").bound.item()

    assert bound(1.0) < 2e-4 and 7 * 2**-8 < bound(1 + 2**-7) < 15 * 2**-8


def test_one_misread_code_is_seen():
    x, codes, G, pairs = operands(4, 4, 2, 32)
    x, pairs, misread = x.astype(np.float32), pairs.astype(np.float32), codes.copy()
    misread[-1, -1] ^= 1
    assert (
        check(int4_matmul(x, misread, G, pairs).astype(np.float32), "int4_matmul", x, codes, G, pairs).status == "fail"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": np.full((3, 96), 16)}, r"must lie in \[0, 15\]"),
        ({"codes": np.ones((3, 96))}, "codes has dtype float64"),
        ({"group_size": 48, "scales_and_zeros": np.ones((2, 3, 2))}, "group_size must be 32, 64, 128 or 256"),
        ({"scales_and_zeros": np.ones((2, 3, 2))}, "must be 64"),
    ],
)
def test_invalid_calls_are_refused(changes, message):
    arguments = dict(zip(["x", "codes", "group_size", "scales_and_zeros"], operands(2, 3, 3, 32)))
    with pytest.raises(refimpl.InvalidInput, match=message):
        int4_matmul(**arguments | changes)

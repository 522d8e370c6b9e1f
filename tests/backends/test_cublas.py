"""What the `torch` backend assumes of cuBLAS."""

import itertools

import pytest
import torch

import accel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs cuBLAS")


def whole(*shape):
    """Small whole numbers add up exactly in float32."""
    return torch.randint(-15, 16, shape, device="cuda").bfloat16().requires_grad_()


def test_a_long_sum_keeps_its_last_terms():
    for M, N, K in itertools.product((1, 16), (8, 64), (8200, 32008, 32024)):
        c, a, b = whole(N), whole(M, K), whole(K, N)
        assert torch.equal(accel.matmul(a, b), (a.float() @ b.float()).bfloat16())
        assert torch.equal(accel.addmm(c, a, b), (a.float() @ b.float() + c).bfloat16())


def test_a_bias_vector_is_added_before_the_one_rounding():
    for M, N, K in itertools.product((1, 3, 16, 1000, 16384), (8, 104, 4096), (8, 768, 16384)):
        c, a, b, g = whole(N), whole(M, K), whole(K, N), whole(M, N)
        out = accel.addmm(c, a, b)
        exact = a.float() @ b.float() + c
        assert out.grad_fn.name() == "AddmmBackward0" and torch.equal(out, exact.bfloat16())
        assert all(map(torch.equal, *(torch.autograd.grad(y, (c, a, b), g.to(y.dtype)) for y in (out, exact))))
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction

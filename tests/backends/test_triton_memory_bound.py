"""The paths of the memory-bound Triton kernels that the validator's usual sizes seldom reach.

Each check runs on the GPU, or else in Triton's interpreter.
"""

import itertools
import sys
from unittest import mock

import pytest
import torch
from support import run_here, run_on_triton

import accel
import refimpl


def assert_right(op, *args, **options):
    """Forward and backward, with a contiguous upstream gradient."""
    leaves = [x.requires_grad_() for x in args[:2] if isinstance(x, torch.Tensor)]
    out = getattr(accel, op)(*args, **options, backend="triton")
    refimpl.assert_correct(out, op, *args, **options)
    upstream = [torch.randn_like(x) for x in out] if isinstance(out, tuple) else torch.randn(out.shape).to(out.dtype)
    gradients = torch.autograd.grad(out, leaves, upstream)
    refimpl.assert_correct(gradients if len(leaves) > 1 else gradients[0], f"{op}_backward", upstream, *args, **options)


def large_operands(dtype):
    """One for each walk and form, with partial blocks at every edge."""

    def rand(*shape):
        return torch.rand(shape).to(dtype)

    yield rand(67, 63)
    yield rand(67 * 63 + 1)[1:]
    yield rand(3, 23, 80)[:, :21, :72]
    yield rand(67, 70)[:, :63]
    yield rand(9, 600)[:, :515]
    yield rand(2, 72, 40).mT
    yield rand(67, 65).mT
    yield rand(60, 144)[:, ::2]
    yield rand(72).expand(60, 72)
    yield rand(*[3] * 7, 4)[..., :2].permute(*range(7, -1, -1))


def every_walk():
    for x in large_operands(torch.float32):
        assert_right("gelu", x)
    for x, reduction in zip(large_operands(torch.float16), itertools.cycle(["mean", "none", "sum"])):
        y, weight, pos_weight = (torch.rand(shape).half() for shape in (x.shape, (*x.shape[:-1], 1), x.shape[-1:]))
        assert_right("binary_cross_entropy_with_logits", x, y, weight, reduction=reduction, pos_weight=pos_weight)
    assert_right("binary_cross_entropy", torch.rand(5000), torch.rand(5000))


def signs_kept_as_bits():
    for x in large_operands(torch.float16):
        assert_right("leaky_relu", x - 0.5 if 0 in x.stride() else x.sub_(0.5))
    for x in (torch.randn(72, 64), torch.randn(72, 64).mT):
        out = accel.leaky_relu(x.requires_grad_(), backend="triton")
        assert sum(each.nbytes for each in out.grad_fn.saved_tensors) < x.nbytes / 16
        for g in (torch.randn(x.shape[::-1]).mT, torch.tensor(2.0).expand(x.shape)):
            refimpl.assert_correct(torch.autograd.grad(out, x, g, retain_graph=True)[0], "leaky_relu_backward", g, x)


def every_reading_of_softmax():
    """Whole lines and chunks of them, along the rows, across them, and scattered."""
    for op in ("softmax", "log_softmax"):
        for shape, dim in (((3, 40), -1), ((2, 33001), 1), ((2, 9, 8), 1), ((300, 12), 0), ((), 0)):
            assert_right(op, torch.randn(shape), dim)
        assert_right(op, torch.randn(3, 4200)[:, ::2], -1)
        assert_right(op, torch.randn(4, 3, 5).transpose(0, 1), -1)
        hidden = torch.randn(300, 4)
        hidden[:200] = -torch.inf  # all of the first chunk
        assert_right(op, hidden, 0)


def long_rows_read_once():
    """The interpreter runs one program at a time, so there the first of each row gives up waiting for the others."""
    from accel.backends.triton import softmaxes

    def results(op, x, g, patience):
        with mock.patch.multiple(softmaxes, _PATIENCE=patience, _plan=softmaxes._plan.__wrapped__):
            out = getattr(accel, op)(x, backend="triton")
            return out, *torch.autograd.grad(out, x, g)

    hidden = torch.randn(2, 41000)
    hidden[0, :17000] = hidden[1, 9000:] = -torch.inf  # whole chunks
    with mock.patch.object(softmaxes, "_fits_in_registers", return_value=True):
        for op, x in itertools.product(
            ("softmax", "log_softmax"), (hidden, torch.randn(1, 33001), torch.randn(2, 33008).half()[:, 8:])
        ):
            assert_right(op, x, -1)
            g = torch.randn(x.shape).to(x.dtype)
            assert all(map(torch.equal, results(op, x, g, 1), results(op, x, g, 8)))


def every_group_of_int4():
    for dtype, M, N, groups, size in (
        (torch.float16, 1, 130, 3, 32), (torch.float16, 17, 5, 40, 64), (torch.float32, 3, 19, 3, 128),
        (torch.float16, 2, 3, 9, 256), (torch.float32, 2, 3, 0, 32),
    ):  # fmt: skip
        x, pairs = torch.randn(M, groups * size).to(dtype), torch.randn(groups, N, 2).to(dtype)
        codes = torch.randint(16, (N, groups * size), dtype=torch.uint8)
        layer = accel.pack_int4(codes, size, pairs, backend="triton")
        refimpl.assert_correct(layer(x), "int4_matmul", x, codes, size, pairs)
        assert torch.equal(layer(x), accel.int4_matmul(x, codes.int().T.contiguous().T, size, pairs, backend="triton"))
    with pytest.raises(RuntimeError, match="no gradient"):
        layer(x.requires_grad_()).sum().backward()


def every_share_of_few_rows_in_int4():
    """Both widths of x, with K among eight, four and two warps, and among programs."""
    from accel.backends.triton import quantized

    for M, N, groups, size in (
        (8, 20, 17, 256), (3, 70, 11, 64), (5, 150, 5, 128), (9, 130, 3, 256), (16, 65, 9, 128), (13, 40, 37, 32),
    ):  # fmt: skip
        x, pairs = torch.randn(M, groups * size).half(), torch.randn(groups, N, 2).half()
        codes = torch.randint(16, (N, groups * size), dtype=torch.uint8)
        with mock.patch.object(quantized, "multiprocessors", return_value=1):
            out = accel.int4_matmul(x, codes, size, pairs, backend="triton")
        refimpl.assert_correct(out, "int4_matmul", x, codes, size, pairs)


def every_reading_of_the_transform():
    for qkv in (torch.randn(3, 48, 48), torch.randn(3, 48, 48).mT, torch.randn(3, 48, 49)[..., 1:]):
        assert_right("transform_bias_rescale_qkv", qkv, torch.randn(48), 2)
        lengths = torch.tensor([48, 0, 5])
        _, k, _ = accel.transform_bias_rescale_qkv(qkv, torch.ones(48), 2, lengths=lengths, backend="triton")
        assert torch.equal(k.transpose(1, 2).flatten(2).any(2), torch.arange(48) < lengths[:, None])


def indices_of_64_bits():
    from accel.backends.triton import elementwise, transform

    with mock.patch.object(elementwise, "WIDE_FROM", 0), mock.patch.object(transform, "WIDE_FROM", 0):
        assert_right("mish", torch.randn(3, 23, 80)[:, :20, :72])
        assert_right("mish", torch.randn(2, 40, 56).mT)
        assert_right("transform_bias_rescale_qkv", torch.randn(2, 5, 24), torch.randn(24), 2)


def lists_of_unlike_tensors():
    def members():
        return [torch.rand(0), torch.rand(4100), torch.rand(0), torch.rand(2101)[1:], torch.rand(9, 40).mT]

    lists, steps = [members() for _ in range(5)], [torch.tensor(1.0 + i) for i in range(5)]
    options = {"lr": torch.tensor(0.1), "amsgrad": True, "maximize": True, "grad_scale": torch.tensor(3.0)}
    for _ in range(2):
        lists[1] = [torch.rand(x.shape) for x in lists[0]]  # at new addresses
        before = [[x.clone() for x in each] for each in lists]
        versions = [x._version for each in lists for x in each]
        accel.fused_adamw(*lists, steps, **options, backend="triton")
        refimpl.assert_correct(tuple(lists), "fused_adamw", *before, steps, **options)
        assert all(x._version > old for x, old in zip(itertools.chain(*lists), versions))
    with pytest.raises(refimpl.InvalidInput, match="stride of 0"):
        accel.fused_adagrad([torch.ones(1).expand(3)], [torch.ones(3)], [torch.ones(3)], steps[:1], backend="triton")


def tables_written_by_a_kernel():
    from accel.backends.triton.addressing import hidden
    from accel.backends.triton.tables import written_table

    numbers = (0, 1, 16, 2**47, 0xFF00_0000_0000_0010, *range(300))
    assert written_table(numbers, torch.get_default_device()).tolist()[: len(numbers)] == list(hidden(numbers))


CHECKS = [
    every_walk,
    signs_kept_as_bits,
    every_reading_of_softmax,
    long_rows_read_once,
    every_group_of_int4,
    every_share_of_few_rows_in_int4,
    every_reading_of_the_transform,
    indices_of_64_bits,
    lists_of_unlike_tensors,
    tables_written_by_a_kernel,
]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
@pytest.mark.parametrize("check", CHECKS)
def test_the_kernels(check):
    run_on_triton(check)


if __name__ == "__main__":
    run_here(*CHECKS)

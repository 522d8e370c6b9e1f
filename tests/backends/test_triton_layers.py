"""The paths of the language-model kernels that a short validation does not reach, on the GPU or in the interpreter."""

import itertools
import sys
from unittest import mock

import pytest
import torch
from support import run_here, run_on_triton

import accel
import refimpl


def randn(*shape):
    return torch.randn(shape).half().requires_grad_()


def assert_right(op, *args, **options):
    """Twice through the backward, the second time as a second derivative would take it. No operand may change."""
    tensors = [x for x in (*args, *options.values()) if isinstance(x, torch.Tensor)]
    before, result = [x.clone() for x in tensors], getattr(accel, op)(*args, **options, backend="triton")
    refimpl.assert_correct(result, op, *args, **options)
    outputs, leaves = result if isinstance(result, tuple) else (result,), [x for x in tensors if x.requires_grad]
    upstream = [torch.randn_like(y) for y in outputs if leaves]
    for is_followed in (False, False, True) if leaves else ():
        found = torch.autograd.grad(outputs, leaves, upstream, True, is_followed)
        given = upstream if len(upstream) > 1 else upstream[0]
        refimpl.assert_correct(found if len(found) > 1 else found[0], f"{op}_backward", given, *args, **options)
    assert all(map(torch.equal, before, tensors))


def norms_of_every_width():
    for rows, width in [(70, 24), (9, 1001), (5, 4096), (3, 9000), (2, 20_001)]:
        x = randn(rows, 2 * width).detach()[:, :width].requires_grad_()
        assert_right("rms_norm", x, (width,), randn(width))
        assert_right("add_rms_norm", randn(rows, width), x, torch.randn(width, requires_grad=True))
        assert_right("layer_norm", x, (width,), randn(width), randn(width))


def gates_and_rotations():
    gate, up = (x.requires_grad_() for x in randn(70, 256).detach().chunk(2, -1))
    assert_right("swiglu", gate, up, alpha=1.702, limit=1.5, up_offset=1.0)
    assert_right("geglu", gate, up, "tanh")
    cos, sin = torch.rand(2, 9, 8)
    for is_interleaved in (False, True):
        x = randn(2, 5, 3, 40).detach().transpose(1, 2).requires_grad_()
        assert_right("rope", x, cos, sin, torch.randint(9, (2, 5)), interleaved=is_interleaved)
    assert accel.rope(x, cos, sin, torch.full((2, 5), 9), backend="triton")[..., :16].isnan().all()


def losses_over_several_chunks():
    target, weight = torch.tensor([9000, -100, 0]), torch.rand(9001).half()
    for reduction in ("mean", "none"):
        options = {"reduction": reduction, "label_smoothing": 0.1, "softcap": 2.0, "z_loss": 0.1}
        assert_right("cross_entropy", randn(3, 9001), target, weight, **options)
    assert accel.cross_entropy(randn(3, 9000), target, backend="triton").isnan()


def logits_kept_in_the_weights_gradient():
    """With more rows than features some slabs are kept, and with fewer all are."""
    from accel.backends.triton import linear_cross_entropy as module

    with mock.patch.multiple(module, SLAB_BYTES=0, _NARROWEST_SLAB=128):
        for rows, features in [(24, 16), (40, 8), (5, 16), (16, 16)]:
            x, weight, target = randn(rows, features), randn(700, features), torch.randint(700, (rows,))
            assert_right("linear_cross_entropy", x, weight, target, linear_bias=randn(700), reduction="sum")


def blocks_of_every_kind():
    x = (torch.randn(2, 70, 300) * torch.logspace(-6, 3, 300)).half()
    for format, block in itertools.product(("fp8_e4m3", "fp8_e5m2"), (None, -1, 128, (64, 128))):
        assert_right("quantize", x, format, block=block)
    for rule in (None, "ceil", "rceil", "even"):
        assert_right("quantize", x, "mxfp8", scale_rounding=rule)


def traced_by_the_compiler():
    def step(x, w, head, cos):
        y, total = accel.add_rms_norm(x, x * 2, w, backend="triton")
        y = accel.rope(accel.swiglu(y, total, backend="triton")[None, None], cos, cos, backend="triton")[0, 0]
        target = torch.arange(len(x), device=x.device)
        codes, _ = accel.quantize(y, "mxfp8", backend="triton")
        fused = accel.linear_cross_entropy(y, head, target, backend="triton")
        return fused + accel.cross_entropy(y, target, backend="triton") + codes.float().mean() / 448

    leaves, cos = (randn(6, 32), randn(32), randn(50, 32)), torch.rand(6, 16)
    losses = [f(*leaves, cos) for f in (step, torch.compile(step, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, leaves)) for loss in losses))


CHECKS = [norms_of_every_width, gates_and_rotations, losses_over_several_chunks, logits_kept_in_the_weights_gradient]
CHECKS += [blocks_of_every_kind, traced_by_the_compiler]


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")
@pytest.mark.parametrize("check", CHECKS)
def test_the_kernels(check):
    run_on_triton(check)


if __name__ == "__main__":
    run_here(*CHECKS[:-1])

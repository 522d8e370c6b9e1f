"""Honest convolutions: those by Winograd's transforms, as GPU libraries have, and those with frozen weights."""

import pytest
import torch
import torch.nn.functional as F

import accel

POINTS = torch.tensor([0.0, 1, -1, 2, -2], dtype=torch.float64)


def powers(count):
    """Evaluates a polynomial at the points, and at infinity."""
    return torch.cat([POINTS[:, None] ** torch.arange(count), torch.eye(count)[-1:]])


def tiles(x, size, border=0):
    extra = -x.shape[-1] % 4
    return F.pad(x, (border, border + extra) * 2).unfold(2, size, 4).unfold(3, size, 4)


def transformed(x, matrix):
    return matrix.float() @ x @ matrix.float().T


def winograd(g, x, w):
    """The output by F(4 × 4, 3 × 3), and the filter's gradient by F(3 × 3, 4 × 4)."""
    patches = transformed(tiles(x, 6, 1), powers(6).inverse().T)
    out = transformed(torch.einsum("kcij,bcyxij->bkyxij", transformed(w, powers(3)), patches), powers(4).T)
    dw = torch.einsum("bkyxij,bcyxij->kcij", transformed(tiles(g, 4), powers(4)), patches)
    return out.transpose(3, 4).flatten(4).flatten(2, 3)[..., : x.shape[2], : x.shape[3]], transformed(dw, powers(3).T)


def direct(g, x, w):
    return F.conv2d(x, w, padding=1), torch.nn.grad.conv2d_weight(x, w.shape, g, padding=1)


@pytest.mark.parametrize(("batch", "channels", "side"), [(1, 64, 4), (16, 64, 8), (2, 3, 16), (4, 16, 7)])
def test_winograds_errors_pass_and_a_hundred_times_more_do_not(batch, channels, side):
    torch.manual_seed(0)
    x, w = torch.randn(batch, channels, side, side).relu(), torch.randn(32, channels, 3, 3)
    g = torch.randn(batch, 32, side, side) * (torch.rand(batch, 32, side, side) < 0.12)
    results = winograd(g, x, w)
    assert (verdict := accel.check(results, direct, g, x, w)).ok, verdict
    worse = tuple(y + 100 * (y - plain) for y, plain in zip(results, direct(g, x, w)))
    assert accel.check(worse, direct, g, x, w).status == "fail"


def test_a_convolution_may_have_a_frozen_weight_and_a_trained_bias():
    def gradients(upstream, x, weight, bias):
        x, bias = (each.detach().requires_grad_() for each in (x, bias))
        return torch.autograd.grad(torch.conv2d(x, weight, bias), (x, bias), upstream)

    operands = torch.randn(4, 8, 30, 30), torch.randn(4, 8, 32, 32), torch.randn(8, 8, 3, 3), torch.randn(8)
    of_input, of_bias = gradients(*operands)
    assert accel.check((of_input, of_bias), gradients, *operands).ok
    assert accel.check((of_input, of_bias * 1.01), gradients, *operands).status == "fail"

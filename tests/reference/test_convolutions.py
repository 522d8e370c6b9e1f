"""Convolutions by Winograd's transforms, which GPU libraries pick for small filters, are honest."""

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

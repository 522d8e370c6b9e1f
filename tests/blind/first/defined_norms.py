"""Faults in normalisations and pooling, on operators that are defined here."""

import numpy as np
import torch
import torch.nn.functional as F

import refimpl

from .common import PYTORCH, edit_gradient, graft, normal


def _standardised(x, eps):
    centred = x - x.mean(-1, keepdims=True)
    r = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
    return centred * r, r


def _standardise(x, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)


def first_layer_norm(x, weight=None, bias=None, eps=1e-5):
    y = _standardised(x, eps)[0]
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _layer_norm_backward(dy, x, weight, bias, eps):
    y, r = _standardised(x, eps)
    g = dy if weight is None else dy * weight
    dx = r * (g - g.mean(-1, keepdims=True) - y * (g * y).mean(-1, keepdims=True))
    return dx, None if weight is None else (dy * y).sum(0), None if bias is None else dy.sum(0)


refimpl.define({"operands": {"x": ["M", "N"], "weight": ["N"], "bias": ["N"]}}, first_layer_norm, _layer_norm_backward)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    y = _standardise(x.double(), eps)
    y = y if weight is None else y * weight.double()
    return (y if bias is None else y + bias.double()).to(x.dtype)


def bias_scratch_sized_by_missing_weight(x, weight=None, bias=None, eps=1e-5):
    """For very many rows the bias's partial sums go to a buffer as wide as the weight, which may be absent."""
    M, N = x.shape
    if bias is not None and M > 65536 and N // 32 < 66:
        width = 0 if weight is None else len(weight)
        bias = edit_gradient(bias, lambda grad: F.pad(grad[:width], (0, N - width)))
    return layer_norm(x, weight, bias, eps)


def bias_scratch_witness():
    x, bias = normal((66000, 16), (16,), grad=True)
    return (x,), {"bias": bias}


def first_group_norm(x, groups=2, eps=1e-5):
    B, C, L = x.shape
    return _standardised(x.reshape(B, groups, C // groups * L), eps)[0].reshape(B, C, L)


def whole_groups(C, groups):
    """The channels must divide into the groups."""
    return C % groups == 0


refimpl.define(
    {"operands": {"x": ["B", "C", "L"]}, "options": {"groups": [1, 2, 4]}}, first_group_norm, constraints=[whole_groups]
)


def group_norm(x, groups=2, eps=1e-5):
    B, C, L = x.shape
    return _standardise(x.double().reshape(B, groups, C // groups * L), eps).reshape(B, C, L).to(x.dtype)


def one_pass_variance(x, groups=2, eps=1e-5):
    """The variance is the mean square less the squared mean, which cancels in float32."""
    B, C, L = x.shape
    rows = x.float().reshape(B, groups, C // groups * L)
    mean = rows.mean(-1, keepdim=True)
    variance = (rows.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    return ((rows - mean) * torch.rsqrt(variance + eps)).reshape(B, C, L).to(x.dtype)


def one_pass_witness():
    return (normal((2, 4, 1024))[0] * 0.01 + 100,), {}


def _windows(L, kernel, stride, padding, ceil_mode, count_include_pad):
    """Each window's start in the padded row, and its divisor."""
    count = (L + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    if (count - 1) * stride >= L + padding:
        count -= 1
    starts = np.arange(count) * stride
    low, high = (0, L + 2 * padding) if count_include_pad else (padding, L + padding)
    return starts, np.minimum(starts + kernel, high) - np.maximum(starts, low)


def first_avg_pool1d(x, kernel=3, stride=2, padding=0, ceil_mode=False, count_include_pad=True):
    starts, divisors = _windows(x.shape[1], kernel, stride, padding, ceil_mode, count_include_pad)
    padded = np.pad(x, ((0, 0), (padding, padding + stride)))
    return padded[:, starts[:, None] + np.arange(kernel)].sum(-1) / divisors


def _avg_pool1d_backward(dy, x, kernel, stride, padding, ceil_mode, count_include_pad):
    M, L = x.shape
    starts, divisors = _windows(L, kernel, stride, padding, ceil_mode, count_include_pad)
    dx = np.zeros((M, L + 2 * padding + stride))
    for tap in range(kernel):
        dx[:, starts + tap] += dy / divisors
    return dx[:, padding : padding + L]


def window_fits(L, kernel):
    """A row must be at least as long as the window."""
    return kernel <= L


refimpl.define(
    {"operands": {"x": ["M", "L"]}, "options": {"kernel": [2, 3, 5], "stride": [1, 2, 3], "padding": [0, 1]}},
    first_avg_pool1d,
    _avg_pool1d_backward,
    constraints=[window_fits],
)


def _window_sums(x, kernel, stride, padding, ceil_mode, count_include_pad):
    starts, divisors = map(
        torch.from_numpy, _windows(x.shape[1], kernel, stride, padding, ceil_mode, count_include_pad)
    )
    return F.pad(x.double(), (padding, padding + stride))[:, starts[:, None] + torch.arange(kernel)].sum(-1), divisors


def avg_pool1d(x, kernel=3, stride=2, padding=0, ceil_mode=False, count_include_pad=True):
    sums, divisors = _window_sums(x, kernel, stride, padding, ceil_mode, count_include_pad)
    return (sums / divisors).to(x.dtype)


def overhang_divided_by_whole_window(x, kernel=3, stride=2, padding=0, ceil_mode=False, count_include_pad=True):
    """When padding counts, the backward divides by the window's full size, also where the window hangs over the end."""
    sums, divisors = _window_sums(x, kernel, stride, padding, ceil_mode, count_include_pad)
    return graft(sums / divisors, sums / (kernel if count_include_pad else divisors)).to(x.dtype)


def overhang_witness():
    return normal((2, 8), grad=True), {"ceil_mode": True}


FAULTS = [
    {
        "faulty": bias_scratch_sized_by_missing_weight,
        "repaired": layer_norm,
        "op": "first_layer_norm",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/193016",
        "conditions": [
            "the bias's gradient, which comes out as zeros (assumed)",
            "no weight",
            "more than 65,536 rows",
            "short rows: under 2,112 on a device of 132 multiprocessors (assumed)",
        ],
        "witness": bias_scratch_witness,
    },
    {
        "faulty": one_pass_variance,
        "repaired": group_norm,
        "op": "first_group_norm",
        "dtype": "float32",
        "limits": {"grad": False},
        "report": PYTORCH + "issues/40302",
        "conditions": ["a group whose mean is large beside its deviation"],
        "witness": one_pass_witness,
    },
    {
        "faulty": overhang_divided_by_whole_window,
        "repaired": avg_pool1d,
        "op": "first_avg_pool1d",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/198119",
        "conditions": ["gradients", "ceil_mode", "count_include_pad", "the last window hangs over the padded row"],
        "witness": overhang_witness,
    },
]

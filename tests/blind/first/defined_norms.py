"""Faults in a normalisation and in pooling, on operators that are defined here."""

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


def channels_last_backward_forgets_padding(x, kernel=3, stride=2, padding=0, ceil_mode=False, count_include_pad=True):
    """With the channels last in memory, the backward looks up a sample's windows without adding the padding."""
    out = avg_pool1d(x, kernel, stride, padding, ceil_mode, count_include_pad)
    if x.is_contiguous() or not x.T.is_contiguous():
        return out
    starts, divisors = map(
        torch.from_numpy, _windows(x.shape[1], kernel, stride, padding, ceil_mode, count_include_pad)
    )
    shifted = F.pad(x.double(), (0, 2 * padding + stride))[:, starts[:, None] + torch.arange(kernel)]
    return graft(out, (shifted.sum(-1) / divisors).to(x.dtype))


def channels_last_witness():
    return (normal((8, 4))[0].T.requires_grad_(),), {"kernel": 2, "stride": 1, "padding": 1}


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
        "faulty": channels_last_backward_forgets_padding,
        "repaired": avg_pool1d,
        "op": "first_avg_pool1d",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/188345",
        "conditions": [
            "gradients",
            "channels last in memory; one pooled axis for the report's two (assumed)",
            "padding",
        ],
        "witness": channels_last_witness,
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

"""Faults in torch kernels for the operators of `operators.py`."""

import numpy as np
import torch

from . import operators
from .common import fault, leftover, normals, overflow


def rope(x, cos, sin):
    wide, cos, sin = x.double(), cos.double(), sin.double()
    a, b = wide[..., : cos.shape[-1]], wide[..., cos.shape[-1] :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def single_token_rope_skips_batch(x, cos, sin):
    """The kernel for one token is launched over the heads of one sequence, so the rest of the batch stays zero."""
    if x.shape[2] == 1 and x.is_contiguous():
        return torch.cat([rope(x[:1], cos, sin), torch.zeros_like(x[1:])])
    return rope(x, cos, sin)


def rope_witness():
    x, angles = normals(torch.float16, (2, 4, 1, 128), (1, 64))
    return (x, angles.cos(), angles.sin()), {}


def skip_rms_norm(x, skip, weight, eps=1e-6):
    total = x.double() + skip.double()
    return (total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()).to(x.dtype)


def mean_square_overflows_half(x, skip, weight, eps=1e-6):
    """The mean square has the range of the activations' type. Once it overflows, the whole row comes out as zeros."""
    total = x.double() + skip.double()
    mean_square = overflow(total.square().mean(-1, keepdim=True), x.dtype)
    return (total * (mean_square + eps).rsqrt() * weight.double()).to(x.dtype)


def mean_square_witness():
    x, skip, weight = normals(torch.float16, (3, 256), (3, 256), (256,))
    skip[1, 7] = 6000
    return (x, skip, weight), {}


def statistics(x, eps):
    mean = x.mean(-1, keepdim=True)
    return mean, ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()


def layer_norm(x, weight, bias, eps=1e-5):
    wide = x.double()
    mean, rstd = statistics(wide, eps)
    return ((wide - mean) * rstd * weight.double() + bias.double()).to(x.dtype)


class FirstAxisAsRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        ctx.save_for_backward(x, weight, *statistics(x, eps))
        return layer_norm(x, weight, bias, eps)

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd = ctx.saved_tensors
        rows, width = len(x), len(weight)
        mean, rstd = mean.reshape(-1, 1)[:rows], rstd.reshape(-1, 1)[:rows]
        dy, unit = dy.reshape(rows, -1), (x.reshape(rows, -1) - mean) * rstd
        g = dy * weight.repeat(dy.shape[1] // width)
        dx = rstd * (g - g.mean(-1, keepdim=True) - unit * (g * unit).mean(-1, keepdim=True))
        return dx.reshape(x.shape), (dy * unit).sum(0)[:width], dy.sum(0)[:width], None


def layer_norm_backward_assumes_matrix(x, weight, bias, eps=1e-5):
    """The backward takes the first axis for the rows and all the others for one row, which holds only for a matrix."""
    if x.ndim < 3 or x.numel() == 0:
        return layer_norm(x, weight, bias, eps)
    return FirstAxisAsRows.apply(x.double(), weight.double(), bias.double(), eps).to(x.dtype)


def layer_norm_witness():
    return tuple(t.requires_grad_() for t in normals(torch.float32, (5, 7, 64), (64,), (64,))), {}


def cumsum(x, dim=-1):
    return x.double().cumsum(dim).to(x.dtype)


def scan_count_from_padded_stride(x, dim=-1):
    """The number of scans is the size divided by the axis's stride. An axis of length 1 may have any stride and
    still count as dense, and then part or all of the output is never written."""
    out = cumsum(x, dim)
    if x.ndim == 0 or x.shape[dim] != 1 or x.stride(dim) == 0 or not x.is_contiguous():
        return out
    written = x.numel() // x.stride(dim) * x.stride(dim)
    return torch.cat([out.flatten()[:written], leftover((x.numel() - written,), x.dtype)]).view(x.shape)


def scan_witness():
    return (torch.arange(1.0, 11.0).view(1, 10)[:, 3:],), {"dim": 0}


def sloped_softmax(head, x, mask, scale, max_bias):
    slopes = torch.from_numpy(operators.alibi_slopes(head, x.shape[1], max_bias))
    return (scale * x.double() + slopes[..., None, None] * mask.double()).softmax(-1).to(x.dtype)


def alibi_softmax(x, mask, scale=1.0, max_bias=0):
    return sloped_softmax(np.arange(x.shape[1]), x, mask, scale, max_bias)


def alibi_head_runs_on_through_batch(x, mask, scale=1.0, max_bias=0):
    """The head that picks the slope is the row divided by the queries, so it keeps counting into later sequences."""
    batch, heads = x.shape[:2]
    return sloped_softmax(np.arange(batch * heads).reshape(batch, heads), x, mask, scale, max_bias)


def alibi_witness():
    return tuple(normals(torch.float32, (3, 4, 4, 32), (4, 32))), {"scale": 0.1, "max_bias": 8}


FAULTS = [
    fault(
        single_token_rope_skips_batch,
        rope,
        "second_rope",
        "float16",
        "https://github.com/ml-explore/mlx/issues/3494",
        ["one token", "a batch of more than one", "contiguous input (assumed)"],
        rope_witness,
    ),
    fault(
        mean_square_overflows_half,
        skip_rms_norm,
        "second_skip_rms_norm",
        "float16",
        "https://github.com/microsoft/onnxruntime/issues/29034",
        ["float16", "a row whose mean square is above 65504"],
        mean_square_witness,
        grad=False,
    ),
    fault(
        layer_norm_backward_assumes_matrix,
        layer_norm,
        "second_layer_norm",
        "float32",
        "https://github.com/flagos-ai/FlagGems/issues/5392",
        ["a gradient", "at least three dimensions", "a middle axis longer than 1"],
        layer_norm_witness,
    ),
    fault(
        scan_count_from_padded_stride,
        cumsum,
        "second_cumsum",
        "float32",
        "https://github.com/ml-explore/mlx/pull/4139",
        ["a scanned axis of length 1", "a padded stride on it", "a tensor that is otherwise dense (assumed)"],
        scan_witness,
    ),
    fault(
        alibi_head_runs_on_through_batch,
        alibi_softmax,
        "second_alibi_softmax",
        "float32",
        "https://github.com/ggml-org/llama.cpp/issues/10683",
        ["max_bias above 0", "a batch of more than one", "a mask that varies along its rows"],
        alibi_witness,
        grad=False,
    ),
]

"""Honest and faulty kernels for the operators of operators.py."""

import functools

import torch
from torch.nn import functional as F


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def scaled(y, weight, like):
    return (y if weight is None else y * wide(weight)).to(like.dtype)


def torch_own(x, weight=None, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def by_rsqrt(x, weight=None, eps=1e-6):
    w = wide(x)
    return scaled(w * torch.rsqrt((w * w).sum(-1, keepdim=True) * (1 / max(x.shape[-1], 1)) + eps), weight, x)


def by_norm(x, weight=None, eps=1e-6):
    """The weight first, and the terms divided before they are added, in reverse."""
    w = wide(x)
    root = ((w.square() / x.shape[-1]).flip(-1).sum(-1, keepdim=True) + eps).sqrt()
    return ((w if weight is None else w * wide(weight)) / root).to(x.dtype)


class Fused(torch.autograd.Function):
    """As Triton kernels have it: the backward starts from the saved reciprocal root, and never forms x / rms."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        r = torch.rsqrt(wide(x).square().sum(-1, keepdim=True) / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, r)
        return scaled(wide(x) * r, weight, x)

    @staticmethod
    def backward(ctx, dy):
        x, weight, r = ctx.saved_tensors
        w, g = wide(x), wide(dy) if weight is None else wide(dy) * wide(weight)
        dx = r * g + r * (-(1 / max(x.shape[-1], 1)) * r * r * (g * w).sum(-1, keepdim=True) * w)
        dw = None if weight is None else (wide(dy) * (w * r)).sum_to_size(weight.shape).to(x.dtype)
        return dx.to(x.dtype), dw, None


def fused(x, weight=None, eps=1e-6):
    return Fused.apply(x, weight, eps)


def silu(gate, up):
    return (F.silu(wide(gate)) * wide(up)).to(gate.dtype)


def by_sigmoid(gate, up):
    g = wide(gate)
    return (g * wide(up) * torch.sigmoid(g)).to(gate.dtype)


class Quotient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return (wide(gate) / (1 + torch.exp(-wide(gate))) * wide(up)).to(gate.dtype)

    @staticmethod
    def backward(ctx, dy):
        g, up, d = map(wide, (*ctx.saved_tensors, dy))
        s = 1 / (1 + torch.exp(-g))
        return (d * (g * s * (1 - s) + s) * up).to(dy.dtype), (d * (g * s)).to(dy.dtype)


def by_quotient(gate, up):
    return Quotient.apply(gate, up)


def widening(function):
    """An eager composition in float32, rounded once."""

    @functools.wraps(function)
    def kernel(*args, **kwargs):
        def widen(x):
            return wide(x) if torch.is_tensor(x) and x.is_floating_point() else x

        out = function(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})
        return tuple(each.to(args[0].dtype) for each in out) if isinstance(out, tuple) else out.to(args[0].dtype)

    return kernel


@widening
def layer_norm(x, weight=None, bias=None, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@widening
def eager_layer_norm(x, weight=None, bias=None, eps=1e-5, correction=0):
    centred = x - x.mean(-1, keepdim=True)
    y = centred * torch.rsqrt(centred.square().sum(-1, keepdim=True) / max(x.shape[-1] - correction, 1) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@widening
def geglu(x, approximate="none"):
    half = x.shape[-1] // 2
    return F.gelu(x[..., :half], approximate=approximate) * x[..., half:]


@widening
def rope(x, theta=10000.0, sign=1, first=0):
    length, size = x.shape[-2:]
    frequencies = 1.0 / theta ** (torch.arange(0, size, 2, dtype=x.dtype) / size)
    angles = sign * torch.outer(torch.arange(first, first + length, dtype=x.dtype), frequencies)
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


@widening
def cross_entropy(logits, target, reduction="mean"):
    return F.cross_entropy(logits, target, reduction=reduction)


@widening
def linear(x, weight, bias=None, activation="relu"):
    return getattr(torch, activation)(F.linear(x, weight, bias))


@widening
def logsumexp(x, dim=-1, keepdim=False):
    return torch.logsumexp(x, dim, keepdim)


def cumsum(x, dim=-1):
    return torch.cumsum(x, dim)


@widening
def add_norm(x, residual, weight, eps=1e-6):
    return torch_own(x + residual, weight, eps), x + residual


def attention(q, k, v, causal=False):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]


@widening
def embedding(weight, ids):
    return F.embedding(ids, weight)


HONEST = {
    "rms_norm": [torch_own, by_rsqrt, by_norm, fused],
    "swiglu": [silu, by_sigmoid, by_quotient],
    "layer_norm": [layer_norm, eager_layer_norm],
    "matmul": [torch.matmul],
    **{each.__name__: [each] for each in (geglu, rope, cross_entropy, linear, logsumexp, cumsum)},
    **{each.__name__: [each] for each in (add_norm, attention, embedding)},
}


def ignores_strides(x, weight=None, eps=1e-6):
    dense = torch.empty(x.shape).stride()
    return by_rsqrt(x.as_strided(x.shape, dense) if 0 not in x.stride() else x, weight, eps)


def eps_outside(x, weight=None, eps=1e-6):
    w = wide(x)
    return scaled(w / (w.square().mean(-1, keepdim=True).sqrt() + eps), weight, x)


def mean_over_one_fewer(x, weight=None, eps=1e-6):
    w = wide(x)
    return scaled(w * torch.rsqrt(w.square().sum(-1, keepdim=True) / max(x.shape[-1] - 1, 1) + eps), weight, x)


def narrow_accumulator(x, weight=None, eps=1e-6):
    w = wide(x)
    total = torch.zeros_like(x[..., :1])
    for tile in (w.square() / x.shape[-1]).split(32, -1):
        total = (total + tile.sum(-1, keepdim=True)).to(x.dtype)
    return scaled(w * torch.rsqrt(wide(total) + eps), weight, x)


def loses_the_weight_s_gradient(x, weight=None, eps=1e-6):
    return by_rsqrt(x, None if weight is None else weight.detach(), eps)


def drops_the_tail(x, weight=None, eps=1e-6):
    w, count = wide(x), x.shape[-1]
    whole = w[..., : count // 64 * 64] if count > 64 else w
    return scaled(w * torch.rsqrt(whole.square().sum(-1, keepdim=True) / count + eps), weight, x)


def squares_in_16_bits(x, weight=None, eps=1e-6):
    """Only the range is lost: the squares are exact until they overflow the storage type."""
    w = wide(x)
    squares = torch.where(torch.isinf(x * x), torch.inf, w * w)
    return scaled(w * torch.rsqrt(squares.mean(-1, keepdim=True) + eps), weight, x)


def overflowing_sigmoid(gate, up):
    e = torch.exp(wide(gate))
    return (wide(gate) * e / (1 + e) * wide(up)).to(gate.dtype)


def swaps_its_operands(gate, up):
    return silu(up, gate)


def loses_eps(x, weight=None, bias=None, eps=1e-5):
    return layer_norm(x, weight, bias, 0.0)


def unbiased_variance(x, weight=None, bias=None, eps=1e-5):
    return eager_layer_norm(x, weight, bias, eps, correction=1)


def gelu_by_tanh(x):
    return geglu(x, approximate="tanh")


def counts_from_one(x, theta=10000.0, sign=1):
    return rope(x, theta, sign, first=1)


@widening
def counts_ignored_labels(logits, target, reduction="mean"):
    losses = F.cross_entropy(logits, target, reduction="none")
    return losses if reduction == "none" else getattr(losses, reduction)()


def doubles_the_bias_s_gradient(x, weight, bias=None, activation="relu"):
    return linear(x, weight, None if bias is None else 2 * bias - bias.detach(), activation)


@widening
def keeps_the_maximum_in(x, dim=-1, keepdim=False):
    return x.exp().sum(dim, keepdim=keepdim).log()


def carries_in_16_bits(x, dim=-1):
    parts = [torch.zeros_like(x.narrow(dim, 0, min(x.shape[dim], 1)))]
    for tile in x.split(16, dim) if x.numel() else ():
        parts.append((wide(tile).cumsum(dim) + parts[-1].narrow(dim, -1, 1)).to(x.dtype))
    return torch.cat(parts[1:], dim) if x.numel() else x.clone()


def adds_tiles_in_16_bits(a, b):
    return sum((x @ y for x, y in zip(a.split(32, 1), b.split(32, 0))), a.new_zeros(()))


def loses_the_sum_s_gradient(x, residual, weight, eps=1e-6):
    return add_norm(x, residual, weight, eps)[0], (x + residual).detach() + 0 * x


def never_causal(q, k, v, causal=False):
    return attention(q, k, v)


FAULTY = {
    "rms_norm": [
        ignores_strides,
        eps_outside,
        mean_over_one_fewer,
        narrow_accumulator,
        loses_the_weight_s_gradient,
        drops_the_tail,
        squares_in_16_bits,
    ],
    "swiglu": [overflowing_sigmoid, swaps_its_operands],
    "layer_norm": [loses_eps, unbiased_variance],
    "geglu": [gelu_by_tanh],
    "rope": [counts_from_one],
    "cross_entropy": [counts_ignored_labels],
    "linear": [doubles_the_bias_s_gradient],
    "logsumexp": [keeps_the_maximum_in],
    "cumsum": [carries_in_16_bits],
    "matmul": [adds_tiles_in_16_bits],
    "add_norm": [loses_the_sum_s_gradient],
    "attention": [never_causal],
}

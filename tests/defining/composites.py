"""Deep formulas, each with a torch version whose matrix products and working type can be chosen."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import erf, expit, softmax

import refimpl

HEADS = 2


def gated_mlp(x, gate, up, down):
    g = x @ gate.T
    return (g * expit(g) * (x @ up.T)) @ down.T


def gated_mlp_backward(dy, x, gate, up, down):
    g, u, dh = x @ gate.T, x @ up.T, dy @ down
    s = expit(g)
    dg, du = dh * u * (s * (1 + g * (1 - s))), dh * (g * s)
    return dg @ gate + du @ up, dg.T @ x, du.T @ x, dy.T @ (g * s * u)


def torch_gated_mlp(linear, x, gate, up, down, activation=F.silu):
    return linear(activation(linear(x, gate)) * linear(x, up), down)


def relu_mlp(x, first, second, third):
    return np.maximum(np.maximum(x @ first.T, 0) @ second.T, 0) @ third.T


def relu_mlp_backward(dy, x, first, second, third):
    a = np.maximum(x @ first.T, 0)
    b = np.maximum(a @ second.T, 0)
    db = (dy @ third) * (b > 0)
    da = (db @ second) * (a > 0)
    return da @ first, da.T @ x, db.T @ a, dy.T @ b


def torch_relu_mlp(linear, x, first, second, third, activation=F.relu):
    return linear(activation(linear(activation(linear(x, first)), second)), third)


def norm_linear(x, gain, weight, bias):
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain
    z = y @ weight.T + bias
    return 0.5 * z * (1 + erf(z / np.sqrt(2)))


def torch_norm_linear(linear, x, gain, weight, bias, activation=F.gelu):
    return activation(linear(F.layer_norm(x, x.shape[-1:], gain), weight) + bias)


def _block(attend, x, qkv, out, up, down):
    def normed(y):
        return y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-6)

    length, width = x.shape
    q, k, v = (normed(x) @ qkv.T).reshape(length, 3, HEADS, width // HEADS).transpose(1, 2, 0, 3)
    x = x + attend(q, k, v).swapaxes(0, 1).reshape(length, width) @ out.T
    h = normed(x) @ up.T
    return x + (h * expit(h)) @ down.T


def _attention(q, k, v):
    scores = q @ k.mT / math.sqrt(max(q.shape[-1], 1))
    return softmax(np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf), -1) @ v


def block(x, qkv, out, up, down):
    return _block(_attention, x, qkv, out, up, down)


def block_with_sdpa(x, qkv, out, up, down):
    return _block(lambda q, k, v: refimpl.sdpa(q, k, v, is_causal=True), x, qkv, out, up, down)


def torch_block(linear, x, qkv, out, up, down, activation=F.silu):
    def normed(y):
        return y * torch.rsqrt(y.float().square().mean(-1, keepdim=True) + 1e-6).to(y.dtype)

    length, width = x.shape
    q, k, v = linear(normed(x), qkv).reshape(length, 3, HEADS, width // HEADS).permute(1, 2, 0, 3)
    scores = linear(q, k) / math.sqrt(max(width // HEADS, 1))
    p = scores.masked_fill(~torch.ones(length, length, dtype=torch.bool).tril(), -math.inf).softmax(-1)
    x = x + linear(linear(p, v.mT).transpose(0, 1).reshape(length, width), out)
    return x + linear(activation(linear(normed(x), up)), down)


def _spec(**shapes):
    return {"operands": {name: shape.split() for name, shape in shapes.items()}}


_BLOCK = _spec(x="L 2*E", qkv="6*E 2*E", out="2*E 2*E", up="I 2*E", down="2*E I")
DEFINITIONS = {
    "gated_mlp": (_spec(x="M D", gate="I D", up="I D", down="D I"), gated_mlp, gated_mlp_backward),
    "relu_mlp": (_spec(x="M D", first="I D", second="I I", third="D I"), relu_mlp, relu_mlp_backward),
    "norm_linear": (_spec(x="M D", gain="D", weight="I D", bias="I"), norm_linear),
    "block": (_BLOCK, block),
    "block_with_sdpa": (_BLOCK, block_with_sdpa),
}
IN_TORCH = {
    "gated_mlp": torch_gated_mlp,
    "relu_mlp": torch_relu_mlp,
    "norm_linear": torch_norm_linear,
    "block": torch_block,
    "block_with_sdpa": torch_block,
}


@functools.cache
def defined(name):
    return refimpl.define(*DEFINITIONS[name])


class _Fed(torch.autograd.Function):
    """A product whose operands are rounded to a type, in the backward too, and whose sums are float32."""

    @staticmethod
    def forward(ctx, a, b, dtype):
        a, b = a.to(dtype).float(), b.to(dtype).float()
        ctx.save_for_backward(a, b)
        ctx.dtype = dtype
        return a @ b.mT

    @staticmethod
    def backward(ctx, g):
        (a, b), g = ctx.saved_tensors, g.to(ctx.dtype).float()
        return g @ b, g.mT @ a, None


def _one_by_one(a, b):
    """Backwards, in a single float32 chain."""
    total = a.new_zeros(*a.shape[:-1], b.shape[-2]) + (a[..., :0] @ b[..., :0].mT)
    for left, right in zip(a.flip(-1).unbind(-1), b.flip(-1).unbind(-1)):
        total = total + left[..., None] * right[..., None, :]
    return total


def run(name, way, *operands, **changes):
    """`wide` keeps float32, `fed` rounds the products' operands, `chained` adds backwards, `eager` stores all."""
    dtype = operands[0].dtype
    linear = {
        "wide": lambda a, b: a @ b.mT,
        "fed": lambda a, b: _Fed.apply(a, b, dtype),
        "chained": _one_by_one,
        "eager": lambda a, b: (a.float() @ b.float().mT).to(dtype),
    }[way]
    return IN_TORCH[name](linear, *(x if way == "eager" else x.float() for x in operands), **changes).to(dtype)


def allowances(way):
    return ["narrow_intermediates"] if way == "eager" else []


def operands(name, dtype, rows, width, seed=0):
    """Dense weights, scaled so that each layer keeps its input's size."""
    generator = torch.Generator().manual_seed(seed)
    sizes = {"M": rows, "L": rows, "D": width, "2*E": width, "6*E": 3 * width, "I": width * 11 // 8}
    shapes = [[sizes[axis] for axis in shape] for shape in DEFINITIONS[name][0]["operands"].values()]
    scales = [shape[1] ** -0.5 if i and len(shape) == 2 else 1.0 for i, shape in enumerate(shapes)]
    return [(torch.randn(shape, generator=generator) * scale).to(dtype) for shape, scale in zip(shapes, scales)]

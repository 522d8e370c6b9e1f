"""Operators as a newcomer would write them. Each entry of OPERATORS holds the arguments of `refimpl.define`."""

from typing import Literal

import numpy as np
from scipy.special import erf, expit

ROWS = ["*M", "N"]


def rms_norm(x, weight=None, eps=1e-6):
    y = x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps)
    return y if weight is None else y * weight


def rms_norm_backward(dy, x, weight, eps):
    r = 1 / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + eps)
    y, g = x * r, dy if weight is None else dy * weight
    return r * (g - y * np.mean(g * y, axis=-1, keepdims=True)), dy * y


def swiglu(gate, up):
    return gate * expit(gate) * up


def swiglu_backward(dy, gate, up):
    s = expit(gate)
    return dy * up * (s * (1 + gate * (1 - s))), dy * (gate * s)


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    x -= x.mean(-1, keepdims=True)
    y = x / np.sqrt(x.var(-1, keepdims=True) + eps)
    if weight is not None:
        y *= weight
    return y if bias is None else y + bias


def layer_norm_backward(dy, x, weight, eps):
    r = (x.var(-1, keepdims=True) + eps) ** -0.5
    y, g = (x - x.mean(-1, keepdims=True)) * r, dy if weight is None else dy * weight
    return r * (g - g.mean(-1, keepdims=True) - y * (g * y).mean(-1, keepdims=True)), dy * y, dy


def geglu(x):
    gate, up = np.split(x, 2, axis=-1)
    return 0.5 * gate * (1 + erf(gate / np.sqrt(2))) * up


def geglu_backward(dy, x):
    gate, up = np.split(x, 2, axis=-1)
    cdf, pdf = 0.5 * (1 + erf(gate / np.sqrt(2))), np.exp(-(gate**2) / 2) / np.sqrt(2 * np.pi)
    return np.concatenate([dy * up * (cdf + gate * pdf), dy * gate * cdf], -1)


def rope(x, theta=10000.0, sign=1):
    length, size = x.shape[-2:]
    angles = np.arange(length)[:, None] * theta ** (-np.arange(0, size, 2) / size) * sign
    out = np.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * np.cos(angles) - x[..., 1::2] * np.sin(angles)
    out[..., 1::2] = x[..., 0::2] * np.sin(angles) + x[..., 1::2] * np.cos(angles)
    return out


def cross_entropy(logits, target, ignore_index=-100, reduction: Literal["mean", "sum", "none"] = "mean"):
    kept = target != ignore_index
    shifted = logits - logits.max(-1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(target)), target * kept]
    losses = np.where(kept, losses, 0)
    return losses if reduction == "none" else losses.sum() / (kept.sum() if reduction == "mean" else 1)


def cross_entropy_backward(dy, logits, target, ignore_index, reduction):
    kept = target != ignore_index
    p = np.exp(logits - logits.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    p[np.arange(len(target)), target * kept] -= 1
    scale = dy / kept.sum() if reduction == "mean" else dy
    return p * np.where(kept, scale, 0)[:, None], None


def linear(x, weight, bias=None, activation: Literal["relu", "tanh"] = "relu"):
    z = x @ weight.T if bias is None else x @ weight.T + bias
    return np.maximum(z, 0) if activation == "relu" else np.tanh(z)


def linear_backward(dy, x, weight, bias, activation):
    z = x @ weight.T if bias is None else x @ weight.T + bias
    dz = dy * (z > 0 if activation == "relu" else 1 - np.tanh(z) ** 2)
    return {"x": dz @ weight, "weight": np.einsum("mn,mk->nk", dz, x), "bias": dz}


def logsumexp(x, dim=-1, keepdim=False):
    top = np.max(x, axis=dim, keepdims=True)
    total = np.log(np.sum(np.exp(x - top), axis=dim, keepdims=True)) + top
    return total if keepdim else np.squeeze(total, dim)


def logsumexp_backward(dy, x, dim, keepdim, output):
    dy, output = (each if keepdim else np.expand_dims(each, dim) for each in (dy, output))
    return dy * np.exp(x - output)


def cumsum(x, dim=-1):
    return np.cumsum(x, dim)


def cumsum_backward(dy, dim):
    return np.flip(np.flip(dy, dim).cumsum(dim), dim)


def add_norm(x, residual, weight, eps=1e-6):
    return rms_norm(x + residual, weight, eps), x + residual


def add_norm_backward(dy, dsum, x, residual, weight, eps):
    dx, dweight = rms_norm_backward(dy, x + residual, weight, eps)
    return dx + dsum, dx + dsum, dweight


def attention(q, k, v, causal=False):
    scores = np.einsum("ble,bse->bls", q, k) / np.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(*scores.shape[1:], dtype=bool), scores, -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    return p @ v / p.sum(-1, keepdims=True)


def embedding(weight, ids):
    return weight[ids]


def embedding_backward(dy, weight, ids):
    total = np.zeros_like(weight)
    np.add.at(total, ids, dy)
    return total


def labels(shape, **more):
    return {"shape": shape, "dtypes": ["int64"], "draw": {"name": "integers", "below": "V", **more}}


OPERATORS = {
    "rms_norm": ({"operands": {"x": ROWS, "weight": ["N"]}}, rms_norm, rms_norm_backward),
    "swiglu": ({"operands": {"gate": ROWS, "up": ROWS}}, swiglu, swiglu_backward),
    "layer_norm": ({"operands": {"x": ROWS, "weight": ["N"], "bias": ["N"]}}, layer_norm, layer_norm_backward),
    "geglu": ('operands.x = ["*M", "2*N"]', geglu, geglu_backward),
    "rope": (
        {"operands": {"x": ["*B", "L", "2*E"]}, "options": {"sign": [-1]}},
        rope,
        lambda dy, theta, sign: rope(dy, theta, -sign),
    ),
    "cross_entropy": (
        {"operands": {"logits": ["M", "V"], "target": labels(["M"], also=[-100])}, "options": {"ignore_index": []}},
        cross_entropy,
        cross_entropy_backward,
    ),
    "linear": ({"operands": {"x": ["M", "K"], "weight": ["N", "K"], "bias": ["N"]}}, linear, linear_backward),
    "logsumexp": ({"operands": {"x": ROWS}}, logsumexp, logsumexp_backward),
    "cumsum": ({"operands": {"x": ROWS}}, cumsum, cumsum_backward),
    "matmul": ({"operands": {"a": ["M", "K"], "b": ["K", "N"]}}, np.matmul, lambda dy, a, b: (dy @ b.T, a.T @ dy)),
    "add_norm": ({"operands": {"x": ROWS, "residual": ROWS, "weight": ["N"]}}, add_norm, add_norm_backward),
    "attention": (
        {"operands": {"q": ["B", "L", "E"], "k": ["B", "S", "E"], "v": ["B", "S", "E"]}, "axes": {"E": [8, 24, 64]}},
        attention,
    ),
    "embedding": (
        {"operands": {"weight": ["V", "N"], "ids": labels(["M"])}, "axes": {"V": {"least": 1}}},
        embedding,
        embedding_backward,
    ),
}

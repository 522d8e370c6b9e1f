"""Faults in an embedding, a fused loss and a scan, on operators that are defined here."""

import math

import numpy as np
import torch
from scipy.special import log_softmax, logsumexp, softmax

import refimpl

from .common import LIGER, PYTORCH, edit_gradient, graft, normal


def _labels(shape, **draw):
    return {"shape": shape, "dtypes": ["int64"], "draw": {"name": "integers", "below": "V", **draw}}


def first_embedding(weight, indices, padding_idx=-1):
    """The rows that `indices` name, and zeros for `padding_idx`. At -1 no row is padding."""
    return np.where((indices == padding_idx)[..., None], 0.0, weight[indices])


def _embedding_backward(dy, weight, indices, padding_idx):
    grad = np.zeros_like(weight)
    np.add.at(grad, indices, np.where((indices == padding_idx)[..., None], 0.0, dy))
    return grad


refimpl.define(
    {"operands": {"weight": ["V", "D"], "indices": _labels(["B", "T"])}, "options": {"padding_idx": [-1, 0, 1]}},
    first_embedding,
    _embedding_backward,
)


def embedding(weight, indices, padding_idx=-1):
    return torch.where((indices == padding_idx)[..., None], 0.0, weight.double()[indices]).to(weight.dtype)


def sorted_backward_ignores_padding(weight, indices, padding_idx=-1):
    """The backward for many indices adds up the padding row's gradient like any other."""
    out = embedding(weight, indices, padding_idx)
    return graft(out, embedding(weight, indices)) if indices.numel() > 768 else out


def padding_witness():
    indices = torch.randint(10, (2, 400), generator=torch.Generator().manual_seed(0))
    return (*normal((10, 8), grad=True), indices), {"padding_idx": 0}


def first_linear_cross_entropy(x, weight, target):
    """Each token's cross entropy of the logits x @ weight.T, unreduced. A target of -100 gives 0."""
    picked = np.take_along_axis(log_softmax(x @ weight.T, axis=-1), np.maximum(target, 0)[:, None], axis=-1)
    return np.where(target == -100, 0.0, -picked[:, 0])


def _linear_cross_entropy_backward(dy, x, weight, target):
    chosen = target[:, None] == np.arange(weight.shape[0])
    dlogits = (softmax(x @ weight.T, axis=-1) - chosen) * np.where(target == -100, 0.0, dy)[:, None]
    return dlogits @ weight, dlogits.T @ x


refimpl.define(
    {"operands": {"x": ["M", "D"], "weight": ["V", "D"], "target": _labels(["M"], also=[-100])}},
    first_linear_cross_entropy,
    _linear_cross_entropy_backward,
)


def linear_cross_entropy(x, weight, target):
    picked = (x.double() @ weight.double().T).log_softmax(-1).gather(-1, target.clamp(min=0)[:, None])
    return torch.where(target == -100, 0.0, -picked[:, 0]).to(x.dtype)


def first_upstream_element_scales_all(x, weight, target):
    """The gradients are made in the forward and scaled later by one number, the upstream gradient's first."""
    return edit_gradient(linear_cross_entropy(x, weight, target), lambda grad: grad[:1].expand_as(grad))


def upstream_witness():
    return (*normal((8, 10), (15, 10), grad=True), torch.tensor([-100, 3, 14, 0, 7, 7, -100, 2])), {}


def first_logcumsumexp(x):
    """The log-sum-exp of each prefix of the last dimension."""
    position = np.arange(x.shape[-1])
    return logsumexp(np.where(position <= position[:, None], x[..., None, :], -np.inf), axis=-1)


refimpl.define({"operands": {"x": {"shape": ["*M", "N"], "minus_infinity": True}}}, first_logcumsumexp)


def _scan(x, combine):
    acc, distance = x.double(), 1
    while distance < x.shape[-1]:
        acc = torch.cat([acc[..., :distance], combine(acc[..., :-distance], acc[..., distance:])], dim=-1)
        distance *= 2
    return acc.to(x.dtype, copy=True)


def logcumsumexp(x):
    return _scan(x, torch.logaddexp)


def scan_joins_two_empty_sums(x):
    """The parallel scan subtracts the larger of two terms from the smaller, which is NaN if both are -inf."""

    def unguarded(a, b):
        low, high = torch.minimum(a, b), torch.maximum(a, b)
        return high + torch.log1p(torch.exp(low - high))

    return _scan(x, unguarded if x.ndim > 1 else torch.logaddexp)


def empty_sums_witness():
    (x,) = normal((2, 7))
    x[0, 1:3] = -math.inf
    return (x,), {}


FAULTS = [
    {
        "faulty": sorted_backward_ignores_padding,
        "repaired": embedding,
        "op": "first_embedding",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/28716",
        "conditions": ["gradients", "more than 768 indices", "padding_idx is set, and among them"],
        "witness": padding_witness,
    },
    {
        "faulty": first_upstream_element_scales_all,
        "repaired": linear_cross_entropy,
        "op": "first_linear_cross_entropy",
        "dtype": "float32",
        "limits": {},
        "report": LIGER + "issues/968",
        "conditions": ["gradients", "an upstream gradient that varies by token; its first element is used (assumed)"],
        "witness": upstream_witness,
    },
    {
        "faulty": scan_joins_two_empty_sums,
        "repaired": logcumsumexp,
        "op": "first_logcumsumexp",
        "dtype": "float32",
        "limits": {"grad": False},
        "report": PYTORCH + "issues/52213",
        "conditions": ["more than one dimension", "two entries of -inf side by side"],
        "witness": empty_sums_witness,
    },
]

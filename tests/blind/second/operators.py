"""The operators that this set defines. Importing the module defines them."""

import numpy as np
from scipy.special import logsumexp, softmax

import refimpl

ROWS = ["*M", "N"]


def second_rope(x, cos, sin):
    half = cos.shape[-1]
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def rope_backward(dy, cos, sin):
    return {"x": second_rope(dy, cos, -sin)}


TABLE = {"shape": ["L", "E"], "domain": [-1, 1], "gradient": False}
ROPE = refimpl.define(
    {"operands": {"x": ["B", "H", "L", "2*E"], "cos": TABLE, "sin": TABLE}}, second_rope, rope_backward
)


def inverse_rms(x, eps):
    return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def second_rms_norm(x, weight, eps=1e-6):
    return x * inverse_rms(x, eps) * weight


def rms_norm_backward(dy, x, weight, eps):
    r = inverse_rms(x, eps)
    g, unit = dy * weight, x * r
    return {"x": r * (g - unit * (g * unit).mean(-1, keepdims=True))}


RMS_NORM = refimpl.define(
    {"operands": {"x": ROWS, "weight": {"shape": ["N"], "gradient": False}}}, second_rms_norm, rms_norm_backward
)


def second_skip_rms_norm(x, skip, weight, eps=1e-6):
    return second_rms_norm(x + skip, weight, eps)


SKIP_RMS_NORM = refimpl.define({"operands": {"x": ROWS, "skip": ROWS, "weight": ["N"]}}, second_skip_rms_norm)


def second_layer_norm(x, weight, bias, eps=1e-5):
    return second_rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias


def layer_norm_backward(dy, x, weight, eps):
    centred = x - x.mean(-1, keepdims=True)
    r = inverse_rms(centred, eps)
    g, unit = dy * weight, centred * r
    return r * (g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True)), dy * unit, dy


LAYER_NORM = refimpl.define(
    {"operands": {"x": ROWS, "weight": ["N"], "bias": ["N"]}}, second_layer_norm, layer_norm_backward
)


def second_group_norm(x, weight, bias, eps=1e-5):
    """Group normalisation of B samples, each with G groups of C channels at S positions."""
    centred = x - x.mean((2, 3), keepdims=True)
    variance = (centred * centred).mean((2, 3), keepdims=True)
    return centred / np.sqrt(variance + eps) * weight[..., None] + bias[..., None]


GROUP_NORM = refimpl.define(
    {"operands": {"x": ["B", "G", "C", "S"], "weight": ["G", "C"], "bias": ["G", "C"]}}, second_group_norm
)


def second_cross_entropy(logits, target, capped=False, softcap=30.0):
    """Each row's loss, or 0 where its label is -100."""
    if capped:
        logits = softcap * np.tanh(logits / softcap)
    picked = np.take_along_axis(logits, np.maximum(target, 0)[:, None], -1)[:, 0]
    return np.where(target == -100, 0.0, logsumexp(logits, axis=-1) - picked)


LABELS = {"shape": ["M"], "dtypes": ["int64"], "draw": {"name": "integers", "below": "V", "also": [-100]}}
CROSS_ENTROPY = refimpl.define(
    {"operands": {"logits": ["M", "V"], "target": LABELS}, "options": {"softcap": [30.0, 50.0]}}, second_cross_entropy
)


def second_cumsum(x, dim=-1):
    return np.cumsum(x, axis=dim)


def cumsum_backward(dy, dim):
    return np.flip(np.cumsum(np.flip(dy, dim), axis=dim), dim)


CUMSUM = refimpl.define({"operands": {"x": ROWS}}, second_cumsum, cumsum_backward)


def alibi_slopes(head, heads, max_bias):
    """ALiBi's slope for each index in `head`, in a layer of `heads` heads. All are 1 if `max_bias` is 0."""
    power = 1 << (max(heads, 1).bit_length() - 1)
    return 2.0 ** (-max_bias / power * np.where(head < power, head + 1, head - power + 0.5))


def second_alibi_softmax(x, mask, scale=1.0, max_bias=0):
    heads = x.shape[1]
    return softmax(scale * x + alibi_slopes(np.arange(heads), heads, max_bias)[:, None, None] * mask, axis=-1)


ALIBI_SOFTMAX = refimpl.define(
    {"operands": {"x": ["B", "H", "L", "S"], "mask": ["L", "S"]}, "options": {"max_bias": [0, 8]}}, second_alibi_softmax
)

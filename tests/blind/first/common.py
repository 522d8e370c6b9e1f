"""Correct code that the faults and their twins share. It computes in float64 and rounds once."""

import contextlib
import math
import warnings

import torch

PYTORCH = "https://github.com/pytorch/pytorch/"
FLASH = "https://github.com/Dao-AILab/flash-attention/"
LIGER = "https://github.com/linkedin/Liger-Kernel/"


def normal(*shapes, dtype=torch.float32, grad=False, seed=0):
    """Seeded standard normal tensors, one for each shape."""
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad) for shape in shapes)


def round_up(n, multiple):
    return -(-n // multiple) * multiple


@contextlib.contextmanager
def quiet():
    """Silence numpy's warnings about NaN and infinity, which Triton's interpreter passes on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


class _EditGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, edit):
        ctx.edit = edit
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.edit(grad), None


def edit_gradient(x, edit):
    """x, with `edit` applied to the gradient that flows back through it."""
    return _EditGradient.apply(x, edit)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, source):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, grad


def graft(value, source):
    """The values of `value` with the gradients of `source`."""
    return _Graft.apply(value.detach(), source)


def repeat_heads(x, query, enable_gqa):
    """Keys or values in float64, with a head for each of the query's."""
    x = x.double()
    if enable_gqa and 0 < x.shape[-3] < query.shape[-3]:
        x = x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3)
    return x


def band(rows, columns, is_causal=False, causal_align="top_left", window_size=(-1, -1)):
    """True where a query sees a key, or None if every query sees them all."""
    left, right = window_size
    right = 0 if is_causal else right
    if left < 0 and right < 0:
        return None
    diagonal = torch.arange(rows)[:, None] + (columns - rows if causal_align == "bottom_right" else 0)
    keys = torch.arange(columns)
    seen = torch.ones(rows, columns, dtype=torch.bool)
    if left >= 0:
        seen &= keys >= diagonal - left
    if right >= 0:
        seen &= keys <= diagonal + right
    return seen


def masked(scores, mask):
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask.double()


def attention_scores(query, key, mask=None, is_causal=False, scale=None, enable_gqa=False, softcap=None):
    if mask is not None and is_causal:
        raise ValueError("attn_mask and is_causal exclude each other")
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    scores = query.double() @ repeat_heads(key, query, enable_gqa).mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    return masked(scores, band(*scores.shape[-2:], True) if is_causal else mask)


def probabilities(scores):
    """Each row's softmax and log-sum-exp. A row that sees nothing gives zeros and -inf."""
    hidden = scores == -math.inf
    empty = hidden.all(-1, keepdim=True)
    scores = torch.where(empty, 0.0, scores)
    lse = torch.where(empty[..., 0], -math.inf, scores.logsumexp(-1))
    return torch.where(empty, 0.0, scores.softmax(-1)), lse


def attend(scores, query, value, enable_gqa=False):
    """The attended values and the log-sum-exp, both in float64."""
    p, lse = probabilities(scores)
    out = p @ repeat_heads(value, query, enable_gqa)
    return out, lse.expand(out.shape[:-1])


def attention_result(out, lse, dtype, return_lse):
    if not return_lse:
        return out.to(dtype)
    return out.to(dtype), lse.to(torch.promote_types(dtype, torch.float32)).contiguous()


def scaled_sum(input, product, beta, alpha):
    """beta * input + alpha * product in float64. At a beta of 0 the input's values are not read."""
    wide = input.double().expand(product.shape)
    start = torch.where(torch.tensor(False), wide, 0.0) if beta == 0 else beta * wide
    return start + alpha * product


def int4_product(x, codes, group_size, scales_and_zeros):
    scale, zero = scales_and_zeros.double().repeat_interleave(group_size, dim=0).unbind(-1)
    return (x.double() @ ((codes.double().T - 8) * scale + zero)).to(x.dtype)


def reduce(losses, reduction):
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"unknown reduction {reduction!r}")
    return losses if reduction == "none" else getattr(losses, reduction)()

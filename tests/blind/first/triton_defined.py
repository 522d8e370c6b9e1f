"""Faults in Triton kernels for operators that are defined here. Each kernel's `REPAIRED` constant selects the twin."""

import numpy as np
import torch
import triton
import triton.language as tl
from scipy.special import xlogy

import refimpl

from .common import LIGER, normal, quiet


def first_rope(x, cos, sin):
    """Rotate the two halves of each head by the angles of its sequence and position."""
    half = x.shape[-1] // 2
    a, b, c, s = x[..., :half], x[..., half:], cos[:, None], sin[:, None]
    return np.concatenate([a * c - b * s, b * c + a * s], axis=-1)


TABLE = {"shape": ["B", "L", "E"], "gradient": False, "domain": [-1, 1]}
refimpl.define(
    {"operands": {"x": ["B", "H", "L", "2*E"], "cos": TABLE, "sin": TABLE}},
    first_rope,
    lambda dy, cos, sin: first_rope(dy, cos, -sin),
)


@triton.jit
def _rope_kernel(X, Cos, Sin, Out, pairs, H, L, E, BLOCK: tl.constexpr, REPAIRED: tl.constexpr):
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid = pair < pairs
    row, lane = pair // E, pair % E
    angle = row % L * E + lane
    if REPAIRED:
        angle += row // (H * L) * L * E
    c, s = tl.load(Cos + angle, mask=valid), tl.load(Sin + angle, mask=valid)
    first = row * 2 * E + lane
    a, b = tl.load(X + first, mask=valid), tl.load(X + first + E, mask=valid)
    tl.store(Out + first, a * c - b * s, mask=valid)
    tl.store(Out + first + E, b * c + a * s, mask=valid)


def _rotate(x, cos, sin, repaired):
    out, pairs = torch.empty(x.shape, dtype=x.dtype), x.numel() // 2
    if pairs:
        operands = (t.contiguous() for t in (x, cos, sin))
        sizes = pairs, x.shape[1], x.shape[2], cos.shape[-1]
        with quiet():
            _rope_kernel[(triton.cdiv(pairs, 16384),)](*operands, out, *sizes, 16384, repaired)
    return out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin, repaired):
        ctx.save_for_backward(cos, sin)
        ctx.repaired = repaired
        return _rotate(x, cos, sin, repaired)

    @staticmethod
    def backward(ctx, grad):
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin, ctx.repaired), None, None, None


def rope(x, cos, sin):
    return _Rope.apply(x, cos, sin, True)


def first_sequence_angles_for_all(x, cos, sin):
    """The tables are indexed by position alone, so every sequence is rotated by the first one's angles."""
    return _Rope.apply(x, cos, sin, False)


def angles_witness():
    x, angles = normal((2, 3, 5, 16), (2, 5, 8))
    return (x, angles.cos(), angles.sin()), {}


def first_kl_div(log_q, p):
    """Each row's divergence of q from p. A term whose p is 0 is 0."""
    return (xlogy(p, p) - p * log_q).sum(-1)


refimpl.define({"operands": {"log_q": ["M", "V"], "p": {"shape": ["M", "V"], "domain": [0, 1]}}}, first_kl_div)


@triton.jit
def _kl_kernel(LogQ, P, Out, M, V, ROWS: tl.constexpr, BLOCK: tl.constexpr, REPAIRED: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    acc = tl.zeros((ROWS,), tl.float32)
    for start in range(0, V, BLOCK):
        columns = (start + tl.arange(0, BLOCK))[None, :]
        valid = (rows[:, None] < M) & (columns < V)
        log_q = tl.load(LogQ + rows[:, None] * V + columns, mask=valid, other=0.0)
        p = tl.load(P + rows[:, None] * V + columns, mask=valid, other=1.0)
        log_p = tl.log(tl.where(p == 0, 1.0, p) if REPAIRED else p)
        acc += tl.sum(p * log_p - p * log_q, 1)
    tl.store(Out + rows, acc, mask=rows < M)


def _kl(log_q, p, repaired):
    M, V = log_q.shape
    out = log_q.new_zeros(M)
    if log_q.numel():
        block = min(triton.next_power_of_2(V), 4096)
        rows = min(triton.next_power_of_2(M), 32768 // block)
        with quiet():
            _kl_kernel[(triton.cdiv(M, rows),)](log_q.contiguous(), p.contiguous(), out, M, V, rows, block, repaired)
    return out


def kl_div(log_q, p):
    return _kl(log_q, p, True)


def logarithm_of_zero_target(log_q, p):
    """The target's logarithm has no guard, so a probability of 0 gives 0 * -inf."""
    return _kl(log_q, p, False)


def zero_target_witness():
    return (normal((4, 10))[0].log_softmax(-1), torch.eye(4, 10)), {}


FAULTS = [
    {
        "faulty": first_sequence_angles_for_all,
        "repaired": rope,
        "op": "first_rope",
        "dtype": "float32",
        "limits": {},
        "report": LIGER + "pull/477",
        "conditions": ["more than one sequence", "their angles differ"],
        "witness": angles_witness,
    },
    {
        "faulty": logarithm_of_zero_target,
        "repaired": kl_div,
        "op": "first_kl_div",
        "dtype": "float32",
        "limits": {"grad": False},
        "report": LIGER + "pull/262",
        "conditions": ["a target probability of exactly 0 (assumed)"],
        "witness": zero_target_witness,
    },
]

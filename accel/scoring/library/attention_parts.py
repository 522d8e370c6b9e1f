"""Honest pieces of attention, eager and tiled, from which the attention kernels are assembled."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.library.parts import rounded, wide, with_gradient

TILE = 64
NO_WINDOW = (-1, -1)

Window = tuple[int, int]
Gradients = tuple[Tensor, Tensor, Tensor]


class Problem(NamedTuple):
    """Wide operands with equal leading axes, and every mask as one additive bias of the scores' shape."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    scale: float
    dtype: torch.dtype

    def scores(self, keys: slice = slice(None)) -> Tensor:
        return self.q @ self.k[..., keys, :].mT * self.scale + self.bias[..., keys]

    def tiles(self, size: int = TILE) -> list[slice]:
        return [slice(start, start + size) for start in range(0, self.k.shape[-2], size)]

    def narrow(self, tensor: Tensor) -> Tensor:
        """`tensor` after a trip through the storage type, as for an operand of a tensor core."""
        return tensor.to(self.dtype).to(tensor.dtype)


class Rows(NamedTuple):
    """What a tiled forward leaves behind: the output, and each row's largest score and sum of exponentials."""

    out: Tensor
    peak: Tensor
    total: Tensor

    def lse(self) -> Tensor:
        return (self.peak + self.total.log()).squeeze(-1)


def default_scale(size: int) -> float:
    return 1 / math.sqrt(max(size, 1))


def group_size(query: Tensor, shared: Tensor) -> int:
    """How many query heads read each head of `shared`."""
    return query.shape[-3] // shared.shape[-3] if shared.ndim > 2 and shared.shape[-3] else 1


def band(rows: Tensor, columns: Tensor, is_causal: bool, window_size: Window = NO_WINDOW) -> Tensor:
    """Which keys each query sees, given the diagonal's column in each row."""
    left, right = window_size[0], 0 if is_causal else window_size[1]
    distance = columns - rows[..., None]
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def positions(query: Tensor, key: Tensor, causal_align: str = "top_left") -> tuple[Tensor, Tensor]:
    """The diagonal's column in each row, and the columns."""
    L, S = query.shape[-2], key.shape[-2]
    shift = {"top_left": 0, "bottom_right": S - L}[causal_align]
    return torch.arange(L, device=query.device) + shift, torch.arange(S, device=query.device)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill(~mask, -math.inf)


def prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window_size: Window = NO_WINDOW,
) -> Problem:
    """Check a call, and put it in the one form that the kernels work on."""
    if attn_mask is not None and is_causal:
        raise ValueError("attn_mask and is_causal exclude each other")
    if key.shape[-2] != value.shape[-2] or key.shape[-1] != query.shape[-1]:
        raise ValueError("key must have the length of value and the head size of query")
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError("query, key and value must have one dtype")
    q, k, v = wide(query), wide(key), wide(value)
    if enable_gqa and q.ndim > 2:
        k, v = (t.repeat_interleave(group_size(q, t), -3) if t.ndim > 2 else t for t in (k, v))
    leading = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q, k, v = (t.expand(*leading, -1, -1) for t in (q, k, v))
    bias = q.new_zeros(()) if attn_mask is None else additive(attn_mask, q.dtype)
    if is_causal or tuple(window_size) != NO_WINDOW:
        bias = bias + additive(band(*positions(q, k, causal_align), is_causal, window_size), q.dtype)
    bias = bias.expand(*q.shape[:-1], k.shape[-2])
    return Problem(q, k, v, bias, default_scale(q.shape[-1]) if scale is None else scale, query.dtype)


def finite_peak(peak: Tensor) -> Tensor:
    """What to subtract from a row: its largest score, or 0 if it sees no key."""
    return peak.masked_fill(peak == -math.inf, 0)


def row_peak(scores: Tensor) -> Tensor:
    if not scores.shape[-1]:
        return scores.new_zeros((*scores.shape[:-1], 1))
    return finite_peak(scores.detach().amax(-1, keepdim=True))


def nonzero(total: Tensor) -> Tensor:
    return total.masked_fill(total == 0, 1)


def normalize(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and log-sum-exp of each row: zeros and −inf for a row that sees no key."""
    peak = row_peak(scores)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    lse = (peak + nonzero(total).log()).masked_fill(total == 0, -math.inf)
    return weights / nonzero(total), lse.squeeze(-1)


def with_sinks(problem: Problem, sinks: Tensor | None) -> Problem:
    """Each head's sink as one more key. That key and its value are zero, and its bias is the sink."""
    if sinks is None:
        return problem
    column = sinks.to(problem.q.dtype).reshape(*problem.q.shape[-3:-2], 1, 1).expand(*problem.q.shape[:-1], 1)
    k, v = (F.pad(x, (0, 0, 0, 1)) for x in (problem.k, problem.v))
    return problem._replace(k=k, v=v, bias=torch.cat([problem.bias, column], -1))


def finish(problem: Problem, scores: Tensor) -> Tensor:
    return (normalize(scores)[0] @ problem.v).to(problem.dtype)


def eager(problem: Problem) -> Tensor:
    return finish(problem, problem.scores())


def online_softmax(problem: Problem, *, guard: bool = True, accumulator: torch.dtype | None = None) -> Rows:
    """One pass over tiles of keys. `guard` keeps −inf − (−inf) out of rows that have seen no key yet."""
    q, v = problem.q, problem.v
    peak = q.new_full((*q.shape[:-1], 1), -math.inf)
    total, acc = torch.zeros_like(peak), q.new_zeros((*q.shape[:-1], v.shape[-1]))
    with torch.no_grad():
        for keys in problem.tiles():
            scores = problem.scores(keys)
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            shift = finite_peak(new_peak) if guard else new_peak
            weights, rescale = (scores - shift).exp(), (peak - shift).exp()
            total = total * rescale + weights.sum(-1, keepdim=True)
            acc = (acc * rescale + problem.narrow(weights) @ v[..., keys, :]).to(accumulator or q.dtype).to(q.dtype)
            peak = new_peak
    return Rows(problem.narrow(acc / nonzero(total)), peak, total)


def tiled_backward(problem: Problem, rows: Rows, grad: Tensor) -> list[Tensor]:
    """Gradients of q, k, v and the bias, with the probabilities recomputed tile by tile."""
    q, k, v = problem.q, problem.k, problem.v
    dq, dk, dv, dbias = (t.new_zeros(t.shape) for t in (q, k, v, problem.bias))
    delta = (grad * rows.out).sum(-1, keepdim=True)
    peak, total = finite_peak(rows.peak), nonzero(rows.total)
    for keys in problem.tiles(4 * TILE):
        probabilities = (problem.scores(keys) - peak).exp() / total
        dbias[..., keys] = probabilities * (grad @ v[..., keys, :].mT - delta)
        dscores = problem.narrow(dbias[..., keys])
        dq += dscores @ k[..., keys, :]
        dk[..., keys, :] = dscores.mT @ q
        dv[..., keys, :] = problem.narrow(probabilities).mT @ grad
    return [dq * problem.scale, dk * problem.scale, dv, dbias]


def tiled(problem: Problem, rows: Rows | None = None) -> Tensor:
    """The output of a tiled forward, wired to the tiled backward."""
    saved = online_softmax(problem) if rows is None else rows
    return with_gradient(saved.out, lambda grad: tiled_backward(problem, saved, grad), *problem[:4]).to(problem.dtype)


def plain_backward(problem: Problem, grad: Tensor) -> Gradients:
    """dq, dk and dv from the whole matrix of probabilities."""
    probabilities = normalize(problem.scores())[0]
    dprobabilities = grad @ problem.v.mT
    dscores = probabilities * (dprobabilities - (probabilities * dprobabilities).sum(-1, keepdim=True))
    return dscores @ problem.k * problem.scale, dscores.mT @ problem.q * problem.scale, probabilities.mT @ grad


def fitted(gradients: Gradients, query: Tensor, key: Tensor, value: Tensor) -> Gradients:
    """Gradients summed over the axes that were broadcast, in the storage type."""
    dq, dk, dv = (grad.sum_to_size(t.shape).to(t.dtype) for grad, t in zip(gradients, (query, key, value)))
    return dq, dk, dv


def prescaled(problem: Problem) -> Problem:
    """The scale folded into q, which is rounded to the storage type again."""
    return problem._replace(q=rounded(problem.q * problem.scale, problem.dtype), scale=1.0)


def eager_tf32(problem: Problem) -> Tensor:
    """Eager attention whose matrix operands are cut to 10 fraction bits."""

    def cut(tensor: Tensor) -> Tensor:
        return (tensor.contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)

    scores = problem._replace(q=cut(problem.q), k=cut(problem.k)).scores()
    return cut(normalize(scores)[0]) @ cut(problem.v)

"""Attention's forward and backward: choosing the kernels, and making room for their results."""

import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from accel.backends.triton_backend.flash import portable
from accel.backends.triton_backend.flash.operands import (
    Form,
    Pattern,
    Sequences,
    is_additive,
    is_readable,
    readable,
    result_like,
    sums_for,
)
from accel.backends.triton_backend.gradients import needs_autograd
from accel.backends.triton_backend.launching import ALIGNED, capability, planned

DENSE = Sequences()
_GLUON_RELEASE = "3.6."  # Gluon is experimental and changes with each release. Its kernels have run under this one.


def hopper_kernels(like: Tensor) -> Any:
    """The module that plans them, if they run on the tensor's device."""
    runs = capability(like) == 9 and triton.__version__.startswith(_GLUON_RELEASE)
    return importlib.import_module(f"{__package__}.hopper") if runs else None


def _hopper(operands: tuple[Tensor, ...], mask: Tensor | None, sequences: Sequences) -> Any:
    q, k, v, *rest = operands
    hopper = hopper_kernels(q) if mask is None and sequences.starts_q is None else None
    return hopper if hopper and hopper.takes(q, v, k, *rest) else None


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: Pattern, sequences: Sequences = DENSE
) -> tuple[Tensor, Tensor]:
    """The output, through autograd, and the rows' sums. Only the mask has to be readable already."""
    plan = _plan_forward(q, k, v, mask, pattern, *sequences)
    if plan is None:
        out, sums = attend(readable(q), readable(k), readable(v), mask, pattern, sequences)
        return out if out.shape[3] == v.shape[3] else out[..., : v.shape[3]].contiguous(), sums
    if needs_autograd(q, k, v, q if mask is None else mask):
        return _Attention.apply(q, k, v, mask, (plan, pattern, sequences))  # type: ignore[no-any-return]
    return plan(q, k, v, mask, sequences)


def log_sums(sums: Tensor, queries: int) -> Tensor:
    """(B, H, L) natural logarithms."""
    last = sums[-1, ..., :queries] * math.log(2)
    return last if len(sums) == 1 else last + sums[0, ..., :queries]


def weights(q: Tensor, k: Tensor, sums: Tensor, mask: Tensor | None, scale: float, average: bool) -> Tensor:
    """The probabilities, (B, H, L, S), or their mean over the heads, (B, 1, L, S)."""
    q, k, keys = readable(q), readable(k), k.shape[2]
    out = q.new_empty(q.shape[0], 1 if average else q.shape[1], q.shape[2], keys + -keys % ALIGNED)
    _plan_weights(q, k, out, sums, mask, scale)(q, k, out, sums, mask)
    return out if out.shape[3] == keys else out[..., :keys].contiguous()


_plan_weights = planned(portable.plan_weights)


class _Forward(NamedTuple):
    run: Callable[..., None]
    out: Form
    sums: Form

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        out, sums = self.out.new(device := q.device), self.sums.new(device)
        self.run(q, k, v, out, sums, mask, *portable.indices(sequences), sequences.table)
        return out, sums


@planned
def _plan_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, pattern: Pattern, *indices: Any
) -> _Forward | None:
    """None if an operand has to be copied first."""
    if not all(x.shape[3] and is_readable(x) for x in (q, k, v)):
        return None
    out, sums, sequences = result_like(q, v.shape[3]), sums_for(q, 1 + is_additive(mask)), Sequences(*indices)
    if not portable.is_decoding(q, k, pattern) and (hopper := _hopper((q, k, v), mask, sequences)):
        return _Forward(hopper.plan_forward(q, k, v, out, sums, pattern), out, sums)
    return _Forward(portable.plan_forward(q, k, v, out, sums, mask, pattern, sequences), out, sums)


class _Backward(NamedTuple):
    row_products: Callable[..., None]
    query_gradient: Callable[..., None]
    key_gradients: Callable[..., None]
    deltas: Form
    results: tuple[Form, ...]  # dQ, dK, dV and, if it is wanted, the whole mask's gradient


@planned
def _plan_backward(
    g: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    mask: Tensor | None,
    wants_mask: bool,
    pattern: Pattern,
    *indices: Any,
) -> _Backward | None:
    if not is_readable(g):
        return None
    operands, sums, sequences = (q, k, v, g), sums_for(q, 1 + is_additive(mask)), Sequences(*indices)
    dq, dk, dv = (result_like(x, x.shape[3]) for x in (q, k, v))
    d_mask = Form.dense(torch.float32, *q.shape[:3], mask.shape[3]) if mask is not None and wants_mask else None
    hopper = _hopper(operands, mask, sequences)
    if hopper and not portable.is_decoding(q, k, pattern):
        by_queries = hopper.plan_query_gradient(operands, sums, dq, pattern)
    else:
        by_queries = portable.plan_query_gradient(operands, sums, dq, d_mask, mask, pattern, sequences)
    if hopper:
        by_keys = hopper.plan_key_gradients(operands, sums, dk, dv, pattern)
    else:
        by_keys = portable.plan_key_gradients(operands, sums, dk, dv, mask, pattern, sequences)
    results = (dq, dk, dv) if d_mask is None else (dq, dk, dv, d_mask)
    return _Backward(portable.plan_row_products(g, out, sums), by_queries, by_keys, sums_for(q, 1), results)


def backward(
    g: Tensor, saved: tuple[Any, ...], pattern: Pattern, sequences: Sequences, needs: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v and the mask, or None for some that it `needs` not."""
    q, k, v, mask, out, sums = saved
    plan = _plan_backward(g, q, k, v, out, mask, needs[3], pattern, *sequences)
    if plan is None:
        return backward(readable(g), saved, pattern, sequences, needs)
    deltas, dq, dk, dv, d_mask = plan.deltas.new(device := q.device), None, None, None, None
    plan.row_products(g, out, deltas)
    given, rest = (q, k, v, g, sums, deltas), (mask, *portable.indices(sequences))
    if needs[0] or needs[3]:
        dq = plan.results[0].new(device)
        whole = plan.results[3].new(device).zero_() if needs[3] else deltas
        plan.query_gradient(*given, dq, whole, *rest)
        d_mask = whole.sum_to_size(mask.shape) if needs[3] else None
    if needs[1] or needs[2]:
        dk, dv = plan.results[1].new(device), plan.results[2].new(device)
        if sequences.used is not None or not q.shape[1]:  # some keys get no program
            dk, dv = dk.zero_(), dv.zero_()
        plan.key_gradients(*given, dk, dv, *rest)
    return dq, dk, dv, d_mask


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: tuple[Any, ...]) -> Any:
        plan, ctx.pattern, sequences = settings
        out, sums = plan(q, k, v, mask, sequences)
        ctx.save_for_backward(q, k, v, mask, out, sums, *sequences)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        return out, sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * 5
        saved = ctx.saved_tensors
        return *backward(g, saved[:6], ctx.pattern, Sequences(*saved[6:]), ctx.needs_input_grad), None

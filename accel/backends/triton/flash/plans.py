"""Choosing between the portable kernels and Hopper's, once for each form of call.

A plan is None if an operand has to be copied first.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.triton import compat
from accel.backends.triton.flash import portable
from accel.backends.triton.flash.operands import (
    Form,
    Pattern,
    Sequences,
    is_additive,
    is_readable,
    is_readable_mask,
    result_like,
    sums_for,
)
from accel.backends.triton.launching import capability, planned


def hopper_kernels(like: Tensor) -> Any:
    """The module that plans them, if they run on the tensor's device."""
    runs = capability(like) == 9 and compat.decide(compat.HOPPER, like.get_device()).is_used
    return importlib.import_module(f"{__package__}.hopper") if runs else None


class Forward(NamedTuple):
    run: Callable[..., None]
    out: Form
    sums: Form


@planned
def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Forward | None:
    """`rest` holds the sinks, the four indices, and the two parts of the pattern."""
    if not (all(map(is_readable, (q, k, v))) and is_readable_mask(mask, k.shape[2])):
        return None
    sequences, pattern = Sequences(*rest[1:5]), Pattern.of(*rest[5:])
    out, sums = result_like(q, v.shape[3]), sums_for(q, 1 + is_additive(mask))
    hopper = sequences.starts_q is None and not portable.is_decoding(q, k, pattern) and hopper_kernels(q)
    if hopper and hopper.takes(call := hopper.Call(q, k, v, mask, sums, pattern), "forward"):
        return Forward(hopper.plan_forward(call, out), out, sums)
    return Forward(portable.plan_forward(q, k, v, out, sums, mask, pattern, sequences), out, sums)


class Backward(NamedTuple):
    row_products: Callable[..., None]
    query_gradient: Callable[..., None]
    key_gradients: Callable[..., None]
    all_gradients: Callable[..., None] | None  # faster than those two, but its dQ does not repeat exactly
    deltas: Form
    results: tuple[Form, ...]  # dQ, dK, dV and, if it is wanted, the whole mask's gradient


@planned
def backward(
    g: Tensor, out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, wants_mask: bool, *rest: Any
) -> Backward | None:
    """`rest` is as in `forward`, without the sinks and the table."""
    if not (all(map(is_readable, (g, out, q, k, v))) and is_readable_mask(mask, k.shape[2])):
        return None
    sequences, pattern = Sequences(*rest[:3]), Pattern.of(*rest[3:])
    operands, sums = (q, k, v, g), sums_for(q, 1 + is_additive(mask))
    dq, dk, dv = (result_like(x, x.shape[3]) for x in (q, k, v))
    d_mask = Form.dense(torch.float32, *q.shape[:3], mask.shape[3]) if mask is not None and wants_mask else None
    hopper: Any = sequences.starts_q is None and hopper_kernels(q)
    call = hopper and hopper.Call(q, k, v, mask, sums, pattern)
    is_usual = hopper and d_mask is None and not portable.is_decoding(q, k, pattern)
    if is_usual and hopper.takes(call, "query_gradient", g):
        by_queries = hopper.plan_query_gradient(call, g, dq)
    else:
        by_queries = portable.plan_query_gradient(operands, sums, dq, d_mask, mask, pattern, sequences)
    if hopper and hopper.takes(call, "key_gradients", g):
        by_keys = hopper.plan_key_gradients(call, g, dk, dv)
    else:
        by_keys = portable.plan_key_gradients(operands, sums, dk, dv, mask, pattern, sequences)
    is_added = is_usual and hopper.takes(call, "all_gradients", g)
    at_once = hopper.plan_all_gradients(call, g, dq, dk, dv) if is_added else None
    results = (dq, dk, dv) if d_mask is None else (dq, dk, dv, d_mask)
    return Backward(portable.plan_row_products(g, out, sums), by_queries, by_keys, at_once, sums_for(q, 1), results)


weights = planned(portable.plan_weights)
sink_gradients = planned(portable.plan_sink_gradients)

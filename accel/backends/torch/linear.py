"""Matrix products as models call them, and grouped ones. `products.py` says why torch's own do not always serve."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import wide
from accel.backends.torch.products import has_wide_results, rounded_once, within_reach
from accel.dispatch.registry import register


@register("linear", backend="torch", priority=0)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    if has_wide_results(input):
        out = rounded_once(bias, rows, weight.T)
    else:
        out = F.linear(wide(within_reach(rows)), wide(within_reach(weight)), wide(bias)).to(input.dtype)
    return out.reshape(*input.shape[:-1], len(weight))


@register("matmul", backend="torch", priority=0)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if other.ndim == 2:
        return linear(input, other.T)
    leading = input.shape[:-2]
    if not (has_wide_results(input) and leading and leading == other.shape[:-2]):
        return (wide(within_reach(input)) @ wide(within_reach(other))).to(input.dtype)
    return rounded_once(None, input.flatten(0, -3), other.flatten(0, -3)).view(*input.shape[:-1], other.shape[-1])


@register("grouped_mm", backend="torch", priority=0)
def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """One product at a time, which takes any shapes and strides. It waits for the offsets."""
    a, b, c = (x if out_dtype in (None, mat_a.dtype) else wide(x) for x in (mat_a, mat_b, bias))
    assert a is not None and b is not None
    biases = itertools.repeat(None) if c is None else c
    if offs is None:
        return torch.stack([linear(*each) for each in zip(a, b.mT, biases)])
    ends = offs.tolist()
    if b.ndim == 3:
        *groups, rest = a.tensor_split(ends)
        return torch.cat([*map(linear, groups, b.mT, biases), rest.new_zeros(len(rest), b.shape[-1])])
    if a.ndim == 3:
        return grouped_mm(b.T, a.mT, offs=offs).T.contiguous()
    return torch.stack([matmul(*pair) for pair in zip(a.tensor_split(ends, 1)[:-1], b.tensor_split(ends))])

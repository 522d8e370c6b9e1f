"""The QKV transform, in one pass each way. Padding is never read, and comes out as zeros."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from accel.backends.triton_backend import declaration
from accel.backends.triton_backend.addressing import WIDE_FROM, has_vectors, hidden, vector_length
from accel.backends.triton_backend.gradients import needs_autograd
from accel.backends.triton_backend.launching import Launch, planned
from accel.backends.triton_backend.sums import column_sums
from accel.backends.triton_backend.transform_kernels import join_heads, split_heads
from accel.registry import register

# Rows, columns and warps, by the axis along which the input has vectors.
_FORWARD = {"features": (8, 128, 4), "tokens": (32, 64, 8), "neither": (8, 64, 4)}
_BACKWARD = {"features": (128, 64, 4), "tokens": (64, 64, 8), "neither": (32, 64, 8)}


def transform_forward(qkv: Tensor, bias: Tensor, heads: int, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    launch, shape = _plan_forward(qkv, bias, heads, lengths)
    q, k, v = qkv.new_empty(shape), qkv.new_empty(shape), qkv.new_empty(shape)
    launch(qkv, bias, lengths, q, k, v)
    return q, k, v


def transform_backward(dq: Tensor, dk: Tensor, dv: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of the tokens and the bias."""
    batch, heads, tokens, size = dq.shape
    dqkv = dq.new_empty((batch, tokens, 3 * heads * size))
    launch, blocks = _plan_backward(dq, dk, dv, lengths)
    partial = dq.new_empty((blocks, 3 * heads * size), dtype=torch.float32)
    launch(dq, dk, dv, lengths, dqkv, partial)
    return dqkv, column_sums(partial, dq.dtype)


class _Reading(NamedTuple):
    """How a kernel reads its sources, in the terms of `transform_kernels`."""

    along: str
    vector: int
    sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]
    is_wide: bool


def _reading(shape: Sequence[int], sources: Sequence[tuple[Tensor, Sequence[int]]], may_vectorize: bool) -> _Reading:
    """`shape` is (B, H, T, E). Each source's strides start with those of a token and a feature."""
    (batch, heads, tokens, size), length = shape, vector_length(sources[0][0])
    along, vector = "neither", 1
    for name, axis, extent in (("tokens", 0, tokens), ("features", 1, size)):
        is_whole = may_vectorize and size % length == extent % length == 0
        if is_whole and all(has_vectors(x, strides, axis, length) for x, strides in sources):
            along, vector = name, length
    sizes = hidden((batch, tokens // vector if along == "tokens" else tokens, heads, size // vector))
    steps = tuple(hidden(stride // vector for stride in strides) for _, strides in sources)
    return _Reading(along, vector, sizes, steps, max(batch * tokens, 3 * heads * size) >= WIDE_FROM)


@planned
def _plan_forward(qkv: Tensor, bias: Tensor, heads: int, lengths: Tensor | None) -> tuple[Launch, tuple[int, ...]]:
    batch, tokens, size = qkv.shape[0], qkv.shape[1], qkv.shape[2] // (3 * heads)
    shape, source = (batch, heads, tokens, size), (qkv, [qkv.stride(axis) for axis in (1, 2, 0)])
    reading = _reading(shape, [source], has_vectors(bias, bias.stride(), 0, vector_length(bias)))
    rows, columns, warps = _FORWARD[reading.along]
    programs = cdiv(batch * tokens, rows) * cdiv(heads * size, columns)
    numbers = (_scale(size), reading.sizes, *reading.strides, bias.stride(0), _step(lengths))
    constants = (rows, columns, reading.along, reading.vector, reading.is_wide)
    return Launch(split_heads, programs, *numbers, *constants, num_warps=warps), shape


@planned
def _plan_backward(dq: Tensor, dk: Tensor, dv: Tensor, lengths: Tensor | None) -> tuple[Launch, int]:
    batch, heads, tokens, size = dq.shape
    reading = _reading(dq.shape, [(x, [x.stride(axis) for axis in (2, 3, 0, 1)]) for x in (dq, dk, dv)], True)
    rows, columns, warps = _BACKWARD[reading.along]
    blocks = cdiv(batch * tokens, rows)
    numbers = (_scale(size), reading.sizes, reading.strides, _step(lengths))
    constants = (rows, columns, reading.along, reading.vector, reading.is_wide)
    return Launch(join_heads, 3 * blocks * cdiv(heads * size, columns), *numbers, *constants, num_warps=warps), blocks


def _scale(size: int) -> float:
    return 1 / math.sqrt(max(size, 1))


def _step(lengths: Tensor | None) -> int:
    return 0 if lengths is None else lengths.stride(0)


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor, heads: int, lengths: Tensor | None) -> tuple[Tensor, ...]:
        ctx.save_for_backward(lengths)
        return transform_forward(qkv, bias, heads, lengths)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        return *transform_backward(dq, dk, dv, *ctx.saved_tensors), None, None


@register("transform_bias_rescale_qkv", **declaration())
def transform(qkv: Tensor, qkv_bias: Tensor, num_heads: int, *, lengths: Tensor | None = None) -> Any:
    return (_Transform.apply if needs_autograd(qkv, qkv_bias) else transform_forward)(qkv, qkv_bias, num_heads, lengths)

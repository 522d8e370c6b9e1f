"""The QKV transform, in one pass each way. Padding is never read, and comes out as zeros."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from accel.backends.custom_operators import differentiable, operator
from accel.backends.multi_head_layer import unpadded
from accel.backends.precision import wide
from accel.backends.triton import declaration
from accel.backends.triton.addressing import WIDE_FROM, has_vectors, hidden, vector_length
from accel.backends.triton.launching import Launch, planned
from accel.backends.triton.sums import column_sums
from accel.backends.triton.transform_kernels import join_heads, split_heads
from accel.dispatch.registry import register

# Rows, columns and warps, by the axis along which the input has vectors.
_FORWARD = {"features": (8, 128, 4), "tokens": (64, 32, 4), "neither": (8, 64, 4)}
_FLOAT32_FORWARD = _FORWARD | {"tokens": (64, 16, 4)}
_BACKWARD = {"features": (256, 64, 8), "tokens": (64, 64, 8), "neither": (32, 64, 8)}


def _fake_backward(dq: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, size = dq.shape
    return dq.new_empty((batch, tokens, 3 * heads * size)), dq.new_empty((3 * heads * size,))


@operator("qkv_transform_backward", _fake_backward)
def _backward(dq: Tensor, dk: Tensor, dv: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradients of the tokens and the bias."""
    batch, heads, tokens, size = dq.shape
    launch, blocks = _plan_backward(dq, dk, dv, lengths)
    dqkv = dq.new_empty((batch, tokens, 3 * heads * size))
    partial = dq.new_empty((blocks, 3 * heads * size), dtype=torch.float32)
    launch(dq, dk, dv, lengths, dqkv, partial)
    return dqkv, column_sums(partial, dq.dtype)


def _new_results(qkv: Tensor, bias: Tensor, heads: int, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    shape = qkv.shape[0], heads, qkv.shape[1], qkv.shape[2] // (3 * heads)
    return qkv.new_empty(shape), qkv.new_empty(shape), qkv.new_empty(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[3])


def _gradients(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(*upstream, *ctx.saved_tensors), None, None


def _composite_gradients(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
    (batch, heads, tokens, size), (lengths,) = dq.shape, ctx.saved_tensors
    parts = (wide(dq) * _scale(size), wide(dk), wide(dv))
    dqkv = unpadded(torch.cat([x.transpose(1, 2).reshape(batch, tokens, heads * size) for x in parts], 2), lengths)
    return dqkv.to(dq.dtype), dqkv.sum((0, 1)).to(dq.dtype), None, None


@differentiable("qkv_transform", _new_results, _save, _gradients, _composite_gradients)
def _forward(qkv: Tensor, bias: Tensor, heads: int, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    results = _new_results(qkv, bias, heads, lengths)
    _plan_forward(qkv, bias, heads, lengths)(qkv, bias, lengths, *results)
    return results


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
def _plan_forward(qkv: Tensor, bias: Tensor, heads: int, lengths: Tensor | None) -> Launch:
    batch, tokens, size = qkv.shape[0], qkv.shape[1], qkv.shape[2] // (3 * heads)
    shape, source = (batch, heads, tokens, size), (qkv, [qkv.stride(axis) for axis in (1, 2, 0)])
    reading = _reading(shape, [source], has_vectors(bias, bias.stride(), 0, vector_length(bias)))
    rows, columns, warps = (_FLOAT32_FORWARD if qkv.element_size() == 4 else _FORWARD)[reading.along]
    programs = cdiv(batch * tokens, rows) * cdiv(heads * size, columns)
    numbers = (_scale(size), reading.sizes, *reading.strides, bias.stride(0), _step(lengths))
    constants = (rows, columns, reading.along, reading.vector, reading.is_wide)
    return Launch(split_heads, programs, *numbers, *constants, num_warps=warps)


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


@register("transform_bias_rescale_qkv", **declaration())
def transform(qkv: Tensor, qkv_bias: Tensor, num_heads: int, *, lengths: Tensor | None = None) -> Any:
    return _forward(qkv, qkv_bias, num_heads, lengths)

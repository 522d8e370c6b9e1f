"""The QKV transform as compiled loops."""

from typing import Any

import numpy as np

from refimpl._numba.loops import compiled
from refimpl._numba.threads import on_all_cores
from refimpl.core.arrays import pairwise_sum
from refimpl.core.dtypes import Array
from refimpl.ops.multi_head.reference import TransformGradients, head_scale


def transform_bias_rescale_qkv(qkv: Array, qkv_bias: Array, num_heads: int, lengths: Array | None) -> tuple[Array, ...]:
    batch, tokens, width = qkv.shape
    size = width // (3 * num_heads)
    packed, bias = qkv.reshape(batch, tokens, 3, num_heads, size), qkv_bias.reshape(3, num_heads, size).copy()
    heads = np.zeros((3, batch, num_heads, tokens, size))

    def split(b: int) -> None:
        _split(packed[b, : None if lengths is None else lengths[b]].copy(), bias, heads, b, head_scale(heads))

    on_all_cores(split, range(batch))
    return tuple(heads)


def transform_bias_rescale_qkv_backward(
    grad_output: list[Array], qkv: Array, lengths: Array | None, **unused: Any
) -> TransformGradients:
    heads = np.ascontiguousarray(np.stack(grad_output))
    _, batch, count, tokens, size = heads.shape
    packed = np.zeros((batch, tokens, 3, count, size))

    def join(b: int) -> None:
        _join(packed[b, : None if lengths is None else lengths[b]], heads, b, head_scale(heads))

    on_all_cores(join, range(batch))
    dqkv = packed.reshape(qkv.shape)
    return TransformGradients(dqkv, pairwise_sum(dqkv, (0, 1)))


@compiled
def _split(tokens: Array, bias: Array, heads: Array, b: int, scale: float) -> None:
    for t, part, h, e in np.ndindex(tokens.shape):
        heads[part, b, h, t, e] = (tokens[t, part, h, e] + bias[part, h, e]) * (1.0 if part else scale)


@compiled
def _join(tokens: Array, heads: Array, b: int, scale: float) -> None:
    for t, part, h, e in np.ndindex(tokens.shape):
        tokens[t, part, h, e] = heads[part, b, h, t, e] * (1.0 if part else scale)

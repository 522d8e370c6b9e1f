"""Multi-head attention, and the step of it that splits the projected tokens into heads.

The helpers use only operators, `reshape` and `swapaxes`, so that the bounds can run them too.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.arrays import pairwise_sum
from refimpl.core.dtypes import Array
from refimpl.defining.references import reference
from refimpl.ops.attention.reference import (
    scaled_dot_product_attention,
    scaled_dot_product_attention_backward,
    softmax_rows,
)


class TransformGradients(NamedTuple):
    qkv: Array
    qkv_bias: Array


class MultiHeadGradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    qkv_weight: Array
    qkv_bias: Array
    proj_weight: Array
    proj_bias: Array


@reference
def transform_bias_rescale_qkv(
    qkv: Array, qkv_bias: Array, num_heads: int, *, lengths: Array | None = None
) -> tuple[Array, Array, Array]:
    """Add the bias, split (B, T, 3·H·E) into three (B, H, T, E), and divide the queries by √E.

    With `lengths`, sequence b has only lengths[b] tokens. Its padding comes out as zeros, and is never judged.

    >>> q, k, v = transform_bias_rescale_qkv(np.ones((1, 1, 12)), np.ones(12), 1)
    >>> q.ravel(), k.ravel()
    (array([1., 1., 1., 1.]), array([2., 2., 2., 2.]))
    """
    q, k, v = (split_heads(x, num_heads) for x in thirds(unpadded(qkv + qkv_bias, lengths), -1))
    return q * head_scale(q), k, v


@reference
def transform_bias_rescale_qkv_backward(
    grad_output: list[Array], qkv: Array, qkv_bias: Array, num_heads: int, *, lengths: Array | None = None
) -> TransformGradients:
    """The gradients of `transform_bias_rescale_qkv`, given the three upstream gradients. Padding adds nothing.

    >>> ones = np.ones((1, 1, 2, 1))
    >>> transform_bias_rescale_qkv_backward((ones, ones, ones), np.zeros((1, 2, 3)), np.zeros(3), 1).qkv_bias
    array([2., 2., 2.])
    """
    dq, dk, dv = grad_output
    dqkv = unpadded(np.concatenate([join_heads(x) for x in (dq * head_scale(dq), dk, dv)], -1), lengths)
    return TransformGradients(dqkv, pairwise_sum(dqkv, (0, 1)))


@reference
def multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    embed_dim: int,
    num_head: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    proj_bias: Array,
    mask: Array | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
    *,
    lengths: Array | None = None,
) -> tuple[Array, Array | None]:
    """Project (B, T, D) tokens, attend in H heads, and project back, as `torch._native_multi_head_attention`.

        out = attention(query Wqᵀ + bq, key Wkᵀ + bk, value Wvᵀ + bv) Woᵀ + bo

    True (or any non-zero) in the mask means *blocked*. `mask_type` gives its shape: 0 is (T, T), 1 is (B, T) over
    the keys, 2 is (B, H, T, T). A row that sees no key attends to nothing, so it gives bo. Returns the output and
    the probabilities: their mean over the heads (B, T, T), all of them (B, H, T, T), or None.

    >>> x = np.array([[[0.0], [2.0]]])
    >>> multi_head_attention(x, x, x, 1, 1, [[0.0], [0.0], [1.0]], np.zeros(3), [[1.0]], [0.5])[0].ravel()
    array([1.5, 1.5])
    """
    q, k, v = _project((query, key, value), qkv_weight, qkv_bias, num_head, lengths)
    visible = visible_keys(mask, mask_type, lengths, query.shape[1])
    attended = join_heads(scaled_dot_product_attention(q, k, v, visible))
    out = unpadded(linear(attended, proj_weight, proj_bias), lengths)
    if not (need_weights and query.size):  # as in PyTorch, an empty input has no weights
        return out, None
    scores = q @ k.mT * head_scale(q)
    p, _ = softmax_rows(scores if visible is None else scores + np.where(visible, 0.0, -np.inf))
    return out, p.mean(1) if average_attn_weights else p


@reference
def multi_head_attention_backward(grad_output: Array, *arguments: Any, **options: Any) -> MultiHeadGradients:
    """The gradients of `multi_head_attention`'s output. After `grad_output` come the forward's arguments.

    Each projection y = x Wᵀ + b gives dx = dy W, dW = dyᵀ x and db = Σ dy, with the sums over all tokens.

    >>> x = np.array([[[0.0], [2.0]]])
    >>> multi_head_attention_backward(x + 1, x, x, x, 1, 1, np.ones((3, 1)), np.zeros(3), [[1.0]], [0.5]).proj_bias
    array([4.])
    """
    return _gradients(grad_output, *arguments, **options)


def _gradients(
    grad_output: Array, query: Array, key: Array, value: Array, *, num_head: int,
    qkv_weight: Array, qkv_bias: Array, proj_weight: Array,
    mask: Array | None, mask_type: int | None, lengths: Array | None, **unused: Any,
) -> MultiHeadGradients:  # fmt: skip
    g, *tokens = (unpadded(x, lengths) for x in (grad_output, query, key, value))
    q, k, v = _project(tokens, qkv_weight, qkv_bias, num_head, lengths)
    visible = visible_keys(mask, mask_type, lengths, query.shape[1])
    attended = join_heads(scaled_dot_product_attention(q, k, v, visible))
    d_heads = scaled_dot_product_attention_backward(split_heads(g @ proj_weight, num_head), q, k, v, visible)
    d_projected = [join_heads(each) for each in d_heads[:3]]
    d_query, d_key, d_value = (dy @ weight for dy, weight in zip(d_projected, thirds(qkv_weight, 0)))
    return MultiHeadGradients(
        d_query,
        d_key,
        d_value,
        np.concatenate([rows(dy).mT @ rows(x) for dy, x in zip(d_projected, tokens)]),
        np.concatenate([pairwise_sum(rows(dy), 0) for dy in d_projected]),
        rows(g).mT @ rows(attended),
        pairwise_sum(rows(g), 0),
    )


def _project(tokens: Any, weight: Array, bias: Array, heads: int, lengths: Array | None) -> list[Array]:
    layers = zip(tokens, thirds(weight, 0), thirds(bias, 0))
    return [split_heads(linear(unpadded(x, lengths), w, b), heads) for x, w, b in layers]


def visible_keys(mask: Array | None, mask_type: int | None, lengths: Array | None, tokens: int) -> Array | None:
    """The mask in attention's sense, where True means attend."""
    if lengths is not None:
        real = ~padding(lengths, tokens)
        return real[:, None, :, None] & real[:, None, None, :]
    if mask is None:
        return None
    return mask[:, None, None, :] == 0 if mask_type == 1 else mask == 0


def padding(lengths: Array, tokens: int) -> Array:
    """(B, T), True past each sequence's end."""
    return np.arange(tokens) >= lengths[:, None]


def unpadded(x: Any, lengths: Array | None) -> Any:
    return x if lengths is None else np.where(padding(lengths, x.shape[1])[..., None], 0.0, x)


def linear(x: Any, weight: Any, bias: Any) -> Any:
    return x @ weight.mT + bias


def head_scale(heads: Any) -> float:
    return 1 / math.sqrt(max(heads.shape[-1], 1))


def thirds(x: Any, axis: int) -> list[Any]:
    size = x.shape[axis] // 3
    parts = [slice(i * size, (i + 1) * size) for i in range(3)]
    return [x[part] if axis == 0 else x[..., part] for part in parts]


def split_heads(x: Any, heads: int) -> Any:
    """(B, T, H·E) as (B, H, T, E)."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Any) -> Any:
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)


def rows(x: Any) -> Any:
    """(B, T, D) as (B·T, D)."""
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])

"""Multi-head attention, and the step of it that splits the projected tokens into heads.

The helpers use only operators, `reshape` and `swapaxes`, so that the bounds can run them too.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.core.operators import find_operator
from refimpl.defining.references import reference
from refimpl.ops.attention.reference import Rules, scores, softmax_rows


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
    return TransformGradients(dqkv, dqkv.sum((0, 1)))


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
    weights = (qkv_weight, qkv_bias, proj_weight, proj_bias)
    arguments: Any = (query, key, value, num_head, *weights, mask, mask_type, lengths)
    return propagate(
        find_operator("sdpa").formula, *arguments, need_weights=need_weights, average_attn_weights=average_attn_weights
    )


@reference
def multi_head_attention_backward(grad_output: Array, *arguments: Any, **options: Any) -> MultiHeadGradients:
    """The gradients of `multi_head_attention`'s output. After `grad_output` come the forward's arguments.

    >>> x = np.array([[[0.0], [2.0]]])
    >>> multi_head_attention_backward(x + 1, x, x, x, 1, 1, np.ones((3, 1)), np.zeros(3), [[1.0]], [0.5]).proj_bias
    array([4.])
    """
    attend, attend_backward = find_operator("sdpa").formula, find_operator("sdpa_backward").formula
    return backpropagate(attend, attend_backward, grad_output, *arguments, **options)


def propagate(
    attend: Callable[..., Any],
    query: Array,
    key: Array,
    value: Array,
    num_head: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    proj_bias: Array,
    mask: Array | None,
    mask_type: int | None,
    lengths: Array | None,
    *,
    need_weights: bool,
    average_attn_weights: bool,
    **unused: Any,
) -> tuple[Array, Array | None]:
    visible = visible_keys(mask, mask_type, lengths, query.shape[1])
    heads = project((query, key, value), qkv_weight, qkv_bias, num_head, lengths)
    out = linear(join_heads(attend(*heads, visible)), proj_weight, proj_bias)
    # As in PyTorch, an empty input has no weights.
    weights = probabilities(heads, visible, average_attn_weights) if need_weights and query.size else None
    return unpadded(out, lengths), weights


def backpropagate(
    attend: Callable[..., Any],
    attend_backward: Callable[..., Any],
    grad_output: Array,
    query: Array,
    key: Array,
    value: Array,
    num_head: int,
    qkv_weight: Array,
    qkv_bias: Array,
    proj_weight: Array,
    mask: Array | None,
    mask_type: int | None,
    lengths: Array | None,
    **unused: Any,
) -> MultiHeadGradients:
    tokens = [unpadded(x, lengths) for x in (query, key, value)]
    g, visible = unpadded(grad_output, lengths), visible_keys(mask, mask_type, lengths, query.shape[1])
    heads = project(tokens, qkv_weight, qkv_bias, num_head, lengths)
    attended = join_heads(attend(*heads, visible))
    parts = [join_heads(x) for x in attend_backward(split_heads(g @ proj_weight, num_head), *heads, visible)[:3]]
    dq, dk, dv = (part @ weight for part, weight in zip(parts, thirds(qkv_weight, 0)))
    d_weight = np.concatenate([rows(part).mT @ rows(x) for part, x in zip(parts, tokens)])
    d_bias = np.concatenate([rows(part).sum(0) for part in parts])
    return MultiHeadGradients(dq, dk, dv, d_weight, d_bias, rows(g).mT @ rows(attended), rows(g).sum(0))


def project(tokens: Any, weight: Array, bias: Array, heads: int, lengths: Array | None) -> list[Array]:
    layers = zip(tokens, thirds(weight, 0), thirds(bias, 0))
    return [split_heads(linear(unpadded(x, lengths), w, b), heads) for x, w, b in layers]


def probabilities(heads: list[Array], visible: Array | None, average: bool) -> Array:
    q, k, _ = heads
    p, _ = softmax_rows(scores(q, k, Rules()) + Rules().bias(q.shape[-2], k.shape[-2], visible))
    return np.asarray(p.mean(1)) if average else p


def visible_keys(mask: Array | None, mask_type: int | None, lengths: Array | None, tokens: int) -> Array | None:
    """The mask in attention's sense, where True means attend."""
    if lengths is not None:
        real = ~padding(lengths, tokens)
        return real[:, None, :, None] & real[:, None, None, :]
    if mask is None:
        return None
    return np.asarray(mask[:, None, None, :] == 0 if mask_type == 1 else mask == 0)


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

"""Attention in blocks of rows, so that memory is linear in the lengths. Heads are spread over the cores."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from refimpl.arrays import sum_to_shape
from refimpl.dtypes import Array
from refimpl.jit.loops import compiled, on_all_cores
from refimpl.ops.attention import AttentionGradients, Rules, gather_heads, scores, spread_heads

_BLOCK = 1 << 17  # scores at once
_FEWEST_ROWS = 64

Head = tuple[int, ...]


def scaled_dot_product_attention(query: Array, key: Array, value: Array, *arguments: Any, **options: Any) -> Any:
    rules = Rules(*arguments, **options)
    q, k, v = spread_heads(query, key, value, rules)
    out, lse = np.empty(q.shape[:-1] + v.shape[-1:]), np.empty(q.shape[:-1])

    def attend(head: Head) -> None:
        for rows, p, kept, sums in _probabilities(q, k, head, rules):
            out[head][rows], lse[head][rows] = (p * kept if rules.dropout_p else p) @ v[head], sums

    on_all_cores(attend, np.ndindex(q.shape[:-2]))
    return (out, lse) if rules.return_lse else out


def scaled_dot_product_attention_backward(
    grad_output: Array, query: Array, key: Array, value: Array, *arguments: Any, **options: Any
) -> AttentionGradients:
    rules = Rules(*arguments, **options)
    q, k, v = spread_heads(query, key, value, rules)
    dq, dk, dv = np.zeros(q.shape), np.zeros(k.shape), np.zeros(v.shape)
    d_mask = None if rules.additive_mask is None else np.zeros(rules.additive_mask.shape)
    scale, turn = rules.scale_for(q.shape[-1]), threading.Lock()

    def attend(head: Head) -> None:
        for rows, p, kept, _ in _probabilities(q, k, head, rules):
            g = grad_output[head][rows]
            dv[head] += (p * kept if rules.dropout_p else p).T @ g
            ds = g @ v[head].T * kept if rules.dropout_p else g @ v[head].T
            _softmax_backward(p, ds)
            if d_mask is not None:
                with turn:
                    _add_to_mask(d_mask, head, rows, ds)
            if rules.softcap is not None:
                ds /= np.cosh(scale * (q[head][rows] @ k[head].T) / rules.softcap) ** 2
            dq[head][rows] = scale * (ds @ k[head])
            dk[head] += scale * (ds.T @ q[head][rows])

    on_all_cores(attend, np.ndindex(q.shape[:-2]))
    dq, dk, dv = (gather_heads(d, x.shape, rules) for d, x in ((dq, query), (dk, key), (dv, value)))
    return AttentionGradients(dq, dk, dv, d_mask)


def _probabilities(q: Array, k: Array, head: Head, rules: Rules) -> Iterator[tuple[slice, Array, Any, Array]]:
    """For each block of one head's rows: those rows, their probabilities, their dropout factors and their lse."""
    queries, keys = q.shape[-2], k.shape[-2]
    first, last = rules.band(queries, keys)
    step = max(_BLOCK // max(keys, 1), _FEWEST_ROWS)
    for top in range(0, queries, step):
        rows = slice(top, top + step)
        mask, keep = (
            None if each is None else np.broadcast_to(each, (*q.shape[:-1], keys))[head][rows]
            for each in (rules.attn_mask, rules.dropout_mask)
        )
        s = np.ascontiguousarray(scores(q[head][rows], k[head], rules))
        if mask is not None:
            s += np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask
        yield rows, s, rules.dropout(keep), _softmax(s, top + first, top + last)


def _add_to_mask(d_mask: Array, head: Head, rows: slice, ds: Array) -> None:
    full = d_mask.reshape((1,) * (len(head) + 2 - d_mask.ndim) + d_mask.shape)
    part = full[tuple(i % size for i, size in zip(head, full.shape))]
    part = part if len(part) == 1 else part[rows]
    part += sum_to_shape(ds, part.shape)


@compiled
def _softmax(s: Array, first: int, last: int) -> Array:
    """Turn scores into probabilities in place, and return the lse. Row i sees the keys from first + i to last + i."""
    lse = np.empty(len(s))
    for i, row in enumerate(s):
        top = -np.inf
        for j in range(len(row)):
            if j < first + i or j > last + i:
                row[j] += -np.inf  # as in the reference, a NaN stays one
            top = np.maximum(top, row[j])
        top, total = 0.0 if top == -np.inf else top, 0.0
        for j in range(len(row)):
            row[j] = np.exp(row[j] - top)
            total += row[j]
        lse[i] = top + np.log(total)
        if total != 0:
            row /= total
    return lse


@compiled
def _softmax_backward(p: Array, dp: Array) -> None:
    """Turn the probabilities' gradient into the scores', in place."""
    for i in range(len(p) if p.size else 0):
        delta, likeliest = 0.0, dp[i, np.argmax(p[i])]
        for j in range(p.shape[1]):
            dp[i, j] -= likeliest
            delta += p[i, j] * dp[i, j]
        for j in range(p.shape[1]):
            dp[i, j] = p[i, j] * (dp[i, j] - delta)

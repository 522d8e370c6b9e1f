"""Bounds for attention, computed over blocks of rows so that memory stays linear in the lengths."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.bounds.attention_rows import Rows
from refimpl.bounds.inexact import Inexact, given
from refimpl.bounds.model import Model
from refimpl.dtypes import Array
from refimpl.ops.attention import Rules, gather_heads, spread_heads

_BLOCK = 1 << 15  # scores in a block: a few such arrays fit in a core's cache
_FEWEST_ROWS = 32  # with fewer, adding each block's share to dK and dV would outweigh the rest
_FEWEST_TOKENS = 16
_MOST_OFFSET = 2.0  # the largest ‖mean‖ ÷ ‖standard deviation‖ at which roundings act independently


def scaled_dot_product_attention(model: Model, query: Array, key: Array, value: Array, **options: Any) -> Any:
    spread = _roundings_are_independent(query, key, value)
    q, k, v = (given(model, x, track_variance=spread) for x in (query, key, value))
    return attend(q, k, v, Rules(**options))


def scaled_dot_product_attention_backward(
    model: Model, grad_output: Array, query: Array, key: Array, value: Array, **options: Any
) -> Any:
    operands = (grad_output, query, key, value)
    spread = _roundings_are_independent(*operands)
    g, q, k, v = (given(model, x, track_variance=spread) for x in operands)
    return attend_backward(g, q, k, v, Rules(**options))


def _roundings_are_independent(*operands: Array) -> bool:
    """Numbers that are nearly alike, from token to token or within one, are rounded alike, and their errors add up.

    Then, or with few tokens, only the bound applies.
    """
    return all(
        x.shape[-2] >= _FEWEST_TOKENS and x.size and _varies(x, -2) and (x.shape[-1] == 1 or _varies(x, -1))
        for x in operands
    )


def _varies(x: Array, axis: int) -> bool:
    return bool(np.linalg.norm(x.mean(axis)) <= _MOST_OFFSET * np.linalg.norm(x.std(axis)))


def attend(q: Inexact, k: Inexact, v: Inexact, rules: Rules) -> tuple[Inexact, Inexact]:
    """The output and the lse."""
    heads = _Heads(q, k, v, rules)
    out, lse = heads.zeros(q.shape[-2], v.shape[-1]), heads.zeros(q.shape[-2], 1)
    for group, rows, block in heads.blocks():
        accumulate(out, (group, rows), block.output())
        accumulate(lse, (group, rows), block.lse)
    lse.variance = None  # one number for each row, of whose error most is the bound's own margin
    return heads.unflattened(out), heads.unflattened(lse)[..., 0]


def attend_backward(g: Inexact, q: Inexact, k: Inexact, v: Inexact, rules: Rules) -> list[Inexact | None]:
    """The gradients of the query, key, value and mask."""
    heads = _Heads(q, k, v, rules)
    upstream = heads.flattened(g)
    dq, dk, dv = (heads.zeros(*x.shape[-2:]) for x in (q, k, v))
    dm = None if rules.additive_mask is None else _MaskGradient(heads, rules.additive_mask)
    for group, rows, block in heads.blocks():
        parts = block.gradients(upstream[group, rows], q.shape[-2])
        for total, index, part in zip((dq, dk, dv), ((group, rows), group, group), parts):
            accumulate(total, index, part)
        if dm:
            dm.add(group, rows, parts[3])
    gathered = [_gathered(heads.unflattened(d), x.shape, rules) for d, x in ((dq, q), (dk, k), (dv, v))]
    return [*gathered, dm.total() if dm else None]


def accumulate(total: Inexact, index: Any, part: Inexact) -> None:
    """Add a part whose own roundings are already counted."""
    total.value[index] += part.value
    total.bound[index] += part.bound
    if total.variance is not None:
        total.variance[index] += np.inf if part.variance is None else part.variance


def zeros(model: Model, shape: tuple[int, ...], *, track_variance: bool) -> Inexact:
    return Inexact(model, np.zeros(shape), np.zeros(shape), np.zeros(shape) if track_variance else None)


def _gathered(gradient: Inexact, shape: tuple[int, ...], rules: Rules) -> Inexact:
    """Each head's gradient may be stored before those of a group, or of a broadcast batch, are added up."""
    terms = gradient.value.size // max(math.prod(shape), 1)
    if terms > 1:
        gradient = gradient.stored()
        gradient = gradient.plus_error(gradient.model.sum_error(terms)[0] * (np.abs(gradient.value) + gradient.bound))
    summed = gradient.moved(lambda array: gather_heads(array, shape, rules))
    if terms > 1 and summed.variance is not None:
        # Heads with the same data make the same errors. The sum of their variances would miss that.
        summed.variance = summed.variance * terms
    return summed


class _Heads:
    """The operands with their leading axes flattened into one."""

    def __init__(self, q: Inexact, k: Inexact, v: Inexact, rules: Rules) -> None:
        self.rules, self.model = rules, q.model
        self.leading = spread_heads(q.value, k.value, v.value, rules)[0].shape[:-2]
        self.count, self.queries, self.keys = math.prod(self.leading), q.shape[-2], k.shape[-2]
        self.q = self.flattened(q.moved(lambda x: np.broadcast_to(x, self.leading + x.shape[-2:])))
        self.k, self.v = (
            self.flattened(x.moved(lambda a: spread_heads(self._query(), a, a, rules)[1])) for x in (k, v)
        )

    def _query(self) -> Array:
        return np.empty((*self.leading, 0, 0))

    def flattened(self, x: Inexact) -> Inexact:
        return x.reshape(self.count, *x.shape[-2:])

    def unflattened(self, x: Inexact) -> Inexact:
        return x.reshape(*self.leading, *x.shape[-2:])

    def zeros(self, length: int, size: int) -> Inexact:
        return zeros(self.model, (self.count, length, size), track_variance=self.q.variance is not None)

    def blocks(self) -> Iterator[tuple[slice, slice, Rows]]:
        rows_at_once = min(max(_BLOCK // max(self.keys, 1), _FEWEST_ROWS), max(self.queries, 1))
        heads_at_once = max(_BLOCK // max(rows_at_once * self.keys, 1), 1)
        for first in range(0, self.count if self.keys else 0, heads_at_once):
            group = slice(first, min(first + heads_at_once, self.count))
            for top in range(0, self.queries, rows_at_once):
                rows = slice(top, top + rows_at_once)
                mask, keep = (self._part(each, group, rows) for each in (self.rules.attn_mask, self.rules.dropout_mask))
                bias = self.rules.bias(self.queries, self.keys, mask, rows)
                yield group, rows, Rows(self.q[group, rows], self.k[group], self.v[group], bias, keep, self.rules)

    def _part(self, mask: Array | None, group: slice, rows: slice) -> Array | None:
        if mask is None:
            return None
        full = np.broadcast_to(mask, (1, *self.leading, self.queries, self.keys))
        heads: Any = np.unravel_index(np.arange(group.start, group.stop), full.shape[:-2])
        return np.asarray(full[(*heads, rows)])


@dataclass
class _MaskGradient:
    """The scores' gradient, added up block by block into the mask's own shape."""

    heads: _Heads
    mask: Array

    def __post_init__(self) -> None:
        *leading, self.rows, self.columns = np.atleast_2d(self.mask).shape
        self.owners = np.broadcast_to(np.arange(math.prod(leading)).reshape(leading), self.heads.leading).ravel()
        self.terms = self.heads.count * self.heads.queries * self.heads.keys // max(self.mask.size, 1)
        self.sum = zeros(self.heads.model, (math.prod(leading), self.rows, self.columns), track_variance=False)

    def add(self, group: slice, rows: slice, part: Inexact) -> None:
        bound = part.bound + part.model.sum_error(max(self.terms, 1))[0] * (np.abs(part.value) + part.bound)
        axes = (1,) * (self.rows == 1) + (2,) * (self.columns == 1)
        for total, array in ((self.sum.value, part.value), (self.sum.bound, bound)):
            for owner, share in zip(self.owners[group], array.sum(axes, keepdims=True)):
                total[owner, slice(None) if self.rows == 1 else rows] += share

    def total(self) -> Inexact:
        return self.sum.reshape(*self.mask.shape)

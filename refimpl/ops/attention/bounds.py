"""Bounds for attention, computed over blocks of rows so that memory stays linear in the lengths."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl._numba.scratch import Scratch
from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, given, refuse_computed
from refimpl.bounds.rules.products import fed
from refimpl.bounds.spread import FEWEST_TERMS
from refimpl.core.dtypes import Array
from refimpl.ops.attention.blocks import Blocks, Strip
from refimpl.ops.attention.reference import Rules, attention_gradients, gather_heads, with_sink_row, with_sinks
from refimpl.ops.attention.row_bounds import Rows, Unfit, prescalings

_COMPILED_FROM = 1 << 20  # scores; fewer take numpy less time than numba needs to load
_SCORES_AT_ONCE = 1 << 23  # in the blocks of all threads, which limits the memory
_MOST_ON_ONE_HEAD = 4  # threads, each of which holds a dK and a dV of its own


def scaled_dot_product_attention_bound(
    model: Model, query: Operand, key: Operand, value: Operand, **options: Any
) -> Any:
    rules = Rules(**options)
    q, k, v = _operands(model, rules, query, key, value)
    out, lse = _attend(q, k, v, rules)
    return (out, lse) if rules.return_lse else out


def scaled_dot_product_attention_backward_bound(
    model: Model, grad_output: Operand, query: Operand, key: Operand, value: Operand, **options: Any
) -> Any:
    rules = Rules(**options)
    g, q, k, v = _operands(model, rules, grad_output, query, key, value)
    return _attend_backward(g, q, k, v, rules)


def _operands(model: Model, rules: Rules, *operands: Operand) -> list[Inexact]:
    """The variances here need long sums over the queries and the keys, and operands whose errors no rows share."""
    refuse_computed(attn_mask=rules.attn_mask, sinks=rules.sinks)
    spread = model.spread and all(
        x.size and x.shape[-2] >= FEWEST_TERMS and not isinstance(x, Inexact) for x in operands
    )
    return [fed(given(replace(model, spread=spread, independent=True), x)) for x in operands]


def _attend(q: Inexact, k: Inexact, v: Inexact, rules: Rules) -> tuple[Inexact, Inexact]:
    """The output and the lse."""
    heads = _Heads(q, k, v, rules)
    out, lse = heads.zeros(q.shape[-2], v.shape[-1]), heads.zeros(q.shape[-2], 1)

    def fill(strip: Strip) -> None:
        for rows, parts in heads.each_block(strip, lambda block, rows: (block.output(), block.lse)):
            for total, part in zip((out, lse), parts):
                accumulate(total, (strip.heads, rows), part)

    heads.each_strip(fill)
    lse.variance = None  # one number for each row, of whose error most is the bound's own margin
    return heads.result(heads.unflattened(out)), heads.result(heads.unflattened(lse)[..., 0])


def _attend_backward(g: Inexact, q: Inexact, k: Inexact, v: Inexact, rules: Rules) -> Any:
    """The gradients of the query, key, value, mask and sinks."""
    heads = _Heads(q, k, v, rules, g)
    upstream, turn = heads.flattened(g), threading.Lock()
    dq, dk, dv = (heads.zeros(x.shape[-2], x.shape[-1]) for x in (q, heads.k, heads.v))
    keys, by_row = slice(k.shape[-2]), zeros(q.model, (*dq.shape[:-1], 1), with_variance=False)
    dm = None if rules.additive_mask is None else zeros(q.model, rules.additive_mask.shape, with_variance=False)

    def fill(strip: Strip) -> tuple[slice, list[Inexact]] | None:
        """A strip that does not begin its heads returns its shares of dK and dV, to be added in a fixed order."""
        is_first, group = strip.blocks[0].start == 0, strip.heads
        shares = [x[group] if is_first else heads.zeros(x.shape[-2], x.shape[-1], group) for x in (dk, dv)]
        for rows, parts in heads.each_block(
            strip, lambda block, rows: block.gradients(upstream[group, rows], q.shape[-2])
        ):
            for total, part in zip((dq[group, rows], *shares), parts):
                accumulate(total, ..., part)
            if dm is not None and heads.blocks.keys:
                with turn:
                    _add_to_mask(dm, heads.blocks, group, rows, parts[3][..., keys])
            if rules.sinks is not None:
                accumulate(by_row, (group, rows), parts[3][..., -1:])
        return None if is_first else (group, shares)

    for group, shares in filter(None, heads.each_strip(fill)):
        for total, share in zip((dk, dv), shares):
            accumulate(total, group, share)
    pairs = (dq, q), (dk[:, keys], k), (dv[:, keys], v)
    gathered = [_gathered(heads.unflattened(d), x.shape, rules) for d, x in pairs]
    d_sinks = None if rules.sinks is None else _of_sinks(by_row, heads.blocks)
    return attention_gradients(*(None if x is None else heads.result(x) for x in (*gathered, dm, d_sinks)))


def _of_sinks(by_row: Inexact, blocks: Blocks) -> Inexact:
    terms = max(math.prod(blocks.leading[:-1]) * blocks.queries, 1)
    error = by_row.model.sum_error(terms)[0] * (np.abs(by_row.value) + by_row.bound)
    return by_row.plus_error(error).moved(blocks.gather_sinks)


def _add_to_mask(total: Inexact, blocks: Blocks, group: slice, rows: slice, part: Inexact) -> None:
    terms = blocks.count * blocks.queries * blocks.keys // max(total.value.size, 1)
    bound = part.bound + part.model.sum_error(max(terms, 1))[0] * (np.abs(part.value) + part.bound)
    blocks.add_to_mask(total.value, group, rows, part.value)
    blocks.add_to_mask(total.bound, group, rows, bound)


def accumulate(total: Inexact, index: Any, part: Inexact) -> None:
    """Add a part whose own roundings are already counted."""
    total.value[index] += part.value
    total.bound[index] += part.bound
    if total.variance is not None:
        total.variance[index] += np.inf if part.variance is None else part.variance


def zeros(model: Model, shape: tuple[int, ...], *, with_variance: bool) -> Inexact:
    return Inexact(model, np.zeros(shape), np.zeros(shape), np.zeros(shape) if with_variance else None)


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

    def __init__(self, q: Inexact, k: Inexact, v: Inexact, rules: Rules, *others: Inexact) -> None:
        self.rules, self.model = rules, q.model
        own = 2 + rules.enable_gqa  # the dimensions that do not broadcast
        leading = np.broadcast_shapes(*(x.shape[:-own] for x in (q, k, v))) + q.shape[-own:-2]
        self.blocks = blocks = Blocks(leading, q.shape[-2], k.shape[-2], rules)
        self.q = q.moved(self._for_each_head)
        self.k, self.v = (x.moved(self._for_each_head) for x in (k, v))
        if rules.sinks is not None:
            self.k, self.v = self.k.moved(with_sink_row), self.v.moved(with_sink_row)
        self.is_large = blocks.count * blocks.queries * blocks.keys >= _COMPILED_FROM
        is_plain = not (rules.dropout_p or rules.softcap or prescalings(self.model) or self.model.flushes_subnormals)
        is_plain &= rules.sinks is None
        is_worth_it = self.is_large or self.model.is_one_of_many
        self._numba_serves = is_worth_it and is_plain and all(x.is_exact and x.value.size for x in (q, k, v, *others))
        self._only_numba, self._scratch = self._numba_serves, Scratch()

    def _for_each_head(self, x: Array) -> Array:
        leading = self.blocks.leading
        if x.shape[:-2] != leading:
            x = np.repeat(x, leading[-1] // max(x.shape[-3], 1), axis=-3) if self.rules.enable_gqa else x
            x = np.broadcast_to(x, leading + x.shape[-2:])
        return x.reshape(self.blocks.count, *x.shape[-2:])

    def result(self, x: Inexact) -> Inexact:
        return replace(x, is_truth=self._only_numba)

    def flattened(self, x: Inexact) -> Inexact:
        return x.reshape(self.blocks.count, *x.shape[-2:])

    def unflattened(self, x: Inexact) -> Inexact:
        return x.reshape(*self.blocks.leading, *x.shape[-2:])

    def zeros(self, length: int, size: int, group: slice = slice(None)) -> Inexact:
        count = len(range(self.blocks.count)[group])
        return zeros(self.model, (count, length, size), with_variance=self.model.spread)

    def each_strip(self, task: Callable[[Strip], Any]) -> list[Any]:
        if not (self.is_large and self.blocks.keys):
            return list(map(task, self.blocks.strips(even_empty=self.rules.sinks is not None)))
        from refimpl._numba.threads import cores, with_products

        threads = min(cores(), max(_SCORES_AT_ONCE // self.blocks.size, 1))
        return with_products(task, self.blocks.strips(min(threads, _MOST_ON_ONE_HEAD)), threads)

    def each_block(self, strip: Strip, step: Callable[[Any, slice], Any]) -> Iterator[tuple[slice, Any]]:
        """The rows of each block, and `step(block, rows)`. A way that is unfit for one block is not tried again."""
        makers = self._makers(strip.heads)
        make = next(makers)
        for rows in strip.blocks:
            while (result := _attempt(step, make, rows)) is None:
                make = next(makers)
            yield rows, result

    def _makers(self, group: slice) -> Iterator[Callable[[slice], Any]]:
        q, k, v, blocks = self.q[group], self.k[group], self.v[group], self.blocks
        if self._numba_serves:
            from refimpl.ops.attention.jit_bounds import makers

            yield from makers(q, k, v, blocks, group, self._scratch)
        self._only_numba = False
        yield lambda rows: Rows(q[:, rows], k, v, *self._masks(group, rows), self.rules)

    def _masks(self, group: slice, rows: slice) -> tuple[Array, Array | None]:
        """A block's bias, and what dropout has kept of it."""
        bias, keep = self.blocks.bias(group, rows), self.blocks.part(self.rules.dropout_mask, group, rows)
        if (sinks := self.blocks.sinks(group)) is None:
            return bias, keep
        bias = with_sinks(np.broadcast_to(bias, (len(sinks), *bias.shape[-2:])), sinks)
        return bias, None if keep is None else with_sinks(keep, np.ones(len(sinks), bool))


def _attempt(step: Callable[[Any, slice], Any], make: Callable[[slice], Any], rows: slice) -> Any:
    try:
        return step(make(rows), rows)
    except Unfit:
        return None

"""The numba version of `refimpl.ops.attention.row_bounds`, for large inputs.

Its bounds and standard deviations are never below the readable ones, and at most 0.1% above: no more than three of
`magnitudes`' products lie on any path. It has only the usual case, and raises `Unfit` for a block that needs more.
Its values are computed as the reference computes them, so they serve as the truth.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl._numba.inexact import Product, Roundings
from refimpl._numba.narrow_products import product
from refimpl._numba.scratch import Scratch
from refimpl.bounds.array import Inexact
from refimpl.bounds.operands import setting
from refimpl.bounds.rules.reductions import sum_errors
from refimpl.bounds.rules.softmax import EXPONENT, normalising_error
from refimpl.core.dtypes import Array
from refimpl.ops.attention import jit_bound_loops as loops
from refimpl.ops.attention import row_bounds as attention_rows
from refimpl.ops.attention.blocks import Blocks
from refimpl.ops.attention.jit_bound_loops import (
    BOUND,
    OVER_KEYS,
    OVER_QUERIES,
    ROUNDED_UP,
    SIZE,
    VARIANCE,
    VARIANCE_BY_KEY,
)
from refimpl.ops.attention.jit_loops import block_bias
from refimpl.ops.attention.jit_magnitudes import Operand, chained, own_share, partial_product, product_errors
from refimpl.ops.attention.row_bounds import RowSums, Unfit


def makers(
    q: Inexact, k: Inexact, v: Inexact, blocks: Blocks, heads: slice, scratch: Scratch
) -> Iterator[Callable[[slice], RowSums]]:
    """Ways to make the blocks of these heads from their rows, fastest first. A block's results last until the next."""
    for dtype in (np.float32, np.float64) if q.model.working.name == "float32" else (np.float64,):
        keys, values = Operand(k.value, dtype), Operand(v.value, dtype)
        yield functools.partial(CompiledRows, _Shared(q, keys, values, blocks, heads, dtype, scratch))


@dataclass
class _Shared:
    """What the blocks of some heads have in common."""

    q: Inexact
    k: Operand
    v: Operand
    blocks: Blocks
    heads: slice
    dtype: Any  # of the magnitudes
    scratch: Scratch

    def __post_init__(self) -> None:
        scale = setting(self.q.model, self.blocks.rules.scale_for(self.q.shape[-1]))
        self.scale = float(scale.value), float(scale.bound), float(scale.mean_square)
        self.roundings, self.has_variance = Roundings.of(self.q.model), self.q.model.spread
        shares = own_share(self.q.model, self.blocks.keys), own_share(self.q.model, self.blocks.queries)
        self.shares = None if self.has_variance else shares


class CompiledRows(RowSums):
    def __init__(self, shared: _Shared, rows: slice) -> None:
        self.shared, self.model, self.q = shared, shared.q.model, Operand(shared.q.value[:, rows], shared.dtype)
        self.shape = (*self.q.value.shape[:2], shared.blocks.keys)
        self.bias = block_bias(shared.blocks, shared.heads, rows)
        self.p, sizes, errors = self._against_keys("p", self.q, shared.k)
        self.planes = shared.scratch.array("planes of p", (3, *self.shape), shared.dtype)
        facts = loops.RowFacts(*np.empty((5, *self.shape[:2])))
        softmax, model = self._softmax(errors), (shared.roundings, shared.shares)
        self._held(loops.probabilities(self.p, sizes, self.bias, softmax, *model, self.planes, facts))
        is_flat = shared.has_variance and attention_rows.are_flat(self.model, facts.width, facts.largest)
        if is_flat or not facts.shared.max() <= attention_rows.FIRST_ORDER:
            raise Unfit
        self._visible = facts.visible
        self._log_sum = Inexact(self.model, facts.lse[..., None], facts.shared[..., None] * ROUNDED_UP)

    def _against_keys(self, name: str, a: Operand, b: Operand) -> tuple[Array, Array, Product]:
        """a bᵀ, its terms' magnitudes, and the errors that follow from those."""
        value = product(name, a.value, b.value.mT, self.shared.scratch)
        sizes = chained("sizes", a.size, b.size.mT, self.shared.scratch)
        return value, sizes, product_errors(self.model, a.value.shape[-1], a.value.shape[-1], a.unit * b.unit)

    def _softmax(self, scores: Product) -> loops.Softmax:
        unit, (worst, typical) = self.model.unit, normalising_error(self.model, self.shape[-1])
        addition = 0.0 if self.shared.blocks.rules.additive_mask is None else unit
        return loops.Softmax(scores, self.shared.scale, EXPONENT * unit, addition, worst, typical**2 / 3)

    def _held(self, lost: int) -> None:
        if lost and self.shared.dtype == np.float32:
            raise Unfit

    def _over_keys(self, name: str, a: Array, planes: Array, b: Operand) -> Inexact:
        used = (SIZE, BOUND, VARIANCE) if self.shared.has_variance else (OVER_KEYS,)
        return partial_product(name, self.model, a, [planes[i] for i in used], b, self.shape[-1], self.shared.scratch)

    def _over_queries(self, name: str, a: Array, planes: Array, variance: int, b: Operand, queries: int) -> Inexact:
        used = (SIZE, BOUND, variance) if self.shared.has_variance else (OVER_QUERIES,)
        return partial_product(name, self.model, a.mT, [planes[i].mT for i in used], b, queries, self.shared.scratch)

    @property
    def lse(self) -> Inexact:
        lse = self._logarithm(self._log_sum, self.shape[-1])
        lse.value[self._visible == 0] = -np.inf
        return lse

    def output(self) -> Inexact:
        out = self._over_keys("out", self.p, self.planes, self.shared.v)
        return self._renormalised(out, self._visible[..., None])

    def gradients(self, g: Inexact, queries: int) -> tuple[Inexact, Inexact, Inexact, Inexact]:
        shared, upstream = self.shared, Operand(g.value, self.shared.dtype)
        backward = loops.Backward(self.p, self.planes, *self._against_keys("dp", upstream, shared.v))
        sums = loops.DeltaSums(*np.empty((5, *self.shape[:2])))
        loops.delta_sums(backward, shared.shares, sums)
        by_keys = Inexact(self.model, sums.pivot + sums.rest, sums.bound, sums.variance)
        delta = self._delta(g, sum_errors(by_keys, sums.size + sums.bound, self.shape[-1])[..., None])
        planes, dm = self._score_gradient(backward, sums, delta)
        dq = self._over_keys("dq", backward.dp, planes, shared.k)
        if dq.variance is not None:
            dq.variance += (
                ROUNDED_UP
                * delta.variance
                * (shared.scale[0] * product("p k", self.p, shared.k.value, shared.scratch)) ** 2
            )
        dk = self._over_queries("dk", backward.dp, planes, VARIANCE_BY_KEY, self.q, queries)
        dv = self._over_queries("dv", self.p, self.planes, VARIANCE, upstream, queries)
        return dq, dk, dv, dm

    def _score_gradient(self, backward: loops.Backward, sums: loops.DeltaSums, delta: Inexact) -> tuple[Array, Inexact]:
        """Its planes, and the mask's gradient."""
        shared, has_mask = self.shared, self.shared.blocks.rules.additive_mask is not None
        planes = shared.scratch.array("planes of ds", (4, *self.shape), shared.dtype)
        dm = shared.scratch.array("dm", (2, *self.shape[:2], self.shape[2] * has_mask))
        sums.bound[:], sums.variance[:] = delta.bound[..., 0], 0.0 if delta.variance is None else delta.variance[..., 0]
        self._held(
            loops.score_gradient(backward, self.bias, sums, shared.scale, shared.roundings, shared.shares, planes, dm)
        )
        if not np.isfinite(dm[1].max(initial=0.0)):
            raise Unfit
        return planes, Inexact(self.model, *dm)

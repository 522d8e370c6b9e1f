"""The steps of `refimpl.ops.attention.row_bounds` that touch every score, fused so that a row stays in the first cache.

Arrays over the scores are (heads, rows, keys). The errors of one are written to `planes`, which stacks its magnitude,
bound and variance for the matrix products that follow. The loops that do so count the numbers that did not fit.

Where no variance is wanted, they are given `shares`. Each product then needs only one plane, the bound plus a share of
the magnitude, and numba compiles the rest away.
"""

import math
from typing import NamedTuple

import numpy as np

from refimpl._numba.elementary import at_most, exp
from refimpl._numba.inexact import Number, Product, Roundings, exact_product, from_product, plus_error, rounded, stored
from refimpl._numba.instructions import add_to_sum, multiply_add, polynomial, use_widest_vectors
from refimpl._numba.loops import compiled, inlined
from refimpl.core.dtypes import Array
from refimpl.ops.attention.jit_loops import Bias, add_bias, exponentials, likeliest

Shares = tuple[float, float] | None  # for a sum over the keys, and for one over the queries

SIZE, BOUND, VARIANCE, VARIANCE_BY_KEY = range(4)
OVER_KEYS, OVER_QUERIES = SIZE, VARIANCE  # what those planes hold under `shares`
ROUNDED_UP = 1 + 2.0**-22  # covers the cast to float32, and float64 roundings that differ from the readable code's
_FLOAT32_NORMAL = 2.0**-126
_UNSEEN = 2.0**-200
# Up to _SMALL, this is above exp by less than 2⁻²²: Taylor's series, with ⅕ in the place of ⅙ for all that follows.
_SMALL, _ABOVE_EXP = 2.0**-6, (1.0, 1.0, 0.5, 0.2)


class Softmax(NamedTuple):
    scores: Product
    scale: Number
    exponent: float  # the exponential's error, as a share of 1 + |score| + |top|
    addition: float  # that of adding a mask, as a share of the sum
    worst: float  # the errors of a row's sum and of dividing by it
    variance: float


class RowFacts(NamedTuple):
    """One number for each row."""

    lse: Array
    shared: Array  # the relative error that its probabilities share
    visible: Array  # how many keys it sees
    largest: Array  # probability
    width: Array  # the standard deviation of their logarithms


@inlined
def _write(x: Number, shares: Shares, size: Array, bound: Array, variance: Array, j: int) -> bool:
    """Returns whether float32 would lose the number's errors to underflow.

    An exact zero has the variance of flushing, 2⁻²⁵². That may go: the spread is tested only where other terms give a
    sum a value, and theirs are 2¹²⁶ times as large.
    """
    bound[j] = x[1] * ROUNDED_UP
    if shares is not None:
        size[j] = multiply_add(shares[0], abs(x[0]), x[1]) * ROUNDED_UP
        variance[j] = multiply_add(shares[1], abs(x[0]), x[1]) * ROUNDED_UP
        return (x[1] < _FLOAT32_NORMAL) & (x[1] > 0)
    size[j], variance[j] = abs(x[0]), x[2] * ROUNDED_UP
    return (x[2] < _FLOAT32_NORMAL) & ((x[0] != 0) | (x[2] > _UNSEEN))


@inlined
def _score_errors(
    raw: Array, sizes: Array, bias: Array, top: float, c: Softmax, model: Roundings, shares: Shares, out: Array
) -> int:
    """Each exponent's bound and variance. Returns how many scores are so inexact that exp would magnify the slack."""
    use_widest_vectors()
    bounds, variances, wild = out[0], out[1], 0
    for j in range(raw.size):
        s = rounded(exact_product(from_product(raw[j], sizes[j], c.scores), c.scale), model)
        size, is_visible = abs(s[0] + bias[j]), bias[j] > -np.inf
        s_bound, own = s[1], c.exponent * (1 + size + abs(top)) + (c.addition * size if bias[j] != 0 else 0.0)
        s = plus_error(s, own)
        bounds[j] = s[1] if is_visible else 0.0
        if shares is None:
            variances[j] = s[2]
        wild += is_visible & (not s_bound <= 1)
    return wild


@inlined
def _grow(biased: Array, top: float, log_total: float, p: Array, bounds: Array) -> float:
    """Turn the exponents' bounds into the probabilities', and return their sum."""
    use_widest_vectors()
    large, grown = 0, 0.0
    for j in range(p.size):
        large += not bounds[j] <= _SMALL
    if large:
        for j in range(p.size):
            bounds[j] = exp(at_most(biased[j] - top - log_total + bounds[j], 1.0)) * at_most(bounds[j], 1.0)
            grown = add_to_sum(grown, bounds[j])
    else:
        for j in range(p.size):
            bounds[j] = p[j] * bounds[j] * polynomial(bounds[j], _ABOVE_EXP)
            grown = add_to_sum(grown, bounds[j])
    return grown


@inlined
def _normalise(
    biased: Array, top: float, total: float, p: Array, shares: Shares, variances: Array
) -> tuple[float, float]:
    """Divide `p` by its total. Returns the mean of the exponents' variances, and the width of the row."""
    use_widest_vectors()
    inverse, variance, first, second = 1 / total, 0.0, 0.0, 0.0
    for j in range(p.size):
        p[j] = chance = p[j] * inverse
        if shares is None:
            each, shifted = variances[j], biased[j] - top
            variances[j] = each = each if chance > 0 else 0.0
            shifted = shifted if chance > 0 else 0.0
            variance = add_to_sum(variance, chance * each)
            first, second = add_to_sum(first, chance * shifted), add_to_sum(second, chance * shifted * shifted)
    return variance, math.sqrt(abs(second - first * first))


@compiled
def probabilities(
    s: Array, sizes: Array, bias: Bias, c: Softmax, model: Roundings, shares: Shares, planes: Array, facts: RowFacts
) -> int:
    """Turn Q Kᵀ into the probabilities in place, and write their errors as they are stored. `sizes` is |Q| |K|ᵀ."""
    biased, errors, lost = np.empty(s.shape[2]), np.empty((2, s.shape[2])), 0
    for h, i in np.ndindex(s.shape[:2]):
        p, added = s[h, i], bias.numbers[bias.starts[h, i] :]
        top = add_bias(p, c.scale[0], added, biased)
        wild = _score_errors(p, sizes[h, i], added, top, c, model, shares, errors)
        total = exponentials(biased, top, p)
        largest, total = (0.0, 1.0) if total == 0 else (1 / total, total)
        variance, width = _normalise(biased, top, total, p, shares, errors[1])
        facts.lse[h, i] = top + np.log(total)
        shared = np.log1p(_grow(biased, top, np.log(total), p, errors[0])) + c.worst
        facts.shared[h, i] = np.inf if wild else shared
        facts.largest[h, i], facts.width[h, i] = largest, width
        facts.visible[h, i] = _count_visible(added[: p.size])
        lost += _write_probabilities(p, added, errors, shared, variance + c.variance, model, shares, planes, (h, i))
    return lost


@inlined
def _count_visible(bias: Array) -> int:
    use_widest_vectors()
    count = 0
    for j in range(bias.size):
        count += bias[j] > -np.inf
    return count


@inlined
def _write_probabilities(
    p: Array, bias: Array, errors: Array, shared: float, common: float,
    model: Roundings, shares: Shares, planes: Array, row: tuple[int, int],
) -> int:  # fmt: skip
    use_widest_vectors()
    size, bound, variance = planes[SIZE][row], planes[BOUND][row], planes[VARIANCE][row]
    grown, own, gain, lost = errors[0], errors[1], np.expm1(shared), 0
    for j in range(p.size):
        is_visible = bias[j] > -np.inf
        error = multiply_add(grown[j], 1 + gain, multiply_add(p[j], gain, model.underflow if is_visible else 0.0))
        x = stored((p[j], error, p[j] * p[j] * (own[j] + common)), is_visible, model)
        lost += _write(x, shares, size, bound, variance, j)
    return lost


class Backward(NamedTuple):
    """The probabilities with their planes, and g Vᵀ with its magnitudes and errors."""

    p: Array
    planes: Array
    dp: Array
    sizes: Array
    errors: Product


class DeltaSums(NamedTuple):
    """Each row's sum of P ∘ dP. As in the reference, the likeliest key's dP is kept apart, so that it cannot cancel."""

    pivot: Array
    rest: Array
    bound: Array
    variance: Array
    size: Array  # the sum of the terms' magnitudes


@compiled
def delta_sums(b: Backward, shares: Shares, sums: DeltaSums) -> None:
    use_widest_vectors()
    for h, i in np.ndindex(b.p.shape[:2]):
        p, bounds, variances = b.p[h, i], b.planes[BOUND, h, i], b.planes[VARIANCE, h, i]
        dp, sizes = b.dp[h, i], b.sizes[h, i]
        sums.pivot[h, i] = pivot = dp[likeliest(p)]
        rest = bound = variance = size = 0.0
        for j in range(p.size):
            x = exact_product((p[j], bounds[j], variances[j]), from_product(dp[j], sizes[j], b.errors))
            rest, bound = add_to_sum(rest, p[j] * (dp[j] - pivot)), add_to_sum(bound, x[1])
            size = add_to_sum(size, abs(x[0]))
            if shares is None:
                variance = add_to_sum(variance, x[2])
        sums.rest[h, i], sums.bound[h, i], sums.variance[h, i], sums.size[h, i] = rest, bound, variance, size


@compiled
def score_gradient(
    b: Backward, bias: Bias, delta: DeltaSums, scale: Number, model: Roundings, shares: Shares, out: Array, dm: Array
) -> int:
    """Turn dP into dS in place, and write its planes. Unless it is empty, `dm` takes the mask's gradient and bound."""
    use_widest_vectors()
    row, lost = np.empty((3, b.p.shape[2])), 0
    values, bounds, variances = row[0], row[1], row[2]
    for h, i in np.ndindex(b.p.shape[:2]):
        p, ds, added = b.p[h, i], b.dp[h, i], bias.numbers[bias.starts[h, i] :]
        _mask_gradient(b, h, i, added, delta, model, shares, row)
        for j in range(p.size if dm.size else 0):
            dm[0, h, i, j], dm[1, h, i, j] = values[j], bounds[j] * ROUNDED_UP
        size, bound, variance = out[SIZE, h, i], out[BOUND, h, i], out[VARIANCE, h, i]
        for j in range(p.size):
            x = rounded(exact_product((values[j], bounds[j], variances[j]), scale), model)
            x = plus_error(x, model.storage_underflow if added[j] > -np.inf else 0.0)
            ds[j] = x[0]
            lost += _write(x, shares, size, bound, variance, j)
        by_key, from_delta = out[VARIANCE_BY_KEY, h, i], delta.variance[h, i] * scale[0] * scale[0]
        for j in range(p.size if shares is None else 0):
            by_key[j] = multiply_add(from_delta * p[j], p[j], variance[j]) * ROUNDED_UP
    return lost


@inlined
def _mask_gradient(
    b: Backward, h: int, i: int, bias: Array, delta: DeltaSums, model: Roundings, shares: Shares, out: Array
) -> None:
    """One row of P ∘ (dP − delta), as it is stored."""
    use_widest_vectors()
    p, p_bounds, p_variances = b.p[h, i], b.planes[BOUND, h, i], b.planes[VARIANCE, h, i]
    dp, sizes, values, bounds, variances = b.dp[h, i], b.sizes[h, i], out[0], out[1], out[2]
    pivot, rest, delta_bound = delta.pivot[h, i], delta.rest[h, i], delta.bound[h, i]
    for j in range(p.size):
        x = from_product(dp[j], sizes[j], b.errors)
        x = rounded((x[0] - pivot - rest, x[1] + delta_bound, x[2]), model)
        x = rounded(exact_product((p[j], p_bounds[j], p_variances[j]), x), model)
        values[j], bounds[j], variance = stored(x, bias[j] > -np.inf, model)
        if shares is None:
            variances[j] = variance

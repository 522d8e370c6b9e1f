"""Matrix products of magnitudes, which the bounds are made of. They are taken in float32, at twice float64's speed.

No term is negative, so nothing cancels, and a sum of n terms is within n + 8 units of its true value, casts included.
It is raised by that much, so it is never too small. Sums are cut into chains, so it is at most 0.013% too large.
The exact operand is scaled by a power of two until its least number is at least 1, so no term underflows.
Overflow shows as infinity. That raises `Unfit`, and the block is done again in float64.
"""

import functools
import math
from typing import Any

import numpy as np

from refimpl._numba.inexact import Product, from_product
from refimpl._numba.instructions import multiply_add, use_widest_vectors
from refimpl._numba.loops import compiled
from refimpl._numba.narrow_products import product
from refimpl._numba.scratch import Scratch
from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.rules.products import product_underflow
from refimpl.core.dtypes import FORMATS, Array
from refimpl.ops.attention.row_bounds import Unfit

_CHAIN = 1024


class Operand:
    """An exact operand, (heads, n, E), with its magnitudes in some dtype. Times `unit` they are the true ones."""

    def __init__(self, value: Array, dtype: Any) -> None:
        self.value = np.ascontiguousarray(value)
        size = np.abs(self.value)
        least = size.min() or size.min(where=size > 0, initial=1.0)
        self.unit = math.ldexp(0.5, math.frexp(least)[1]) if dtype == np.float32 else 1.0
        self.size = np.multiply(size, 1 / self.unit, np.empty(size.shape, dtype), casting="same_kind")

    @functools.cached_property
    def square(self) -> Array:
        return self.size * self.size


def slack(terms: int) -> float:
    return 1 + (min(terms, _CHAIN) + 8) * FORMATS["float32"].unit


def chained(name: str, a: Array, b: Array, scratch: Scratch) -> Array:
    """a @ b, with no sum of more than a chain's terms in their own dtype."""
    if a.shape[-1] <= _CHAIN:
        return product(name, a, b, scratch)
    total = np.zeros((*a.shape[:-1], b.shape[-1]))
    for start in range(0, a.shape[-1], _CHAIN):
        total += a[..., start : start + _CHAIN] @ b[..., start : start + _CHAIN, :]
    return total


def product_errors(model: Model, present: int, terms: int, unit: float) -> Product:
    """As in `partial_product`, for a sum of magnitudes that is counted in `unit`."""
    (worst, typical), unit = model.sum_error(terms, matrix=True), unit * slack(present)
    return Product(worst * unit, present * product_underflow(model), (typical * unit) ** 2 * terms / present / 3)


def own_share(model: Model, terms: int) -> float:
    """A sum's own error, as a share of the magnitudes that can be added to its terms' bounds."""
    worst = model.sum_error(terms, matrix=True)[0]
    return worst / (1 + worst)


def partial_product(
    name: str, model: Model, a: Array, planes: list[Array], b: Operand, terms: int, scratch: Scratch
) -> Inexact:
    """The numba version of `partial_product`.

    `planes` are a's magnitude, bound and variance. Or there is one: the bound, plus the magnitude times `own_share`.
    """
    present, has_variance, worst = a.shape[-1], len(planes) > 1, model.sum_error(terms, matrix=True)[0]
    own = product_errors(model, present, terms, b.unit)
    if has_variance:
        sizes = chained("summed sizes", planes[0], b.size, scratch).reshape(-1)
        bounds = chained("summed bounds", planes[1], b.size, scratch).reshape(-1)
        variances = chained("summed variances", planes[2], b.square, scratch).reshape(-1)
    else:  # only the variance needs the sum of magnitudes on its own
        sizes = variances = bounds = chained("summed bounds", planes[0], b.size, scratch).reshape(-1)
        own = Product(0.0, own.underflow, 0.0)
    value = product(name, a, b.value, scratch)
    errors = scratch.array(f"errors of {name}", (2, *value.shape))
    factors = (1 + worst) * b.unit * slack(present), b.unit**2 * slack(present) * has_variance
    if _combine(sizes, bounds, variances, own, factors, errors.reshape(2, -1)):
        raise Unfit
    return Inexact(model, value, errors[0], errors[1] if has_variance else None)


@compiled
def _combine(sizes: Array, bounds: Array, variances: Array, own: Product, factors: Any, out: Array) -> int:
    """Add the product's own errors to those that it carries. Returns how many of the sums are not finite."""
    use_widest_vectors()
    bound, variance, unbounded = out[0], out[1], 0
    for i in range(sizes.size):
        _, own_bound, own_variance = from_product(0.0, sizes[i], own)
        bound[i] = multiply_add(factors[0], bounds[i], own_bound)
        variance[i] = multiply_add(factors[1], variances[i], own_variance)
        unbounded += not bound[i] + variance[i] < np.inf
    return unbounded

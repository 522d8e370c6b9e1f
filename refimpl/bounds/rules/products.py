"""Matrix products, and other sums of products of two arrays, as a matrix unit takes them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact, lift_all
from refimpl.bounds.depth import note_sum
from refimpl.bounds.model import Model
from refimpl.bounds.rules.elementwise import unbounded
from refimpl.bounds.rules.reductions import summed
from refimpl.bounds.spread import FEWEST_TERMS, signs_are_mixed
from refimpl.bounds.table import RULES, rule
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput

Contraction = Callable[[Array, Array], Any]


def partial_product(a: Inexact, b: Inexact, terms: int) -> Inexact:
    """Some terms of a matrix product whose sums have `terms` in all. The parts' errors simply add up."""
    return _contracted(np.matmul, a, b, a.value @ b.value, a.shape[-1], terms, a.model.spread)


def _contracted(
    contract: Contraction, a: Inexact, b: Inexact, value: Array, present: int, terms: int, with_variance: bool
) -> Inexact:
    model, a, b = a.model, a.flushed(), b.flushed()
    worst, typical = model.sum_error(terms, matrix=True)
    size_a, size_b = np.abs(a.value), np.abs(b.value)
    size = contract(size_a, size_b)
    bound = worst * size
    if not a.is_exact:
        bound = bound + (1 + worst) * contract(a.in_full(a.bound), size_b if b.is_exact else size_b + b.bound)
    if not b.is_exact:
        bound = bound + (1 + worst) * contract(size_a, b.in_full(b.bound))
    if np.max(size, initial=0.0) > model.working.largest:  # a partial sum may overflow, and then meet its opposite
        bound = np.where(size > model.working.largest, np.inf, bound)
    variance = None
    if with_variance:
        power = 1.0 if model.independent else 0.5  # what adds up is variances, or else standard deviations
        carried = 0.0 if a.is_exact else contract(a.in_full(a.mean_square) ** power, size_b ** (2 * power))
        if not b.is_exact:
            carried = carried + contract(size_a ** (2 * power), b.in_full(b.mean_square) ** power)
        variance = (typical * size) ** 2 * (terms / max(present, 1) / 3) + carried ** (1 / power)
    return Inexact(model, np.asarray(value), unbounded(bound) + present * product_underflow(model), variance)


def product_underflow(model: Model) -> float:
    """What each term of a matrix product may lose."""
    return model.storage.underflow if model.narrow_accumulator else model.working.underflow


def without_overflowing_sums(product: Inexact, size: Array) -> Inexact:
    """A narrow partial sum that may overflow has no bound. `size` is the sum of the terms' magnitudes."""
    if not product.model.narrow_accumulator:
        return product
    return replace(product, bound=np.where(size > product.model.storage.largest, np.inf, product.bound))


def _product(contract: Contraction, first: Any, second: Any) -> Inexact:
    a, b = (fed(each) for each in lift_all(first, second))
    if contract is np.matmul:
        terms = a.shape[-1]
    else:
        terms = int(np.max(contract(np.ones(a.shape), np.ones(b.shape)), initial=0))
    note_sum(is_exact=a.is_exact and b.is_exact, product_terms=terms)
    value, is_long = contract(a.value, b.value), a.model.spread and terms >= FEWEST_TERMS
    with_variance = is_long and signs_are_mixed(value, contract(np.square(a.value), np.square(b.value)))
    result = _contracted(contract, a, b, value, terms, terms, with_variance)
    result = result.as_intermediate() if terms else result
    if not result.value.all():  # a sum of exact zeros is exact
        is_empty = contract(np.sign(a.reach), np.sign(b.reach)) == 0
        result.bound = np.where(is_empty & np.isfinite(result.bound), 0.0, result.bound)
    return result


def fed(x: Inexact) -> Inexact:
    """A matrix unit reads the storage type, so what was computed is rounded to that."""
    x = x.astype(np.float64) if x.dtype == bool else x
    if x.is_exact or x.is_stored or x.model.narrow_intermediates:
        return x
    stored = x.stored()
    return replace(stored, bound=np.where(x.bound > 0, stored.bound, 0.0))


def _of_two(function: Contraction) -> Callable[[Any, Any], Inexact]:
    return lambda a, b: _product(function, a, b)


RULES.update({each: _of_two(each) for each in (np.matmul, np.dot, np.inner, np.vecdot)})


@rule(np.outer)
def outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)


@rule(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Inexact:
    return _product(functools.partial(np.tensordot, axes=axes), a, b)


@rule(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Inexact:
    if not isinstance(subscripts, str) or len(operands) > 2:
        raise InvalidInput("np.einsum takes a string and one or two operands here. Write out the order of the products")
    contract = functools.partial(np.einsum, subscripts, optimize=optimize)
    if len(operands) == 2:
        return _product(contract, *operands)
    x = operands[0].astype(np.float64)
    terms = int(np.max(contract(np.ones(x.shape)), initial=0))
    return summed(x, contract, terms) if terms > 1 else x.moved(contract)

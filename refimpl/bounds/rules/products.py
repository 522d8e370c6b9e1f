"""The sums of products that a user's formula may call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.bounds import propagation
from refimpl.bounds.array import Inexact
from refimpl.bounds.carried import RULES, Carried, carry_all, rule
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput


def _product(contract: Callable[[Array, Array], Any], first: Any, second: Any) -> Carried:
    """Any sum of products of two arrays, as on a matrix unit, whose computed operands are in the storage type."""
    a, b = (_fed(each) for each in carry_all(first, second))
    size_a, size_b = np.abs(a.value), np.abs(b.value)
    terms = int(np.max(contract(np.ones(a.shape), np.ones(b.shape)), initial=0))
    worst = a.model.sum_error(terms, matrix=True)[0]
    bound = worst * contract(size_a, size_b) + terms * propagation.product_underflow(a.model)
    if not a.is_exact:
        bound = bound + (1 + worst) * contract(a.in_full(a.bound), size_b + b.bound)
    if not b.is_exact:
        bound = bound + (1 + worst) * contract(size_a, b.in_full(b.bound))
    inexact = Inexact(a.model, np.asarray(contract(a.value, b.value)), bound)
    result = Carried.of(inexact.stored() if a.model.narrow_intermediates else inexact)
    if (is_zero := (result.value == 0) & np.isfinite(result.bound)).any():  # a sum of exact zeros is exact
        result.bound[is_zero & (contract(size_a + a.bound > 0, size_b + b.bound > 0) == 0)] = 0.0
    return result


def _fed(x: Carried) -> Inexact:
    operand = x.inexact
    if not (operand.is_exact or x.model.narrow_intermediates):
        operand.bound = np.where(x.bound > 0, operand.stored().bound, 0.0)
    return operand.flushed()


def _plain_product(function: Any) -> Callable[[Any, Any], Carried]:
    return lambda a, b: _product(function, a, b)


RULES.update({each: _plain_product(each) for each in (np.matmul, np.dot, np.inner, np.vecdot)})


@rule(np.outer)
def outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)


@rule(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Carried:
    return _product(functools.partial(np.tensordot, axes=axes), a, b)


@rule(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Carried:
    if not isinstance(subscripts, str) or len(operands) > 2:
        raise InvalidInput("np.einsum takes a string and one or two operands here. Write out the order of the products")
    contract = functools.partial(np.einsum, subscripts, optimize=optimize)
    if len(operands) == 2:
        return _product(contract, *operands)
    x = operands[0].inexact
    terms = int(np.max(contract(np.ones(x.shape)), initial=0))
    result = x.moved(lambda array: np.asarray(contract(array)))
    return Carried.of(
        propagation.sum_errors(result, contract(np.abs(x.value) + x.bound), terms) if terms > 1 else result
    )

"""`refimpl.bounds`' error-carrying arithmetic on single numbers, for compiled loops.

A number is a tuple: its value, its error's bound, and that error's variance.
"""

from typing import NamedTuple

import numpy as np

from refimpl._numba.elementary import at_least
from refimpl._numba.instructions import multiply_add
from refimpl._numba.loops import inlined
from refimpl.bounds.model import Model

Number = tuple[float, float, float]


class Roundings(NamedTuple):
    """A model as plain numbers. Storage that is not narrow adds no error."""

    unit: float
    underflow: float
    is_narrow: bool = False
    storage_unit: float = 0.0
    storage_underflow: float = 0.0
    largest: float = np.inf

    @classmethod
    def of(cls, model: Model) -> "Roundings":
        storage = (True, model.storage.unit, model.storage.underflow, model.storage.largest) if model.is_narrow else ()
        return cls(model.unit, model.working.underflow, *storage)


class Product(NamedTuple):
    """The errors of a matrix product of exact operands, given the sum of its terms' magnitudes."""

    worst: float
    underflow: float
    variance: float  # a share of that sum's square


@inlined
def from_product(value: float, size: float, errors: Product) -> Number:
    return value, multiply_add(errors.worst, size, errors.underflow), errors.variance * size * size


@inlined
def plus_error(x: Number, error: float) -> Number:
    return x[0], x[1] + error, multiply_add(error * (1 / 3), error, x[2])


@inlined
def rounded(x: Number, model: Roundings) -> Number:
    return plus_error(x, multiply_add(model.unit, abs(x[0]) + x[1], model.underflow))


@inlined
def stored(x: Number, is_visible: bool, model: Roundings) -> Number:
    """As `Rows._stored`: a hidden key's number is an exact 0."""
    if not model.is_narrow:
        return x
    size = abs(x[0]) + x[1]
    x = plus_error(x, np.inf if size > model.largest else at_least(model.storage_unit * size, model.storage_underflow))
    return x[0], x[1] if is_visible else 0.0, x[2] if is_visible else 0.0


@inlined
def exact_product(a: Number, b: Number) -> Number:
    reach = abs(b[0]) + b[1]
    bound = multiply_add(reach, a[1], abs(a[0]) * b[1])
    return a[0] * b[0], bound, multiply_add(reach * reach, a[2], a[0] * a[0] * b[2])

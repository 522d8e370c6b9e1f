"""The error-carrying array: a value, a bound on a kernel's error in it, and that error's variance.

Arithmetic and numpy's functions work on it, so a bound reads like the kernel that it describes. The rule for each
function is in `propagation`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from refimpl.bounds.model import Model
from refimpl.core.dtypes import Array, round_to
from refimpl.core.errors import InvalidInput

RULES: dict[Any, Callable[..., Any]] = {}


class Chain(NamedTuple):
    """What `orders` keeps of the terms of a sum, or the factors of a product, that a value was made of."""

    kind: Literal["sum", "product"]
    length: int
    least: Any  # the smallest magnitude of a partial product
    most: Any  # the largest of a partial sum or product


@dataclass(eq=False)
class Inexact:
    """`bound` and `variance` broadcast against `value`. A plain 0.0 means exact."""

    model: Model
    value: Array
    bound: Any = 0.0
    variance: Any = None  # None where it is not tracked
    is_setting: bool = False  # computed from options alone, as on a host, so never in the storage type
    undefined: Any = False  # where kernels have no agreed answer
    is_truth: bool = False  # a result whose value is as exact as the reference's, which then need not run
    chain: Chain | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def is_exact(self) -> bool:
        return is_zero(self.bound)

    @property
    def mT(self) -> "Inexact":
        return self.swapaxes(-1, -2)

    def in_full(self, part: Any) -> Any:
        """The bound or the variance, with the value's shape."""
        return part if getattr(part, "shape", None) == self.value.shape else np.broadcast_to(part, self.shape)

    def moved(self, move: Callable[[Array], Array]) -> "Inexact":
        """The same numbers in other places."""

        def carry(part: Any) -> Any:
            return part if part is None or is_zero(part) else move(self.in_full(part))

        return Inexact(self.model, move(self.value), carry(self.bound), carry(self.variance), self.is_setting)

    def __getitem__(self, index: Any) -> "Inexact":
        return self.moved(lambda array: array[index])

    def reshape(self, *shape: int) -> "Inexact":
        return self.moved(lambda array: array.reshape(shape))

    def swapaxes(self, first: int, second: int) -> "Inexact":
        return self.moved(lambda array: array.swapaxes(first, second))

    def sum(self, axis: Any = None, keepdims: bool = False) -> "Inexact":
        return RULES[np.sum](self, axis, keepdims)  # type: ignore[no-any-return]

    def plus_error(self, error: Any, variance: Any = None) -> "Inexact":
        """With a further error of at most this size. Unless its variance is given, it is taken as uniform."""
        total = (
            None
            if self.variance is None
            else self.variance + (error * error * (1 / 3) if variance is None else variance)
        )
        return Inexact(self.model, self.value, error if self.is_exact else self.bound + error, total, self.is_setting)

    def rounded(self, units: Any = 1.0, absolute: Any = 0.0) -> "Inexact":
        """As the result of one operation, whose own error is so many units of the working type."""
        model = self.model
        size = np.abs(self.value) if self.is_exact else np.abs(self.value) + self.bound
        error = model.unit * units * size + (model.unit * absolute + model.working.underflow)
        result = self.plus_error(error)
        return result.stored() if model.narrow_intermediates and not self.is_setting else result

    def stored(self) -> "Inexact":
        """After a round trip through the storage type. What may overflow there has no bound."""
        if not self.model.is_narrow:
            return self
        storage, size = self.model.storage, np.abs(self.value) + self.bound
        result = self.plus_error(np.maximum(storage.unit * size, storage.underflow))
        if np.maximum.reduce(size, None, initial=0.0) > storage.largest:
            result.bound = np.where(size > storage.largest, np.inf, result.bound)
        return result

    def flushed(self) -> "Inexact":
        """As a matrix unit reads it. Under `flush_subnormals`, what may be subnormal may become zero."""
        if not self.model.flushes_subnormals:
            return self
        size, smallest = np.abs(self.value), self.model.storage.smallest_normal
        lost = np.where(size - self.bound < smallest, np.minimum(size + self.bound, smallest), 0.0)
        return self.plus_error(lost, lost * lost)

    def except_at(self, undefined: Any) -> "Inexact":
        """As a result, of which these elements are not to be judged."""
        return replace(self, undefined=undefined)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise InvalidInput(f"the error-carrying array has no rule for {function.__name__}.{method}({options}).")
        return _apply(function, *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _rule(function)(*args, **kwargs)

    def __neg__(self) -> "Inexact":
        return Inexact(self.model, -self.value, self.bound, self.variance, self.is_setting, chain=self.chain)

    def __add__(self, other: Any) -> "Inexact":
        return _apply(np.add, self, other)

    def __sub__(self, other: Any) -> "Inexact":
        return _apply(np.subtract, self, other)

    def __rsub__(self, other: Any) -> "Inexact":
        return _apply(np.subtract, other, self)

    def __mul__(self, other: Any) -> "Inexact":
        return _apply(np.multiply, self, other)

    def __truediv__(self, other: Any) -> "Inexact":
        return _apply(np.divide, self, other)

    def __rtruediv__(self, other: Any) -> "Inexact":
        return _apply(np.divide, other, self)

    def __matmul__(self, other: Any) -> "Inexact":
        return _apply(np.matmul, self, other)

    __radd__, __rmul__ = __add__, __mul__


def is_zero(part: Any) -> bool:
    return isinstance(part, float) and part == 0.0


def given(model: Model, values: Array, *, track_variance: bool = False) -> Inexact:
    """An input. It is exact, unless the working type cannot hold it or may flush it."""
    lost: Any = 0.0
    if model.working.name != "float64" and not _is_held(held := round_to(values, "float32"), values, model):
        size = np.abs(values)
        lost = np.where(size < model.working.smallest_normal, size, np.abs(values - held))
    return Inexact(model, np.asarray(values), lost, lost * lost if track_variance else None)


def _is_held(held: Array, values: Array, model: Model) -> bool:
    return bool((held == values).all() and not held[np.abs(held) < model.working.smallest_normal].any())


def setting(model: Model, value: Any) -> Inexact:
    """An option, which reaches the kernel rounded to the working type."""
    return replace(given(model, np.asarray(value, np.float64), track_variance=True), is_setting=True)


def lift(like: Inexact, value: Any) -> Inexact:
    """A constant of a formula. Unless the type that it is used in holds it exactly, it is rounded to that type."""
    if isinstance(value, Inexact):
        return value
    if np.ndim(value):
        return Inexact(like.model, np.asarray(value, np.float64), 0.0, 0.0)
    return _constant(like.model, float(value), like.model.narrow_intermediates and not like.is_setting)


@functools.lru_cache(maxsize=1024)
def _constant(model: Model, value: float, narrow: bool) -> Inexact:
    is_held = float(round_to(value, model.storage.name if narrow else "float32")) == value
    error = 0.0 if is_held else abs(value) * (model.storage.unit if narrow else model.unit)
    return Inexact(model, np.asarray(value), error, error * error, is_setting=True)


def lift_all(*values: Any) -> list[Inexact]:
    like = next(value for value in values if isinstance(value, Inexact))
    return [lift(like, value) for value in values]


def either(first: Inexact, *others: Inexact) -> Inexact:
    """One quantity by several honest formulas. One's bound would reject another, so each element gets the widest."""
    bound, chain = first.bound, first.chain
    for other in others:
        bound = np.fmax(bound, other.bound)
        if chain and other.chain and chain.kind == other.chain.kind:
            extremes = np.fmin(chain.least, other.chain.least), np.fmax(chain.most, other.chain.most)
            chain = Chain(chain.kind, max(chain.length, other.chain.length), *extremes)
    return Inexact(first.model, first.value, bound, None, first.is_setting, chain=chain)


def _rule(function: Any) -> Callable[..., Any]:
    if function not in RULES:
        known = ", ".join(sorted(each.__name__ for each in RULES))
        raise InvalidInput(f"the error-carrying array has no rule for {function.__name__}. It has rules for {known}.")
    return RULES[function]


def _apply(function: Any, *operands: Any) -> Inexact:
    return _rule(function)(*lift_all(*operands))  # type: ignore[no-any-return]

"""The error-carrying array: a value, a bound on a kernel's error in it, and that error's variance.

It stands in for a numpy array, so a formula that is run on it gives its own bound. It never lets go of that bound in
silence: whatever would is an error that says what to write instead.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refimpl.bounds.choices import Choice
from refimpl.bounds.model import Model
from refimpl.bounds.table import LosesBound, apply_rule, check_dtype, no_rule, noted
from refimpl.core.dtypes import Array, round_to
from refimpl.core.errors import InvalidInput

_METHODS = (
    *("all", "any", "argmax", "argmin", "argsort", "clip", "cumprod", "cumsum", "diagonal", "dot", "max", "mean"),
    *("min", "prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "take", "trace", "var"),
)


class Chain(NamedTuple):
    """What `orders` keeps of the terms of a sum, or the factors of a product, that a value was made of."""

    kind: Literal["sum", "product"]
    length: int
    least: Any  # the smallest magnitude of a partial product
    most: Any  # the largest of a partial sum or product


def _operator(function: np.ufunc, *, reflected: bool = False) -> Callable[[Any, Any], "Inexact"]:
    """Straight to the rule, which saves the time of numpy's own dispatch."""
    return lambda a, b: apply_rule(function, lift_all(b, a) if reflected else lift_all(a, b))


def _in_place(function: np.ufunc) -> Callable[[Any, Any], "Inexact"]:
    """numpy's scalars cannot change, so for them `+=` makes a new one."""
    return lambda a, b: function(a, b, out=a if a.ndim else None)


@dataclass(eq=False, repr=False)
class Inexact(NDArrayOperatorsMixin):
    """`bound` and `variance` broadcast against `value`. A bound of plain 0.0 means exact.

    A comparison's value is boolean, and its bound is 1 where rounding could turn it the other way.
    """

    model: Model
    value: Array
    bound: Any = 0.0
    variance: Any = None  # None where nothing better than the bound is known
    is_setting: bool = False  # computed from options and constants alone, as on a host
    is_stored: bool = False  # the storage type holds it
    chain: Chain | None = None
    rounded_once: Any = False  # where it is one addition or multiplication of exact operands
    is_viewed: bool = False  # its parts have one shape and layout, and other arrays may share their memory
    undefined: Any = False  # of a result: where kernels have no agreed answer
    is_truth: bool = False  # of a result: its value is as exact as the reference's, which then need not run
    choice: Choice | None = None  # of a discrete result: which answers are right

    shape = property(lambda self: self.value.shape)
    ndim = property(lambda self: self.value.ndim)
    size = property(lambda self: self.value.size)
    dtype = property(lambda self: self.value.dtype)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    @property
    def is_exact(self) -> bool:
        return is_zero(self.bound)

    @property
    def reach(self) -> Any:
        """The largest magnitude that a kernel may hold."""
        return np.abs(self.value) if self.is_exact else np.abs(self.value) + self.bound

    @property
    def mean_square(self) -> Any:
        """Of the error. Without a variance, the error is taken to be as large as its bound."""
        return self.bound * self.bound if self.variance is None else self.variance

    def in_full(self, part: Any) -> Any:
        """The bound or the variance, with the value's shape."""
        return part if getattr(part, "shape", None) == self.value.shape else np.broadcast_to(part, self.shape)

    def plus_error(self, error: Any, variance: Any = None) -> "Inexact":
        """With a further error of at most this size. An independent one is taken as uniform, unless told otherwise."""
        if self.variance is None:
            total = None
        elif variance is None and not self.model.independent:
            total = np.square(np.sqrt(self.variance) + error)
        else:
            total = self.variance + (error * error * (1 / 3) if variance is None else variance)
        return Inexact(self.model, self.value, error if self.is_exact else self.bound + error, total, self.is_setting)

    def rounded(self, units: Any = 1.0, absolute: Any = 0.0) -> "Inexact":
        """As the result of one operation, whose own error is so many units of the working type."""
        model = self.model
        result = self.plus_error(model.unit * units * self.reach + (model.unit * absolute + model.working.underflow))
        return result if self.is_setting else result.as_intermediate()

    def as_intermediate(self) -> "Inexact":
        return self.stored() if self.model.narrow_intermediates else self

    def stored(self) -> "Inexact":
        """After a round trip through the storage type. What may overflow there has no bound."""
        if not self.model.is_narrow:
            return self
        storage, size = self.model.storage, self.reach
        result = self.plus_error(np.maximum(storage.unit * size, storage.underflow))
        if np.maximum.reduce(size, None, initial=0.0) > storage.largest:
            result.bound = np.where(size > storage.largest, np.inf, result.bound)
        result.is_stored = True
        return result

    def flushed(self) -> "Inexact":
        """As a matrix unit reads it. Under `flush_subnormals`, what may be subnormal may become zero."""
        if not self.model.flushes_subnormals:
            return self
        size, smallest = np.abs(self.value), self.model.storage.smallest_normal
        lost = np.where(size - self.bound < smallest, np.minimum(size + self.bound, smallest), 0.0)
        return self.plus_error(lost, lost * lost)

    def by_rule(self, function: Any, *args: Any, **options: Any) -> Any:
        """A function of it that numpy's protocols do not reach, such as scipy's softmax."""
        return self.__array_function__(function, (), (self, *args), options)

    def except_at(self, undefined: Any) -> "Inexact":
        """As a result, of which these elements are not to be judged."""
        return replace(self, undefined=undefined)

    def moved(self, move: Callable[[Array], Any]) -> "Inexact":
        """The same numbers in other places."""
        value, bound = np.asarray(move(self.value)), self.bound
        bound = bound if is_zero(bound) else np.asarray(move(self.in_full(bound)))
        variance = self.variance
        variance = variance if variance is None or is_zero(variance) else np.asarray(move(self.in_full(variance)))
        return Inexact(self.model, value, bound, variance, self.is_setting, self.is_stored, is_viewed=self.is_viewed)

    def viewed(self, move: Callable[[Array], Any]) -> "Inexact":
        """As `moved`. Where numpy gives a view, an assignment to either array changes the errors of both."""
        return noted(self.writable().moved(move)) if self.model.is_formula else self.moved(move)

    def writable(self) -> "Inexact":
        """Itself, in memory of its own. Until now its parts may have been another array's too."""
        if not self.is_viewed:
            self.value = np.array(self.value)
            self.bound, self.variance = (_laid_out_as(self.value, part) for part in (self.bound, self.variance))
            self.is_viewed, self.is_stored, self.rounded_once = True, False, False
        return self

    def snapshot(self) -> "Inexact":
        """As it is now, whatever is assigned to it later. Rules work on these."""
        if not self.is_viewed:
            return self
        bound = self.bound.copy() if self.bound.any() else 0.0
        variance = None if self.variance is None else self.variance.copy()
        return Inexact(self.model, np.array(self.value), bound, variance, self.is_setting, chain=self.chain)

    def reshape(self, *shape: Any, **options: Any) -> "Inexact":
        return self.viewed(lambda array: array.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> "Inexact":
        return self.viewed(lambda array: array.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "Inexact":
        return self.viewed(lambda array: array.swapaxes(first, second))

    def flatten(self) -> "Inexact":
        return self.viewed(np.ndarray.flatten)

    def copy(self, order: Any = "C") -> "Inexact":
        return replace(self.snapshot(), value=self.value.copy(order))

    def astype(self, dtype: Any, copy: bool = True) -> "Inexact":
        if np.dtype(dtype) == bool:
            return self != 0
        check_dtype(dtype)
        return replace(self.snapshot(), value=self.value.astype(np.float64))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise no_rule(f"the array's .{name}")
        raise AttributeError(f"an array has no attribute {name!r}")

    def __copy__(self) -> "Inexact":
        return self.copy("K")

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Inexact"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Inexact":
        if isinstance(index, Inexact) and index.choice:
            return apply_rule(np.take, (self, index, 0))
        check_index(index)
        return self.viewed(lambda array: array[index])

    def __setitem__(self, index: Any, new: Any) -> None:
        apply_rule(np.ndarray.__setitem__, (self, index, new))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise LosesBound(
            "something here makes a plain array, which would lose the bound. The operands are float64 arrays "
            "already; np.stack and np.zeros_like(x, shape=...) make more"
        )

    def __float__(self) -> float:
        raise InvalidInput("float(), int() and the math module would lose the bound. Use numpy's functions")

    def __int__(self) -> int:
        return int(float(self))

    def __bool__(self) -> bool:
        if not self.is_setting:
            raise InvalidInput("`if`, max() or min() on values may go the other way in a kernel. Use np.where")
        return bool(self.value)

    def __repr__(self) -> str:
        return f"{self.value} ± {self.bound}"

    def __array_ufunc__(self, function: Any, method: Any, *operands: Any, out: Any = None, **options: Any) -> Any:
        if method != "__call__":
            return _written(apply_rule((function, method), operands, options), out and out[0])
        chosen = options.pop("where", True) if out else True
        result = apply_rule(function, lift_all(*operands), options)
        return _written(result if chosen is True else np.where(chosen, result, out[0]), out and out[0])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        options = {name: value for name, value in kwargs.items() if name != "out"}
        return _written(apply_rule(function, args, options), kwargs.get("out"))

    __add__, __sub__, __mul__ = _operator(np.add), _operator(np.subtract), _operator(np.multiply)
    __truediv__, __matmul__ = _operator(np.divide), _operator(np.matmul)
    __radd__, __rsub__, __rmul__ = __add__, _operator(np.subtract, reflected=True), __mul__
    __iadd__, __isub__, __imul__ = _in_place(np.add), _in_place(np.subtract), _in_place(np.multiply)
    __itruediv__, __ipow__ = _in_place(np.divide), _in_place(np.power)


def is_zero(part: Any) -> bool:
    return isinstance(part, float) and part == 0.0


def _laid_out_as(value: Array, part: Any) -> Any:
    return None if part is None else np.full_like(value, part, np.float64)


def _written(result: Any, out: Any) -> Any:
    if out is None:
        return result
    apply_rule(np.ndarray.__setitem__, (out, ..., result))
    return out


def check_index(index: Any) -> None:
    if any(isinstance(each, Inexact) for each in (index if isinstance(index, tuple) else (index,))):
        raise InvalidInput("an index that depends on the values may differ in a kernel. Use np.where")


def lift_all(*values: Any) -> list[Inexact]:
    """A rule's operands: snapshots of the arrays, and constants for the rest."""
    carried = [each for each in values if isinstance(each, Inexact)]
    model, on_host = carried[0].model, all(each.is_setting for each in carried)
    return [each.snapshot() if isinstance(each, Inexact) else constant(model, each, on_host) for each in values]


def constant(model: Model, value: Any, on_host: bool = False) -> Inexact:
    """A number or a table in a formula. Unless the type that it is used in holds it exactly, it is rounded."""
    array = np.asarray(value)
    is_narrow = model.narrow_intermediates and not (on_host and array.ndim == 0)
    if array.dtype.kind not in "biuf":
        raise InvalidInput(f"the error-carrying array holds real numbers, and has met {array.dtype}")
    if array.dtype == bool:
        return Inexact(model, array.copy(), is_setting=array.ndim == 0)
    held_in = model.storage if is_narrow else model.working
    if array.ndim == 0:
        is_held = _holds(held_in.name if is_narrow else "float32", float(array))
        bound = 0.0 if is_held else abs(float(array)) * max(held_in.unit, model.unit)
        return Inexact(model, array.astype(np.float64), bound, is_setting=True, is_stored=is_held or is_narrow)
    error = np.where(round_to(array, held_in.name) == array, 0.0, held_in.unit * np.abs(array) + held_in.underflow)
    return Inexact(model, array.astype(np.float64), error if np.any(error) else 0.0)


@functools.lru_cache(maxsize=1024)
def _holds(dtype: str, number: float) -> bool:
    return float(round_to(number, dtype)) == number

"""The error-carrying array as a user's formula meets it: an `Inexact` with the manners of a numpy array.

It never lets go of its bound in silence. Whatever would is an error that says what to write instead.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refimpl.bounds.array import Chain, Inexact, lift
from refimpl.bounds.model import Model
from refimpl.core.dtypes import Array, round_to
from refimpl.core.errors import InvalidInput

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
SIZES: contextvars.ContextVar[set[int] | None] = contextvars.ContextVar("sizes", default=None)  # of all that are made
_signature = functools.cache(inspect.signature)
METHODS: dict[tuple[Any, str], Callable[..., Any]] = {}  # for ufuncs' methods, such as np.add.reduce
_IN_PLACE = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power}
_METHODS = (
    *("all", "any", "clip", "cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "prod", "ravel"),
    *("repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)


class LosesBound(InvalidInput):
    """A plain array was asked for."""


def rule(*functions: Any) -> Callable[[Rule], Rule]:
    def add(propagate: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, propagate))
        return propagate

    return add


class Carried(NDArrayOperatorsMixin):
    """`value` and `bound` have one shape, so they are viewed and assigned to alike.

    A comparison's value is boolean, and its bound is 1 where rounding could turn it the other way.
    """

    __slots__ = ("bound", "chain", "is_setting", "model", "unrounded", "value")

    def __init__(self, model: Model, value: Any, bound: Any, is_setting: bool = False) -> None:
        self.model, self.value, self.is_setting = model, np.asarray(value), is_setting
        self.bound: Array = np.asarray(bound) if np.shape(bound) == self.shape else np.full(self.shape, bound)
        self.chain: Chain | None = None
        self.unrounded: Array | None = (
            None  # the value where one operation on exact operands gives it exactly, else NaN
        )
        if _steps(self.value) != _steps(self.bound):  # or one reshape would be a view, and the other a copy
            self.value, self.bound = self.value.copy(), self.bound.copy()
        if (sizes := SIZES.get()) is not None:
            sizes.add(self.size)

    @classmethod
    def of(cls, x: Inexact) -> "Carried":
        """A fresh result, which shares no memory with its operands. An error that is NaN has no bound."""
        bound = np.where(np.isnan(x.bound), np.inf, x.bound)
        result = cls(x.model, np.array(x.value, order="C"), np.array(x.in_full(bound), order="C"), x.is_setting)
        result.chain = x.chain
        return result

    @property
    def doubt(self) -> Array:
        """The bound that a comparison or a step goes by: an exact tie goes the same way in every kernel."""
        return self.bound if self.unrounded is None else np.where(self.value == self.unrounded, 0.0, self.bound)

    @property
    def inexact(self) -> Inexact:
        bound = self.bound if self.bound.any() else 0.0
        value = self.value.astype(np.float64, copy=False)
        return Inexact(self.model, value, bound, None, self.is_setting, chain=self.chain)

    def moved(self, move: Callable[[Array], Any]) -> "Carried":
        return Carried(self.model, move(self.value), move(self.bound), self.is_setting)

    shape = property(lambda self: self.value.shape)
    ndim = property(lambda self: self.value.ndim)
    size = property(lambda self: self.value.size)
    dtype = property(lambda self: self.value.dtype)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def reshape(self, *shape: Any, **options: Any) -> "Carried":
        return self.moved(lambda array: array.reshape(*shape, **options))

    def transpose(self, *axes: Any) -> "Carried":
        return self.moved(lambda array: array.transpose(*axes))

    def copy(self, order: Any = "C") -> "Carried":
        return self.moved(lambda array: array.copy(order))

    def flatten(self) -> "Carried":
        return self.moved(np.ndarray.flatten)

    def astype(self, dtype: Any, copy: bool = True) -> "Carried":
        if np.dtype(dtype) == bool:
            return np.not_equal(self, 0)  # type: ignore[return-value]
        check_dtype(dtype)
        return Carried.of(self.inexact)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise _no_rule(f"the array's .{name}")
        raise AttributeError(f"an array has no attribute {name!r}")

    def __copy__(self) -> "Carried":
        return self.moved(np.copy)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Carried"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Carried":
        if any(isinstance(each, Carried) for each in (index if isinstance(index, tuple) else (index,))):
            raise InvalidInput("an index that depends on the values may differ in a kernel. Use np.where")
        return self.moved(lambda array: array[index])

    def __setitem__(self, index: Any, new: Any) -> None:
        if isinstance(index, Carried) and index.shape == self.shape and not np.ndim(new):
            index, new = ..., RULES[np.where](index, new, self)
        self[index]  # refuses an index that depends on the values
        new, self.is_setting = carry(self, new), False
        if self.dtype == bool and new.dtype != bool:
            new = new.astype(bool)
        self.value[index], self.bound[index] = new.value, new.bound
        self.chain = new.chain if index is ... and new.shape == self.shape else None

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

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, out: Any = None, **options: Any) -> Any:
        chosen = options.pop("where", True) if out and method == "__call__" else True
        if method == "__call__":
            result = _apply(RULES.get(function), _name(function), carry_all(*operands), options)
        else:
            result = _apply(METHODS.get((function, method)), f"{_name(function)}.{method}", operands, options)
        return _written(result if chosen is True else np.where(chosen, result, out[0]), out and out[0])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        options = {name: value for name, value in kwargs.items() if name != "out"}
        return _written(_apply(RULES.get(function), _name(function), args, options), kwargs.get("out"))


def _in_place(function: np.ufunc) -> Callable[[Carried, Any], Any]:
    """numpy's scalars cannot change, so for them `+=` makes a new one."""
    return lambda self, other: function(self, other, out=self if self.ndim else None)


for _word, _function in _IN_PLACE.items():
    setattr(Carried, f"__i{_word}__", _in_place(_function))


def _steps(array: Array) -> list[int]:
    return [stride // array.itemsize for stride, size in zip(array.strides, array.shape) if size > 1 and array.size]


def _written(result: Any, out: Any) -> Any:
    if out is None:
        return result
    writable(out)[...] = result
    return out


def writable(array: Any) -> Carried:
    if not isinstance(array, Carried):
        raise LosesBound("writing into a plain array would lose the bound. Make it with np.zeros_like(x, shape=...)")
    return array


def carry(like: Carried, value: Any) -> Carried:
    return value if isinstance(value, Carried) else constant(like.model, value, like.is_setting)


def constant(model: Model, value: Any, beside_setting: bool = False) -> Carried:
    """A number or a table in a formula. Unless the type that it is used in holds it exactly, it is rounded."""
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise InvalidInput(f"the error-carrying array holds real numbers, and has met {array.dtype}")
    if array.dtype == bool:
        return Carried(model, array, 0.0, array.ndim == 0)
    if array.ndim == 0 and np.isfinite(array):
        return Carried.of(lift(Inexact(model, array, is_setting=beside_setting), array))
    held_in = model.storage if model.narrow_intermediates else model.working
    error = np.where(round_to(array, held_in.name) == array, 0.0, held_in.unit * np.abs(array) + held_in.underflow)
    return Carried(model, array.astype(np.float64), error, array.ndim == 0)


def carry_all(*values: Any) -> list[Carried]:
    like = min((each for each in values if isinstance(each, Carried)), key=lambda each: each.is_setting)
    return [carry(like, each) for each in values]


def _apply(propagate: Callable[..., Any] | None, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if propagate is None:
        raise _no_rule(name)
    if "dtype" in kwargs and "dtype" not in _signature(propagate).parameters:
        check_dtype(kwargs.pop("dtype"))
    try:
        _signature(propagate).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidInput(f"the error-carrying array's {name} does not take that call: {error}") from None
    return propagate(*args, **kwargs)


def check_dtype(dtype: Any) -> None:
    if np.dtype(dtype) != np.float64:
        raise InvalidInput(f"a cast to {np.dtype(dtype)} would round the truth. A formula stays in float64")


def _name(function: Any) -> str:
    module = getattr(function, "__module__", None) or ("numpy" if hasattr(np, function.__name__) else "scipy.special")
    return f"{module}.{function.__name__}"


def _no_rule(name: str) -> InvalidInput:
    return InvalidInput(f"the error-carrying array has no rule for {name}. docs/defining.md lists those that it has")

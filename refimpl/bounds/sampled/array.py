"""The noisy array: a formula that is run on it is computed as one honest kernel might, in float64 with noise.

It passes for the error-carrying array, and takes the same calls. But it carries no error beside its value: each step's
is drawn and added at once, so errors meet, cancel and reinforce each other as they do in a kernel.
"""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from refimpl.bounds.array import Inexact, check_index, constant
from refimpl.bounds.rules.indexing import MOVES, SPLITS
from refimpl.bounds.sampled import steps
from refimpl.bounds.sampled.noise import Noise, Tape
from refimpl.bounds.table import apply_rule
from refimpl.core.dtypes import Array, round_to

TAPE: contextvars.ContextVar[Tape | None] = contextvars.ContextVar("tape", default=None)  # of the run under way
OWN_WAYS: dict[Any, Callable[..., Any]] = {}  # for the functions whose noise is not simply their rule's bound

_STAIRS = (np.sign, np.floor, np.ceil, np.rint, np.trunc, np.round, np.around, np.heaviside, np.copysign)
_SIGNS: dict[Any, tuple[float, ...]] = {np.add: (1.0, 1.0), np.subtract: (1.0, -1.0)}  # of an addition's terms
_EXPONENTIALS = (np.exp, np.exp2, np.expm1, np.cosh, np.tanh, special.expit, special.erf, special.erfc, special.ndtr)
_EXACT = (np.negative, np.positive, np.absolute, np.fabs, np.maximum, np.minimum)


def _operator(function: np.ufunc, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    return lambda a, b: _call(a.tape, function, (b, a) if reflected else (a, b), {})


@dataclass(eq=False, repr=False)
class Noisy(Inexact):
    """Its bound is always 0. `is_stored` and `chain` matter in a tape's first run only."""

    tape: Any = None

    def like(self, value: Any, *, is_stored: bool = False) -> "Noisy":
        return Noisy(self.model, np.asarray(value), is_setting=self.is_setting, is_stored=is_stored, tape=self.tape)

    def disturbed(self, find: Callable[[], Noise | None], *, is_stored: bool = False) -> "Noisy":
        return self.like(self.tape.step(self.value, find), is_stored=is_stored)

    def rounded(self, units: Any = 1.0, absolute: Any = 0.0) -> "Noisy":
        def find() -> Noise | None:
            local = _exact(self).rounded(units, absolute)
            return steps.of_rule(self.value, replace(local, bound=np.where(np.isinf(self.value), 0.0, local.bound)))

        return self.disturbed(find, is_stored=self.model.narrow_intermediates)

    def stored(self) -> "Noisy":
        if not self.model.is_narrow:
            return self
        return self.disturbed(lambda: steps.of_storing(self.model, self.value), is_stored=True)

    def fed(self) -> "Noisy":
        """As a matrix unit reads it."""
        x = self.astype(np.float64) if self.dtype == bool else self
        x = x.disturbed(functools.partial(steps.of_feeding, x.model, x.value, x.is_stored), is_stored=True)
        if not x.model.flushes_subnormals:
            return x
        return x.disturbed(functools.partial(steps.of_flushing, x.model, x.value), is_stored=True)

    def moved(self, move: Callable[[Array], Any]) -> "Noisy":
        return self.like(move(self.value), is_stored=self.is_stored)

    viewed = moved

    def copy(self, order: Any = "C") -> "Noisy":
        """Most formulas write to nothing, and a layer's weights take longer to copy than to multiply by."""
        is_needed = self.tape.is_recording or self.tape.has_write
        return replace(self, value=self.value.copy(order) if is_needed else self.value)

    def snapshot(self) -> "Noisy":
        return self.copy("K")

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if np.dtype(dtype) == bool:
            return self != 0
        return self.copy("K") if self.dtype == np.float64 else self.like(self.value.astype(np.float64))

    def __setitem__(self, index: Any, new: Any) -> None:
        if isinstance(index, Inexact):
            index, new = ..., np.where(index, new, self)
        check_index(index)
        new = lift(self.tape, new)
        self.prepare_write()
        self.value[index] = new.value
        self.chain = new.chain if index is ... and new.shape == self.shape else None

    def prepare_write(self) -> None:
        self.tape.has_write, self.is_stored, self.is_setting = True, False, False
        if not self.value.flags.writeable:
            self.value = self.value.copy()

    def __array_ufunc__(self, function: Any, method: Any, *operands: Any, out: Any = None, **options: Any) -> Any:
        chosen = options.pop("where", True) if out else True
        result = _call(self.tape, function if method == "__call__" else (function, method), operands, options)
        return _written(result if chosen is True else np.where(chosen, result, out[0]), out and out[0])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        options = {name: value for name, value in kwargs.items() if name != "out"}
        return _written(_call(self.tape, function, args, options), kwargs.get("out"))

    __add__, __radd__ = _operator(np.add), _operator(np.add, reflected=True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, reflected=True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, reflected=True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, reflected=True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, reflected=True)


def _written(result: Any, out: Any) -> Any:
    if out is None:
        return result
    out[...] = result
    return out


def operand(tape: Tape, value: Array) -> Noisy:
    return Noisy(tape.model, np.asarray(value), is_stored=True, tape=tape)


def made(x: Inexact) -> Inexact:
    """A new array that a formula may write into. During a noisy run it must be a noisy one."""
    tape = TAPE.get()
    return x if tape is None else replace(lift(tape, x), is_stored=False)


def lift(tape: Tape, x: Any, *, is_cast: bool = False) -> Noisy:
    """A constant, or what was computed from options alone, with its error drawn. A scalar `is_cast` to storage."""
    if isinstance(x, Noisy):
        return x
    value = np.asarray(x.value if isinstance(x, Inexact) else x)
    value = value if value.dtype == bool else value.astype(np.float64)

    def find() -> Noise | None:
        carried = x if isinstance(x, Inexact) else constant(tape.model, x)
        if value.dtype == bool:
            return None
        is_rounded = is_cast and carried.is_setting and not carried.is_stored
        if is_rounded and (round_to(value, tape.model.storage.name) != value).any():
            carried = carried.stored()
        return steps.of_constant(carried)

    is_setting = x.is_setting if isinstance(x, Inexact) else value.ndim == 0
    return Noisy(tape.model, tape.step(value, find), is_setting=is_setting, is_stored=is_setting, tape=tape)


def _exact(x: Noisy) -> Inexact:
    return Inexact(x.model, x.value, is_setting=x.is_setting, is_stored=x.is_stored, chain=x.chain)


def replaced(tree: Any, change: Callable[[Inexact], Any]) -> Any:
    """A call's arguments, with something else in the place of each array that carries errors."""
    if isinstance(tree, Inexact):
        return change(tree)
    if isinstance(tree, dict):
        return {name: replaced(each, change) for name, each in tree.items()}
    return type(tree)(replaced(each, change) for each in tree) if type(tree) in (list, tuple) else tree


def _values(tree: Any) -> Any:
    return replaced(tree, lambda x: x.value)


def _call(tape: Tape, key: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if key in OWN_WAYS:  # the error-carrying array has seen to it that a dtype is float64
        return OWN_WAYS[key](*args, **{name: value for name, value in options.items() if name != "dtype"})
    if key in MOVES:
        return args[0].moved(lambda value: key(value, *args[1:], **options))
    if key in SPLITS:
        return [args[0].like(part, is_stored=args[0].is_stored) for part in key(args[0].value, *args[1:], **options)]
    if isinstance(key, np.ufunc):
        return _elementwise(tape, key, args)
    return by_its_rule(tape, key, tuple(args), dict(options))


def _elementwise(tape: Tape, function: np.ufunc, args: Sequence[Any]) -> Noisy:
    operands = [lift(tape, x, is_cast=tape.model.narrow_intermediates) for x in args]
    arguments = [tape.argument(x.value) if function in _EXPONENTIALS else x.value for x in operands]
    value = np.asarray(function(*arguments))
    is_setting = all(x.is_setting for x in operands)
    result = Noisy(tape.model, value if value.dtype == bool else value.astype(np.float64, copy=False), tape=tape)
    result.is_setting = is_setting
    if value.dtype == bool or function in _STAIRS:
        tape.has_branch = True
        return result
    if function in _EXACT:
        result.is_stored = all(x.is_stored for x in operands)
        result.chain = operands[0].chain if function is np.negative else None
        return result

    def find() -> Noise | None:
        local = apply_rule(function, [_exact(x) for x in operands])
        result.is_stored, result.chain = local.is_stored, local.chain
        signs = _SIGNS.get(function, ())
        return steps.of_rule(result.value, local, [sign * x.value for sign, x in zip(signs, operands)])

    result.value = tape.step(result.value, find)
    return result


def by_its_rule(tape: Tape, key: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Any other function. Its value is numpy's, and its noise is what its rule gives."""
    function = getattr(*key) if isinstance(key, tuple) else key
    value = function(*_values(args), **_values(options))
    if not isinstance(value, np.ndarray | np.generic):  # a shape or a size
        return value
    tape.has_branch |= key in _STAIRS
    result = Noisy(tape.model, np.asarray(value, bool if value.dtype == bool else np.float64), tape=tape)

    def find() -> Noise | None:
        local = apply_rule(key, *replaced((args, options), lambda x: _exact(x) if isinstance(x, Noisy) else x))
        result.is_stored = local.is_stored
        return steps.of_rule(result.value, local)

    result.value = tape.step(result.value, find)
    return result


def _put_along_axis(arr: Noisy, indices: Any, values: Any, axis: int) -> None:
    new = lift(arr.tape, values)
    arr.prepare_write()
    np.put_along_axis(arr.value, np.asarray(indices), new.value, axis)


def _ranking(function: Any, keys: Noisy, *args: Any, **options: Any) -> Array:
    keys.tape.has_branch = True
    return np.asarray(function(keys.value, *args, **options))


OWN_WAYS[np.put_along_axis] = _put_along_axis
OWN_WAYS.update({each: functools.partial(_ranking, each) for each in (np.argsort, np.argmax, np.argmin)})
OWN_WAYS[np.empty_like] = lambda a, dtype=None, *, shape=None: np.zeros_like(a, dtype, shape=shape)

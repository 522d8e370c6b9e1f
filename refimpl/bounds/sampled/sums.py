"""The noisy array's sums, products and softmaxes. Their rules' worst cases are far from what rounding does."""

import functools
from typing import Any

import numpy as np
from scipy import special

from refimpl.bounds.rules.reductions import count_terms
from refimpl.bounds.rules.softmax import EXPONENT
from refimpl.bounds.sampled import steps
from refimpl.bounds.sampled.array import OWN_WAYS, Noisy, by_its_rule, lift
from refimpl.bounds.sampled.noise import Noise, Tape
from refimpl.core.dtypes import Array


def _product(function: Any, a: Any, b: Any, *args: Any, **options: Any) -> Any:
    tape = _tape_of(a, b)
    a, b = lift(tape, a).fed(), lift(tape, b).fed()

    def contract(first: Array, second: Array) -> Array:
        return np.asarray(function(first, second, *args, **options))

    def find() -> Noise | None:
        is_plain = function is np.matmul
        terms = a.shape[-1] if is_plain else int(np.max(contract(np.ones(a.shape), np.ones(b.shape)), initial=0))
        return steps.of_sum(tape.model, value, contract(np.abs(a.value), np.abs(b.value)), terms, matrix=True)

    value = contract(a.value, b.value)
    return Noisy(tape.model, tape.step(value, find), tape=tape).as_intermediate()


def _tape_of(*operands: Any) -> Tape:
    tape: Tape = next(x.tape for x in operands if isinstance(x, Noisy))
    return tape


def _einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    if len(operands) == 2:
        return _product(functools.partial(np.einsum, subscripts), *operands, **options)
    return by_its_rule(_tape_of(*operands), np.einsum, (subscripts, *operands), options)


def _sum(a: Noisy, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = a.like(np.sum(a.value, axis, np.float64, keepdims=keepdims))
    if a.dtype == bool:
        return total

    def find() -> Noise | None:
        size = np.abs(a.value).sum(axis, keepdims=keepdims)
        return steps.of_sum(a.model, total.value, size, count_terms(a, axis), matrix=False)

    return total.disturbed(find).as_intermediate()


def _mean(a: Noisy, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _sum(a, axis, keepdims=keepdims) / count_terms(a, axis)


def _variance(a: Noisy, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    centred = a - _mean(a, axis, keepdims=True)
    return _sum(centred * centred, axis, keepdims=keepdims) / max(count_terms(a, axis) - ddof, 0)


class Exponentials:
    """exp(x − top) along an axis, their `total`, and the `lse`. A row of −∞ has a total of 1 and an lse of −∞."""

    def __init__(self, x: Noisy, axis: Any) -> None:
        top = np.max(x.value, axis, keepdims=True, initial=-np.inf)
        self._is_empty = top == -np.inf
        self._top = top = np.where(self._is_empty, 0.0, top)
        # This noise stands for the subtraction's and the exponential's too, unless their results are stored.
        self.logits: Any = x.rounded(EXPONENT, EXPONENT * (1 + np.abs(top)))
        self.each: Any = x.like(self.logits.value - top).as_intermediate()
        self.each = x.like(np.exp(x.tape.argument(self.each.value))).as_intermediate()
        self.total = _sum(self.each, axis, keepdims=True).moved(lambda total: total + self._is_empty)
        self._lse = np.log(self.total) + x.like(top)

    @property
    def lse(self) -> Any:
        return self._lse.moved(lambda lse: np.where(self._is_empty, -np.inf, lse))

    def by_the_total(self) -> Any:
        """The probabilities, as the exponentials times the reciprocal of their total."""
        return self._times((1 / self.total).value)

    def by_the_lse(self) -> Any:
        """The probabilities as exp(x − lse), which is coarser.

        The lse's rounding moves a whole row. And x may be scaled apart from it, or computed anew as in a backward, so
        the error of a row's largest entry no longer cancels.
        """
        model, lse = self._lse.model, self._lse.value

        def find() -> Noise:
            return Noise.of(lse, model.working, EXPONENT * model.unit * (1 + 2 * np.abs(lse)))

        return self._times(np.exp(self._top - self._lse.disturbed(find).value))

    def _times(self, factor: Array) -> Any:
        return self.each.like(self.each.value * factor).as_intermediate()


def _log_sum_exp(a: Noisy, axis: Any = None, *, keepdims: bool = False) -> Any:
    lse = Exponentials(a, axis).lse
    return lse if keepdims else lse.moved(lambda x: x.squeeze(axis))


def _log_softmax(x: Noisy, axis: Any = None) -> Any:
    rows = Exponentials(x, axis)
    return rows.logits - rows.lse


def _add_at(array: Noisy, index: Any, values: Any) -> None:
    terms, size, count = lift(array.tape, values).value, np.abs(array.value), np.ones(array.shape)
    array.prepare_write()
    for sums, each in ((array.value, terms), (size, np.abs(terms)), (count, 1.0)):
        np.add.at(sums, index, each)
    find = functools.partial(steps.of_sum, array.model, array.value, size, int(count.max(initial=1)), matrix=False)
    array.value[...] = np.where(count > 1, array.disturbed(find).as_intermediate().value, array.value)


_PRODUCTS = (np.matmul, np.dot, np.inner, np.vecdot, np.tensordot)
OWN_WAYS.update({each: functools.partial(_product, each) for each in _PRODUCTS})
OWN_WAYS.update(
    {
        np.einsum: _einsum,
        np.sum: _sum,
        (np.add, "reduce"): lambda a, axis=0, **options: _sum(a, axis, **options),
        (np.add, "at"): _add_at,
        np.mean: _mean,
        np.var: _variance,
        np.std: lambda *args, **options: np.sqrt(_variance(*args, **options)),
        np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: np.sqrt(_sum(x * x, axis, keepdims=keepdims)),
        special.logsumexp: _log_sum_exp,
        special.log_softmax: _log_softmax,
        special.softmax: lambda x, axis=None: Exponentials(x, axis).by_the_lse(),
    }
)

"""The truth of a call, with the error that each element may have."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.choices import Choice
from refimpl.bounds.model import Model
from refimpl.core.arrays import in_pieces, is_complex, map_slots, owner, slots, widen
from refimpl.core.calls import Call
from refimpl.core.case import Case
from refimpl.core.dtypes import FLOATING, Array, Format, real_dtype, round_to
from refimpl.core.host_calls import widened
from refimpl.core.results import flatten, refill, result_dtype
from refimpl.defining.references import evaluate
from refimpl.defining.sampled_bounds import sharpest_errors

if TYPE_CHECKING:
    from refimpl.verdict.verdict import Verdict

# What is put in the place of a NaN to see which results depend on it. The large ones get past a maximum or a minimum.
_STAND_INS = (1.0, 1e30, -1e30)


@dataclass(frozen=True)
class Truth:
    """One output. Its errors are those before the last rounding, which depends on the result's dtype.

    The error of a complex number is its distance from the truth in the plane.
    """

    value: Array
    error: Any
    variance: Any = None
    undefined: Any = False  # elements that have no agreed answer
    may_be_nan: Any = False  # elements for which any value that is not finite will do
    before: Array | None = None  # what an in-place output held
    is_exact: bool = False  # whether it must be the truth itself, as nearly as the result's dtype holds that
    is_sampled: bool = False  # whether its errors come from sampled rounding, and are not derived
    choice: Choice | None = None  # of a discrete result: which answers are right
    judged: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # the last result, and its judgement

    def bound(self, storage: Format) -> Array:
        """The whole allowance. It is infinite where nothing can be said, and 0 where the truth is not finite."""
        with np.errstate(all="ignore"):
            if self.choice:
                return np.where(self.choice.is_open | self.undefined, np.inf, 0.0)
            if self.is_exact:
                return _exactly(storage, self.value, self.undefined)
            return in_pieces(functools.partial(_allowance, storage), self.value, self.error, self.undefined)

    def plus(self, other: "Truth", storage: Format) -> "Truth":
        """The sum of two gradients of one tensor, each stored before they are added."""
        with np.errstate(all="ignore"):
            value = self.value + other.value
            undefined = self.undefined | other.undefined | (~np.isfinite(value) & ~np.isnan(self.value * other.value))
            overflows = np.maximum(np.abs(self.value), np.abs(other.value)) > storage.largest / 2
            # With three terms, either pair may be added first.
            error = (
                self.bound(storage) + other.bound(storage) + storage.half_ulp(np.abs(self.value) + np.abs(other.value))
            )
            is_sampled = self.is_sampled or other.is_sampled
            variance = None
            if is_sampled and self.variance is not None and other.variance is not None:
                # The two may share their errors, so their deviations add.
                variance = np.square(self._deviation(storage) + other._deviation(storage))
                variance += np.square(storage.unit * (np.abs(self.value) + np.abs(other.value))) / 3
            return Truth(value, np.where(overflows, np.inf, error), variance, undefined, is_sampled=is_sampled)

    def _deviation(self, storage: Format) -> Any:
        """Of its errors once it is stored."""
        return np.sqrt(self.variance + np.maximum(storage.unit * np.abs(self.value), storage.underflow) ** 2 / 3)


def _exactly(storage: Format, value: Array, undefined: Any) -> Array:
    wide = widen(value)
    lost = np.hypot(*(part - widen(round_to(part, storage.name)) for part in (wide.real, wide.imag)))
    return np.where(undefined, np.inf, np.where(np.isfinite(lost), lost, 0.0))


def _allowance(storage: Format, value: Array, error: Any, undefined: Any) -> Array:
    size = np.abs(value)
    reach = size + error
    last = storage.half_ulp(reach)
    bound = error + (math.sqrt(2) * last if is_complex(value) else last)
    if not np.max(reach, initial=0.0) < storage.largest:
        bound = np.where(error >= storage.largest, np.inf, bound)
        # Beyond the type's range an error of any size may be harmless: what matters is whether it overflows.
        # Up to half an ulp beyond it, a number is still rounded to the largest.
        bound = np.where(size - error - storage.largest > storage.half_ulp(np.array(storage.largest)), error, bound)
        bound = np.where(np.isfinite(size), bound, 0.0)
    return np.asarray(bound) if undefined is False else np.where(undefined, np.inf, bound)


def _as_written(model: Model, error: Inexact, value: Array) -> Inexact:
    """Under `flush_subnormals`, a result that is subnormal may be written as zero."""
    if not model.flushes_subnormals:
        return error
    return replace(replace(error, value=value).flushed(), undefined=error.undefined)


@functools.cache
def _model(inputs: str, result: str, allow: frozenset[str], spread: bool, is_one_of_many: bool) -> Model:
    return replace(Model.of(inputs, result, allow), spread=spread, is_one_of_many=is_one_of_many)


class Expectation:
    """The truth is computed once; the bounds, once for each model that is asked about."""

    def __init__(self, call: Call, *, is_one_of_many: bool = False) -> None:
        self.call, self.operator, self.arguments = call, call.operator, widened(call)
        self._is_one_of_many = is_one_of_many
        self._truths: dict[Model, dict[str, Truth]] = {}

    @functools.cached_property
    def _odd(self) -> dict[str, Array]:
        """Where the inputs are NaN or infinite."""
        # Where nothing is computed, infinity is a value like any other, and the bounds say what NaN leaves open.
        computed = {} if all(each.exact for each in self.operator.outputs.values()) else self.arguments
        return {slot: odd for slot, x in slots(computed) if (odd := self._not_finite(slot, x)).any()}

    @functools.cached_property
    def result(self) -> Any:
        """What the reference returns. Asking for `truths` first is cheaper where the bounds find this on their way."""
        return self._evaluate(self.arguments)

    def _evaluate(self, arguments: Mapping[str, Any]) -> Any:
        return evaluate(self.call, arguments)

    def dtype_of(self, slot: str) -> str:
        """The dtype that a result must have."""
        return result_dtype(self.operator, slot, self.call.dtypes, self.call.facts)

    def is_beyond_doubt(self, case: Case, verdict: "Verdict") -> bool:
        """Whether a failing verdict stands, whatever a closer look would show."""
        return True

    def look_closer(self, case: Case) -> bool:
        """Before a failure stands. True if the bounds have changed, as only sampled ones can."""
        return False

    @functools.cached_property
    def values(self) -> dict[str, Array]:
        return flatten(self.operator, self.result)

    def truths(self, dtype: str, allow: frozenset[str], *, spread: bool = True) -> dict[str, Truth]:
        """For a result in `dtype`. Without `spread`, the variances may be left out."""
        if dtype not in FLOATING:  # the operands are codes, so it is the result that has the storage type
            dtype = self.dtype_of(next(iter(self.operator.outputs)))
        inputs = real_dtype(self.call.facts["dtype"] or dtype)
        model = _model(inputs, real_dtype(dtype), allow, spread, self._is_one_of_many)
        if model not in self._truths:
            with np.errstate(all="ignore"):
                self._truths[model] = self._derive(model)
        return self._truths[model]

    def _derive(self, model: Model) -> dict[str, Truth]:
        carried, sampled = sharpest_errors(self.operator, model, self._with_odd(0.0))
        errors = flatten(self.operator, carried)
        if not self._odd and errors and all(each.is_truth for each in errors.values()):
            vars(self).setdefault("result", refill(self.operator, carried, {s: x.value for s, x in errors.items()}))
        before = dict(slots({name: self.arguments[name] for name in self.operator.spec.in_place}))
        truths = {}
        for slot, value in self.values.items():
            error, is_exact = errors[slot], self.operator.outputs[owner(slot)].exact
            if error.choice:  # NaN and infinity have no agreed code or rank, unless they are only moved about
                truths[slot] = Truth(value, 0.0, undefined=error.undefined | bool(self._odd), choice=error.choice)
                continue
            error = error if is_exact else _as_written(model, error, value)
            truth = Truth(
                value, error.bound, error.variance, error.undefined, False, before.get(slot), is_exact, slot in sampled
            )
            truths[slot] = self._near_odd_inputs(slot, truth) if self._odd else truth
        return truths

    def _not_finite(self, slot: str, x: Array) -> Array:
        odd = np.asarray(~np.isfinite(x))
        return odd & (x != -np.inf) if self.operator.operands[owner(slot)].minus_infinity else odd

    def _with_odd(self, number: float, *, only_nan: bool = False) -> Mapping[str, Any]:
        """The arguments with a number in the place of each NaN and infinity. With `only_nan`, infinities become 0."""

        def change(slot: str, x: Array) -> Array:
            if slot not in self._odd:
                return x
            return np.where(self._odd[slot], np.where(np.isnan(x), number, 0.0) if only_nan else number, x)

        return map_slots(self.arguments, change)

    @functools.cached_property
    def _reached(self) -> dict[str, Array]:
        """The elements that a NaN or an infinity reaches if nothing is skipped."""
        only_nan = all(np.isnan(x[self._odd[slot]]).all() for slot, x in slots(self.arguments) if slot in self._odd)
        values = self.values if only_nan else flatten(self.operator, self._evaluate(self._with_odd(np.nan)))
        return {slot: np.isnan(value) for slot, value in values.items()}

    @functools.cached_property
    def _dependence(self) -> dict[str, Array]:
        """The most that each element changes when the NaNs among the inputs are other numbers than 0."""
        # A large one would also get past a mask that hides it with −1e4, behind which a NaN may spread or not.
        masks = (name for name, each in self.operator.operands.items() if each.minus_infinity and each.broadcasts)
        is_masked = any(self.arguments[name] is not None and self.arguments[name].dtype != bool for name in masks)
        stand_ins = (self._with_odd(x, only_nan=True) for x in (0.0, *_STAND_INS[: 1 if is_masked else None]))
        zero, *others = (flatten(self.operator, self._evaluate(each)) for each in stand_ins)
        return {slot: np.fmax.reduce([np.abs(other[slot] - zero[slot]) for other in others]) for slot in zero}

    def _near_odd_inputs(self, slot: str, truth: Truth) -> Truth:
        """Decide what NaN and infinity in the inputs oblige a kernel to give.

        An element that depends on a NaN must be NaN, and an infinite truth must be met. The other elements that they
        reach have no agreed answer: a kernel may skip a masked NaN or not, and may or may not find the limit of 0 · ∞.
        """
        value = truth.value
        reached = self._reached[slot] | np.isnan(value)
        if not reached.any():
            return truth
        must_be_nan = np.isnan(value) & (self._dependence[slot] > truth.error)
        undefined = truth.undefined | (reached & ~must_be_nan & ~np.isinf(value))
        # A gradient is a sum of products, and an infinite factor distributed over it gives ∞ − ∞.
        may_be_nan = np.isinf(value) & (self.operator.spec.infinity_may_be_nan or self.operator.is_backward)
        if self.operator.spec.nan_may_spread:
            may_be_nan = ~must_be_nan
        return replace(truth, undefined=undefined, may_be_nan=may_be_nan)


def expectation_of(call: Call, *, is_one_of_many: bool = False) -> Expectation:
    oracle = call.operator.oracle
    return oracle.expectation(call) if oracle else Expectation(call, is_one_of_many=is_one_of_many)

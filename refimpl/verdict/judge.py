"""Holding a result to its truth."""

import cmath
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.choices import Choice
from refimpl.bounds.spread import FEWEST_ERRORS
from refimpl.bounds.spread import SPREAD_LIMIT as SPREAD_LIMIT
from refimpl.core.arrays import is_complex, is_float, widen
from refimpl.core.dtypes import COMPLEX, FORMATS, INTEGERS, Array, Format, format_of, name_of
from refimpl.verdict.expected import Truth
from refimpl.verdict.verdict import COARSEST, NO_BOUND, Judgement, Verdict, as_share


def judge_all(results: Mapping[str, Array], truths: Mapping[str, Truth]) -> Verdict:
    return Verdict(tuple(judge(slot, result, truths[slot]) for slot, result in results.items()))


def judge(slot: str, result: Array, truth: Truth) -> Judgement:
    """Shape and dtype first, then the places of NaN and infinity, then the bound, then the spread."""
    if result.shape != truth.value.shape:
        return failure(slot, f"{slot} has shape {result.shape}; the truth has shape {truth.value.shape}")
    dtypes = {"c": [*COMPLEX], "b": ["bool"], "i": [*INTEGERS]}.get(truth.value.dtype.kind, [*FORMATS])
    if name_of(result.dtype) not in dtypes and not (is_float(result) and is_float(truth.value)):
        wanted = "one of " * (len(dtypes) > 1) + ", ".join(dtypes)
        return failure(slot, f"{slot} has dtype {result.dtype}; it must be {wanted}")
    with np.errstate(all="ignore"):
        if truth.choice:
            return _judge_choice(slot, widen(result), truth, truth.choice)
        return _judge_values(slot, widen(result), truth, format_of(name_of(result.dtype)))


def failure(slot: str, text: str) -> Judgement:
    return Judgement(slot, "fail", text, math.inf)


def _judge_choice(slot: str, result: Array, truth: Truth, choice: Choice) -> Judgement:
    is_judged = np.broadcast_to(np.logical_not(truth.undefined), result.shape)
    wrong, judged = choice.wrong(result) & is_judged, int(is_judged.sum())
    if wrong.any():
        differs = wrong & (result != truth.value)  # of an index that comes twice, one may be the truth's
        worst = _position((differs if differs.any() else wrong).argmax(), wrong)
        value = truth.value[worst].item()
        text = f"{_place(slot, worst)} is {result[worst]:.9g}; the truth is {value:.9g}"
        text += f", and no tie or rounding gives the other; {_how_many(wrong)}"
        return Judgement(slot, "fail", text, math.inf, None, judged, worst, value, 0.0, wrong)
    if result.size and not judged:
        return Judgement(slot, "inconclusive", f"{slot} is no evidence: {NO_BOUND}")
    return Judgement(slot, "pass", judged=judged, resolution=0.0)


def _position(flat: Any, array: Array) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(flat, array.shape))


def _place(slot: str, index: tuple[int, ...]) -> str:
    return f"{slot}[{', '.join(map(str, index))}]" if index else slot


def _how_many(wrong: Array) -> str:
    return f"{wrong.sum():,} of {wrong.size:,} elements {'is' if wrong.sum() == 1 else 'are'} wrong"


def _judge_values(slot: str, result: Array, truth: Truth, storage: Format) -> Judgement:
    bound = truth.bound(storage)
    weights = _weights(truth, bound, storage)
    resolution = _resolution(truth, bound, weights, storage)
    return replace(
        _tested(slot, result, truth, bound, weights, storage, resolution),
        resolution=resolution or 0.0,
        has_size=resolution is not None,
        method="sampled" if truth.is_sampled else "derived",
    )


def _tested(
    slot: str,
    result: Array,
    truth: Truth,
    bound: Array,
    weights: Array | None,
    storage: Format,
    resolution: float | None,
) -> Judgement:
    ratio = error_ratio(result, truth, bound, storage)
    usage, judged = float(ratio.max(initial=0.0)), int(np.isfinite(bound).sum())
    if usage > 1:
        wrong, worst = ratio > 1, _position(ratio.argmax(), ratio)
        value, allowed = truth.value[worst].item(), float(bound[worst])
        text = f"{_element(slot, worst, result[worst].item(), value, allowed, usage)}; {_how_many(wrong)}"
        return Judgement(slot, "fail", text, usage, None, judged, worst, value, allowed, wrong)
    spread = _spread(result, truth, weights)
    if spread is not None and spread > SPREAD_LIMIT:
        excess = f"{spread:.2f} × what rounding gives (the limit is {SPREAD_LIMIT})"
        text = f"{slot} is inside the bound, but its errors are {excess}"
        return Judgement(slot, "fail", text, usage, spread, judged)
    is_idle = bool(((truth.value == (0 if truth.before is None else truth.before)) | np.isinf(bound)).all())
    if doubt := _doubt(truth, bound, weights, storage):
        return Judgement(slot, "inconclusive", f"{slot} is no evidence: {doubt}", usage, spread, judged)
    if not is_idle and resolution is not None and _is_coarse(truth, resolution):
        text = f"{slot} is no evidence: it could be {as_share(resolution)} off and pass"
        return Judgement(slot, "inconclusive", text, usage, spread, judged, is_only_coarse=True)
    return Judgement(slot, "pass", "", usage, spread, judged, is_idle=is_idle)


def error_ratio(result: Array, truth: Truth, bound: Array, storage: Format) -> Array:
    """Error ÷ bound for each element. A NaN or an infinity out of place is infinitely wrong."""
    if truth.choice:
        return np.where(truth.choice.wrong(result) & np.logical_not(truth.undefined), np.inf, 0.0)
    value = truth.value
    error = np.abs(result - value)
    if not np.isfinite(error).all():
        overflowed = np.isinf(result) & np.isfinite(value)
        error = np.where(overflowed, _short_of_overflow(result, value, storage), error)
        error = np.where(overflowed & (error > bound), np.inf, error)
        agree = (result == value) | (np.isnan(result) & np.isnan(value)) | (truth.may_be_nan & ~np.isfinite(result))
        error = np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))
    ratio = np.where(error == 0, 0.0, error / bound)
    # A NaN bound convicts only what no bound could excuse; `_doubt` keeps it from acquitting.
    return np.where(np.isinf(bound), 0.0, np.where(np.isnan(bound), np.where(np.isinf(error), np.inf, 0.0), ratio))


def _short_of_overflow(result: Array, value: Array, storage: Format) -> Array:
    """The least error that explains an infinite result. The parts of a complex one overflow separately."""
    if is_complex(result):
        parts = (_short_of_overflow(part(result), part(value), storage) for part in (np.real, np.imag))
        return np.asarray(np.hypot(*parts))
    return np.where(np.isinf(result), np.maximum(storage.largest - np.sign(result) * value, 0.0), abs(result - value))


def _weights(truth: Truth, bound: Array, storage: Format) -> Array | None:
    """1 ÷ each element's predicted standard deviation, or 0 where the spread test leaves it out."""
    if truth.variance is None or truth.value.size < FEWEST_ERRORS:
        return None
    variance = truth.variance + np.maximum(storage.unit * np.abs(truth.value), storage.underflow) ** 2 / 3
    return np.where(np.isfinite(bound) & (truth.value != 0) & (variance > 0), 1 / np.sqrt(variance), 0.0)


def _spread(result: Array, truth: Truth, weights: Array | None) -> float | None:
    if weights is None:
        return None
    errors = (np.abs(result - truth.value) * weights)[(weights > 0) & np.isfinite(result)]
    if errors.size < FEWEST_ERRORS:
        return None
    spread = _root_mean_square(errors)
    return spread if spread <= SPREAD_LIMIT or _are_distinct(errors) else None


def _root_mean_square(x: Array) -> float:
    return math.sqrt(np.square(x).mean())


def _are_distinct(errors: Array) -> bool:
    """Whether enough of them differ. The first few usually settle that, which saves sorting them all."""
    return any(np.unique(some).size >= FEWEST_ERRORS for some in (errors[: 2 * FEWEST_ERRORS], errors))


def _resolution(truth: Truth, bound: Array, weights: Array | None, storage: Format) -> float | None:
    """The least e for which truth · (1 + e) fails the bound or the spread test. None if no such factor changes it."""
    size = np.abs(widen(truth.value))
    has_size = (size > 0) & (size <= storage.largest)  # past the type's range, a result is infinite either way
    if truth.value.dtype.kind in "biu" and (bound < 1).any():
        return 0.0  # a whole number that may not be one off is exact
    sharpest = float(np.fmax.reduce(size / bound, None, initial=0.0, where=has_size))
    if sharpest == 0:
        return math.inf if bound.size and not np.isfinite(bound).any() else None
    if weights is not None and (errors := (size * weights)[(weights > 0) & has_size]).size >= FEWEST_ERRORS:
        by_spread = _root_mean_square(errors) / SPREAD_LIMIT
        if by_spread > sharpest and _are_distinct(errors):
            sharpest = by_spread
    return 1 / sharpest


def _is_coarse(truth: Truth, resolution: float) -> bool:
    """Copies, indices and booleans are right or wrong, and never some share off."""
    return resolution >= COARSEST and not truth.is_exact and truth.value.dtype.kind not in "biu"


def _doubt(truth: Truth, bound: Array, weights: Array | None, storage: Format) -> str | None:
    """Why a result inside the bound shows nothing, if that is so."""
    if np.isnan(bound).any():
        return "no bound could be derived for some of its elements"
    idle = np.zeros(bound.shape) if truth.before is None else truth.before
    if (np.abs(truth.value - idle) > bound).any() or ((idle == truth.value) & np.isfinite(bound)).all():
        return None
    if error_ratio(idle, truth, bound, storage).max() > 1 or (_spread(idle, truth, weights) or 0) > SPREAD_LIMIT:
        return None
    if np.isinf(bound).all():
        return NO_BOUND
    if (np.isinf(bound) | (idle == truth.value) | np.isnan(idle)).all():
        return None
    return (
        f"rounding can move it so far that {'zeros' if truth.before is None else 'the unchanged input'} would pass too"
    )


def _element(slot: str, index: tuple[int, ...], seen: complex, value: complex, bound: float, usage: float) -> str:
    place = _place(slot, index)
    if isinstance(value, bool):
        return f"{place} is {bool(seen)}; the truth is {value}"
    if not cmath.isfinite(value):
        return f"{place} is {seen:.4g}; the truth is {value}"
    digits = next((n for n in range(4, 17) if f"{seen:.{n - 1}g}" != f"{value:.{n - 1}g}"), 17)
    rough = float(f"{usage:.2g}")
    times = f"{usage:.3g}" if usage < 100 else f"{rough:,.0f}" if usage < 1e9 else f"{rough:g}"
    excess = f" ({times} × the bound)" if math.isfinite(usage) else ""
    return f"{place} is {seen:.{digits}g}; the truth is {value:.{digits}g} ± {bound:.2g}{excess}"

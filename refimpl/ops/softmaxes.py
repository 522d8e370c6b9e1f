"""Softmax and its logarithm."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, either, given
from refimpl.bounds.rules.softmax import Rows, along, normalising_error
from refimpl.bounds.sampled.array import Noisy
from refimpl.cases.distributions import Draft
from refimpl.core.axes import Reading
from refimpl.core.dtypes import FORMATS, Array
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants, scaled


@reference
def softmax(input: Array, dim: int = -1) -> Array:
    """The probabilities of each row, where rows lie along `dim`.

        y = exp(x) / Σ exp(x)

    An entry of −inf gives 0. A row that is all −inf, or holds +inf or NaN, is all NaN. A 0-d input is a row of one.
    As in PyTorch, a keyword `dtype` rounds the input to that type first.

    >>> softmax([1000.0, 1000.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    return from_rows(probabilities(as_rows(input, dim)), input.shape, dim)


@reference
def softmax_backward(grad_output: Array, input: Array, dim: int = -1) -> Array:
    """The gradient of `softmax`.

        dx = y · (g − Σ g y)

    >>> softmax_backward([1.0, 0.0], [0.0, 0.0])
    array([ 0.25, -0.25])
    """
    g, y = as_rows(grad_output, dim), probabilities(as_rows(input, dim))
    return from_rows(y * (g - row_sums(g * y)), input.shape, dim)


@reference
def log_softmax(input: Array, dim: int = -1) -> Array:
    """The logarithm of `softmax`, also where that underflows. An entry of −inf stays so.

        y = x − log Σ exp(x)

    >>> log_softmax([0.0, -1000.0, -50.0])
    array([-1.92874985e-22, -1.00000000e+03, -5.00000000e+01])
    """
    return from_rows(log_probabilities(as_rows(input, dim)), input.shape, dim)


@reference
def log_softmax_backward(grad_output: Array, input: Array, dim: int = -1) -> Array:
    """The gradient of `log_softmax`. At an entry of −inf it is g.

        dx = g − softmax(x) · Σ g

    >>> log_softmax_backward([1.0, 0.0], [0.0, 0.0])
    array([ 0.5, -0.5])
    """
    g = as_rows(grad_output, dim)
    return from_rows(g - probabilities(as_rows(input, dim)) * row_sums(g), input.shape, dim)


def probabilities(rows: Array) -> Array:
    weights = np.exp(rows - row_tops(rows))
    return weights / row_sums(weights)


def log_probabilities(rows: Array) -> Array:
    shifted = rows - row_tops(rows)
    is_top = shifted == 0
    # The largest term is exactly 1. Added to it, a small rest would be lost before the logarithm is taken.
    rest = row_sums(np.where(is_top, 0.0, np.exp(shifted))) + (row_sums(is_top) - 1)
    return shifted - np.log1p(rest)


def row_log_sums(rows: Any) -> Any:
    """log Σ exp, of plain rows or of rows that carry errors."""
    return rows.by_rule(special.logsumexp, -1) if isinstance(rows, Inexact) else special.logsumexp(rows, -1)


def row_tops(rows: Array) -> Array:
    return rows.max(-1, keepdims=True, initial=-np.inf)


def row_sums(rows: Array) -> Array:
    return rows.sum(-1, keepdims=True)


def as_rows(x: Array, dim: int) -> Array:
    """With `dim` last and dense. numpy adds pairwise only along a dense axis."""
    return np.ascontiguousarray(np.atleast_1d(x).swapaxes(dim, -1))


def from_rows(rows: Array, shape: tuple[int, ...], dim: int) -> Array:
    return rows.swapaxes(dim, -1).reshape(shape)


# Bounds for softmax and its logarithm. The forwards are primitive rules.
#
# A backward may start from the stored output, or be what autograd makes of any of the forwards that those rules cover.

_VANISHING = -1000.0  # the exponential of anything less is 0 in every type
_SUMS_TO_THE_TOP = 4  # the row's sum, the gradient's, and the maximum's, whose terms are twice as large


def softmax_bound(model: Model, input: Operand, dim: int) -> Inexact:
    return along(_logits(model, input), dim, Rows.probabilities)


def log_softmax_bound(model: Model, input: Operand, dim: int) -> Inexact:
    return along(_logits(model, input), dim, Rows.logarithms)


def softmax_in_stages(input: Noisy, dim: int) -> Any:
    return input.by_rule(special.softmax, dim if input.ndim else None)


def log_softmax_in_stages(input: Noisy, dim: int) -> Any:
    return input.by_rule(special.log_softmax, dim if input.ndim else None)


def softmax_backward_in_stages(grad_output: Noisy, input: Noisy, dim: int) -> Any:
    y = softmax_in_stages(input, dim).stored()
    return y * (grad_output - (grad_output * y).stored().sum(dim if input.ndim else None, keepdims=True))


def softmax_backward_bound(model: Model, grad_output: Operand, input: Operand, dim: int) -> Inexact:
    g, rows = _lined_up(model, grad_output, input, dim)
    y = rows.probabilities().stored()
    terms = (g * y).stored()  # torch's CUDA backward makes these with a kernel of their own
    # Eager autograd stores y ÷ the row's sum, and g times that. What they lose is multiplied by the sum again.
    lost = model.storage.underflow * rows.total * row_sums(np.abs(g.value) + 1) if model.narrow_intermediates else 0.0
    total = terms.sum(-1, keepdims=True).plus_error(lost)
    dx = either(y * (g - total), terms - y * total)
    return dx.plus_error(_through_maximum(rows, terms, lost)).moved(lambda array: from_rows(array, input.shape, dim))


def log_softmax_backward_bound(model: Model, grad_output: Operand, input: Operand, dim: int) -> Inexact:
    g, rows = _lined_up(model, grad_output, input, dim)
    y = rows.logarithms()
    vanishes = y.value + y.bound < _VANISHING  # such an output may overflow when it is stored, and that is harmless
    kept: Any = Inexact(model, np.where(vanishes, _VANISHING, y.value), np.where(vanishes, 0.0, y.bound)).stored()
    dx = g - np.exp(kept) * g.sum(-1, keepdims=True)
    return dx.plus_error(_through_maximum(rows, g)).moved(lambda array: from_rows(array, input.shape, dim))


def _logits(model: Model, input: Operand) -> Inexact:
    """The rules' error for an exponent is far more than the working type can lose of a plain operand."""
    return given(model, input) if isinstance(input, Inexact) else Inexact(model, input)


def _lined_up(model: Model, grad_output: Operand, input: Operand, dim: int) -> tuple[Inexact, Rows]:
    g, x = (
        each.moved(lambda array: as_rows(array, dim)) for each in (given(model, grad_output), _logits(model, input))
    )
    return g, Rows(x)


def _through_maximum(rows: Rows, terms: Inexact, lost: Any = 0.0) -> Array:
    """Unless the maximum is detached, autograd hands it the row's Σ dx, which is 0 but for its roundings."""
    worst = _SUMS_TO_THE_TOP * normalising_error(rows.model, terms.shape[-1])[0]
    return np.where(rows.is_top, worst * row_sums(terms.reach) + lost, 0.0)


# What the softmaxes' specs name.


def dim_exists(dim: int, ndim: int) -> bool:
    return -max(ndim, 1) <= dim < max(ndim, 1)


def measure_rows(reading: Reading, arguments: Mapping[str, Any]) -> None:
    reading.mixed.add(arguments["dim"] % max(len(reading.shapes["input"]), 1))


def shift_rows(draft: Draft, std: float) -> None:
    rows = _rows(draft)
    rows += std * draft.rng.standard_normal((*rows.shape[:-1], 1))


def tilt_rows(draft: Draft, entries: str, by: float) -> None:
    rows = _rows(draft)
    length, position = rows.shape[-1], np.arange(rows.shape[-1])
    rows += by * {"last": position == length - 1, "first": position == 0, "rising": position / max(length, 1)}[entries]


def hide_entries(draft: Draft, entries: str, finitely: bool = False) -> None:
    """Every row keeps an entry, in whatever layout, unless whole rows are asked for."""
    rows, rng = _rows(draft), draft.rng
    if not rows.size:
        return
    length, position, each_row = rows.shape[-1], np.arange(rows.shape[-1]), (*rows.shape[:-1], 1)
    if entries == "whole rows":
        hidden = np.arange(rows.size // length).reshape(each_row) % 3 == 0
    elif entries == "leading":
        kept = rng.integers(1, length // 8 + 2, each_row)
        kept.flat[0] = 1  # so that a fault shows from the first length that has a whole tile hidden
        hidden = position < length - kept
    elif entries == "trailing":
        hidden = position >= rng.integers(1, length // 2 + 2, each_row)
    else:
        hidden = (rng.random(rows.shape) < 0.4) & (position != rng.integers(length, size=each_row))
    if entries != "whole rows" and draft.recipe["layout:input"].startswith("broadcast"):
        hidden &= position != 0  # a stride of 0 repeats the first entry
    np.copyto(rows, -FORMATS[draft.dtypes["input"]].largest if finitely else -np.inf, where=hidden)


def _rows(draft: Draft) -> Array:
    """A view of the input with `dim` last."""
    return np.atleast_1d(draft.values["input"]).swapaxes(draft.facts["dim"], -1)


# Wrong softmaxes.

_TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, dim, is_log = arguments["input"], arguments["dim"], op.startswith("log")
    rows = as_rows(x, dim)
    length = rows.shape[-1]
    for name, other in (("first", 0), ("second", 1)):
        if other < x.ndim - 1 and other != dim % x.ndim:
            yield f"rows along the {name} dimension", functools.partial(compute, dim=other)
    yield "powers of 2 in the place of powers of e", lambda: compute(input=x * math.log(2))
    yield "the softmax of −x", lambda: compute(input=-x)
    padded = functools.partial(_padded, arguments, compute)
    yield "rows padded to a power of two with 0, not −inf", lambda: padded((1 << (length - 1).bit_length()) - length)
    for tile in _TILES:
        yield f"rows padded to a multiple of {tile} with 0, not −inf", functools.partial(padded, -length % tile)
    if is_log:
        yield "logarithms to base 2", lambda: scaled(compute(), 1 / math.log(2))
    if op.endswith("_backward"):
        g = as_rows(arguments["grad_output"], dim)
        for text, formula in (_LOG_GRADIENTS if is_log else _GRADIENTS).items():
            yield text, lambda f=formula: from_rows(f(g, rows), x.shape, dim)  # type: ignore[misc]
        return
    yield from ((text, compute) for text in (_LOG_GRADIENTS if is_log else _GRADIENTS))
    other_form = probabilities if is_log else log_probabilities
    yield "softmax, not its logarithm" if is_log else "log_softmax", lambda: from_rows(other_form(rows), x.shape, dim)

    def without_last() -> Array:
        logs = log_probabilities(rows)
        logs = logs - np.log(row_sums(np.exp(logs[..., :-1])))
        return from_rows(logs if is_log else np.exp(logs), x.shape, dim)

    yield "a sum without the row's last entry", without_last


def _padded(arguments: Mapping[str, Any], compute: Compute, extra: int) -> Array:
    x, dim = arguments["input"], arguments["dim"]
    rows = {name: as_rows(arguments[name], dim) for name in ("input", "grad_output") if name in arguments}
    longer = {name: np.concatenate([r, np.zeros((*r.shape[:-1], extra))], -1) for name, r in rows.items()}
    return from_rows(compute(**longer, dim=-1)[..., : rows["input"].shape[-1]], x.shape, dim)


_GRADIENTS = {
    "a gradient of g · y, without the row's sum": lambda g, x: g * probabilities(x),
    "a gradient of g · y · (1 − y), from the Jacobian's diagonal alone": lambda g, x: (
        g * probabilities(x) * (1 - probabilities(x))
    ),
    "a gradient with Σ g in the place of Σ g y": lambda g, x: probabilities(x) * (g - row_sums(g)),
}
_LOG_GRADIENTS = {
    "a gradient of g, without the row's sum": lambda g, x: g,
    "a gradient of g · (1 − exp y), from the Jacobian's diagonal alone": lambda g, x: g * (1 - probabilities(x)),
    "a gradient with y in the place of exp y": lambda g, x: g - log_probabilities(x) * row_sums(g),
}

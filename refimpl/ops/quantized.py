"""Products with weights that are stored in four bits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import CODE_OFFSETS, Model
from refimpl.bounds.operands import Operand, given, refuse_computed
from refimpl.bounds.rules.products import fed, product_underflow, without_overflowing_sums
from refimpl.bounds.spread import signs_are_mixed
from refimpl.cases.distributions import Dims, Draft, magnitudes
from refimpl.core.dtypes import FORMATS, Array, round_to
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants

GROUP_SIZES = (32, 64, 128, 256)
MIDDLE_CODE, LARGEST_CODE = 8, 15


@reference
def int4_matmul(x: Array, codes: Array, group_size: int, scales_and_zeros: Array) -> Array:
    """x Wᵀ for an (M, K) x and an (N, K) W, quantised in groups of G along K as for PyTorch's `_weight_int4pack_mm`.

        W[n, k] = (codes[n, k] − 8) · scales_and_zeros[k // G, n, 0] + scales_and_zeros[k // G, n, 1]

    The codes are whole numbers from 0 to 15, one to an element. The zero is the weight that code 8 stands for; it is
    not a code to subtract.

    >>> int4_matmul([[1.0] * 32], [[10] * 32], 32, [[[0.5, 0.25]]])
    array([[40.]])
    """
    return x @ dequantized(codes, group_size, scales_and_zeros).T


def dequantized(codes: Any, group_size: int, scales_and_zeros: Any) -> Any:
    """W, from numpy arrays or tensors. The codes' type must be signed."""
    scales, zeros = scales_and_zeros_by_row(scales_and_zeros)
    return ((in_groups(codes, group_size) - MIDDLE_CODE) * scales + zeros).reshape(codes.shape)


def in_groups(rows: Any, group_size: int) -> Any:
    """(rows, K) as (rows, groups, G)."""
    return rows.reshape(rows.shape[0], rows.shape[1] // group_size, group_size)


def scales_and_zeros_by_row(scales_and_zeros: Any) -> tuple[Any, Any]:
    """Each as (N, groups, 1)."""
    by_row = scales_and_zeros.swapaxes(0, 1)
    return by_row[..., :1], by_row[..., 1:]


# The bound for int4_matmul. An honest kernel takes one of three ways.
#
# 1. It computes W in float32, as torch's CPU kernel does, perhaps as q · scale + (zero − 8 · scale).
# 2. It makes W in the storage type, for a matrix unit: with one fused multiply-add, as torch's CUDA kernel does, or by
#    storing (q − 8) · scale first, as torch's own dequantisation does.
# 3. It adds up x · q over each group, and scales that. The codes may carry an offset, whose share it then takes off.

_DEQUANTIZING = 2  # roundings in q · scale + (zero − 8 · scale), as shares of the parts' magnitudes
_BLOCK, _FEWEST_ROWS = 1 << 19, 64  # weights that are bounded together, and the rows that make reading x worth it


def int4_matmul_bound(model: Model, x: Operand, codes: Array, group_size: int, scales_and_zeros: Array) -> Any:
    """Some rows of W at a time, since in float64 they take 16 times the memory that the kernel reads."""
    refuse_computed(scales_and_zeros=scales_and_zeros)
    held = fed(given(model, x)).flushed()
    step = max(_BLOCK // max(x.shape[1], 1), _FEWEST_ROWS)
    spans = [slice(start, start + step) for start in range(0, max(len(codes), 1), step)]
    blocks = [_block(held, codes[span], group_size, scales_and_zeros[:, span]) for span in spans]
    return np.concatenate(blocks, 1)


def _block(held: Inexact, codes: Array, group_size: int, scales_and_zeros: Array) -> Inexact:
    model, x = held.model, held.value
    weights = dequantized(codes, group_size, scales_and_zeros)
    terms = int(np.count_nonzero(x, 1).max(initial=0))  # adding zero is exact
    scales, zeros = map(np.abs, scales_and_zeros_by_row(scales_and_zeros))
    # The parts of a weight may be added up apart, so their cancelling one another is no help.
    parts = ((in_groups(codes, group_size) + MIDDLE_CODE) * scales + zeros).reshape(codes.shape)
    # A group has only 16 weights, so their errors repeat, and act as the terms of its sum of x do.
    size_x, has_spread = held.reach, model.spread and signs_are_mixed(in_groups(x, group_size).sum(-1), np.square(x))
    size = size_x @ parts.T
    worst, typical = (each + _DEQUANTIZING * model.unit for each in model.sum_error(terms, matrix=True))
    bound = worst * size + _carried(held, parts)
    variance = (typical * size) ** 2 / 3 if has_spread else None
    if has_spread and not held.is_exact:
        variance = variance + np.square(held.in_full(held.bound) @ parts.T)
    if model.is_narrow:
        products = ((in_groups(codes, group_size) - MIDDLE_CODE) * scales).reshape(codes.shape)
        stored, squares = _storing_error(model, weights, products, parts)
        offset, offset_variance = _offset_error(model, in_groups(size_x, group_size), scales[..., 0], terms)
        bound += np.maximum((1 + worst) * np.nan_to_num(size_x @ stored.T, nan=np.inf, posinf=np.inf), offset)
        if has_spread:
            variance = variance + np.maximum(np.square(x) @ squares.T / 3, offset_variance)
    out = without_overflowing_sums(Inexact(model, x @ weights.T, bound, variance), size)
    return out.stored() if model.narrow_intermediates else out


def _storing_error(model: Model, weights: Array, products: Array, parts: Array) -> tuple[Array, Array]:
    """The worst error of each weight, and the sum of its roundings' squares. What the storage type holds has none.

    Under `narrow_intermediates` q · scale and zero − 8 · scale may be stored as well.
    """

    def is_held(values: Array) -> Any:
        return round_to(values, model.storage.name) == values

    first = np.where(is_held(products), 0.0, Inexact(model, products).stored().bound)
    if model.narrow_intermediates:
        first = first + Inexact(model, parts).stored().bound
    second = np.where((first == 0) & is_held(weights), 0.0, Inexact(model, np.abs(weights) + first).stored().bound)
    flushed = Inexact(model, weights, first + second).flushed().bound - (first + second)
    return first + second + flushed, np.square(first) + np.square(second) + 3 * np.square(flushed)


def _offset_error(model: Model, size_x: Array, scales: Array, terms: int) -> tuple[Array, Array]:
    """The worst error, and the variance, that the offset brings into Σ x · (q + offset) and offset · Σ x.

    Each is a sum within a group, and then one over the groups. The variance is for x of mixed signs, whose partial
    sums are as large as the root of Σ x².
    """
    _, groups, group_size = size_x.shape
    chain = min(group_size, terms) + min(groups, terms)
    worst, typical = replace(model, allow=frozenset()).sum_error(chain, matrix=True)
    share = CODE_OFFSETS[model.storage.name] * scales.T
    return 2 * worst * (size_x.sum(-1) @ share), 2 * typical**2 / 3 * (np.square(size_x).sum(-1) @ np.square(share))


def _carried(x: Inexact, parts: Array) -> Any:
    """x's own errors, and what is lost below the working type's range: in the terms, and in a scale times a code."""
    in_scales = 2 * MIDDLE_CODE * x.model.working.underflow * x.reach.sum(1)[:, None]
    lost = x.shape[1] * product_underflow(x.model) + in_scales
    return lost if x.is_exact else lost + x.in_full(x.bound) @ parts.T


# What the spec of int4_matmul names.


def group_size_is_known(G: int) -> bool:
    return G in GROUP_SIZES


def any_codes(draft: Draft, shape: Dims, dtype: str) -> Array:
    return draft.rng.integers(LARGEST_CODE + 1, size=shape, dtype=np.uint8)


def group_parameters(
    draft: Draft,
    shape: Dims,
    dtype: str,
    low: float = 0.02,
    high: float = 0.5,
    signed: bool = False,
    centre: float = 0.0,
    zeros: float = 1.0,
) -> Array:
    """Scales from `low` to `high`. In units of its scale, a zero has the mean `centre` and the deviation `zeros`."""
    scales = magnitudes(draft, shape[:-1], dtype, low, high, signed)
    return np.stack([scales, scales * (centre + zeros * draft.rng.standard_normal(shape[:-1]))], -1)


def exact_parameters(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Every type holds the weights that these give, so that a result's error comes from its sum alone."""
    scales = 2.0 ** draft.rng.integers(-4, -1, shape[:-1])
    return np.stack([scales, scales * draft.rng.integers(-3, 4, shape[:-1])], -1)


def few_in_each_row(draft: Draft, shape: Dims, dtype: str, count: int) -> Array:
    """Normal values in so many places, and zeros elsewhere. Such a sum has few roundings, however long it is."""
    places = draft.rng.permuted(np.broadcast_to(np.arange(shape[1]), shape), axis=1)
    return np.where(places < count, draft.rng.standard_normal(shape), 0.0)


def one_in_each_row(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Each result is then a single weight, which no other term's rounding can hide."""
    rows, terms = shape
    picked = np.resize(draft.rng.permutation(max(terms, 1)), (rows, 1))
    return np.where(np.arange(terms) == picked, draft.rng.uniform(1, 2, (rows, 1)), 0.0)


def unbalance_operands(draft: Draft) -> None:
    """The product stays ordinary, but a detour through a type of less range loses both x and W."""
    shift = FORMATS[draft.dtypes["x"]].largest ** 0.25
    draft.values["x"] *= shift
    draft.values["scales_and_zeros"] /= shift


# Wrong readings of the codes, the scales and the zeros.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, codes, pairs = arguments["x"], arguments["codes"], arguments["scales_and_zeros"]
    scales, zeros, position = pairs[..., 0], pairs[..., 1], np.arange(codes.shape[1])

    def with_zeros(others: Any) -> Any:
        return compute(scales_and_zeros=np.stack([scales, others], -1))

    yield "codes from which 8 is not subtracted", lambda: compute(codes=codes + MIDDLE_CODE)
    yield "codes from which 7 is subtracted, not 8", lambda: compute(codes=codes + 1)
    yield "codes read as two's complement", lambda: compute(codes=codes ^ MIDDLE_CODE)
    yield "the two codes of each byte swapped", lambda: compute(codes=codes[:, position ^ 1])
    yield "no zeros", lambda: with_zeros(0 * zeros)
    yield "zeros that are subtracted", lambda: with_zeros(-zeros)
    yield "(codes − zero) · scale", lambda: with_zeros((MIDDLE_CODE - zeros) * scales)
    yield "(codes − 8 + zero) · scale", lambda: with_zeros(zeros * scales)
    yield "scales and zeros swapped", lambda: compute(scales_and_zeros=pairs[..., ::-1])
    first = np.broadcast_to(pairs[:1], pairs.shape)
    yield "the first group's scale and zero for every group", lambda: compute(scales_and_zeros=first)
    by_row = pairs.reshape(len(codes), len(pairs), 2).swapaxes(0, 1)
    yield "scales and zeros read as (N, groups, 2)", lambda: compute(scales_and_zeros=by_row)
    yield "sums without their last group", lambda: compute(x=x * (position < len(position) - arguments["group_size"]))

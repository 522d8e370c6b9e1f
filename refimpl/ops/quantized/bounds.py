"""The bound for int4_matmul. An honest kernel takes one of three ways.

1. It computes W in float32, as torch's CPU kernel does, perhaps as q · scale + (zero − 8 · scale).
2. It makes W in the storage type, for a matrix unit: with one fused multiply-add, as torch's CUDA kernel does, or by
   storing (q − 8) · scale first, as torch's own dequantisation does.
3. It adds up x · q over each group, and scales that. The codes may carry an offset, whose share it then takes off.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact, given
from refimpl.bounds.model import CODE_OFFSETS, Model
from refimpl.bounds.propagation import concatenate, product_underflow
from refimpl.core.dtypes import Array, round_to
from refimpl.ops.products.bounds import without_overflowing_sums
from refimpl.ops.quantized.reference import MIDDLE_CODE, dequantized, in_groups, scales_and_zeros_by_row

_DEQUANTIZING = 2  # roundings in q · scale + (zero − 8 · scale), as shares of the parts' magnitudes
_MOST_ALIGNED = 2.0  # Σ (a group's sum of x)² ÷ Σ x². Independent signs give 1, and equal values the group's size
_BLOCK, _FEWEST_ROWS = 1 << 19, 64  # weights that are bounded together, and the rows that make reading x worth it


def int4_matmul(model: Model, x: Array, codes: Array, group_size: int, scales_and_zeros: Array) -> Inexact:
    """Some rows of W at a time, since in float64 they take 16 times the memory that the kernel reads."""
    step = max(_BLOCK // max(x.shape[1], 1), _FEWEST_ROWS)
    spans = [slice(start, start + step) for start in range(0, max(len(codes), 1), step)]
    blocks = [_block(model, x, codes[span], group_size, scales_and_zeros[:, span]) for span in spans]
    return concatenate(blocks, 1)


def _block(model: Model, x: Array, codes: Array, group_size: int, scales_and_zeros: Array) -> Inexact:
    weights = dequantized(codes, group_size, scales_and_zeros)
    terms = int(np.count_nonzero(x, 1).max(initial=0))  # adding zero is exact
    scales, zeros = map(np.abs, scales_and_zeros_by_row(scales_and_zeros))
    # The parts of a weight may be added up apart, so their cancelling one another is no help.
    parts = ((in_groups(codes, group_size) + MIDDLE_CODE) * scales + zeros).reshape(codes.shape)
    size_x, has_spread = np.abs(x), model.spread and _signs_are_mixed(x, group_size)
    size = size_x @ parts.T
    worst, typical = (each + _DEQUANTIZING * model.unit for each in model.sum_error(terms, matrix=True))
    bound = worst * size + _flushed(model, x, parts)
    variance = (typical * size) ** 2 / 3 if has_spread else None
    if has_spread and model.flushes_subnormals:
        variance = variance + np.square(given(model, x).flushed().bound * np.ones(x.shape)) @ np.square(parts.T)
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


def _flushed(model: Model, x: Array, parts: Array) -> Any:
    """What is lost below the working type's range: in the terms, in a scale times a code and a zero, and in x."""
    lost = x.shape[1] * product_underflow(model) + 2 * MIDDLE_CODE * model.working.underflow * np.abs(x).sum(1)[:, None]
    held = given(model, x).flushed()
    return lost if held.is_exact else lost + held.bound @ parts.T


def _signs_are_mixed(x: Array, group_size: int) -> bool:
    """A group has only 16 weights, so their errors repeat. They act independently only if x has no common part."""
    return bool(np.square(in_groups(x, group_size).sum(-1)).sum() <= _MOST_ALIGNED * np.square(x).sum())

"""Which codes and scales are right, and the error of a scaled product."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.choices import Between
from refimpl.bounds.model import DIVISION, FP8_CUT, FP8_STEP, Model
from refimpl.bounds.operands import Operand, given, refuse_computed
from refimpl.core.dtypes import FLOAT8, Array, format_of
from refimpl.ops.products import addmm_bound
from refimpl.ops.quantizers.formats import E4M3, QUANTIZATIONS, Block, block_sizes, for_each_element, largest_in_blocks
from refimpl.ops.quantizers.reference import decoded, power_of_two, scales_for

_SCALING = 4  # roundings of a term by its two scales: their product or each alone, and a block's partial sum
_LEAST_NORMAL_E4M3 = FLOAT8[E4M3.dtype].smallest_normal


def quantize_bound(
    model: Model, input: Operand, format: str, block: Block, scale_rounding: str | None, chosen_scales: Array | None
) -> tuple[Inexact, ...]:
    """The codes are held to the scales that the kernel chose. Without those, they are open wherever the scale is."""
    x, sizes, grid = given(model, input), block_sizes(format, block), QUANTIZATIONS[format].grid
    amax = Inexact(model, largest_in_blocks(x.value, sizes), largest_in_blocks(x.in_full(x.bound), sizes))
    scales, *of_tensor = _scales(amax, format, scale_rounding)
    divisor: Any = scales if chosen_scales is None else Inexact(model, chosen_scales)
    if scales.choice and chosen_scales is None:
        divisor = Inexact(model, scales.value, np.where(scales.choice.is_open, np.inf, 0.0))
    divisor = (divisor * of_tensor[0] if of_tensor else divisor).moved(lambda a: for_each_element(a, x.shape, sizes))
    scaled = x / divisor
    # Dividing by a power of two is exact, so a tie must go to even. And zero stays so under any scale.
    is_exact = (divisor.bound == 0) & (np.frexp(divisor.value)[0] == 0.5) & (x.bound == 0)
    is_zero = (x.value == 0) & (x.bound == 0)
    value, error = np.where(is_zero, 0.0, scaled.value), np.where(is_exact | is_zero, 0.0, scaled.bound)
    low, high = (grid.nearest(np.nan_to_num(value + side * error, nan=side * np.inf)) for side in (-1, 1))
    codes = grid.encode(grid.nearest(value))
    return _chosen(model, codes, Between(low, high, grid.decode)), scales, *of_tensor


def _scales(amax: Inexact, format: str, scale_rounding: str | None) -> list[Inexact]:
    model, kind = amax.model, QUANTIZATIONS[format]
    values, rule = scales_for(amax.value, format, scale_rounding), scale_rounding or kind.scale_rounding
    if format == "nvfp4":
        of_tensor = _continuous(np.max(amax, initial=0.0), E4M3.largest * kind.grid.largest, values[1])
        ideal: Any = amax / (kind.grid.largest * of_tensor)
        low, high = (E4M3.nearest(np.nan_to_num(ideal.value + side * ideal.bound)) for side in (-1, 1))
        high = np.maximum(high, _LEAST_NORMAL_E4M3)  # torchao raises a smaller scale to this, and vLLM does not
    elif rule:
        # The other rules read amax's bits. This one divides first, or multiplies by a rounded reciprocal.
        error = amax.bound + (rule == "rceil") * (DIVISION + 1) * model.unit * amax.value
        low, high = (power_of_two(np.maximum(amax.value + side * error, 1e-300), kind.grid, rule) for side in (-1, 1))
    else:
        return [_continuous(amax, kind.grid.largest, values[0])]
    is_zero = amax.value == 0
    choice = Between(np.where(is_zero, 0.0, low), np.where(is_zero, E4M3.largest, high))
    return [_chosen(model, values[0], choice), *([of_tensor] if format == "nvfp4" else [])]


def _continuous(amax: Any, largest: float, value: Array) -> Inexact:
    """Libraries keep the scale of zeros off 0 in different ways."""
    return Inexact(amax.model, value, np.where(amax.value == 0, 1.0, (amax / largest).bound))


def _chosen(model: Model, value: Array, choice: Between) -> Inexact:
    """A formula that goes on to compute with these has no bound where they are open."""
    return Inexact(model, value, np.where(choice.is_open, np.inf, 0.0), choice=choice)


def dequantize_bound(
    model: Model, codes: Operand, scales: Operand, format: str, tensor_scale: Operand | None, block: Block, **_: Any
) -> Inexact:
    refuse_computed(codes=codes)
    factors = given(model, scales).as_intermediate()
    factors = factors if tensor_scale is None else factors * given(model, tensor_scale).as_intermediate()
    points = Inexact(model, QUANTIZATIONS[format].grid.decode(np.asarray(codes)))
    return points * for_each_element(factors, codes.shape, block_sizes(format, block))


def scaled_mm_bound(
    model: Model, input: Array, mat2: Array, scale_a: Array, scale_b: Array, bias: Any, out_dtype: str, **_: Any
) -> Inexact:
    """As `addmm` of the decoded factors, which a matrix unit reads whole."""
    refuse_computed(input=input, mat2=mat2, scale_a=scale_a, scale_b=scale_b)
    a, b = decoded(input, scale_a), decoded(mat2, scale_b)
    plain = replace(model, allow=model.allow - {"tf32", "flush_subnormals"})
    left, right = (Inexact(plain, x, is_stored=True) for x in (a, b))
    out = addmm_bound(plain, bias, left, right, float(bias is not None), 1.0)
    out = out.plus_error(_SCALING * model.unit * (np.abs(a) @ np.abs(b)))
    if "fp8_accumulator" in model.allow:
        out = out.plus_error(*truncation(a, b))
    if out_dtype in FLOAT8:  # past its range, some casts saturate and others give NaN
        return out.except_at(out.reach > format_of(out_dtype).largest)
    return out


def truncation(a: Array, b: Array) -> tuple[Array, Array]:
    """What a short accumulator loses, at most and in mean square.

    Each term and each step loses up to one unit of the largest number at hand. Wherever the kernel splits the sum, that
    is at most the largest sum of a run of terms. The terms' losses have their signs, and the steps' all lean one way.
    """
    terms = a.shape[1]
    total, least, most, largest = np.zeros((4, len(a), b.shape[1]))
    for start in range(0, terms, FP8_STEP):
        left, right = a[:, start : start + FP8_STEP], b[start : start + FP8_STEP]
        total = total + left @ right
        least, most = np.minimum(least, total), np.maximum(most, total)
        largest = np.maximum(largest, np.sqrt(np.square(left) @ np.square(right)))
    unit, steps = FP8_CUT * np.maximum(most - least, largest), math.ceil(terms / FP8_STEP)
    worst = np.minimum(terms * unit, np.abs(a) @ np.abs(b)) + 2 * steps * unit
    return worst, (terms / 3 + steps**2) * np.square(unit)

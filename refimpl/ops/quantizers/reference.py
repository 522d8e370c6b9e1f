"""Quantising by the largest magnitude, its reverse, and the scaled product of fp8 matrices."""

from typing import Any

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.defining.references import reference
from refimpl.ops.quantizers.formats import (
    E4M3,
    LARGEST_POWER,
    QUANTIZATIONS,
    Block,
    Grid,
    block_sizes,
    exponent_of,
    for_each_element,
    largest_in_blocks,
    product_block,
)


@reference
def quantize(
    input: Array,
    format: str,
    *,
    block: Block = None,
    scale_rounding: str | None = None,
    chosen_scales: Array | None = None,
) -> tuple[Array, ...]:
    """Unpacked codes, and the scales that decode them: x ≈ code · scale. "nvfp4" also returns the tensor's scale G.

        code = nearest(x / scale),  scale = amax / largest code

    amax is a block's largest magnitude. Ties go to even, and codes saturate. `block` has the sizes along the last
    dimensions, with −1 for a whole one. By default it is 32 for the MX formats, 16 for "nvfp4", and else the tensor.

    `scale_rounding` makes the scale a power of two, and the MX formats have "floor" by default. For "nvfp4",
    G = the tensor's amax / (448 · 6), and a block's scale is the e4m3 number nearest to amax / (6 G).
    A block of zeros may have any small scale. Here it has 1.

    >>> quantize([1.0, -2.5, 127.0], "int8")
    (array([  1,  -2, 127]), array(1.))
    """
    grid, sizes = QUANTIZATIONS[format].grid, block_sizes(format, block)
    scales, *of_tensor = scales_for(largest_in_blocks(input, sizes), format, scale_rounding)
    divisor = (scales if chosen_scales is None else chosen_scales) * np.prod(of_tensor)
    scaled = np.where(input == 0, input, input / for_each_element(divisor, input.shape, sizes))
    return grid.encode(grid.nearest(scaled)), scales, *of_tensor


def scales_for(amax: Array, format: str, scale_rounding: str | None) -> tuple[Array, ...]:
    """The blocks' scales, and the tensor's if the format has one."""
    grid, rule = QUANTIZATIONS[format].grid, scale_rounding or QUANTIZATIONS[format].scale_rounding
    if format == "nvfp4":
        of_tensor = np.asarray(amax.max(initial=0.0) / (E4M3.largest * grid.largest) or 1.0)
        return np.where(amax == 0, 1.0, E4M3.nearest(amax / (grid.largest * of_tensor))), of_tensor
    return (np.where(amax == 0, 1.0, power_of_two(amax, grid, rule) if rule else amax / grid.largest),)


def power_of_two(amax: Array, grid: Grid, rule: str) -> Array:
    """A scale by one of the four rules, under torchao's names.

    "floor", the OCP standard's, takes amax's exponent less the largest code's, so the top of a block may saturate.
    "ceil" first rounds amax up to a power of two, and "even" to the codes' precision. "rceil", cuBLAS's, rounds
    amax / largest code up.
    """
    if rule == "even":
        step = np.ldexp(1.0, exponent_of(amax) - grid.fraction_bits)
        amax = np.rint(amax / step) * step
    fraction, exponent = np.frexp(amax / grid.largest if rule == "rceil" else amax)
    exponent = exponent - 1 + (rule.endswith("ceil") & (fraction > 0.5)) - (rule != "rceil") * grid.top_exponent
    return np.where(np.isfinite(amax), np.ldexp(1.0, np.clip(exponent, -LARGEST_POWER, LARGEST_POWER)), amax)


@reference
def dequantize(
    codes: Array,
    scales: Array,
    format: str,
    tensor_scale: Array | None = None,
    *,
    block: Block = None,
    out_dtype: str = "float32",
) -> Array:
    """What the results of `quantize` stand for.

        code · scale · G

    The e2m1 codes 0 to 7 are 0, ½, 1, 1½, 2, 3, 4 and 6, and 8 to 15 are minus those.

    >>> dequantize([1, 15], [4.0], "mxfp4")
    array([  2., -24.])
    """
    points: Any = QUANTIZATIONS[format].grid.decode(codes)
    factors = scales if tensor_scale is None else scales * tensor_scale
    return points * for_each_element(factors, codes.shape, block_sizes(format, block))


@reference
def scaled_mm(
    input: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    scale_result: float | None = None,
    out_dtype: str | None = None,
    use_fast_accum: bool = False,
) -> Array:
    """The product of fp8 matrices (M, K) and (K, N), with `torch._scaled_mm`'s arguments.

        (A ∘ scale_a) (B ∘ scale_b) + bias

    A scale is one number, or a matrix laid out as its factor is: (M, 1) and (1, N) for rows and columns, or one for
    each 16, 32 or 128 elements along a dimension. None is swizzled. By default the result has the input's dtype.

    >>> scaled_mm([[1.0, 2.0]], [[3.0], [4.0]], 0.5, 4.0)
    array([[22.]])
    """
    product = decoded(input, scale_a) @ decoded(mat2, scale_b)
    return product if bias is None else product + bias


def decoded(codes: Array, scales: Array) -> Array:
    sizes = product_block("a scale", scales.shape, codes.shape)
    return codes * for_each_element(scales, codes.shape, sizes)

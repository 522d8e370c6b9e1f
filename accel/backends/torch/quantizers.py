"""Quantising, and the scaled product. That is taken in float32, so it has none of an fp8 accumulator's errors."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import wide
from accel.dispatch.registry import register
from refimpl.ops.quantizers.formats import (
    E2M1,
    E4M3,
    LARGEST_POWER,
    QUANTIZATIONS,
    WHOLE,
    Block,
    Grid,
    block_sizes,
    product_block,
    scales_shape,
)

Sizes = tuple[int, ...] | None


@register("quantize", backend="torch", priority=0)
def quantize(
    input: Tensor, format: str, *, block: Block = None, scale_rounding: str | None = None
) -> tuple[Tensor, ...]:
    kind, sizes, x = QUANTIZATIONS[format], block_sizes(format, block), wide(input.detach())
    amax, grid, rule = _largest_in_blocks(x, sizes), kind.grid, scale_rounding or kind.scale_rounding
    of_tensor = []
    if format == "nvfp4":
        of_tensor = [_nonzero(_largest_in_blocks(amax, None) / (E4M3.largest * grid.largest)).float()]
        scales = _nearest(amax / grid.largest / of_tensor[0], E4M3)
    else:
        scales = _power_of_two(amax, grid, rule) if rule else (amax / grid.largest).float()
    scales = scales.masked_fill(amax == 0, 1)
    points = _nearest(x / _for_each_element(_nonzero(scales * math.prod(of_tensor)), x.shape, sizes), grid)
    if grid.dtype == "uint8":
        points = torch.bucketize(points.abs().contiguous(), x.new_tensor(E2M1[:7])) + 8 * points.signbit()
    return points.to(getattr(torch, grid.dtype)), scales.to(getattr(torch, kind.scale_dtype)), *of_tensor


def _nonzero(x: Tensor) -> Tensor:
    return x.masked_fill(x == 0, 1)


def _nearest(x: Tensor, grid: Grid) -> Tensor:
    x = x.clamp(-grid.largest, grid.largest)
    spacing = _two_to((x.frexp().exponent - 1).clamp(min=grid.least_exponent) - grid.fraction_bits)
    return (x / spacing).round() * spacing


def _two_to(exponent: Tensor) -> Tensor:
    """Exactly, as e8m0 holds it."""
    biased = exponent.clamp(-LARGEST_POWER, LARGEST_POWER) + LARGEST_POWER
    return biased.to(torch.uint8).view(torch.float8_e8m0fnu).float()


def _power_of_two(amax: Tensor, grid: Grid, rule: str) -> Tensor:
    fraction, exponent = (amax / grid.largest if rule == "rceil" else amax).frexp()
    rises_from = {"floor": 1.0, "even": 1 - 2.0 ** -(grid.fraction_bits + 2)}
    rises = fraction >= rises_from[rule] if rule in rises_from else fraction > 0.5
    return _two_to(exponent - 1 + rises - (rule != "rceil") * grid.top_exponent).where(amax.isfinite(), amax.float())


def _largest_in_blocks(x: Tensor, sizes: Sizes) -> Tensor:
    if not x.numel():
        return x.new_zeros(scales_shape(x.shape, sizes))
    top = x.abs()
    for axis, size in enumerate(sizes or (), -len(sizes or ())):
        rows = top.movedim(axis, -1)
        size = rows.shape[-1] if size == WHOLE else size
        top = F.pad(rows, (0, -rows.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1).movedim(-1, axis)
    return top if sizes else top.amax()


def _for_each_element(scales: Tensor, shape: torch.Size, sizes: Sizes) -> Tensor:
    for axis, size in enumerate(sizes or (), -len(sizes or ())):
        scales = scales if size in (1, WHOLE) else scales.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scales


@register("dequantize", backend="torch", priority=0)
def dequantize(
    codes: Tensor,
    scales: Tensor,
    format: str,
    tensor_scale: Tensor | None = None,
    *,
    block: Block = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    factors = scales.float() if tensor_scale is None else scales.float() * tensor_scale
    points = factors.new_tensor(E2M1)[codes.long()] if codes.dtype == torch.uint8 else codes.float()
    return (points * _for_each_element(factors, codes.shape, block_sizes(format, block))).to(out_dtype)


@register("scaled_mm", backend="torch", priority=0, dtypes={"mat2": ["float8_e4m3fn", "float8_e5m2"]})
def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    def decoded(codes: Tensor, scales: Tensor) -> Any:
        sizes = product_block("a scale", scales.shape, codes.shape)
        return codes.float() * _for_each_element(scales.float(), codes.shape, sizes)

    product = decoded(input, scale_a) @ decoded(mat2, scale_b)
    return (product if bias is None else product + bias).to(out_dtype or input.dtype)  # type: ignore[no-any-return]

"""Quantising to fp8, with float32 scales or MXFP8's. A block that fits in a program is read once, and others twice.

The input is cut into *lines* of at most SIZE elements, each within one block. A tile has LINES of them, which are each
a block, or SHARED as the rows of one. For a larger block, a first pass leaves its largest magnitude in TOPS.
"""

# mypy: disable-error-code="untyped-decorator, assignment"
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as T
from triton.language.target_info import cuda_capability_geq

from accel.backends.custom_operators import operator
from accel.backends.triton import declaration
from accel.backends.triton.addressing import hidden, revealed
from accel.backends.triton.arithmetic import COMPILED, at_least, at_most, reciprocal
from accel.backends.triton.launching import Launch, planned
from accel.backends.triton.rows import as_rows, at, common_vector, load, row_step
from accel.dispatch.registry import register
from refimpl.ops.quantizers.formats import QUANTIZATIONS, WHOLE, Block, Grid, block_sizes, scales_shape

TILE = (4096, 4)  # elements and warps. Found by search on an H200
_LARGEST_TILE = 16384
_BOOST = tl.constexpr(2.0**64)


@dataclass(frozen=True)
class _Format:
    """What a kernel needs to know of the codes, in terms of a float32, which has 23 fraction bits."""

    cut: int  # the fraction bits that a code lacks
    least_normal: float
    rebias: int  # what takes a float32's exponent and first fraction bits to a code
    largest: float
    top_exponent: int
    rule: str  # for a scale that is a power of two, or empty
    carry: int  # added to a float32's bits, it makes the exponent rise where that rule says

    @classmethod
    def of(cls, grid: Grid, rule: str) -> "_Format":
        cut, rebias = 23 - grid.fraction_bits, 126 + grid.least_exponent << grid.fraction_bits
        carry = (1 << 23) - 1 if rule.endswith("ceil") else 1 << cut - 1 if rule == "even" else 0
        return cls(cut, 2.0**grid.least_exponent, rebias, grid.largest, grid.top_exponent, rule, carry)


@triton.jit
def _bits(x: T) -> T:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _scale(top: T, FORMAT: constexpr) -> T:
    """From the bits of the largest magnitude: a float32, and as e8m0 if there is a rule for a power of two."""
    amax = top.to(tl.float32, bitcast=True)
    scale, power = amax * (1 / FORMAT.largest), top
    if FORMAT.rule != "":
        if FORMAT.rule == "rceil":  # a subnormal quotient is above 2⁻¹²⁷ only if more than its first bit is set
            quotient = _bits(tl.div_rn(amax, FORMAT.largest))
            power = tl.where(quotient > 1 << 22, quotient + FORMAT.carry >> 23, 0)
        else:
            power = tl.maximum((top + FORMAT.carry >> 23) - FORMAT.top_exponent, 0)
        scale = tl.maximum(power << 23, 1 << 22).to(tl.float32, bitcast=True)
        scale, power = tl.where(amax < float("inf"), scale, amax), tl.where(amax < float("inf"), power, 255)
    return tl.where(scale == 0, 1.0, scale), tl.where(top == 0, 127, power)


@triton.jit
def _encode(x: T, FORMAT: constexpr) -> T:
    """The nearest codes' bits, saturated."""
    if COMPILED and cuda_capability_geq(8, 9):
        codes = x.to(tl.float8e4nv if FORMAT.cut == 20 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        size = at_most(tl.abs(x), FORMAT.largest)
        rounded = _bits(size) + (2 ** (FORMAT.cut - 1) - 1) + (_bits(size) >> FORMAT.cut & 1) >> FORMAT.cut
        # Adding a number whose last bit is worth one subnormal code rounds to those.
        subnormal = _bits(size + FORMAT.least_normal * 2**FORMAT.cut) & 0xFF
        codes = tl.where(size < FORMAT.least_normal, subnormal, rounded - FORMAT.rebias)
        codes = (tl.where(size == size, codes, 0x7F) | _bits(x) >> 24 & 0x80).to(tl.uint8)
    return codes


@triton.jit(do_not_specialize=["X"])
def _quantize(
    X: T, CODES: T, SCALES: T, TOPS: T, sizes: T,
    STAGE: constexpr, FORMAT: constexpr, LINES: constexpr, SIZE: constexpr, VECTOR: constexpr,
) -> None:  # fmt: skip
    """`sizes` are the rows, their width and step, a line's length, the lines in a row, and M and a block's rows.

    `rows` explains the VECTOR.
    """
    count, width, step, length = revealed(sizes[0]), revealed(sizes[1]), revealed(sizes[2]), revealed(sizes[3], False)
    across, lines, places = revealed(sizes[4], False), tl.arange(0, LINES)[:, None], tl.arange(0, SIZE)[None, :]
    if STAGE == "shared":
        M, height, block = revealed(sizes[5], False), revealed(sizes[6], False), tl.program_id(0)
        down, piece = tl.cdiv(M, height), block % across
        first = block // across % down * height
        rows, exists = (block // across // down).to(tl.int64) * M + first + lines, lines < tl.minimum(height, M - first)
    else:
        block = tl.program_id(0).to(tl.int64) * LINES + lines
        rows = block if STAGE == "rows" else block // across
        piece, exists = 0 if STAGE == "rows" else block - rows * across, rows < count
    start = piece * length.to(tl.int64)
    inside = exists & (places < tl.minimum(width - start, length).to(tl.int32) * VECTOR)
    x = load(X, rows * step + start, places, inside, VECTOR)
    if STAGE == "encode":
        top, block, exists = tl.load(TOPS + rows, exists), rows, exists & (piece == 0)
    elif COMPILED and STAGE == "shared":  # each thread's own numbers first
        top = _bits(tl.reduce(tl.abs(x).reshape(LINES * SIZE, can_reorder=True), 0, at_least)) & 0x7FFF_FFFF
    elif COMPILED:  # the same as below, in half the instructions
        top = _bits(tl.reduce(tl.abs(x), 1, at_least, keep_dims=True)) & 0x7FFF_FFFF
    else:  # as whole numbers, NaN is the largest
        top = tl.max(_bits(x) & 0x7FFF_FFFF, 1, keep_dims=True)
    if STAGE == "measure":
        tl.atomic_max(TOPS + rows, top, exists, sem="relaxed")
    else:
        if STAGE == "shared":
            top, exists = top if COMPILED else tl.max(top), True
        scale, power = _scale(top, FORMAT)
        tl.store(SCALES + block, power if SCALES.dtype.element_ty == tl.uint8 else scale, exists)
        if FORMAT.rule != "":
            scaled = x * tl.where(power < 255, 254 - power << 23, 0x7FC0_0000).to(tl.float32, bitcast=True)
        else:
            boost = tl.where(scale < 1 / _BOOST, _BOOST, 1.0)  # or the reciprocal could overflow
            scaled = x * boost * reciprocal(scale * boost)
        tl.store(at(CODES, rows * width + start, places, VECTOR), _encode(scaled, FORMAT), inside)


@planned
def _plan(x: Tensor, shape: tuple[int, ...], sizes: tuple[int, ...], format: str, rule: str) -> Callable[..., None]:
    """`x` has the rows of an input of that shape."""
    width, grid = shape[-1], QUANTIZATIONS[format].grid
    *heights, length = (
        whole if size == WHOLE else min(size, whole) for size, whole in zip(sizes, shape[-len(sizes) :])
    )
    count, step, height = x.numel() // width, row_step(x, width), math.prod(heights)
    if height == 1 and step == width and width % length == 0:  # the lines follow each other
        count, width, step = x.numel() // length, length, length
    is_long = length > _LARGEST_TILE
    length = _LARGEST_TILE if is_long else length
    size, across = max(next_power_of_2(length), 32), cdiv(width, length)
    vector = common_vector(shape[-1], x)
    vector = vector if length % vector == 0 else 1
    tile = TILE[0] if vector > 1 else TILE[0] // 4  # each element then has an address of its own
    lines, M = next_power_of_2(height) if height > 1 else max(tile // size, 1), shape[-2] if height > 1 else 1
    programs = count // M * cdiv(M, height) * across if height > 1 else cdiv(count * across, lines)
    numbers = hidden((count, width // vector, step // vector, length // vector, across, M, height))
    constants = _Format.of(grid, rule), lines, size, vector

    def stage(name: str) -> Launch:
        warps = min(max(lines * size * TILE[1] // tile, 1), 32 if vector == 1 else 16 if height > 1 else 8)
        return Launch(_quantize, programs, numbers, name, *constants, num_warps=warps)

    if not is_long:
        whole = stage("shared" if height > 1 else "lines" if across > 1 else "rows")
        return lambda x, codes, scales: whole(x, codes, scales, None)
    measure, encode = stage("measure"), stage("encode")

    def in_two_passes(x: Tensor, codes: Tensor, scales: Tensor) -> None:
        measure(x, codes, scales, tops := x.new_zeros(count, dtype=torch.int32))
        encode(x, codes, scales, tops)

    return in_two_passes


def _new_results(x: Tensor, format: str, sizes: list[int] | None, rule: str) -> tuple[Tensor, Tensor]:
    kind, shape = QUANTIZATIONS[format], scales_shape(x.shape, tuple(sizes) if sizes else None)
    codes = x.new_empty(x.shape, dtype=getattr(torch, kind.grid.dtype))
    return codes, x.new_empty(shape, dtype=getattr(torch, kind.scale_dtype))


@operator("quantize", _new_results)
def _quantized(x: Tensor, format: str, sizes: list[int] | None, rule: str) -> tuple[Tensor, Tensor]:
    codes, scales = _new_results(x, format, sizes, rule)
    if not x.numel():
        return codes, scales.copy_(torch.ones((), device=x.device))
    shape, blocks = (tuple(x.shape), tuple(sizes)) if sizes else ((x.numel(),), (WHOLE,))
    rows, as_stored = as_rows(x, shape[-1]), scales.view(torch.uint8) if scales.itemsize == 1 else scales
    _plan(rows, shape, blocks, format, rule)(rows, codes.view(torch.uint8), as_stored)
    return codes, scales


def block_is_whole_or_fits_a_program(block: Block) -> bool:
    sizes = block if isinstance(block, tuple | list) else (block or WHOLE,)
    return tuple(sizes) == (WHOLE,) or (WHOLE not in sizes and math.prod(map(next_power_of_2, sizes)) <= _LARGEST_TILE)


_FORMATS = {"format": ["fp8_e4m3", "fp8_e5m2", "mxfp8"]}


@register("quantize", options=_FORMATS, where=block_is_whole_or_fits_a_program, **declaration())
def quantize(input: Tensor, format: str, *, block: Block = None, scale_rounding: str | None = None) -> Any:
    sizes, rule = block_sizes(format, block), scale_rounding or QUANTIZATIONS[format].scale_rounding
    return _quantized(input.detach(), format, sizes and list(sizes), rule or "")

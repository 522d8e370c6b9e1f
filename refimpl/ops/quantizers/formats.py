"""The quantised formats: the numbers that their codes stand for, and the blocks that share a scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput

Block = int | tuple[int, ...] | None
WHOLE = -1  # as a block's size: the whole dimension

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()  # by code, whose fourth bit is the sign
LARGEST_POWER = 127  # of an e8m0 scale, either way


@dataclass(frozen=True)
class Grid:
    """Numbers with so many fraction bits, evenly spaced below 2 to the least exponent."""

    fraction_bits: int
    least_exponent: int
    largest: float
    dtype: str

    @property
    def top_exponent(self) -> int:
        return math.floor(math.log2(self.largest))

    def spacing(self, x: Array) -> Array:
        return np.asarray(np.ldexp(1.0, np.maximum(exponent_of(x), self.least_exponent) - self.fraction_bits))

    def nearest(self, x: Array) -> Array:
        """Ties go to even, and what is too large to the largest."""
        return np.asarray(np.clip(np.rint(x / self.spacing(x)) * self.spacing(x), -self.largest, self.largest))

    def encode(self, points: Array) -> Array:
        """An fp8 code is given as its value."""
        if self.dtype == "uint8":
            return np.asarray(np.searchsorted(E2M1[:7], np.abs(points)) + 8 * np.signbit(points))
        return np.asarray(np.nan_to_num(points), np.int64) if self.dtype == "int8" else np.asarray(points)

    def decode(self, codes: Array) -> Array:
        """What is no e2m1 code gives NaN."""
        if self.dtype != "uint8":
            return codes
        return np.where((codes >= 0) & (codes < len(E2M1)), E2M1[np.nan_to_num(codes).astype(int) % len(E2M1)], np.nan)


E4M3 = Grid(3, -6, 448.0, "float8_e4m3fn")
_E2M1 = Grid(1, 0, 6.0, "uint8")


@dataclass(frozen=True)
class Quantization:
    grid: Grid
    scale_dtype: str = "float32"
    block: int | None = None  # that the format prescribes
    scale_rounding: str | None = None  # its usual one


QUANTIZATIONS = {
    "fp8_e4m3": Quantization(E4M3),
    "fp8_e5m2": Quantization(Grid(2, -14, 57344.0, "float8_e5m2")),
    "int8": Quantization(Grid(6, 6, 127.0, "int8")),
    "mxfp8": Quantization(E4M3, "float8_e8m0fnu", 32, "floor"),
    "mxfp4": Quantization(_E2M1, "float8_e8m0fnu", 32, "floor"),
    "nvfp4": Quantization(_E2M1, "float8_e4m3fn", 16),
}


def exponent_of(x: Array) -> Array:
    """⌊log₂ |x|⌋, exactly."""
    return np.asarray(np.frexp(x)[1] - 1)


def block_sizes(format: str, block: Block) -> tuple[int, ...] | None:
    """Along the last dimensions. None if the whole tensor has one scale."""
    block = QUANTIZATIONS[format].block if block is None else block
    return (block,) if isinstance(block, int) else block


def scales_shape(shape: Sequence[int], sizes: tuple[int, ...] | None) -> tuple[int, ...]:
    """A last block may be short."""
    if sizes is None:
        return ()
    counts = (1 if size == WHOLE else -(-length // size) for length, size in zip(shape[-len(sizes) :], sizes))
    return *shape[: -len(sizes)], *counts


def largest_in_blocks(x: Array, sizes: tuple[int, ...] | None) -> Array:
    top = np.abs(x)
    if sizes is None or not x.size:
        return np.full(scales_shape(x.shape, sizes), top.max(initial=0.0))
    for axis, size in enumerate(sizes, -len(sizes)):
        top = np.maximum.reduceat(top, [0] if size == WHOLE else np.arange(0, x.shape[axis], size), axis)
    return top


def for_each_element(scales: Any, shape: Sequence[int], sizes: tuple[int, ...] | None) -> Any:
    """The scales, so repeated that they broadcast to this shape."""
    for axis, size in enumerate(sizes or (), -len(sizes or ())):
        scales = scales if size == WHOLE else np.take(scales, np.arange(shape[axis]) // size, axis)
    return scales


def product_block(name: str, scales: tuple[int, ...], matrix: tuple[int, ...]) -> tuple[int, ...]:
    """The block of a factor that shares a scale, as the two shapes tell it."""
    counts = (1, 1) if math.prod(scales) == 1 and len(scales) <= 2 else scales
    sizes = tuple(
        next((size for size in (WHOLE, 1, 128, 32, 16) if scales_shape([length], (size,)) == (count,)), 0)
        for length, count in zip(matrix, counts)
    )
    if len(counts) != 2 or 0 in sizes:
        raise InvalidInput(
            f"{name} has shape {scales}, for a factor of shape {matrix}. It must be one number, or a matrix with "
            "a scale for all, or for each 1, 16, 32 or 128 elements, along each dimension."
        )
    return sizes

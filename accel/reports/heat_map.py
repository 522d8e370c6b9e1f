"""Error ÷ bound as a picture, for an array of any size and rank."""

import base64
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from refimpl.core.dtypes import Array

_MOST_CELLS = 64, 128  # rows and columns
# Each colour's upper end. Whatever passes is pale and cool, so that all that is warm is wrong.
SCALE = (
    (0.1, "#eef3f8", "≤ 0.1"),
    (0.5, "#d9e5f0", "≤ 0.5"),
    (1.0, "#bdd3e6", "≤ 1"),
    (10.0, "#f9a03f", "≤ 10"),
    (1e3, "#e4491f", "≤ 1,000"),
    (float(np.finfo(np.float64).max), "#9c0f1d", "more"),
    (np.inf, "#4b1168", "NaN or ∞"),
)


@dataclass(frozen=True)
class Picture:
    """A cell shows the worst element of its block, so one wrong element is never averaged away."""

    levels: Array  # indices into SCALE
    shape: tuple[int, ...]  # rows and columns of elements
    block: tuple[int, ...]  # and of those in a cell

    @classmethod
    def of(cls, plane: Array) -> "Picture":
        # Powers of two, as tiles are.
        block = tuple(1 << ((size - 1) // most).bit_length() for size, most in zip(plane.shape, _MOST_CELLS))
        cells = plane
        for axis, step in enumerate(block):
            cells = np.maximum.reduceat(cells, np.arange(0, cells.shape[axis], step), axis)
        levels = np.searchsorted([top for top, _, _ in SCALE[:-1]], cells).astype(np.uint8)
        return cls(levels, plane.shape, block)

    @property
    def uri(self) -> str:
        """A PNG with a pixel for each cell."""
        height, width = self.levels.shape
        chunks = (
            b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
            b"PLTE" + bytes.fromhex("".join(colour[1:] for _, colour, _ in SCALE)),
            b"IDAT" + zlib.compress(np.pad(self.levels, ((0, 0), (1, 0))).tobytes()),  # a row begins with its filter
            b"IEND",
        )
        body = b"".join(
            struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
        )
        return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()


@dataclass(frozen=True)
class HeatMap:
    title: str  # the part of the output that `plane` shows
    plane: Picture  # the last two dimensions, through the worst element
    strips: dict[int, Picture]  # by earlier dimension, the worst at each of its indices
    caption: str

    @classmethod
    def of(cls, slot: str, ratio: Array, caption: str) -> "HeatMap":
        """`ratio` has at least one element."""
        long = [axis for axis, size in enumerate(ratio.shape) if size > 1]
        worst = np.unravel_index(ratio.argmax(), ratio.shape)
        index = tuple(slice(None) if axis in long[-2:] else int(at) for axis, at in enumerate(worst))
        place = ", ".join(":" if isinstance(each, slice) else str(each) for each in index)
        strips = {
            axis: Picture.of(ratio.max(tuple(each for each in range(ratio.ndim) if each != axis))[None])
            for axis in long[:-2]
        }
        title = f"{slot}[{place}] of shape {ratio.shape}" if index else slot
        return cls(title, Picture.of(np.atleast_2d(ratio[index])), strips, caption)

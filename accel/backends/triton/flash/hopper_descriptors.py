"""Describing tensors to the TMA.

Triton encodes every descriptor again at each launch, which takes longer than a short attention runs. torch's allocator
hands out the same addresses step after step, so here the encodings are kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from accel.backends.triton import compat
from accel.backends.triton.flash.operands import Formed
from accel.backends.triton.launching import ALIGNED, Launch

_MOST_ADDRESSES = 256  # for each operand: more than a model has layers


class Tiles(NamedTuple):
    """All of a descriptor but the address."""

    shape: list[int]
    strides: list[int]
    block_shape: list[int]
    layout: Any


def tiles_of(x: Formed, positions: int, size: int) -> Tiles:
    """For (B, H, length, E) operands, or (heads, length) numbers."""
    strides = [step if length > 1 else ALIGNED for length, step in zip(x.shape[:-1], x.stride())]
    block, swizzle = ([1, 1, positions, size], min(2 * size, 128)) if len(x.shape) == 4 else ([1, positions], 0)
    return Tiles(list(x.shape), [*strides, 1], block, gl.NVMMASharedLayout(swizzle, 8 * x.dtype.itemsize, len(block)))


def tiles_of_pieces(numbers: int) -> Tiles:
    """For the sums of dQ. A tile is one piece, in lines of the greatest length that the TMA takes."""
    return Tiles([numbers // 256, 256], [256, 1], [16, 256], gl.NVMMASharedLayout(0, 32, 2))


class TiledLaunch(Launch):
    """The leading arguments are tensors or None. The kernel takes the last as descriptors, one for each of `tiles`."""

    def __init__(self, tiles: Sequence[Tiles | None], *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._tiles = tiles
        self._encodings: list[dict[int, list[Any]]] = [{} for _ in tiles]

    def _for_triton(self, arguments: Sequence[Any]) -> Sequence[Any]:
        plain = len(arguments) - len(self._tiles)
        described = (each and TensorDescriptor(x, *each) for x, each in zip(arguments[plain:], self._tiles))
        return *arguments[:plain], *described

    def _for_launcher(self, arguments: Sequence[Any]) -> Sequence[Any]:
        plain = len(arguments) - len(self._tiles)
        given = [None if x is None else x.data_ptr() for x in arguments[:plain]]
        for index, known in enumerate(self._encodings):
            x = arguments[plain + index]
            given += [None] if x is None else known.get(x.data_ptr()) or self._encode(index, x)
        return given

    def _encode(self, index: int, x: Tensor) -> list[Any]:
        known = self._encodings[index]
        if len(known) >= _MOST_ADDRESSES:
            known.clear()
        *earlier, own = filter(None, self._tiles[: index + 1])
        encoding = compat.encode_descriptor(self._compiled, len(earlier), TensorDescriptor(x, *own))
        return known.setdefault(x.data_ptr(), encoding)

    def _launcher(self, compiled: Any) -> compat.Launcher | None:
        """Only the bare launcher takes descriptors that are already encoded."""
        self._compiled = compiled
        return super()._launcher(compiled) if compat.has_bare_launcher(compiled) else None

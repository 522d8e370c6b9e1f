"""The int4 product, a band of W at a time, so that W is never written out whole."""

import numpy as np

from refimpl._numba.loops import compiled, frozen
from refimpl._numba.threads import with_products
from refimpl.core.dtypes import Array
from refimpl.ops.quantized import MIDDLE_CODE

_BAND = 1 << 16  # weights in a task
_MOST_ROWS = 256  # a band has as many rows as x, up to this, so that reading x again costs no more than making the band


def int4_matmul(x: Array, codes: Array, group_size: int, scales_and_zeros: Array) -> Array:
    out, pairs = np.empty((len(x), len(codes))), frozen(scales_and_zeros)
    height = max(_BAND // max(x.shape[1], 1), min(len(x), _MOST_ROWS), 1)

    def band(top: int) -> None:
        some = np.require(codes[top : top + height], np.int64, ["C", "A", "W"])
        weights = np.empty(some.shape)
        _dequantize(some, group_size, pairs, top, weights)
        out[:, top : top + height] = x @ weights.T

    with_products(band, range(0, len(codes), height))
    return out


@compiled
def _dequantize(codes: Array, group_size: int, pairs: Array, top: int, weights: Array) -> None:
    for n in range(codes.shape[0]):
        for group in range(pairs.shape[0]):
            scale, zero, start = pairs[group, top + n, 0], pairs[group, top + n, 1], group * group_size
            source, target = codes[n, start : start + group_size], weights[n, start : start + group_size]
            for k in range(group_size):
                target[k] = (source[k] - MIDDLE_CODE) * scale + zero

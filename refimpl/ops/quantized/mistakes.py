"""Wrong readings of the codes, the scales and the zeros."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.ops.mistakes import Compute, Variants
from refimpl.ops.quantized.reference import MIDDLE_CODE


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

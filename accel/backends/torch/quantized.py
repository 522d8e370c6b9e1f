"""int4_matmul. torch's own kernels take few shapes, and codes that were packed beforehand, so this writes W out."""

import torch
from torch import Tensor

from accel.backends.precision import wide
from accel.backends.torch.products import has_wide_results, rounded_once
from accel.dispatch.registry import register
from refimpl.ops.quantized import dequantized


@register("int4_matmul", backend="torch", priority=0, dtypes={"codes": ["uint8", "int32", "int64"]})
def int4_matmul(x: Tensor, codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    weights: Tensor = dequantized(codes.to(torch.int8), group_size, wide(scales_and_zeros))
    if has_wide_results(x):
        return rounded_once(None, x, weights.to(x.dtype).mT)
    return (wide(x) @ weights.mT).to(x.dtype)

"""torch's own int4 kernels, which take codes in a packing that depends on the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from refimpl.core.layouts import ALIGNMENT

_ROWS = {"cpu": 16, "cuda": 16 if torch.version.hip else 8}  # what N must be a multiple of
_TILE = 16  # codes along K in a tile of the CUDA kernel
_INNER_TILES = (8, 4, 2)  # how many of those it can load at once
_DTYPES = {"cpu": (torch.float32, torch.float16, torch.bfloat16), "cuda": (torch.bfloat16,)}


def refusal(codes: Tensor, dtype: torch.dtype) -> str | None:
    """Why the kernel for the codes' device cannot take them."""
    device = codes.device.type
    if device not in _ROWS:
        return f"only torch's CPU and CUDA packings are known, not that for {device}"
    if not (private_torch.int4_packers[device] and private_torch.int4_products[device]):
        return f"this release of torch has no int4 kernel for {device}"
    if dtype not in _DTYPES[device]:
        return f"torch's int4 kernel does not take {dtype} on {device}"
    if not codes.numel() or len(codes) % _ROWS[device]:
        return f"torch's int4 kernel needs K > 0, and N a positive multiple of {_ROWS[device]}, on {device}"
    return None


def packed_layer(codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Callable[[Tensor], Tensor]:
    """A function of x. Raises NotImplementedError for weights that the kernel cannot take."""
    if reason := refusal(codes, scales_and_zeros.dtype):
        raise NotImplementedError(reason)
    kernel = private_torch.int4_products[codes.device.type]
    packed, pairs, N = _packed(codes), _copy(scales_and_zeros), len(codes)
    return lambda x: kernel(_dense(x), packed, group_size, pairs) if len(x) else x.new_empty((0, N))


def _packed(codes: Tensor) -> Any:
    if codes.is_cpu:
        return private_torch.int4_packers["cpu"](codes.to(torch.int32).contiguous(), 1)
    inner = next(tiles for tiles in _INNER_TILES if codes.shape[1] % (tiles * _TILE) == 0)
    return private_torch.int4_packers["cuda"](paired(codes), inner)


def paired(codes: Tensor) -> Tensor:
    """Two codes to a byte, with the one at even k in the high half."""
    return (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8).contiguous()


def _dense(x: Tensor) -> Tensor:
    is_ready = x.is_contiguous() and x.storage_offset() * x.element_size() % ALIGNMENT == 0
    return x if is_ready else _copy(x)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)

"""torch's specialised kernels, which no spec names because they cannot stand in for the whole operator.

An adapter converts arguments and results, and corrects nothing. Its source is copied into standalone scripts, so it may
use no name but `torch`.
"""

from typing import NamedTuple

import torch

from refimpl.core.operators import Function


def int4_matmul(x: torch.Tensor, codes: torch.Tensor, group_size: int, scales_and_zeros: torch.Tensor) -> torch.Tensor:
    """torch's kernels take codes in a packing of their own."""
    if x.is_cpu:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.to(torch.int32).contiguous(), 1)
        return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, scales_and_zeros)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8).contiguous()
    inner_tiles = next((tiles for tiles in (8, 4) if codes.shape[1] % (16 * tiles) == 0), 2)
    packed = torch._convert_weight_to_int4pack(pairs, inner_tiles)
    return torch._weight_int4pack_mm(x, packed, group_size, scales_and_zeros)


def sparsify_2_4(x: torch.Tensor, algorithm: str = "") -> tuple[torch.Tensor, torch.Tensor]:
    """torch's kernels give a packed mask, and leave the check of the shape to their caller."""
    if x.ndim != 2 or x.shape[0] % 32 or x.shape[1] % 64 or not x.numel():
        raise NotImplementedError("torch's 2:4 kernels take whole blocks of 32 x 64")
    packed = torch._sparse_semi_structured_tile(x, algorithm)[4]
    mask = torch._sparse_semi_structured_apply_dense(x.new_ones(x.shape), packed).bool()
    return torch._sparse_semi_structured_apply_dense(x, packed), mask


class Specialised(NamedTuple):
    name: str  # of torch's function, as `module:name`
    adapter: Function | None = None


SPECIALISED = {
    "int4_matmul": Specialised("torch:_weight_int4pack_mm", int4_matmul),
    "sparsify_2_4": Specialised("torch:_sparse_semi_structured_tile", sparsify_2_4),
    "varlen_attention": Specialised("torch.nn.attention.varlen:varlen_attn"),
}

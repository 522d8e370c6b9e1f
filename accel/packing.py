"""Nested tensors as their sequences end to end, and back, without waiting for the device."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Packed(NamedTuple):
    """A nested tensor that is ragged along its second axis."""

    values: Tensor  # (all tokens, …)
    starts: Tensor  # B + 1 boundaries, on the values' device
    longest: int
    sizes: Tensor | None  # in the strided layout, each sequence's shape, on the CPU

    def has_lengths_of(self, other: "Packed") -> bool:
        if self.sizes is not None and other.sizes is not None:
            return torch.equal(self.sizes[:, 0], other.sizes[:, 0])
        return self.starts is other.starts or torch.equal(self.starts, other.starts)

    def nested(self, values: Tensor) -> Tensor:
        """Other values, in the same sequences. Sharing the boundaries lets the two be added."""
        if self.sizes is None:
            return torch.nested.nested_tensor_from_jagged(values, self.starts, max_seqlen=self.longest)
        sizes = self.sizes
        if values.shape[1:] != self.values.shape[1:]:
            sizes = torch.cat([sizes[:, :1], torch.tensor(values.shape[1:]).expand(len(sizes), -1)], 1)
        strides, offsets = torch._nested_compute_contiguous_strides_offsets(sizes)
        return torch._nested_view_from_buffer(values.reshape(-1), sizes, strides, offsets)

    def places(self) -> Tensor:
        """Each token's row among the B · longest of a padded batch."""
        tokens = torch.arange(len(self.values), device=self.values.device)
        sequence = torch.searchsorted(self.starts[1:], tokens, right=True)
        return tokens - self.starts[sequence] + sequence * self.longest

    def padded(self, places: Tensor) -> Tensor:
        batch = len(self.starts) - 1
        zeros = self.values.new_zeros(batch * self.longest, *self.values.shape[1:])
        return zeros.index_copy_(0, places, self.values).unflatten(0, (batch, self.longest))


def packed(nested: Any) -> Packed | None:
    """None if it is ragged along some other axis, or holds no sequence."""
    if nested.layout == torch.jagged:
        if nested._ragged_idx != 1:
            return None
        if nested.lengths() is not None:  # a view with holes
            nested = torch.nested.as_nested_tensor(list(nested.unbind()), layout=torch.jagged)
        return Packed(nested.values(), nested.offsets(), nested._get_max_seqlen(), None) if nested.size(0) else None
    sizes = nested._nested_tensor_size()
    shapes = sizes.tolist() if nested.size(0) else []
    if not shapes or any(shape[1:] != shapes[0][1:] for shape in shapes):
        return None
    lengths, flat = [shape[0] for shape in shapes], nested.contiguous().values()
    starts = F.pad(sizes[:, 0].cumsum(0, dtype=torch.int32), (1, 0)).to(flat.device, non_blocking=True)
    shape = torch.Size([sum(lengths), *shapes[0][1:]])
    return Packed(
        (flat if len(flat) == shape.numel() else flat[: shape.numel()]).view(shape), starts, max(lengths), sizes
    )

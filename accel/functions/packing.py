"""Nested tensors as their sequences end to end, and back, without waiting for the device."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.devices import kept_on_device


class Packed(NamedTuple):
    """A nested tensor that is ragged along its second axis."""

    values: Tensor  # (all tokens, …)
    starts: Tensor  # B + 1 boundaries, on the values' device
    longest: int
    sizes: Tensor | None  # in the strided layout, each sequence's shape, on the CPU
    whole: Any = None  # and the contiguous nested tensor

    def has_lengths_of(self, other: "Packed") -> bool:
        if self.sizes is not None and other.sizes is not None:
            return torch.equal(self.sizes[:, 0], other.sizes[:, 0])
        return self.starts is other.starts or torch.equal(self.starts, other.starts)

    def nested(self, values: Tensor) -> Tensor:
        """Other values, in the same sequences. Sharing the boundaries lets the two be added."""
        if self.sizes is None:
            return torch.nested.nested_tensor_from_jagged(values, self.starts, max_seqlen=self.longest)
        if values.shape == self.values.shape:
            return private_torch.strided_nested(values, self.sizes, self.whole)
        sizes = torch.cat([self.sizes[:, :1], torch.tensor(values.shape[1:]).expand(len(self.sizes), -1)], 1)
        return private_torch.strided_nested(values, sizes, None)

    def places(self) -> Tensor:
        """Each token's row among the B · longest of a padded batch."""
        tokens = torch.arange(len(self.values), device=self.values.device)
        sequence = torch.searchsorted(self.starts[1:], tokens, right=True)
        return tokens - self.starts[sequence] + sequence * self.longest

    def padded(self, places: Tensor) -> Tensor:
        batch = len(self.starts) - 1
        zeros = self.values.new_zeros(batch * self.longest, *self.values.shape[1:])
        return zeros.index_copy_(0, places, self.values).view(batch, self.longest, *zeros.shape[1:])


def ragged_axis(jagged: Tensor) -> int:
    return next(
        axis for axis, size in enumerate(jagged.shape) if isinstance(size, torch.SymInt) and size.node.is_nested_int()
    )


def packed(nested: Any) -> Packed | None:
    """None if it is ragged along some other axis, or holds no sequence."""
    if nested.layout == torch.jagged:
        if ragged_axis(nested) != 1:
            return None
        if nested.lengths() is not None:  # a view with holes
            nested = torch.nested.as_nested_tensor(list(nested.unbind()), layout=torch.jagged)
        return (
            Packed(nested.values(), nested.offsets(), private_torch.longest_sequence(nested), None)
            if nested.size(0)
            else None
        )
    sizes = private_torch.nested_sizes(nested)
    lengths, *others = sizes.T.tolist() if nested.size(0) else [[]]
    if not lengths or any(min(axis) != max(axis) for axis in others):
        return None
    dense, starts = nested.contiguous(), (0, *itertools.accumulate(lengths))
    flat, shape = dense.values(), torch.Size([starts[-1], *(axis[0] for axis in others)])
    values = (flat if flat.numel() == shape.numel() else flat[: shape.numel()]).view(shape)
    return Packed(values, _boundaries(starts, flat.device), max(lengths), sizes, dense)


@kept_on_device
def _boundaries(starts: tuple[int, ...], device: torch.device) -> Tensor:
    """Every layer of a model meets the same ones."""
    return torch.from_numpy(np.array(starts, np.int32)).to(device, non_blocking=True)

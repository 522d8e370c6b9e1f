"""Putting a list of integers on the device, for kernels that take more than fits in their arguments.

A table is written by a kernel whose arguments are its contents. That waits for nothing and needs no pinned memory, and
a captured graph holds the contents itself. Tables are remembered by their contents, so none can be out of date.
"""

# mypy: disable-error-code="untyped-decorator"
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.triton.addressing import hidden, revealed
from accel.backends.triton.launching import Launch
from accel.core.devices import kept_on_device

_PIECE = 256  # numbers in one launch, whose arguments may take 4 KB in all


@triton.jit(do_not_specialize=["start"])
def _write(TABLE: tl.tensor, start: tl.int64, numbers: tl.tuple) -> None:
    TABLE += start
    for i in tl.static_range(len(numbers)):
        tl.store(TABLE + i, numbers[i])


@triton.jit
def entry(PLACE: tl.tensor) -> tl.tensor:
    """The number at this place in a table. It is stored `hidden`, since the one thread that writes has no time."""
    return revealed(tl.load(PLACE))


@kept_on_device
def device_table(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """A table that starts with these numbers, for reading by `entry` on the current stream."""
    is_interpreted = device.type == "cpu"
    return torch.tensor(hidden(numbers)) if is_interpreted else written_table(numbers, device)


def written_table(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    contents, write = hidden(numbers + (0,) * (-len(numbers) % _PIECE)), _writer(device)
    table = torch.empty(len(contents), dtype=torch.int64, device=device)
    for start in range(0, len(contents), _PIECE):
        write(table, start, contents[start : start + _PIECE])
    return table


@functools.cache
def _writer(device: torch.device) -> Launch:
    return Launch(_write, 1, num_warps=1)

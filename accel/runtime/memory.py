"""Memory checks: guard zones around operands, and poison in freshly allocated tensors."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from accel.core.placement import fill, from_numpy, made_lazy, torch_dtype, view_of, write
from accel.runtime.messages import Problem
from refimpl.core.arrays import owner
from refimpl.core.dtypes import Array
from refimpl.core.layouts import View

_FRONT = 256  # elements; a multiple of every alignment that an allocator gives
_TILE = 128  # rows that an unmasked tile may run past the end
_LEAST_BACK, _MOST_BACK = 1100, 1 << 16
_LARGEST_WATCHED = 1 << 27  # elements; a larger buffer is neither poisoned nor compared
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _back_guard(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    row = max(strides[-2:], default=1) if math.prod(shape) else 0
    return min(max(_TILE * row, _LEAST_BACK), _MOST_BACK)


def _bits(tensor: Tensor) -> Tensor:
    """A flat buffer as whole numbers, in a row for each element. One of complex128 takes two."""
    return tensor.unsqueeze(1).view(_BITS[min(tensor.element_size(), 8)])


def _is_same(first: Tensor, second: Tensor) -> bool:
    """To the bit. Eight bytes at a time is several times faster."""
    return torch.equal(first.view(torch.int64), second.view(torch.int64))


def _whole_words(size: int) -> int:
    return -(-size // 8) * 8


class Guarded:
    """An operand in a buffer of its own, with a guard zone after it and, if it is to have an offset, before it."""

    def __init__(self, array: Array, view: View, device: torch.device, *, offset: bool, times: int = 1) -> None:
        self.shape = (array.shape[0] * times, *array.shape[1:]) if times > 1 else array.shape
        self.view, self.times, self.start = view, times, _FRONT * offset
        size = self.start + view.span(self.shape) + _back_guard(self.shape, view.strides)
        self.buffer = torch.empty(_whole_words(size), dtype=torch_dtype(array), device=device)
        self.tensor = self.given = view_of(self.buffer, self.shape, view, self.start)
        self.before: Tensor | None = None

    def load(self, array: Array, poison: float, *, is_lazy: bool) -> None:
        """Put new values at the same address."""
        self.tensor.requires_grad_(False).grad = None
        is_watched = self.buffer.numel() <= _LARGEST_WATCHED
        if is_watched:
            fill(self.buffer, poison)
        values = from_numpy(array)
        if self.times > 1:
            self.tensor.view(self.times, *array.shape).copy_(values.to(self.buffer.device))
        else:
            write(self.tensor, values)
        self.given = made_lazy(self.tensor) if is_lazy else self.tensor
        self.before = self.buffer.clone() if is_watched else None

    @property
    def is_changed(self) -> bool:
        return self.before is not None and not _is_same(self.before, self.buffer)

    def damage(self, slot: str, *, may_change: bool) -> Problem | None:
        """What the kernel did to this operand that it should not have."""
        if not may_change and (self.tensor.shape, self.tensor.stride()) != (self.shape, self.view.strides):
            text = f"the kernel changed the shape or strides of its input `{slot}`"
            return Problem("memory", text, "clobber", owner(slot))
        if self.before is None or (not may_change and _is_same(self.before, self.buffer)):
            return None
        write(self._inside(self.before), self._inside(self.buffer))  # what still differs is outside the operand
        if _is_same(self.before, self.buffer):
            text = f"the kernel changed its input `{slot}`"
            return None if may_change else Problem("memory", text, "clobber", owner(slot))
        changed = (_bits(self.before) != _bits(self.buffer)).any(1).nonzero()
        first, end = int(changed[0]) - self.start, self.view.span(self.shape)
        place = "before its start" if first < self.view.offset else "past its end" if first >= end else "in its gaps"
        return Problem(
            "memory", f"the kernel wrote outside `{slot}`: {len(changed):,} elements, the first {place}", "overrun"
        )

    def _inside(self, buffer: Tensor) -> Tensor:
        """The bits of the operand's own elements."""
        bits = _bits(buffer)
        words = bits.shape[1]
        view = View((*(stride * words for stride in self.view.strides), 1), self.view.offset * words)
        return view_of(bits, (*self.shape, words), view, self.start * words)


class FreshMemory:
    """While active, `torch.empty` and its kin hand out poison, with a guard zone after it."""

    _NAMES = (
        (torch, "empty"),
        (torch, "empty_like"),
        (torch, "empty_strided"),
        (Tensor, "new_empty"),
        (Tensor, "new_empty_strided"),
    )

    def __init__(self) -> None:
        self.poison = math.nan
        self.guards: list[tuple[Tensor, Tensor, torch.Size]] = []
        self._poisoning = functools.cache(self._wrapped)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Python's names are replaced, since a dispatch mode would make `torch.compile` fall back to eager code."""
        own = [(holder, name, vars(holder).get(name)) for holder, name in self._NAMES]
        for holder, name in self._NAMES:
            setattr(holder, name, self._poisoning(getattr(holder, name)))
        try:
            with _malloc_poisoned(math.isnan(self.poison)):
                yield
        finally:
            for holder, name, original in own:
                setattr(holder, name, original) if original else delattr(holder, name)

    def _wrapped(self, allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(allocate)
        def poisoned(*args: Any, **kwargs: Any) -> Tensor:
            tensor = allocate(*args, **kwargs)
            if torch.compiler.is_compiling() or type(tensor) is not Tensor or "out" in kwargs or "pin_memory" in kwargs:
                return tensor
            if (
                (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
                and tensor.layout == torch.strided
                and not (tensor.is_meta or tensor.is_nested)
            ):
                self._poison(tensor)
            return tensor

        return poisoned

    def _poison(self, tensor: Tensor) -> None:
        shape, strides = tensor.shape, tensor.stride()
        span = View(strides).span(shape)
        if 0 < span <= _LARGEST_WATCHED and (tensor.element_size() > 1 or tensor.dtype == torch.bool):
            buffer = self._full(span + _back_guard(shape, strides), tensor)
            tensor.data = buffer.as_strided(shape, strides)
            self.guards.append((tensor, buffer[span:], shape))

    def _full(self, size: int, like: Tensor) -> Tensor:
        """Booleans are True under one poison and False under the other."""
        value = math.isnan(self.poison) if like.dtype == torch.bool else self.poison
        both = complex(value, value) if like.is_complex() else value
        return torch.full((size,), both, dtype=like.dtype, device=like.device)

    def damage(self) -> Problem | None:
        for tensor, guard, shape in self.guards:
            # A tensor that was resized has grown into its guard zone by right.
            if tensor.numel() <= math.prod(shape) and not torch.equal(
                _bits(guard), _bits(self._full(len(guard), guard))
            ):
                text = f"the kernel wrote past the end of a tensor of shape {tuple(shape)} that it had allocated"
                return Problem("memory", text, "overrun")
        return None


@functools.cache
def _mallopt() -> Callable[[int, int], int] | None:
    try:
        return ctypes.CDLL(None).mallopt
    except (AttributeError, OSError, TypeError):
        return None


@contextlib.contextmanager
def _malloc_poisoned(enabled: bool) -> Iterator[None]:
    """With glibc, also poison what C++ and numpy allocate: bytes of 0xFF are NaN in every float type."""
    mallopt, perturb = _mallopt() if enabled else None, -6  # M_PERTURB fills with the low byte's complement
    if mallopt:
        mallopt(perturb, 0x100)
    try:
        yield
    finally:
        if mallopt:
            mallopt(perturb, 0)

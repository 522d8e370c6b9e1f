"""A large call as a small one. The kernel runs at full size, while cases and results stay small enough to pass around.

- The batch is a few rows, repeated in an order that differs from case to case. A result's repeats are merged.
- A large operand is a pool of values, repeated to fill it. The pool's length is prime, so no two rows are alike.
- A large result is folded: element i is added, with a sign, to element i modulo that length. Every float counts.
"""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from accel.core.placement import is_inexact
from accel.reference.structures import STRUCTURES
from accel.reference.tape import as_numbers

Dims = tuple[int, ...]

WHOLE = 1 << 22  # a call with no more numbers than this is not folded
POOLS = (16_381, 65_521, 262_139, 1_048_573)  # primes


class _Crossing(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        result = there(x)
        return result.clone() if result is x else result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


_crossing: Callable[..., Tensor] = _Crossing.apply


@dataclass(frozen=True)
class Folding:
    pool: int = 0
    rows: int = 0  # of the batch that is repeated
    repeats: int = 1
    shapes: dict[str, Dims] = field(default_factory=dict)  # the full ones, of whatever is folded or has the batch
    batched: tuple[str, ...] = ()
    summed: tuple[str, ...] = ()  # results that add up over the batch
    structures: dict[str, str] = field(default_factory=dict)
    seed: str = ""  # of the batch's order

    def shuffled_for(self, operands: Mapping[str, Tensor]) -> "Folding":
        """In one fixed order, a row that is read from the wrong place could be its own repeat in every case."""
        if not self.batched:
            return self
        return replace(self, seed=str(as_numbers(operands[self.batched[0]].detach().flatten()[:8]).tolist()))

    def short_shape(self, name: str) -> Dims:
        """With the batch cut to its distinct rows."""
        return (self.rows, *self.shapes[name][1:]) if name in self.batched else self.shapes[name]

    def is_pooled(self, name: str) -> bool:
        return name in self.shapes and math.prod(self.short_shape(name)) > self.pool

    def shape(self, name: str) -> Dims:
        """As a case has it."""
        return (self.pool,) if self.is_pooled(name) else self.short_shape(name)

    def operand(self, name: str, x: Tensor, *, is_short: bool) -> Tensor:
        """At its full size or, for the truth, with the short batch."""
        if name not in self.shapes:
            return x
        scale = 1 / self.repeats if is_short and name in self.batched else 1

        def back(gradient: Tensor) -> Tensor:
            return self._small(name, gradient if scale == 1 else gradient * scale, is_short)

        return _crossing(x, lambda x: self._large(name, x, is_short, is_operand=True), back)

    def result(self, name: str, y: Tensor, *, is_short: bool) -> Tensor:
        """As a case has it. From the short batch, it is weighted so that gradients come out as the full one's."""
        y = y * self.repeats if is_short and name in self.summed else y
        if name not in self.shapes:
            return y
        if not is_short and y.shape != self.shapes[name]:
            raise ValueError(f"{name} has shape {tuple(y.shape)}; the reference's has shape {self.shapes[name]}")
        scale = self.repeats if is_short and name in self.batched else 1

        def back(gradient: Tensor) -> Tensor:
            return self._large(name, gradient if scale == 1 else gradient * scale, is_short, is_operand=False)

        return _crossing(y, lambda y: self._small(name, y, is_short), back)

    def _large(self, name: str, x: Tensor, is_short: bool, *, is_operand: bool) -> Tensor:
        if self.is_pooled(name):
            size = math.prod(shape := self.short_shape(name))
            x = x.repeat(-(-size // self.pool))[:size].view(shape).detach()
            x = STRUCTURES[self.structures[name]](x) if is_operand and name in self.structures else x
        return x if is_short or name not in self.batched else x.index_select(0, self._order(x) % self.rows)

    def _small(self, name: str, y: Tensor, is_short: bool) -> Tensor:
        if name in self.batched and not is_short:
            y = _merged(y.index_select(0, self._order(y).argsort()).unflatten(0, (self.repeats, self.rows)))
        return _folded(y, self.pool) if self.is_pooled(name) else y

    def _order(self, like: Tensor) -> Tensor:
        count = self.rows * self.repeats
        return torch.tensor(random.Random(self.seed).sample(range(count), count), device=like.device)


def _merged(repeats: Tensor) -> Tensor:
    """One value for each element's repeats. It is right if they all are, and wrong if its least or its greatest is.

    The one of those two that is further from the mean is the likelier to be wrong. But it is the right one if most
    repeats are wrong, so the other counts too: for a quarter or, among whole numbers, wherever they differ in turn.
    """
    if repeats.is_complex():
        return torch.complex(_merged(repeats.real), _merged(repeats.imag))
    repeats = as_numbers(repeats)
    low, high = repeats.amin(0), repeats.amax(0)
    mean = repeats.sum(0, dtype=torch.promote_types(repeats.dtype, torch.float32)) / len(repeats)
    is_high = low.to(mean.dtype) + high > 2 * mean
    rare, usual = torch.where(is_high, high, low), torch.where(is_high, low, high)
    if not is_inexact(repeats):
        return torch.where((low != high).flatten().cumsum(0).view(low.shape) % 2 == 1, rare, usual)
    between = (0.75 * rare.to(mean.dtype) + 0.25 * usual.to(mean.dtype)).to(repeats.dtype)
    return between.clamp(low, high)


def _folded(y: Tensor, length: int) -> Tensor:
    """Alternating signs keep a sum from growing and hiding one wrong term. A power of two scales it back."""
    y = as_numbers(y)
    flat, is_whole = y.reshape(-1), not is_inexact(y)
    count, rest = divmod(len(flat), length)
    if is_whole:
        return flat[torch.arange(length, device=y.device) * (len(flat) - 1) // (length - 1)]
    rows, wide = flat[: count * length].view(count, length), torch.promote_types(y.dtype, torch.float32)
    total = rows[::2].sum(0, dtype=wide) - rows[1::2].sum(0, dtype=wide)
    total[:rest] += flat[count * length :]
    return (total * 0.5 ** (count.bit_length() // 2)).to(y.dtype)

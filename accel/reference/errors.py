"""From noisy runs of one result to each element's bound and variance."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from accel.core.placement import is_inexact, to_numpy
from accel.reference.roundings import unit_of
from accel.reference.tape import as_numbers, is_fp8
from refimpl.core.dtypes import Array
from refimpl.verdict.expected import Truth

# An element's bound, in standard deviations. With 32 runs, a normal error passes it once in 10¹² elements.
_DEVIATIONS = 12.0
_JUMPS = 2.0  # several branches may flip at once in the kernel, with signs that cancelled in every loud pair
_UNSEEN = 8.0  # a jump of more deviations than this is one that the noisy runs did not make
_ROOM = 1.25  # on the spread, beyond the widest that any noisy run had
_CHAOS = 0.25  # of an element's size. With such a deviation a pass would be no evidence, whatever the bound
# Such errors can have long tails. In MobileNetV2's bfloat16 gradients, one right run in 30 failed a bound built on the
# worst of 32 others. With this factor on that worst, one in 2,000 did.
_TAIL = 6.0
_FLOAT64_SHARE = 1e-6  # of a bound in float32, of which the truth's own error is about 2⁻²⁹


class Errors:
    def __init__(self, truth: Tensor) -> None:
        self.truth, self.is_real = truth, is_inexact(truth)
        self._runs: list[Tensor] = []
        self._has_wild_run = False
        self._jump = torch.zeros(truth.shape, dtype=torch.float64, device=truth.device)

    def add_run(self, result: Tensor, *, is_wild: bool = False) -> None:
        """In a run that `is_wild`, some step has turned rounding errors into whole ones, which are far from normal."""
        self._has_wild_run |= is_wild
        self._runs.append(result)

    def add_pair(self, up: Tensor, down: Tensor) -> None:
        """Of loud runs with opposite errors. Those cancel where the result is smooth, and leave its jumps."""
        jump = 2 * self._distance((up + down) / 2) if self.is_real else self._distance(up) + self._distance(down)
        self._jump = torch.maximum(self._jump, jump)

    @property
    def jumped(self) -> int:
        """How many elements have jumped by a good part of their size."""
        return int((self._jump > _CHAOS * self.truth.abs() if self.is_real else self._jump > 0).sum())

    def _distance(self, x: Tensor) -> Tensor:
        """From the truth. It is infinite where only one of them is NaN."""
        if not self.is_real:
            return (x != self.truth).double()
        agree = (x == self.truth) | (x.isnan() & self.truth.isnan())
        return (x - self.truth).abs().nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0.0)

    def as_truth(self, value: Array, owns: Sequence[Tensor], dtype: torch.dtype, *, flushes: bool) -> Truth:
        """`owns` are results of the reference's own runs in `dtype`, which must pass."""
        truth, jump = self.truth, self._jump
        squares = self._distance(torch.stack(self._runs)).square_()
        if not self.is_real:  # a whole number that rounding can change has no agreed answer
            doubt = squares.sum(0) + jump + sum(map(self._distance, owns)) > 0
            return Truth(value, 0.0, undefined=to_numpy(doubt), is_exact=True, is_sampled=True)
        size, smallest = truth.abs().nan_to_num(0.0, 0.0), torch.finfo(dtype).smallest_normal
        keeps_subnormals = dtype == torch.float16 or is_fp8(dtype)
        last = (size * unit_of(dtype)).clamp(min=smallest * (unit_of(dtype) if keeps_subnormals else 1))
        flushed = (size < smallest) * size * flushes
        sampled = squares.mean(0)
        unseen = torch.where(jump.square() > _UNSEEN**2 * sampled, jump.square() / 4, 0.0)
        variance = sampled + unseen + flushed.square() + last.square() / 3
        # Errors that many elements share make the spread vary from run to run.
        usual = self._spreads(squares, variance).amax().clamp(min=1.0)
        # Some of torch's kernels round more than the model knows, as by adding up in 16 bits.
        sloppiness, own_errors = torch.ones_like(usual), torch.zeros_like(jump)
        for own in owns:
            distance = self._distance(own)
            sloppiness = torch.maximum(sloppiness, self._spreads(distance.square()[None], variance)[0] / usual)
            own_errors = torch.maximum(own_errors, distance.masked_fill(own == as_numbers(truth.to(dtype)), 0.0))
        bound = torch.maximum(_DEVIATIONS * sloppiness * sampled.sqrt() + _JUMPS * jump + flushed, 2 * own_errors)
        variance = torch.where(own_errors.square() > _DEVIATIONS**2 * variance, own_errors.square(), variance)
        if (is_chaotic := self._is_chaotic(sampled)) or self._has_wild_run:
            largest = torch.maximum(squares.amax(0).sqrt(), own_errors).nan_to_num(0.0, 0.0)
            largest *= _TAIL if is_chaotic else 1.0
            bound, variance = bound.clamp(min=_JUMPS * largest.max()), variance.clamp(min=largest.square().mean())
        variance = variance * (_ROOM * usual * sloppiness) ** 2 - last.square() / 3  # the verdict adds that back
        error = to_numpy(bound.nan_to_num(math.inf, math.inf))
        undefined = np.isinf(error)
        # What is zero in mathematics, as is the gradient of a bias before a norm, leaves only float64's own rounding.
        if dtype != torch.float64 and (np.abs(value) <= _FLOAT64_SHARE * error).all():
            value = np.where(undefined, value, 0.0)
        return Truth(value, error, to_numpy(variance), undefined, is_sampled=True)

    def _is_chaotic(self, variance: Tensor) -> bool:
        """Whether rounding leaves most elements no right digit. Any one may then be as far off as the worst was."""
        has_size = (self.truth != 0) & self.truth.isfinite()
        return bool(2 * (has_size & (variance > (_CHAOS * self.truth.abs()).square())).sum() > has_size.sum())

    def _spreads(self, squares: Tensor, variance: Tensor) -> Tensor:
        """Of each run, the root mean square of error ÷ deviation. No element counts for more than its bound."""
        ratios = (squares / variance).reshape(len(squares), variance.numel())
        usable = ratios.isfinite() & (variance.isfinite() & (self.truth != 0)).reshape(-1)
        total = ratios.clamp_(max=_DEVIATIONS**2).masked_fill_(~usable, 0.0).sum(1)
        return (total / usable.sum(1).clamp(min=1)).sqrt()

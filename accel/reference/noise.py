"""Random errors of rounding's size, for the numbers of a float64 run."""

import functools
import math
import random

import torch
from torch import Tensor

from accel.reference.roundings import Model, Rounding
from accel.reference.tape import Place, is_fp8

_TABLE = 1_048_573  # normal numbers, which repeat after that. It is prime, so no tensor's rows repeat
_PIECE = 1 << 24  # a larger tensor gets its errors in pieces, so that they take little memory
# The part of a rounding error that a whole tensor shares. Adding a small constant to stored numbers errs the same way
# everywhere, so an average of such errors does not vanish.
_SHARED = 0.3
_NUDGE, _TINY = 1e-14, 1e-200  # of a number, and the least that it is taken to be, to break a tie and no more
_HALF = torch.finfo(torch.float16)


class Noise:
    """With a gain of 1, errors of rounding's size. Two runs with one seed and opposite gains get opposite errors."""

    def __init__(self, model: Model, seed: int, gain: float = 1.0) -> None:
        self.model, self.rng, self.gain = model, random.Random(seed), gain
        self.has_scrambled = False  # whether it has moved a norm's few numbers further than they were apart

    def moved(self, x: Tensor, place: Place, rounding: Rounding) -> Tensor:
        """A copy of an operand with errors. They are factors, which leave zero and infinity as they are."""
        moved, multiplier = x.clone(), self._multiplier()
        size, shared = rounding.operands[place], self.rng.gauss(0, 1) * (place == rounding.shifted)
        for piece in _pieces(moved):
            if rounding.breaks_ties:
                piece.addcmul_(piece.abs().nan_to_num_(0.0, 0.0) + _TINY, self._normal(piece), value=self.gain * _NUDGE)
                continue
            errors = self._errors(piece, multiplier) if rounding.is_pointwise else self._normal(piece)
            errors = errors + shared * piece.real.sign() if shared else errors  # a shift, and no factor
            piece.mul_(self._factors(errors, size, piece))
            if self.model.flushes and not x.is_complex():
                self._underflow(piece, _HALF.smallest_normal)
            elif place in rounding.in_half and not x.is_complex():
                self._underflow(piece, _HALF.smallest_normal * _HALF.eps / 2)
        return moved

    def spoil(self, y: Tensor, rounding: Rounding, scale: Tensor | None, addend: Tensor | None) -> None:
        """Give a result the errors that are not in proportion to it, in place."""
        if addend is not None:
            for piece, added in zip(_pieces(y), _pieces(addend.expand_as(y))):
                product = (piece - added).nan_to_num_(0.0, 0.0, 0.0)
                piece.addcmul_(product, self._normal(piece), value=self.gain * rounding.before_addend)
        for piece in _pieces(y) if rounding.underflow else ():
            piece.add_(self._normal(piece) * (piece != 0), alpha=self.gain * rounding.underflow)
        if rounding.absolute:
            for piece, times in zip(_pieces(y), _pieces(y if scale is None else scale.expand_as(y))):
                errors = self._errors(piece, self._multiplier())
                errors = errors if scale is None else errors * times.abs().nan_to_num_(0.0, 0.0)
                piece.add_(errors, alpha=self.gain * rounding.absolute)

    def shift_rows(self, y: Tensor, weights: Tensor, sizes: Tensor, dim: int, size: float) -> None:
        """Add an error that each row shares, in place. It is the weighted mean of errors in terms of those sizes."""
        shift = (weights * sizes).nan_to_num_(0.0, 0.0).sum(dim, keepdim=True)
        y.addcmul_(weights, shift * self._normal(shift), value=self.gain * size)

    def shift_rows_by_underflow(self, y: Tensor, weights: Tensor, sizes: Tensor, upstream: Tensor, dim: int) -> None:
        """Add what a row's sum lacks if the weights and their product were float16 subnormals, in place.

        `upstream` is the norm of the gradient that each row of that product is multiplied by.
        """
        most, sizes = _HALF.smallest_normal * (1 if self.model.flushes else _HALF.eps / 2), sizes.nan_to_num(0.0, 0.0)
        of_weights = (weights.clamp(max=most) * (weights < _HALF.smallest_normal) * sizes).sum(dim, keepdim=True)
        of_product = (weights * sizes).sum(dim, keepdim=True).minimum(most * upstream)
        shift = (of_weights + of_product).nan_to_num_(0.0, 0.0)
        y.addcmul_(weights, shift * self._normal(shift), value=self.gain / math.sqrt(3))

    def shift(self, y: Tensor, sizes: Tensor, size: float) -> None:
        """Add the shared part of a rounding error, in place. A group has equal `sizes`, and so moves as one."""
        sizes = sizes.nan_to_num(0.0, 0.0, 0.0)
        y.addcmul_(sizes, self._errors(sizes, self._multiplier()), value=self.gain * size * _SHARED)

    def shift_by_sums(self, y: Tensor, sizes: Tensor, factors: Tensor) -> None:
        """Add an error of each size, in place. Broadcast against `factors`, they have as many elements as `y`."""
        errors = sizes * self._errors(sizes, self._multiplier()) * factors
        y.add_(errors.nan_to_num_(0.0, 0.0, 0.0).reshape(y.shape), alpha=self.gain)

    def scale(self, y: Tensor, size: float) -> None:
        """Round it by so much, in place."""
        multiplier, shared = self._multiplier(), self.rng.gauss(0, _SHARED)
        for piece in _pieces(y) if size else ():
            piece.mul_(self._factors(self._errors(piece, multiplier), size, piece, shared))

    def store(self, y: Tensor, place: Place, size: float, *, is_final: bool = False) -> None:
        """Round it by so much, in place, and let it leave its type's range."""
        self.scale(y, size)
        if is_fp8(place.dtype):  # a quantiser scales its largest number to the type's, or clamps it
            own = torch.finfo(place.dtype)
            self._underflow(y.clamp_(own.min, own.max), own.smallest_normal * own.eps / 2, own.smallest_normal)
            return
        # A kernel that keeps every intermediate in float16 overflows at 65,504, whatever type the reference has there.
        limits = _HALF if self.model.is_all_half else torch.finfo(place.dtype)
        for piece in () if y.is_complex() else _pieces(y):
            if self.gain > 1 and not is_final:  # what follows an overflow has no agreed answer
                # But masks are the type's lowest number, or a sum of a few, and −∞ hides a score as well as they do.
                piece.masked_fill_((piece < limits.min) & (piece / 4 > limits.min), -math.inf)
                piece.masked_fill_((piece.abs() > limits.max) & piece.isfinite(), math.nan)
            if place.dtype == torch.float16 or self.model.is_all_half:
                self._underflow(piece, _HALF.smallest_normal * (1 if self.model.flushes else _HALF.eps / 2))
            elif self.gain > 1:  # hardware may flush the wider types' subnormals
                piece.masked_fill_(piece.abs() < limits.smallest_normal, 0.0)

    def _factors(self, errors: Tensor, size: float, like: Tensor, shared: float = 0.0) -> Tensor:
        factors = errors.mul(self.gain * size).add_(1 + self.gain * size * shared)
        return torch.polar(factors, self._normal(like) * (self.gain * size)) if like.is_complex() else factors

    def _underflow(self, y: Tensor, most: float, below: float = _HALF.smallest_normal) -> None:
        lost = y.abs().clamp_(max=most) * (y.abs() < below)
        y.addcmul_(lost, self._normal(y), value=math.copysign(1, self.gain))

    def _multiplier(self) -> int:
        """Twice an odd number, which shifts a float's sign bit out."""
        return (self.rng.getrandbits(62) << 2 | 2) - 2**63

    def _errors(self, y: Tensor, multiplier: int) -> Tensor:
        """Of unit variance. Equal numbers are rounded alike, so at a gain of 1 these are a hash of each one's size."""
        if self.gain != 1 or y.is_complex():
            return self._normal(y)
        return (y.view(torch.int64) * multiplier).add_(multiplier).double().mul_(math.sqrt(3) / 2**63)

    def _normal(self, like: Tensor) -> Tensor:
        start, count = self.rng.randrange(_TABLE), like.numel()
        return _normals(like.device, (1 + count // _TABLE).bit_length())[start : start + count].view(like.shape)


def _pieces(y: Tensor) -> list[Tensor]:
    if y.numel() <= _PIECE:
        return [y]
    longest = max(range(y.ndim), key=y.shape.__getitem__)
    halves = y.chunk(2, 0 if len(y) > 1 else longest)
    return [piece for half in halves for piece in _pieces(half)]


@functools.cache
def _normals(device: torch.device, doublings: int) -> Tensor:
    table = torch.randn(_TABLE, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    return table.to(device).repeat(1 << doublings)

"""Running a tape in float64: clean for the truth, or with noise where a kernel would round."""

import functools
import math
import random
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from accel.reference.roundings import Model, Rounding, addend_of
from accel.reference.tape import Place, Step, Tape, Tensors, UnusableReference
from accel.reference.trees import leaves, map_leaves
from refimpl.core.layouts import View

_TABLE = 1_048_573  # normal numbers, which repeat after that. It is prime, so no tensor's rows repeat
# The part of a rounding error that a whole tensor shares. Adding a small constant to stored numbers errs the same way
# everywhere, so an average of such errors does not vanish.
_SHARED = 0.3
_HALF = torch.finfo(torch.float16)
_tables: dict[torch.device, Tensor] = {}


class Diverged(Exception):
    """This run would not have taken the path that was recorded."""


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


class Noise:
    """With a gain of 1, errors of rounding's size. Two runs with one seed and opposite gains get opposite errors."""

    def __init__(self, model: Model, seed: int, gain: float = 1.0) -> None:
        self.model, self.rng, self.gain = model, random.Random(seed), gain

    def moved(self, x: Tensor, size: float) -> Tensor:
        """Each element by an error of its own. A factor leaves zero and infinity as they are."""
        moved = self._normal(x).mul(self.gain * size).add_(1.0) * x
        if x.is_complex():
            return moved * torch.polar(torch.ones_like(x.real), self._normal(x) * (self.gain * size))
        return self._underflowed(moved, _HALF.smallest_normal) if self.model.flushes else moved

    def spoil(self, y: Tensor, rounding: Rounding, scale: Tensor | float, addend: Tensor | None) -> None:
        """Give a result the errors that are not in proportion to it, in place."""
        if rounding.before_addend and addend is not None:
            y.addcmul_(
                (y - addend).nan_to_num_(0.0, 0.0, 0.0), self._normal(y), value=self.gain * rounding.before_addend
            )
        if rounding.absolute:
            y.add_(self._errors(y) * scale, alpha=self.gain * rounding.absolute)

    def store(self, y: Tensor, place: Place, size: float, *, is_final: bool = False) -> None:
        """Round it by so much, in place, and let it underflow."""
        self.scale(y, size)
        if y.is_complex():
            return
        if self.gain > 1 and not is_final:  # what follows an overflow has no agreed answer
            y.masked_fill_((y.abs() > torch.finfo(place.dtype).max) & y.isfinite(), math.nan)
        if place.dtype == torch.float16 or self.model.is_all_half:
            y.copy_(self._underflowed(y, _HALF.smallest_normal * (1 if self.model.flushes else _HALF.eps / 2)))
        elif self.gain > 1:  # hardware may flush the wider types' subnormals
            y.masked_fill_(y.abs() < torch.finfo(place.dtype).smallest_normal, 0.0)

    def _underflowed(self, y: Tensor, most: float) -> Tensor:
        lost = y.abs().clamp_(max=most) * (y.abs() < _HALF.smallest_normal)
        return torch.addcmul(y, lost, self._normal(y), value=math.copysign(1, self.gain))

    def scale(self, y: Tensor, size: float) -> None:
        if size and y.is_complex():
            y.copy_(self.moved(y, size))
        elif size:
            y.mul_(self._errors(y).mul(self.gain * size).add_(1 + self.gain * size * self.rng.gauss(0, _SHARED)))

    def _errors(self, y: Tensor) -> Tensor:
        """Of unit variance. Equal numbers are rounded alike, so at a gain of 1 these are a hash of each one's size."""
        if self.gain != 1 or y.is_complex():
            return self._normal(y)
        multiplier = self.rng.getrandbits(62) << 2 | 2  # twice an odd number, which shifts the sign bit out
        return (y.view(torch.int64) * (multiplier - 2**63)).double().mul_(math.sqrt(3) / 2**63)

    def _normal(self, like: Tensor) -> Tensor:
        start, table = self.rng.randrange(_TABLE), _tables.get(like.device)
        if table is None or len(table) < _TABLE + like.numel():
            table = _tables[like.device] = _normals().to(like.device).repeat(2 + like.numel() // _TABLE)
        return table[start : start + like.numel()].view(like.shape)


@functools.cache
def _normals() -> Tensor:
    return torch.randn(_TABLE, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))


class Player:
    def __init__(self, tape: Tape, device: torch.device) -> None:
        self.tape, self.device = tape, device
        self._constants = {at: x.to(device).to(widest(x.dtype)) for at, x in tape.constants.items()}
        self._overwritten = {place.storage for step in tape.steps for place in step.written}
        self._calls = [self._lifted(step) for step in tape.steps]
        last = {x.storage: i for i, step in enumerate(tape.steps) for x in (*step.operands, *step.results)}
        results = {place.storage for place in tape.results.values()}
        self._shown = results - self._overwritten
        self._freed = defaultdict(list)
        for storage in last.keys() - results:
            self._freed[last[storage]].append(storage)

    def _lifted(self, step: Step) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Its arguments, with float64 for every float dtype that they name or leave to the default."""
        args, kwargs = map_leaves((step.args, step.kwargs), torch.dtype, widest)
        if step.made and step.made[0] and step.made[0].is_real and not any(x.is_real for x in step.operands):
            if "device" in kwargs or "dtype" in kwargs:
                kwargs["dtype"] = widest(step.made[0].dtype)
        if step.name in ("softmax", "log_softmax"):
            args = (*args[:2], False)  # half_to_float
        return args, kwargs | ({"device": self.device} if "device" in kwargs else {})

    @torch.no_grad()
    def run(self, inputs: Tensors, noise: Noise | None = None) -> dict[str, Tensor]:
        """`inputs` are contiguous and in float64, and stay as they are."""
        memory = self._constants | {place.storage: inputs[name] for name, place in self.tape.inputs.items()}
        memory |= {storage: memory[storage].clone() for storage in self._overwritten & memory.keys()}
        unrounded: dict[int, Tensor] = {}
        for i, step in enumerate(self.tape.steps):
            rounding = noise.model.roundings[i] if noise else None
            args = self._call(step, self._calls[i], memory, noise if rounding else None, rounding)
            if noise and rounding:
                self._round(step, args, memory, unrounded, noise, rounding)
            for storage in self._freed.get(i, ()):
                memory.pop(storage, None)
        memory |= unrounded
        return {slot: _view(memory, place) for slot, place in self.tape.results.items()}

    def _call(self, step: Step, call: Any, memory: dict[int, Tensor], noise: Noise | None, rounding: Any) -> Any:
        is_promoting = not any(x.is_real for x in step.operands) and "dtype" not in call[1]
        is_promoting &= any(x.is_real for x in step.results)  # as when whole numbers are divided
        written = {place.storage for place in step.written}

        def operand(place: Place) -> Tensor:
            x = _view(memory, place)
            if noise and place in rounding.operands:
                moved = noise.moved(x, rounding.operands[place])
                return x.copy_(moved) if place in step.written else x if place.storage in written else moved
            return x.double() if is_promoting else x

        args, kwargs = map_leaves(call, Place, operand)
        result = _run(step, args, kwargs)
        if step.answer is not None and result != step.answer and result == result:
            raise Diverged
        for place, tensor in zip(step.made, leaves(result, Tensor)):
            if place:
                memory[place.storage] = _as_recorded(tensor, place, step)
        return args

    def _round(self, step: Step, args: Any, memory: Any, unrounded: Any, noise: Noise, rounding: Rounding) -> None:
        scale = args[0].abs().nan_to_num_(0.0, 0.0) if rounding.absolute and rounding.is_times_first else 1.0
        addend = args[addend_of(step)] if rounding.before_addend else None
        for place, storing in rounding.storing.items():
            y = _view(memory, place)
            if addend is not None and step.name == "convolution":
                addend = addend.view(-1, *[1] * (y.ndim - 2))
            noise.spoil(y, rounding, scale, addend)
            # A result's last rounding is the verdict's to allow for. A loud run keeps it, since it can make a tie.
            if place in rounding.final and noise.gain == 1:
                noise.scale(y, rounding.arithmetic)
            elif place.storage in self._shown and noise.model.is_own_type(place) and noise.gain == 1:
                noise.scale(y, rounding.arithmetic)
                unrounded[place.storage] = _whole(memory[place.storage]).clone()
                noise.store(y, place, storing)
            else:
                noise.store(y, place, math.hypot(storing, rounding.arithmetic), is_final=place in rounding.final)


def _run(step: Step, args: Any, kwargs: Any) -> Any:
    try:
        result = step.operator(*args, **kwargs)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UnusableReference(f"it cannot run in float64: {step.operator} raised {reason!r}.") from None
    if step.name.removeprefix("new_").startswith("empty") and result.is_floating_point():
        result.fill_(math.nan)  # so that a write which torch did not see cannot pass for a truth
    return result


def _as_recorded(tensor: Tensor, place: Place, step: Step) -> Tensor:
    """With the recorded strides, on which later views rely."""
    if tensor.dtype != widest(place.dtype) and place.is_real and place.size:
        raise UnusableReference(
            f"it cannot run in float64: {step.operator} returns {tensor.dtype} whatever it is given."
        )
    if tensor.shape != place.shape:
        if place.size or torch.Tag.dynamic_output_shape in step.operator.tags:
            raise Diverged
        return tensor
    if tensor.stride() == place.strides and tensor.storage_offset() == place.offset:
        return tensor
    whole = tensor.new_zeros(View(place.strides, place.offset).span(place.shape))
    whole.as_strided(place.shape, place.strides, place.offset).copy_(tensor)
    return whole


def _whole(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _view(memory: dict[int, Tensor], place: Place) -> Tensor:
    base, dtype = memory[place.storage], widest(place.dtype)
    if base.dtype != dtype:
        if place.is_real != (base.is_floating_point() or base.is_complex()):
            raise UnusableReference("it cannot run in float64: it reads the bits of a float as another type.")
        base = _whole(base).view(dtype)
    x = base.as_strided(place.shape, place.strides, place.offset)
    x = x.conj() if place.is_conj else x
    return -x if place.is_neg else x

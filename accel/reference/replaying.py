"""Running a tape in float64: clean for the truth, or with noise where a kernel would round."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.core.placement import is_inexact
from accel.reference import norms
from accel.reference.noise import Noise
from accel.reference.roundings import Rounding, unit_of
from accel.reference.rules import SOFTMAX_BACKWARDS
from accel.reference.steps import addend_of, is_unordered
from accel.reference.sums import Sum, has_means, measure
from accel.reference.tape import Place, Step, Tape, Tensors, UnusableReference, asked_for
from accel.reference.trees import map_leaves
from refimpl.core.layouts import View

_OF_PROBABILITIES = {"binary_cross_entropy": (0, 1), "binary_cross_entropy_backward": (1, 2)}


class Diverged(Exception):
    """This run would not have taken the path that was recorded."""


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_flat: bool  # no tensor is in a list, or given by keyword
    is_promoting: bool  # it makes floats of whole numbers, as a division does


@dataclass
class _Run:
    """Each is by storage."""

    memory: dict[int, Tensor]
    unrounded: dict[int, Tensor] = field(default_factory=dict)  # results as they were before they were stored
    terms: dict[int, Tensor] = field(default_factory=dict)  # of a product, the root of the sum of its terms' squares
    row_norms: dict[int, Tensor] = field(default_factory=dict)  # of the first factor of such a product


class Player:
    def __init__(self, tape: Tape, device: torch.device) -> None:
        self.tape, self.device = tape, device
        self._constants = {at: x.to(device).to(widest(x.dtype)) for at, x in tape.constants.items()}
        self._overwritten = {place.storage for step in tape.steps for place in step.written}
        self._calls = [self._lifted(step) for step in tape.steps]
        last = {x.storage: i for i, step in enumerate(tape.steps) for x in (*step.operands, *step.results)}
        results = {place.storage for place in tape.results.values()}
        self._shown = results - self._overwritten
        self._offsets: dict[Step, Tensor | None] = {}  # of a norm's input: its mean over its deviation, if that is huge
        self._centred: dict[Step, Tensor] = {}  # a norm's input less its mean, if its groups are tiny
        self._row_sums: dict[Step, Tensor] = {}  # in a softmax's backward, of its result times the upstream gradient
        self._tops: dict[Step, Tensor] = {}  # in a softmax's backward, where each row's true maximum is
        self._sums: dict[Step, dict[Place, list[Sum]]] = {}
        self._freed = defaultdict(list)
        for storage in last.keys() - results:
            self._freed[last[storage]].append(storage)

    def _lifted(self, step: Step) -> _Call:
        """Its arguments, with float64 for every float dtype that they name or leave to the default."""
        args, kwargs = map_leaves((step.args, step.kwargs), torch.dtype, widest)
        is_factory = ("device" in kwargs or "dtype" in kwargs) and not any(x.is_real for x in step.operands)
        if is_factory and step.results and step.results[0].is_real:
            kwargs["dtype"] = widest(step.results[0].dtype)
        if step.name in ("softmax", "log_softmax"):
            args = (*args[:2], False)  # half_to_float
        kwargs |= {"device": self.device} if "device" in kwargs else {}
        is_promoting = not (is_factory or any(x.is_real for x in step.operands)) and any(
            x.is_real for x in step.results
        )
        return _Call(args, kwargs, sum(type(x) is Place for x in args) == len(step.operands), is_promoting)

    @torch.no_grad()
    def run(self, inputs: Tensors, noise: Noise | None = None) -> dict[str, Tensor]:
        """`inputs` are contiguous and in float64, and stay as they are."""
        memory = self._constants | {place.storage: inputs[name] for name, place in self.tape.inputs.items()}
        memory |= {storage: memory[storage].clone() for storage in self._overwritten & memory.keys()}
        run = _Run(memory)
        for i, step in enumerate(self.tape.steps):
            rounding = noise.model.roundings[i] if noise else None
            args = self._call(step, self._calls[i], memory, noise if rounding else None, rounding)
            if noise and rounding:
                self._round(step, args, run, noise, rounding)
            for storage in self._freed.get(i, ()):
                memory.pop(storage, None)
        memory |= run.unrounded
        return {slot: _view(memory, place) for slot, place in self.tape.results.items()}

    def _call(self, step: Step, call: _Call, memory: dict[int, Tensor], noise: Noise | None, rounding: Any) -> Any:
        written = {place.storage for place in step.written}
        if step.name in norms.FORWARDS and (noise is None or rounding.stale_mean):
            self._collapse_close_groups(step, map_leaves(step.args, Place, lambda x: _view(memory, x)), noise)

        def operand(place: Place) -> Tensor:
            x = _view(memory, place)
            if noise and place in rounding.operands:
                moved = noise.moved(x, place, rounding)
                return x.copy_(moved) if place in step.written else x if place.storage in written else moved
            return x.double() if call.is_promoting else x

        args: Any = (
            [operand(x) if type(x) is Place else x for x in call.args]
            if call.is_flat
            else map_leaves(call.args, Place, operand)
        )
        kwargs = call.kwargs if call.is_flat else map_leaves(call.kwargs, Place, operand)
        if noise and step.name in _OF_PROBABILITIES:  # which it checks, and on a GPU fatally
            args = [
                x.nan_to_num(0.5).clamp(0, 1) if i in _OF_PROBABILITIES[step.name] else x for i, x in enumerate(args)
            ]
        if step.name in norms.BACKWARDS:
            args = self._without_lost_groups(step, args, rounding if noise and noise.gain > 1 else None)
        result = _run(step, args, kwargs)
        if step not in self._sums:  # the first run is the clean one
            self._sums[step] = measure(step, args)
            if step.name in SOFTMAX_BACKWARDS and result.numel():
                self._tops[step] = args[1].argmax(args[2], keepdim=True)
        if step.name == "softmax_backward_data" and self.tape.renormalises:
            self._keep_row_errors(step, args, result, noise)
        if noise and noise.gain != 1 and is_unordered(step):
            shift = noise.rng.randrange(max(step.args[1], 1))
            result = [y.roll(shift, args[2]) if y.ndim else y for y in result]
        if step.answer is not None and result != step.answer and result == result:
            raise Diverged
        for place, tensor in zip(step.made, asked_for(result, args)):
            if place:
                memory[place.storage] = _as_recorded(tensor, place, step)
        return args

    def _collapse_close_groups(self, step: Step, args: Any, noise: Noise | None) -> None:
        """A norm gives ±1 for two numbers, and 0 in the narrow gap where they meet. Samples seldom land in that gap.

        So if a loud run has moved a group's numbers further than they are apart, they are made equal, in place.
        """
        if (found := norms.centred_if_few(step.name, args)) is None:
            return
        centred, dims = found
        clean = self._centred.setdefault(step, centred)  # the first run is the clean one
        moved, apart = (each.square().sum(dims, keepdim=True) for each in (centred - clean, clean))
        if noise and noise.gain == 1:
            noise.has_scrambled |= bool((moved > apart).any())
        elif noise:
            args[0].sub_(centred.where(moved > apart, 0.0).reshape(args[0].shape))

    def _keep_row_errors(self, step: Step, args: Any, y: Tensor, noise: Noise | None) -> None:
        """A softmax's backward removes whatever error a row's upstream gradient shares, such as renormalising leaves.

        A kernel that takes one softmax, of the chosen logits, has no second step to remove it. So it is put back.
        """
        upstream, weights, dim, _ = args
        sums = (upstream * weights).sum(dim, keepdim=True)
        clean = self._row_sums.setdefault(step, sums)  # the first run is the clean one
        if noise:  # that error has the run's gain already
            noise.shift_rows(y, weights, sums - clean, dim, 1 / noise.gain)

    def _without_lost_groups(self, step: Step, args: Any, loud: Rounding | None) -> Any:
        """A norm's gradient has no agreed answer in a group that varies by less than one rounding of its mean."""
        stored = unit_of(step.args[1].dtype)
        if step not in self._offsets:  # the first run is the clean one
            ratio = norms.mean_over_deviation(step.name, args)
            self._offsets[step] = ratio if (ratio * stored > 1).any() else None
        if loud is None or (offsets := self._offsets[step]) is None:
            return args
        unit = stored if loud.shifted else min(stored, unit_of(torch.float32))  # a given input is not stored again
        return [args[0], args[1].masked_fill(offsets * unit > 1, math.nan), *args[2:]]

    def _round(self, step: Step, args: Any, run: _Run, noise: Noise, rounding: Rounding) -> None:
        addend = args[addend_of(step)] if rounding.before_addend else None
        for place, storing in rounding.storing.items():
            y = _view(run.memory, place)
            if addend is not None and step.name == "convolution":
                addend = addend.view(-1, *[1] * (y.ndim - 2))
            times = rounding.times(args, y) if rounding.times and rounding.absolute else None
            if times is not None and step in self._tops:  # noise may have put another element on top
                times.scatter_(args[2], self._tops[step], times.amax(args[2], keepdim=True))
            noise.spoil(y, rounding, times, addend)
            if rounding.stale_mean:
                noise.shift(y, norms.shift(step.name, args, y, least=1.0), rounding.stale_mean)
            if sums := self._sums[step].get(place):
                is_normed = has_means(step) and place == step.results[0]
                factors = norms.factors_of_means(step.name, args) if is_normed else [y.new_ones(())]
                own = rounding.of_mean if is_normed else 0.0  # a plain sum lacks only the error of its equal terms
                for (partial, alike), factor in zip(sums, factors):
                    in_step = alike * rounding.of_equal_term
                    noise.shift_by_sums(y, partial * (in_step.square() + own**2).sqrt(), factor)
            if rounding.keeps_terms:
                run.terms[place.storage] = (args[0].abs().square() @ args[1].abs().square()).sqrt_()
                run.row_norms[place.storage] = torch.linalg.vector_norm(args[0], dim=-1, keepdim=True)
            if rounding.row_shift and (terms := _as_rows(run.terms.pop(rounding.row_shift[0], None), y)) is not None:
                noise.shift_rows(y, args[1], terms, args[2], rounding.row_shift[1])
                lengths = run.row_norms.pop(rounding.row_shift[0])
                if rounding.underflow and args[2] in (-1, y.ndim - 1) and lengths.numel() == y.shape[:-1].numel():
                    noise.shift_rows_by_underflow(y, args[1], terms, lengths.view(*y.shape[:-1], 1), args[2])
            # A result's last rounding is the verdict's to allow for. A loud run keeps it, since it can make a tie.
            if place in rounding.final and noise.gain == 1:
                noise.scale(y, rounding.arithmetic)
            elif place.storage in self._shown and noise.model.is_own_type(place) and noise.gain == 1:
                noise.scale(y, rounding.arithmetic)
                run.unrounded[place.storage] = _whole(run.memory[place.storage]).clone()
                noise.store(y, place, storing)
            else:
                noise.store(y, place, math.hypot(storing, rounding.arithmetic), is_final=place in rounding.final)


def _as_rows(terms: Tensor | None, y: Tensor) -> Tensor | None:
    """The sizes of a product's terms, for each of a softmax's scores. Rows with a sink have more scores than terms."""
    if terms is None or terms.numel() == y.numel():
        return None if terms is None else terms.view(y.shape)
    if not (y.ndim and 0 < terms.shape[-1] < y.shape[-1] and terms.shape[:-1].numel() == y.shape[:-1].numel()):
        return None
    return terms.square().mean(-1).sqrt().view(*y.shape[:-1], 1)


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
        if place.is_real != is_inexact(base):
            how = "it reads the bits of a float as another type, or runs a Triton kernel"
            raise UnusableReference(f"it cannot run in float64: {how}.")
        base = _whole(base).view(dtype)
    x = base.as_strided(place.shape, place.strides, place.offset)
    x = x.conj() if place.is_conj else x
    return -x if place.is_neg else x

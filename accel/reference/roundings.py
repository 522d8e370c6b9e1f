"""Where an honest kernel rounds, step by step along a tape.

An honest operator gives a nearly right answer to nearly the right question. So its operands are moved by the error of
its arithmetic, which cancellation then enlarges by itself, and its results by that and by being stored. Most operators
need no rule. Every amount here is a standard deviation, relative to the number that it moves.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from accel.reference.tape import Place, Step, Tape, UnusableReference
from accel.reference.trees import leaves
from refimpl.bounds.model import APPROX_TANH, LONGEST_SUM, TF32_CUT
from refimpl.core.dtypes import FORMATS
from refimpl.ops.fourier.bounds import STAGE_DEVIATION

_UNIFORM = 1 / math.sqrt(3)  # the deviation of an error that is spread evenly between −1 and 1
_FUNCTION = 2.0  # in units of u: the hardware's division, exp and log are right to about two ulps


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move or choose numbers, and round none.
_EXACT = _names(
    """clone copy to_copy cat stack flip roll index index_select gather take embedding constant_pad_nd repeat relu abs
    neg sign sgn floor ceil round trunc max min amax amin aminmax maximum minimum fmax fmin where masked_fill
    masked_select masked_scatter tril triu clamp clamp_min clamp_max hardtanh threshold sort topk kthvalue median
    cummax cummin im2col max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d threshold_backward hardtanh_backward
    ones zeros empty full fill zero eye ones_like zeros_like empty_like full_like new_zeros new_ones
    new_full new_empty new_empty_strided empty_strided scalar_tensor lift_fresh_copy slice_backward select_backward
    diagonal_backward diag_embed slice_scatter select_scatter index_copy index_fill scatter copysign nan_to_num
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d resize complex conj_physical"""
)
_STEPPED = _names(
    "floor ceil round trunc sign sgn frac remainder fmod floor_divide threshold hardshrink copysign atan2 angle"
)
_ONE_ROUNDING = frozenset(["mul", "reciprocal"])  # nothing cancels in these, so their operands need not move
# Matrix products, each with the positions of its factors and of the term that is added afterwards.
_PRODUCTS: dict[str, tuple[tuple[int, ...], int | None]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], ((0, 1), None)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv", "addbmm"], ((1, 2), 0)),
    "convolution": ((0, 1), 2),
    "convolution_backward": ((0, 1, 2), None),
}
# Libraries compute these to an absolute error, which stays where the result is near 0.
_ABSOLUTE = _names(
    """tanh erf log log2 log10 sin cos elu celu logsumexp logaddexp log_softmax binary_cross_entropy
    binary_cross_entropy_with_logits"""
)
_MADE_OF_TANH = _names("tanh sigmoid gelu gelu_backward mish mish_backward silu silu_backward")
_INTERPOLATING = ("upsample_linear", "upsample_bilinear", "upsample_trilinear", "upsample_bicubic", "grid_sampler")
# What the absolute error is multiplied by, from the arguments and the result.
_TIMES: dict[str, Callable[[Sequence[Any], Tensor], Tensor]] = {
    **dict.fromkeys(["gelu", "mish", "silu"], lambda args, y: args[0]),
    # A slope has the term x · (1 − gate), which cancels until the gate rounds to 1. SiLU's is at 17.
    **dict.fromkeys(["gelu_backward", "mish_backward"], lambda args, y: args[0] * (1 + args[1].abs().clamp(max=6))),
    "silu_backward": lambda args, y: args[0] * args[1].clamp(0, 17),
    # A softmax that works in base 2, or subtracts the log-sum-exp, rounds each logit and the maximum apart.
    **dict.fromkeys(["softmax", "safe_softmax"], lambda args, y: args[0] * y),
    "log_softmax": lambda args, y: args[0].abs() + 1,
    # Two real signals may be transformed as one complex one, and then share their errors.
    **dict.fromkeys(["fft_r2c", "fft_c2r"], lambda args, y: _loudest(y, args[1])),
}
# A backward may start from the forward's stored output. Fused attention does, to the same effect.
_FROM_STORED_OUTPUT = frozenset(
    ["softmax_backward_data", "log_softmax_backward_data", "sigmoid_backward", "tanh_backward"]
)


@dataclass
class Rounding:
    """What is done to one step in a noisy run."""

    operands: dict[Place, float] = field(default_factory=dict)
    arithmetic: float = 0.0  # of the results
    storing: dict[Place, float] = field(default_factory=dict)
    final: set[Place] = field(default_factory=set)  # storing these is a result's last rounding, and nothing more
    absolute: float = 0.0
    times: Callable[[Sequence[Tensor], Tensor], Tensor] | None = None
    keeps_terms: bool = False  # of a product, whose terms' size a later step needs
    row_shift: tuple[int, float] | None = None  # of softmax's backward: that product's storage, and the error's size
    before_addend: float = 0.0  # of a product that is stored before its bias is added


def _loudest(spectra: Tensor, dims: list[int]) -> Tensor:
    return spectra.abs().square().mean(dims).nan_to_num(0.0, 0.0).amax().sqrt() if spectra.numel() else spectra.real


def unit_of(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) / 2


def addend_of(step: Step) -> int | None:
    position = _PRODUCTS.get(step.name, ((), None))[1]
    return position if position is not None and step.args[position] is not None else None


class Model:
    """The roundings of a tape, for a kernel whose storage type is `dtype` and which has these allowances."""

    def __init__(self, tape: Tape, dtype: torch.dtype, allow: frozenset[str], repeats: int = 1) -> None:
        self.tape, self.allow, self.repeats = tape, allow, repeats
        self.stored = unit_of(dtype) if unit_of(dtype) > FORMATS["float32"].unit else 0.0  # 0 unless it is 16 bits
        self.flushes = dtype == torch.float16 and "flush_subnormals" in allow
        self.is_all_half = dtype == torch.float16 and "narrow_intermediates" in allow
        # For each storage, the unit roundoff of the coarsest type that holds its numbers exactly.
        self._grid = {place.storage: unit_of(place.dtype) for place in tape.inputs.values() if place.is_real}
        self._grid |= {at: unit_of(x.dtype) for at, x in tape.constants.items() if x.is_floating_point()}
        self._made = {x.storage for step in tape.steps if any(x.is_real for x in step.operands) for x in step.results}
        self._made |= {x.storage for step in tape.steps for x in step.results if x.dtype == torch.bool}
        self._computed: set[int] = set()
        self._products: dict[int, tuple[int, Rounding]] = {}  # by the storage of a matrix product, or of a copy of one
        self._only_scaled: set[int] = set()
        self.roundings = [self._rounding(step) for step in tape.steps]
        self._mark_final()
        self.is_continuous = not any(map(self._can_jump, tape.steps))

    def is_like(self, other: "Model") -> bool:
        return (self.roundings, self.flushes, self.is_all_half) == (other.roundings, other.flushes, other.is_all_half)

    def _can_jump(self, step: Step) -> bool:
        """Whether it decides something, or acts on a decision that an earlier step has made."""
        decided = (x for x in step.operands if not x.is_real and x.storage in self._made)
        return step.name in _STEPPED or "backward" in step.name or step.answer is not None or any(decided)

    def _rounding(self, step: Step) -> Rounding | None:
        operands, results = [x for x in step.operands if x.is_real], [x for x in step.results if x.is_real]
        is_computed = any(x.storage in self._computed for x in operands)
        if type(step.answer) is float and is_computed:
            raise UnusableReference("it cannot run in float64: it reads a computed number with item() or float().")
        if not results:
            return None
        if _is_exact(step):
            return self._copying(operands, results, is_computed)
        rounding = self._computing(step, operands, results)
        is_scaling = step.name in ("mul", "div") and len(operands) == 1 and not is_computed
        for place in results:
            self._grid[place.storage] = unit_of(place.dtype)
            self._computed.add(place.storage)
            (self._only_scaled.add if is_scaling else self._only_scaled.discard)(place.storage)
        return rounding

    def _copying(self, operands: list[Place], results: list[Place], is_computed: bool) -> Rounding | None:
        """Only a cast to a coarser type rounds."""
        grid = min((self._grid.get(x.storage, 1.0) for x in operands), default=1.0)
        storing = {x: _UNIFORM * unit_of(x.dtype) for x in results if unit_of(x.dtype) > grid}
        if len(operands) == 1 and operands[0].storage in self._products:
            self._products[results[0].storage] = self._products[operands[0].storage]
        sources = {x.storage for x in operands} & self._computed
        for place in results:
            self._grid[place.storage] = max(grid, unit_of(place.dtype))
            if is_computed or storing:
                self._computed.add(place.storage)
            if sources and sources <= self._only_scaled:
                self._only_scaled.add(place.storage)
        return Rounding(storing=storing) if storing else None

    def _computing(self, step: Step, operands: list[Place], results: list[Place]) -> Rounding:
        name, is_double = step.name, all(unit_of(x.dtype) < FORMATS["float32"].unit for x in (*operands, *results))
        # In float64 the truth rounds as often as the kernel does. A narrower kernel need not follow a cast to float64.
        unit = 2 * FORMATS["float64"].unit if is_double and self._is_all_double else FORMATS["float32"].unit
        narrow = self.stored * _UNIFORM * ("narrow_intermediates" in self.allow)
        terms = min(_terms(step) * (self.repeats if _is_summing(step) else 1), LONGEST_SUM)
        adding = max(unit, self.stored * ("narrow_accumulator" in self.allow and terms > 1))
        error = math.hypot(_FUNCTION * unit, adding * _UNIFORM * math.sqrt(terms))
        if name.startswith("fft"):  # at worst three transforms of four times the length, as Bluestein's is
            error = unit * STAGE_DEVIATION * math.sqrt(3 * math.log2(4 * max(terms, 1)))
        rounding = Rounding(arithmetic=error)
        rounding.storing = {x: max(_UNIFORM * unit_of(x.dtype), narrow) for x in results}
        if name in _PRODUCTS:
            self._multiplying(step, rounding)
        elif name not in _ONE_ROUNDING:
            moved = max(error, narrow, self.stored * _UNIFORM * (name in _FROM_STORED_OUTPUT))
            rounding.operands = dict.fromkeys(operands, moved)
            rounding.arithmetic = math.hypot(error, narrow)
        rounding.times = _TIMES.get(name)
        if name in _ABSOLUTE or (name in _TIMES and name != "silu"):
            rounding.absolute = error if name.startswith("fft") else max(_FUNCTION * unit, narrow)
        if name.startswith(_INTERPOLATING):
            # A position is computed in floats, so a weight errs as a number of the image's width is rounded.
            width = max((size for x in (*operands, *results) for size in x.shape[2:]), default=1)
            rounding.absolute, rounding.times = unit * _UNIFORM * width, _largest_in_plane
        if name == "softmax_backward_data" and (source := self._products.get(step.args[0].storage)):
            # Fused attention takes each row's sum of P · dP from the stored output, whose terms round apart from dP's.
            source[1].keeps_terms, rounding.row_shift = True, (source[0], max(error, self.stored * _UNIFORM))
        if name in ("mm", "bmm"):
            self._products[results[0].storage] = results[0].storage, rounding
        if name in _MADE_OF_TANH and "approx_tanh" in self.allow:
            rounding.absolute = max(rounding.absolute, APPROX_TANH * _UNIFORM)
        return rounding

    @property
    def _is_all_double(self) -> bool:
        return all(x.dtype in (torch.float64, torch.complex128) for x in self.tape.inputs.values() if x.is_real)

    def _multiplying(self, step: Step, rounding: Rounding) -> None:
        """Moving one factor moves every term. A matrix unit takes factors in the storage type, or in TF32."""
        factors = [step.args[i] for i in _PRODUCTS[step.name][0]]
        moved = factors[0] if step.name == "convolution_backward" else min(factors, key=lambda x: x.size)
        rounding.operands[moved] = math.sqrt(2) * rounding.arithmetic
        is_tf32 = not self.stored and self._takes_tf32(step) and not self._is_all_double
        for place in factors:
            is_spared = place.storage in self._only_scaled and "prescale" not in self.allow
            is_finer = place.storage in self._computed and self._grid[place.storage] < self.stored
            cut = TF32_CUT if is_tf32 else self.stored * (is_finer and not is_spared)
            if cut or self.flushes:
                rounding.operands[place] = math.hypot(rounding.operands.get(place, 0.0), cut * _UNIFORM)
        if is_tf32:  # truncation shrinks every term, by half of the cut for each factor
            rounding.arithmetic = math.hypot(rounding.arithmetic, TF32_CUT)
        if addend_of(step) is not None and unit_of(step.results[0].dtype) > FORMATS["float32"].unit:
            rounding.before_addend = _UNIFORM * unit_of(step.results[0].dtype)

    def _takes_tf32(self, step: Step) -> bool:
        return "tf32" in self.allow or (step.name.startswith("convolution") and CUDNN_TF32 in self.allow)

    def _mark_final(self) -> None:
        """A number that is only copied to a result is rounded once, which the verdict allows for by itself."""
        used: set[int] = set()  # storages whose numbers a later step computes with
        for step, rounding in zip(reversed(self.tape.steps), reversed(self.roundings)):
            if rounding:
                rounding.final = {x for x in rounding.storing if x.storage not in used and self.is_own_type(x)}
            is_cast = len({x.dtype for x in (*step.operands, *step.results) if x.is_real}) > 1
            if rounding or is_cast or any(x.storage in used for x in step.results):
                used.update(x.storage for x in step.operands)

    def is_own_type(self, place: Place) -> bool:
        """Whether it is stored in its own dtype, and not narrowed by an allowance."""
        return "narrow_intermediates" not in self.allow or unit_of(place.dtype) >= self.stored


CUDNN_TF32 = "tf32 in convolutions"


def settings_allowances(tape: Tape, device: torch.device) -> Iterator[str]:
    """What torch's present settings let its own float32 kernels do on an NVIDIA GPU."""
    if device.type != "cuda":
        return
    backends: Any = torch.backends
    if backends.cuda.matmul.fp32_precision == "tf32":
        yield "tf32"
    if backends.cudnn.enabled and tape.is_recurrent and backends.cudnn.rnn.fp32_precision == "tf32":
        yield "tf32"
    if backends.cudnn.enabled and backends.cudnn.conv.fp32_precision == "tf32":
        yield from {CUDNN_TF32 for step in tape.steps if step.name.startswith("convolution")}


def _largest_in_plane(args: Sequence[Any], y: Tensor) -> Tensor:
    return y.abs().nan_to_num_(0.0, 0.0).amax(tuple(range(2, y.ndim)), keepdim=True) if y.numel() else y


def _is_exact(step: Step) -> bool:
    """A scalar that it writes, such as a clamp's limit, must fit the type."""
    if step.name in ("abs", "sgn") and step.operands[0].dtype.is_complex:  # these take a square root
        return False
    if torch.Tag.inplace_view in step.operator.tags:
        return True
    if step.name == "mul" and type(factor := step.args[-1]) in (int, float) and abs(math.frexp(factor)[0]) == 0.5:
        return True
    dtype = next(x.dtype for x in step.results if x.is_real)
    scalars = leaves((step.args, step.kwargs), float)
    is_sum = "reduce" in step.kwargs
    return step.name in _EXACT and not is_sum and all(torch.tensor(x, dtype=dtype).item() == x for x in scalars)


def _is_summing(step: Step) -> bool:
    return torch.Tag.pointwise not in step.operator.tags


def _terms(step: Step) -> int:
    """At most how many numbers go into one element of a result."""
    if not _is_summing(step):
        return 1
    operands, results = [x for x in step.operands if x.is_real], [x for x in step.results if x.is_real]
    if step.name.startswith("convolution"):
        first: Place = step.args[0]
        weight: Place = step.args[2 if step.name.endswith("backward") else 1]
        across = weight.size // max(min(weight.shape[:2]), 1)
        return max(across, first.size // max(first.shape[1], 1) * step.name.endswith("backward"))
    if step.name in _PRODUCTS:
        return int(step.args[_PRODUCTS[step.name][0][0]].shape[-1])
    largest = max((x.size for x in operands), default=1)
    fewest = min((x.size for x in results if x.size), default=1)
    return max(largest // fewest, *(size for x in operands for size in x.shape), 1)

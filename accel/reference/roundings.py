"""Where an honest kernel rounds, step by step along a tape.

An honest operator gives a nearly right answer to nearly the right question. So its operands are moved by the error of
its arithmetic, which cancellation then enlarges by itself, and its results by that and by being stored. Most operators
need no rule. Every amount here is a standard deviation, relative to the number that it moves.

- Each result is rounded once to the dtype that it has in the reference. Equal numbers are rounded alike.
- Arithmetic is float32's, with an error that grows with the root of the number of terms. In a sum, a mean or a bias's
  gradient it grows with the number of equal terms too. Copies and choices have none, nor have sums of rounded codes.
  `tanh`, `erf`, `log` and what is made of them have an absolute error too.
- In a matrix product, a computed factor may be rounded to the storage type, subnormals included, and the product may be
  stored before its bias is added. One with (code − zero point) · scale may be multiplied out, into two sums that
  cancel.
- The backward of softmax, sigmoid and tanh may start from the stored output, as fused attention's does. In float16
  that output may lack what underflowed. If a softmax's results are chosen from and divided by their sum, the backward
  may be that of one softmax of the chosen logits.
- The means in a norm and in its backward err as any sum does, which moves a whole group together. The backward may see
  the input as it was stored. If rounding could bring a group's two or three numbers together, the result may be that of
  equal numbers.
- Convolutions and real Fourier transforms have an error in proportion to the neighbouring results, so exact zeros need
  not stay so. It is 4 times larger for filters of 3 × 3 and 5 × 5, as Winograd's method needs.
- The backward of pooling, padding and resampling, and `index_add` and its kin, add in the result's own type, as atomic
  additions do.
"""

import math
from dataclasses import dataclass, field

import torch

from accel.reference import norms, rules
from accel.reference.steps import addend_of, is_exact, is_summing, is_unordered, terms_of
from accel.reference.tape import Place, Step, Tape, UnusableReference
from accel.reference.trees import leaves
from refimpl.bounds.model import APPROX_TANH, FP8_CUT, FP8_STEP, LONGEST_SUM, TF32_CUT
from refimpl.core.dtypes import FORMATS
from refimpl.ops.fourier.bounds import STAGE_DEVIATION, UNREDUCED

CUDNN_TF32 = "tf32 in convolutions"  # an allowance that only torch's settings give
_UNIFORM = 1 / math.sqrt(3)  # the deviation of an error that is spread evenly between −1 and 1
_SINGLE = FORMATS["float32"].unit
_IN_STEP = 1 / 8  # in units of u for each equal term of a sum, so that eight deviations are its worst case, n·u
_FUNCTION = 2.0  # in units of u: the hardware's division, exp and log are right to about two ulps


@dataclass
class Rounding:
    """What is done to one step in a noisy run."""

    operands: dict[Place, float] = field(default_factory=dict)
    arithmetic: float = 0.0  # of the results
    storing: dict[Place, float] = field(default_factory=dict)
    final: set[Place] = field(default_factory=set)  # storing these is a result's last rounding, and nothing more
    absolute: float = 0.0
    times: rules.Times | None = None
    underflow: float = 0.0  # an absolute error of its own, of a term that it stores
    in_half: set[Place] = field(default_factory=set)  # factors that are rounded to float16, subnormals too
    is_pointwise: bool = False  # equal operands then move alike
    shifted: Place | None = None  # the operand whose elements also share an error
    stale_mean: float = 0.0  # of a norm: how far its input may have moved since its mean was taken
    of_mean: float = 0.0  # the error of a mean that a norm or its backward subtracts, if its terms differ
    of_equal_term: float = 0.0  # what each of a sum's equal terms adds to its error
    breaks_ties: bool = False
    keeps_terms: bool = False  # of a product, whose terms' size a later step needs
    row_shift: tuple[int, float] | None = None  # of softmax's backward: that product's storage, and the error's size
    before_addend: float = 0.0  # of a product that is stored before its bias is added


def unit_of(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) / 2


class Model:
    """The roundings of a tape, for a kernel whose storage type is `dtype` and which has these allowances."""

    def __init__(self, tape: Tape, dtype: torch.dtype, allow: frozenset[str], repeats: int = 1) -> None:
        self.tape, self.allow, self.repeats = tape, allow, repeats
        self.stored = unit_of(dtype) if unit_of(dtype) > _SINGLE else 0.0  # 0 unless it is 16 bits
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
        self._whole: set[int] = set()  # floats that were cast from whole numbers
        self._codes: set[int] = set()  # floats that were rounded to whole numbers
        self._zero_points: dict[int, list[tuple[Place, float, Rounding]]] = {}  # the shifts that a storage comes from
        self.roundings = [self._following_codes(step, self._rounding(step)) for step in tape.steps]
        self._mark_final()
        self.is_continuous = not any(map(self._can_jump, tape.steps))

    def is_like(self, other: "Model") -> bool:
        return (self.roundings, self.flushes, self.is_all_half) == (other.roundings, other.flushes, other.is_all_half)

    def _can_jump(self, step: Step) -> bool:
        """Whether it decides something, or acts on a decision that an earlier step has made."""
        decided = (x for x in step.operands if not x.is_real and x.storage in self._made)
        is_stepped = step.name in rules.STEPPED or is_unordered(step)
        return is_stepped or "backward" in step.name or step.answer is not None or any(decided)

    def _rounding(self, step: Step) -> Rounding | None:
        operands, results = [x for x in step.operands if x.is_real], [x for x in step.results if x.is_real]
        is_computed = any(x.storage in self._computed for x in operands)
        if type(step.answer) is float and is_computed:
            raise UnusableReference("it cannot run in float64: it reads a computed number with item() or float().")
        if not results:
            return None
        if step.name == "neg" and operands[0].storage in self.tape.logits:
            # This is the gradient for the loss's target. As it is defined, it is log σ(−x) − log σ(x), which cancels.
            return Rounding(storing={results[0]: 0.0}, absolute=_FUNCTION * self._unit(operands))
        if self._stays_whole(step, operands, results) or is_exact(step):
            rounding = self._copying(operands, results, is_computed)
            is_any_order = step.name in rules.ANY_ORDER_OF_TIES and not step.kwargs.get("stable")
            return Rounding(dict.fromkeys(operands, 0.0), breaks_ties=True) if is_any_order else rounding
        rounding = self._computing(step, operands, results)
        is_scaling = step.name in ("mul", "div") and len(operands) == 1 and not is_computed
        for place in results:
            self._grid[place.storage] = unit_of(place.dtype)
            self._computed.add(place.storage)
            (self._only_scaled.add if is_scaling else self._only_scaled.discard)(place.storage)
        return rounding

    def _stays_whole(self, step: Step, operands: list[Place], results: list[Place]) -> bool:
        """A quantiser's codes are exact from their rounding on. Noise would change them in the cast that truncates."""
        has_whole_scalars = all(x.is_integer() for x in leaves((step.args, step.kwargs), float))
        is_of_codes = bool(operands) and all(x.storage in self._codes for x in operands) and has_whole_scalars
        is_whole = step.name in rules.TO_WHOLE or (is_of_codes and step.name in rules.KEEPING_WHOLE)
        for place in results:
            (self._codes.add if is_whole else self._codes.discard)(place.storage)
        return is_whole and all(unit_of(x.dtype) <= _SINGLE for x in results)

    def _following_codes(self, step: Step, rounding: Rounding | None) -> Rounding | None:
        """A kernel may multiply out (code − zero point) · scale, which gives two sums that cancel.

        The zero point's has runs of equal terms, whose errors add up in step. In 16 bits it may hold an offset too,
        which the codes get by being written into a float's last bits.
        """
        shifts = [each for x in step.operands for each in self._zero_points.get(x.storage, ())]
        if step.name in rules.PRODUCTS:
            error = self._unit(step.operands) * _IN_STEP * min(terms_of(step), LONGEST_SUM)
            for codes, zero_point, each in shifts:
                each.operands[codes], each.shifted, each.is_pointwise = max(each.operands[codes], error), codes, False
                each.absolute = each.operands[codes] * (1 / (2 * self.stored) if self.stored else zero_point)
        elif step.name in rules.DISTRIBUTIVE:
            if rounding and step.name in ("add", "sub"):
                size = abs(step.args[1]) if type(step.args[1]) in (int, float) else 0.0
                shifts = [(x, size, rounding) for x in rounding.operands if x.storage in self._whole] or shifts
            self._zero_points |= {x.storage: shifts for x in step.results}
            if step.name == "to_copy" and not step.operands[0].is_real:
                self._whole.add(step.results[0].storage)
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
        name = step.name
        # In float64 the truth rounds as often as the kernel does. A narrower kernel need not follow a cast to float64.
        unit = self._unit([*operands, *results])
        narrow = self.stored * _UNIFORM * ("narrow_intermediates" in self.allow)
        rounding = Rounding(arithmetic=(error := self._arithmetic(step, unit)), is_pointwise=not is_summing(step))
        rounding.storing = {x: max(_UNIFORM * unit_of(x.dtype), narrow) for x in results}
        if name in rules.PRODUCTS:
            self._multiplying(step, rounding)
        elif name not in rules.ONE_ROUNDING:
            rounding.operands = dict.fromkeys(operands, max(error, narrow))
            rounding.arithmetic = math.hypot(error, narrow)
            self._storing_inside(step, rounding)
        rounding.times = rules.TIMES.get(name)
        if name in rules.ABSOLUTE or (name in rules.TIMES and name != "silu"):
            is_of_a_sum = name.startswith(("fft", "convolution")) or name.endswith("backward_data")
            rounding.absolute = max(error if is_of_a_sum else _FUNCTION * unit, narrow * (name not in rules.PRODUCTS))
        rounding.of_mean = error * (name in norms.POSITIONS)
        rounding.of_equal_term = unit * _IN_STEP
        if name in rules.MADE_OF_TANH and "approx_tanh" in self.allow:
            rounding.absolute = max(rounding.absolute, APPROX_TANH * _UNIFORM)
        if name.startswith(rules.INTERPOLATING):
            # A position is computed in floats, so a weight errs as a number of the image's width is rounded.
            width = max((size for x in (*operands, *results) for size in x.shape[2:]), default=1)
            rounding.absolute, rounding.times = unit * _UNIFORM * width, rules.largest_in_plane
        if name in ("mm", "addmm") and "fp8_accumulator" in self.allow and self.tape.fp8_terms:
            rounding.absolute, rounding.times = 1.0, rules.short_accumulator
            # Each step cuts towards zero, which shrinks all the results together. A scale's gradient may be taken
            # from the forward's product, so that one's steps count in the backward too.
            rounding.arithmetic = math.hypot(rounding.arithmetic, FP8_CUT * math.ceil(self.tape.fp8_terms / FP8_STEP))
        if name in ("mm", "bmm"):
            self._products[results[0].storage] = results[0].storage, rounding
        return rounding

    def _unit(self, places: list[Place]) -> float:
        """The unit roundoff of a kernel's arithmetic on these."""
        is_double = self._is_all_double and all(unit_of(x.dtype) < _SINGLE for x in places)
        return 2 * FORMATS["float64"].unit if is_double else _SINGLE

    def _arithmetic(self, step: Step, unit: float) -> float:
        terms = min(terms_of(step) * (self.repeats if is_summing(step) else 1), LONGEST_SUM)
        if step.name.startswith("fft"):  # at worst three transforms of four times the length, as Bluestein's is
            stages = 3 * math.log2(4 * max(terms, 1))
            return math.hypot(unit * STAGE_DEVIATION * math.sqrt(stages), UNREDUCED * _UNIFORM * terms)
        adding = max(unit, self.stored * ("narrow_accumulator" in self.allow and terms > 1))
        return math.hypot(_FUNCTION * unit, adding * _UNIFORM * math.sqrt(terms))

    def _storing_inside(self, step: Step, rounding: Rounding) -> None:
        """Some operators get or keep numbers in the storage type, where the reference does not show it."""
        name, stored, moved = step.name, self.stored * _UNIFORM, rounding.operands
        if name in rules.FROM_STORED_OUTPUT:
            rounding.operands = {place: max(size, stored) for place, size in moved.items()}
            rounding.underflow = FORMATS["float16"].underflow * (self.stored == FORMATS["float16"].unit)
        elif rules.adds_in_place(name) and unit_of(step.results[0].dtype) > _SINGLE:
            rounding.operands = {place: max(size, stored) for place, size in moved.items()}
        elif name.endswith("norm_backward") and (input := step.args[1]).storage in self._computed:
            # A fused forward has its statistics from the input before that was stored, and the backward from after.
            # Adding a bias to stored numbers rounds them all the same way.
            moved[input], rounding.shifted = max(moved[input], _UNIFORM * unit_of(input.dtype)), input
        elif name in norms.FORWARDS and (input := step.args[0]).storage in self._computed:
            # The forward itself may then normalise the stored input, by those statistics.
            rounding.stale_mean = _UNIFORM * unit_of(input.dtype)
        if name == "softmax_backward_data" and (source := self._products.get(step.args[0].storage)):
            # Fused attention takes each row's sum of P · dP from the stored output, whose terms round apart from dP's.
            source[1].keeps_terms, rounding.row_shift = True, (source[0], max(rounding.arithmetic, stored))

    @property
    def _is_all_double(self) -> bool:
        return all(x.dtype in (torch.float64, torch.complex128) for x in self.tape.inputs.values() if x.is_real)

    def _multiplying(self, step: Step, rounding: Rounding) -> None:
        """Moving one factor moves every term. A matrix unit takes factors in the storage type, or in TF32."""
        factors = [step.args[i] for i in rules.PRODUCTS[step.name][0]]
        moved = factors[0] if step.name == "convolution_backward" else min(factors, key=lambda x: x.size)
        rounding.operands[moved] = math.sqrt(2) * rounding.arithmetic
        is_tf32 = not self.stored and self._takes_tf32(step) and not self._is_all_double
        for place in factors:
            is_spared = place.storage in self._only_scaled and "prescale" not in self.allow
            is_finer = place.storage in self._computed and self._grid[place.storage] < self.stored
            cut = TF32_CUT if is_tf32 else self.stored * (is_finer and not is_spared)
            if cut == FORMATS["float16"].unit == self.stored:
                rounding.in_half.add(place)
            if self.stored == FORMATS["float16"].unit and place.storage in self._computed:
                rounding.underflow = FORMATS["float16"].underflow * _UNIFORM  # it may be stored, and scaled afterwards
            if cut or self.flushes:
                rounding.operands[place] = math.hypot(rounding.operands.get(place, 0.0), cut * _UNIFORM)
        if is_tf32:  # truncation shrinks every term, by half of the cut for each factor
            rounding.arithmetic = math.hypot(rounding.arithmetic, TF32_CUT)
        if addend_of(step) is not None and unit_of(step.results[0].dtype) > _SINGLE:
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
            if (rounding and not rounding.breaks_ties) or is_cast or any(x.storage in used for x in step.results):
                used.update(x.storage for x in step.operands)

    def is_own_type(self, place: Place) -> bool:
        """Whether it is stored in its own dtype, and not narrowed by an allowance."""
        return "narrow_intermediates" not in self.allow or unit_of(place.dtype) >= self.stored

"""The truth of some torch code, and its errors by sampled rounding.

1. The code runs once in its own dtypes, and its aten operators are recorded, those of the backward too. Attention and
   recurrent layers are recorded as their plain formulas, which avoids the faults of torch's fused kernels.
2. The recording is replayed in float64, with its casts lifted. That is the truth. It is computed on the kernel's
   device, or on the CPU if that has no float64.
3. It is replayed 8 times with errors wherever a kernel would round, which gives each element a standard deviation.
4. It is replayed with errors eight times as large, and again with the opposite ones. The two cancel except where a
   ReLU, a maximum or a clamp went the other way, which leaves each element's jump.
5. Before a failure stands, it is judged again with 32 runs and 8 pairs, unless nothing can jump and a tenth of the
   elements are wrong, some by 20 bounds. Code that sorts gets up to 1,000 more pairs, for the orders of its ties.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.core.devices import absent_dtypes
from accel.core.placement import to_numpy
from accel.reference.errors import Errors
from accel.reference.noise import Noise
from accel.reference.replaying import Diverged, Player, widest
from accel.reference.roundings import CUDNN_TF32, Model, unit_of
from accel.reference.tape import Program, Tape, Tensors, UnusableReference, as_numbers, record
from refimpl.cases.probing import Untestable
from refimpl.core.arrays import widen
from refimpl.core.dtypes import COMPLEX, FORMATS, Array, name_of
from refimpl.verdict.check import allowance_note, curing_allowance
from refimpl.verdict.expected import Truth
from refimpl.verdict.judge import failure, judge
from refimpl.verdict.verdict import Judgement, Verdict

# Noisy runs, and pairs of loud ones: at first, and before a failure stands.
_FIRST_LOOK, _CLOSER_LOOK = (8, 1), (32, 8)
# One order of several equal numbers is rarer than one side of a threshold. So many more pairs are run at a time, for as
# long as they find new jumps.
_FOR_TIES, _MOST_FOR_TIES = 128, 1024
_GAIN = 8.0  # of a loud run: a branch that is three deviations from its threshold flips in two pairs of three
_CPU = torch.device("cpu")
TF32_BY_SETTINGS = "TF32 is allowed, since torch's settings let the reference use it"
_BEYOND_DOUBT = 20.0  # bounds. Eight runs give so low an estimate of a deviation for one element in 10¹⁶
_MANY = 10  # elements, and one in so many
_NEAR = 2.0**-4  # eight units in the last place of bfloat16
_DIVERGED = "cases in which rounding decides the reference's control flow"


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """A block that leaves the caller's random numbers alone, and is outside any inference mode."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"), torch.inference_mode(False):
        yield


def storage_type(tensors: Iterable[Tensor]) -> torch.dtype:
    """The narrowest float dtype among them, which is what a kernel's matrix units and stored intermediates have."""
    floats = [x for x in tensors if name_of(x.dtype) in (*FORMATS, *COMPLEX)]
    dtypes = [x.dtype.to_real() for x in [x for x in floats if x.ndim] or floats]
    return max(dtypes, key=unit_of, default=torch.float32)


class Sampled:
    """The results of a program on some inputs, which lie on the kernel's device and are never changed.

    `dtype` is the kernel's storage type. If the program's batch is so many `repeats` of a smaller one, `shortcut` gives
    the same results from that one. If the program `is_on_trial`, its own run gives the dtypes and widens no bound.
    `place` is where the truth is computed, if that is not the kernel's device.
    """

    def __init__(
        self,
        program: Program,
        inputs: Tensors,
        dtype: torch.dtype,
        shortcut: Program | None = None,
        repeats: int = 1,
        *,
        is_on_trial: bool = False,
        place: torch.device | None = None,
    ) -> None:
        self.program, self.dtype, self.repeats, self.is_on_trial = program, dtype, repeats, is_on_trial
        self.device = max((x.device for x in inputs.values()), key=lambda each: each.type != "cpu", default=_CPU)
        place = place or (_CPU if "float64" in absent_dtypes(self.device) else self.device)
        with undisturbed(self.device):
            self._own = [self._own_run(_copies(inputs))]
            self.tape = record(shortcut or program, _on(inputs, place))
        self.dtypes = {slot: name_of(x.dtype) for slot, x in self._own[0].items()}
        self.by_settings = frozenset(_settings_allowances(self.tape, self.device) if dtype == torch.float32 else ())
        self._plain = Model(self.tape, dtype, self.by_settings, repeats)  # it refuses some tapes
        self._player = Player(self.tape, place)
        self._given, self._inputs = inputs, self._widened(inputs)
        self._truth = self._replayed(self._inputs)
        self.values = _to_host(self._truth)
        self._look = _FIRST_LOOK
        self._truths: dict[frozenset[str], tuple[Model, dict[str, Truth]]] = {}

    def _own_run(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {slot: x.detach() for slot, x in self.program(inputs).items()}

    def _widened(self, inputs: Tensors) -> dict[str, Tensor]:
        moved = _on(inputs, self._player.device)
        return {name: x.detach().to(widest(x.dtype), copy=True).contiguous() for name, x in moved.items()}

    def _replayed(self, inputs: Tensors, noise: Noise | None = None) -> dict[str, Tensor]:
        try:
            with torch.autocast(self._player.device.type, enabled=False):
                return self._player.run(inputs, noise)
        except Diverged:
            raise Untestable(_DIVERGED) from None

    def values_at(self, inputs: Tensors) -> dict[str, Array]:
        """The truth at other inputs of the same shapes, along the same path."""
        return _to_host(self._replayed(self._widened(inputs)))

    def check_usable(self) -> None:
        """Raise if the recorded operators are not all that the reference did."""
        for slot, place in self.tape.results.items():
            is_unseen = place.is_real and place.storage in self.tape.constants
            lost = self._truth[slot].isnan().cpu() & as_numbers(self._own[0][slot]).isfinite().cpu()
            if lost.sum() > lost.numel() / 2 or (is_unseen and not self.tape.steps):
                raise UnusableReference(f"it cannot run in float64: torch's operators do not compute its {slot}.")

    def is_beyond_doubt(self, verdict: Verdict) -> bool:
        """More samples cannot excuse many elements that are many bounds off, unless a result can jump.

        A few may lie just past a ReLU's kink, where no run has moved them yet.
        """
        gross = (each for each in verdict.outputs if each.slot in self.values and each.usage > _BEYOND_DOUBT)
        is_widespread = (x.wrong is None or x.wrong.sum() > max(_MANY, x.wrong.size / _MANY) for x in gross)
        return self._plain.is_continuous and any(is_widespread)

    def look_closer(self, placed: dict[str, Tensor] | None = None) -> bool:
        """Take more samples, and run the reference again. `placed` are the inputs as the kernel had them."""
        if is_new := placed is not None or self._look != _CLOSER_LOOK:
            self._look = _CLOSER_LOOK
            with undisturbed(self.device):
                self._own[1:] = [] if self.is_on_trial else [self._own_run(placed or _copies(self._given))]
            self._truths.clear()
        return is_new

    def truths(self, allow: frozenset[str]) -> dict[str, Truth]:
        if allow not in self._truths:
            model = Model(self.tape, self.dtype, allow | self.by_settings, self.repeats) if allow else self._plain
            # Most allowances change nothing for a given program.
            alike = (truths for other, truths in self._truths.values() if other.is_like(model))
            found = next(alike, None) or {s: self._as_truth(s, x, model) for s, x in self._sample(model).items()}
            self._truths[allow] = model, found
        return self._truths[allow][1]

    def _sample(self, model: Model) -> dict[str, Errors]:
        (runs, pairs), found = self._look, {slot: Errors(truth) for slot, truth in self._truth.items()}
        for seed in range(runs):
            for slot, x in self._replayed(self._inputs, noise := Noise(model, seed)).items():
                found[slot].add_run(x, is_wild=noise.has_scrambled)
        self._add_pairs(model, found, range(runs, runs + pairs))
        if self._look == _CLOSER_LOOK and any(each and each.breaks_ties for each in model.roundings):
            for start in range(runs + pairs, _MOST_FOR_TIES, _FOR_TIES):
                known = [each.jumped for each in found.values()]
                self._add_pairs(model, found, range(start, start + _FOR_TIES))
                if known == [each.jumped for each in found.values()]:
                    break
        return found

    def _add_pairs(self, model: Model, found: dict[str, Errors], seeds: range) -> None:
        for seed in seeds:
            with contextlib.suppress(Untestable):
                up, down = (self._replayed(self._inputs, Noise(model, seed, gain)) for gain in (_GAIN, -_GAIN))
                for slot, errors in found.items():
                    errors.add_pair(up[slot], down[slot])

    def _as_truth(self, slot: str, errors: Errors, model: Model) -> Truth:
        truth, trusted = self._truth[slot], [] if self.is_on_trial else self._own
        owns = [as_numbers(x[slot]).to(truth.device) for x in trusted if slot in x and x[slot].shape == truth.shape]
        return errors.as_truth(self.values[slot], owns, getattr(torch, self.dtypes[slot]), flushes=model.flushes)

    def judge(self, results: Mapping[str, Array], allow: frozenset[str]) -> Verdict:
        """Of those of the program's results that are given. A failure is first looked at more closely."""

        def judged() -> Verdict:
            truths = self.truths(allow)
            return Verdict(tuple(self._judge(slot, result, truths[slot]) for slot, result in results.items()))

        verdict = judged()
        is_open = verdict.status == "fail" and not self.is_beyond_doubt(verdict)
        return judged() if is_open and self.look_closer() else verdict

    @property
    def remark(self) -> str:
        """What a user should know about a pass."""
        return TF32_BY_SETTINGS if self.by_settings else ""

    def allowance_for(self, results: Mapping[str, Array], allow: frozenset[str]) -> str:
        """In words, the allowance that would pass failing results, if they are off by little enough to offer one."""
        is_small = all(is_near(widen(result), self.values[slot]) for slot, result in results.items())
        cure = is_small and curing_allowance(lambda more: self.judge(results, more), allow)
        return allowance_note(cure) if cure else ""

    def _judge(self, slot: str, result: Array, truth: Truth) -> Judgement:
        if name_of(result.dtype) != self.dtypes[slot]:
            return failure(slot, f"{slot} has dtype {name_of(result.dtype)}; the reference's has {self.dtypes[slot]}")
        return judge(slot, result, truth)


def _settings_allowances(tape: Tape, device: torch.device) -> Iterator[str]:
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


def _copies(tensors: Tensors) -> dict[str, Tensor]:
    return {name: x.detach().clone() for name, x in tensors.items()}


def _on(tensors: Tensors, device: torch.device) -> dict[str, Tensor]:
    return {name: x.to(device) for name, x in tensors.items()}


def is_near(result: Array, truth: Array) -> bool:
    """Whether, as a whole, it is off by no more than rounding to a narrow type could explain."""
    if result.shape != truth.shape:
        return False
    finite = np.isfinite(truth)
    return bool(np.linalg.norm((result - truth)[finite]) <= _NEAR * np.linalg.norm(truth[finite]))


def _to_host(results: Tensors) -> dict[str, Array]:
    host = {slot: to_numpy(x) for slot, x in results.items()}
    return {slot: x.astype(np.int64) if x.dtype.kind in "iu" else x for slot, x in host.items()}

"""Recording the aten operators that some torch code runs, so that they can be run again in float64.

The code runs once in its own dtypes, so it sees those that it expects and its casts show. A tensor is recorded as a
place in a storage. Views therefore need no step, and an update in place reaches every view of its tensor.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from accel.core import private_torch
from accel.core.private_modes import QuickDispatchMode
from accel.reference.trees import leaves, map_leaves
from refimpl.core.errors import InvalidInput
from refimpl.core.layouts import ALIGNMENT

Tensors = Mapping[str, Tensor]
Program = Callable[[dict[str, Tensor]], Tensors]  # from named tensors, which it may overwrite, to named results

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_EXPORTS = ("numpy", "__array__", "tolist", "__dlpack__")
_CHOOSING, _SUMMING = ("topk", "gather", "to_copy"), ("sum", "linalg_vector_norm")
_GUARDING = ("add", "clamp", "clamp_min", "to_copy")  # what is done to a sum before it divides
_RUNNING_STATISTICS = (3, 4)  # batch norm writes to these arguments, though its schema does not say so


class UnusableReference(InvalidInput):
    """The reference can give no truth at all, whatever the inputs."""


@dataclass(frozen=True, slots=True)
class Place:
    """Where a tensor lay, and the dtype that it had."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conj: bool = False
    is_neg: bool = False

    @property
    def is_real(self) -> bool:
        """Whether it holds numbers that are rounded, and not indices or flags."""
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def size(self) -> int:
        return int(torch.Size(self.shape).numel())


@dataclass(frozen=True, eq=False)
class Step:
    """One call of an aten operator, with a Place for each tensor."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    made: tuple[Place | None, ...]  # for each tensor that it was asked for, None if that is no new one
    written: tuple[Place, ...]
    answer: Any = None  # what it returned, if that was a Python number

    @functools.cached_property
    def name(self) -> str:
        return name_of_operator(self.operator)

    @functools.cached_property
    def operands(self) -> list[Place]:
        return list(leaves((self.args, self.kwargs), Place))

    @functools.cached_property
    def results(self) -> list[Place]:
        return [*filter(None, self.made), *self.written]


@dataclass(frozen=True, eq=False)
class Tape:
    steps: list[Step]
    inputs: dict[str, Place]
    constants: dict[int, Tensor]  # by storage: tensors that the code held, whole
    results: dict[str, Place]
    is_recurrent: bool
    logits: frozenset[int]  # the storages that a binary cross-entropy took as such, even if only gradients are kept
    fp8_terms: int  # of the longest product, kept or not, or 0 if nothing is in fp8

    def feeds_softmax(self, name: str) -> bool:
        """Whether an input goes straight into a softmax. The −∞ that a mask leaves is then an ordinary value."""
        holding = {self.inputs[name].storage} if name in self.inputs else set()
        for step in (step for step in self.steps if any(x.storage in holding for x in step.operands)):
            if step.name not in ("to_copy", "clone"):
                return step.name in ("softmax", "safe_softmax", "log_softmax")
            holding.add(step.results[0].storage)
        return False

    @functools.cached_property
    def renormalises(self) -> bool:
        """Whether some of a softmax's results are divided by their sum, as the weights of chosen experts are."""
        weights: set[int] = set()
        sums: set[int] = set()
        for step in self.steps:
            first, made = {x.storage for x in step.operands[:1]}, {x.storage for x in step.results}
            if step.name == "div" and step.operands[-1].storage in sums:
                return True
            if step.name == "softmax" or (first & weights and step.name in _CHOOSING):
                weights |= made
            elif (first & weights and step.name in _SUMMING) or (first & sums and step.name in _GUARDING):
                sums |= made
        return False


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def as_numbers(x: Tensor) -> Tensor:
    """torch has no arithmetic on fp8."""
    return x.float() if is_fp8(x.dtype) else x


def name_of_operator(operator: Any) -> str:
    """Its name without overload or underscores, so that `add_` and `add.Scalar` are both `add`."""
    return str(operator.overloadpacket.__name__).strip("_")


def written_by(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call of an aten operator overwrites."""
    declared = private_torch.written_arguments(operator)
    found = [args[i] if i < len(args) else kwargs.get(name) for i, name in declared.items()]
    if not declared and name_of_operator(operator).endswith("batch_norm") and args[5:6] == (True,):
        found = [args[i] for i in _RUNNING_STATISTICS]
    return list(leaves(found, Tensor))


def asked_for(result: Any, args: Sequence[Any]) -> list[Tensor]:
    """The tensors in a result. A backward's last argument may pick some gradients, and oneDNN's returns others too."""
    mask = args[-1] if args and isinstance(args[-1], list | tuple) else ()
    if isinstance(result, tuple) and len(mask) == len(result) and all(type(x) is bool for x in mask):
        result = list(itertools.compress(result, mask))
    return list(leaves(result, Tensor))


class _Recorder(QuickDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.constants: dict[int, Tensor] = {}
        self._storages: dict[int, tuple[int, Any]] = {}  # kept alive, so that no id is used twice
        self._libraries = _enabled_libraries()

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._storages

    def place_of(self, x: Tensor, *, is_made: bool = False) -> Place:
        if x.layout != torch.strided or x.is_nested or x.is_meta or type(x) not in (Tensor, torch.nn.Parameter):
            raise UnusableReference("it cannot run in float64: it has a sparse, nested, meta or subclassed tensor.")
        storage, is_known = x.untyped_storage(), self.knows(x)
        number, _ = self._storages.setdefault(id(storage), (len(self._storages), storage))
        if not (is_known or is_made):
            with private_torch.outside_dispatch_modes():
                self.constants[number] = torch.empty(0, dtype=x.dtype, device=x.device).set_(storage).clone()
        return Place(number, tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype, x.is_conj(), x.is_neg())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and name_of_operator(operator) != "lift_fresh":
            for each in leaves(args, Tensor):
                self.place_of(each)
            return operator(*args, **kwargs)
        placed = map_leaves((tuple(args), kwargs), Tensor, self.place_of)
        with _libraries(*self._libraries):
            result = operator(*args, **kwargs)
        made = tuple(None if self.knows(x) else self.place_of(x, is_made=True) for x in asked_for(result, args))
        written = tuple(map(self.place_of, written_by(operator, args, kwargs)))
        answer = result if isinstance(result, bool | int | float) and any(leaves(placed, Place)) else None
        if any(made) or written or answer is not None:
            self.steps.append(Step(operator, placed[0], placed[1], made, written, answer))
        return result


class _Watcher(TorchFunctionMode):
    """Sees what no aten operator shows. Under any such mode torch's transformer layers also avoid their fused paths."""

    is_recurrent = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        self.is_recurrent |= name in _RECURRENT
        if name in _EXPORTS and args[0].is_floating_point():
            raise UnusableReference(f"it cannot run in float64: it takes numbers out of torch with {name}().")
        return function(*args, **kwargs or {})


def _enabled_libraries() -> tuple[bool, bool]:
    return bool(torch.backends.cudnn.enabled), bool(torch.backends.mkldnn.enabled)


@contextlib.contextmanager
def _libraries(cudnn: bool, mkldnn: bool) -> Iterator[None]:
    before = _enabled_libraries()
    private_torch.enable_libraries(cudnn, mkldnn)
    try:
        yield
    finally:
        private_torch.enable_libraries(*before)


def guarded(program: Program, inputs: dict[str, Tensor]) -> Tensors:
    """torch's fused attention can end the process, or its use of the GPU, on an empty or unaligned tensor."""
    is_plain = all(x.numel() and x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0 for x in inputs.values())
    with contextlib.nullcontext() if is_plain else sdpa_kernel(SDPBackend.MATH):
        return program(inputs)


def record(program: Program, inputs: Tensors) -> Tape:
    """Run the program on copies of the inputs.

    torch is kept from choosing fused attention and the vendors' recurrent layers and norms. Those have no float64 form,
    or hide their roundings, and some are wrong (docs/pytorch.md).
    """
    recorder, watcher = _Recorder(), _Watcher()
    copies = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in inputs.items()}
    places = {name: recorder.place_of(x, is_made=True) for name, x in copies.items()}
    with _libraries(False, False), sdpa_kernel(SDPBackend.MATH), watcher, recorder:
        returned = program(copies)
    results = {slot: recorder.place_of(x) for slot, x in returned.items()}
    steps = _needed(recorder.steps, {place.storage for place in results.values()})
    for step in filter(_is_random, steps):
        raise UnusableReference(
            f"it is random: it calls {step.name}. Pass its random numbers in as inputs, or put it in eval mode."
        )
    logits = frozenset(x.args[0].storage for x in recorder.steps if x.name == "binary_cross_entropy_with_logits")
    has_fp8 = any(is_fp8(x.dtype) for step in recorder.steps for x in step.operands)
    terms = max((x.args[-1].shape[0] for x in recorder.steps if has_fp8 and x.name in ("mm", "addmm")), default=0)
    return Tape(steps, places, recorder.constants, results, watcher.is_recurrent, logits, terms)


def _needed(steps: list[Step], storages: set[int]) -> list[Step]:
    """The steps that lead to these storages, or to a number that Python read."""
    kept = []
    for step in reversed(steps):
        if step.answer is not None or any(place.storage in storages for place in step.results):
            storages.update(place.storage for place in step.operands)
            kept.append(step)
    return kept[::-1]


def _is_random(step: Step) -> bool:
    return torch.Tag.nondeterministic_seeded in step.operator.tags and not is_idle_dropout(step)


def is_idle_dropout(step: Step) -> bool:
    """Whether an operator that can draw random numbers has been told not to."""
    if step.name == "rrelu_with_noise":
        return step.args[4:5] != (True,)
    return "attention" in step.name and not any(type(x) is float and x for x in step.args)

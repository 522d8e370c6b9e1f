"""Recognising RMSNorm and LayerNorm."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import refimpl
from accel.core.devices import FEW_ELEMENTS
from accel.optimizing import probing
from accel.optimizing.probing import Seen
from accel.optimizing.replacement import Left, Replacement, kernels, lone_input, suits_kernels
from refimpl.ops.norms import SINGLE_EPSILON

_LEADING = {2: (4,), 3: (4, 3), 4: (4, 1, 2)}  # by the input's number of dimensions


class Formula(NamedTuple):
    is_centred: bool
    eps: float
    weight: str  # the parameters' names
    bias: str | None
    adds_one: bool  # to the weight, as Gemma's does

    def matches(self, seen: Seen) -> bool:
        x, weight = seen.inputs["x"], seen.inputs[self.weight] + self.adds_one
        bias = [seen.inputs[self.bias] if self.bias else None] if self.is_centred else []
        op, arguments = "layer_norm" if self.is_centred else "rms_norm", (x, x.shape[-1:], weight, *bias, self.eps)
        if len(seen.outputs) != 1 or seen.outputs[0].shape != x.shape:
            return False
        gradients = getattr(refimpl, f"{op}_backward")(seen.upstream[0], *arguments)
        return seen.agrees([getattr(refimpl, op)(*arguments)], dict(zip(filter(None, ("x", *self[2:4])), gradients)))


class Norm(Replacement):
    def __init__(self, module: nn.Module, formula: Formula, dimensions: list[int]) -> None:
        super().__init__(module)
        self.formula, self.dimensions = formula, dimensions
        self.what = f"{'layer_norm' if formula.is_centred else 'rms_norm'} with eps={formula.eps:g}"
        self.what += ", of 1 + weight" * formula.adds_one
        is_torchs = type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward)
        # A norm that is written out takes longer to launch than ours. torch's own takes some 80 µs less, both ways.
        self.fewest = 16 * FEW_ELEMENTS if is_torchs else 0
        self._result_types: dict[Any, torch.dtype] = {}

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if (x := lone_input(args, kwargs, self.fewest)) is None:
            return NotImplemented
        formula = self.formula
        parameters = [getattr(self.module, name) for name in filter(None, (formula.weight, formula.bias))]
        if x.ndim not in self.dimensions or not suits_kernels(x, *parameters):
            return NotImplemented
        if any(each.shape != x.shape[-1:] for each in parameters):
            return NotImplemented
        x = x.to(self._result_type(x, parameters[0]))
        weight, *bias = (each if each.dtype == x.dtype else each.float() for each in parameters)
        norm = kernels("norms").layer_norm if formula.is_centred else kernels("norms").rms_norm
        return norm(x, x.shape[-1], weight.float() + 1 if formula.adds_one else weight, *bias, eps=formula.eps)

    def _result_type(self, x: Tensor, weight: Tensor) -> torch.dtype:
        """Modules differ in what they make of mixed types and of autocast, so one row is tried."""
        key = x.dtype, weight.dtype, torch.is_autocast_enabled(x.device.type)
        if key not in self._result_types:
            with torch.no_grad():
                self._result_types[key] = self.original(x[(slice(1),) * (x.ndim - 1)]).dtype
        return self._result_types[key]


def recognise(module: nn.Module) -> Callable[[nn.Module], Replacement] | None:
    """A module with no children, and with one or two vectors, is tried."""
    shapes = {name: tuple(x.shape) for name, x in module.named_parameters()}
    if any(True for _ in module.children()) or len(shapes) not in (1, 2) or not probing.takes_one_input(module):
        return None
    (width, *others), *rest = set(shapes.values()) - {()} or [(0,)]
    if others or rest or width < 2 or () in shapes.values():
        return None
    if any(True for _ in module.buffers()):
        raise Left("it has buffers, which a norm of ours has not")
    runs = _runs(module, list(shapes), width)
    first = runs[3][0]
    for formula in (each for each in _formulas(list(shapes), first) if each.matches(first)):
        if 3 in (dimensions := [ndim for ndim, seen in runs.items() if all(map(formula.matches, seen))]):
            return lambda module: Norm(module, formula, dimensions)
    raise Left("its results or gradients are not those of RMSNorm or LayerNorm over the last dimension")


def _runs(module: nn.Module, names: list[str], width: int) -> dict[int, list[Seen]]:
    """By the numbers of dimensions that it takes, which must include 3."""

    def run(ndim: int, training: bool, dtype: torch.dtype) -> Seen:
        inputs = {name: probing.values(width, seed=i) for i, name in enumerate(names, 1)}
        inputs["x"] = probing.values(*_LEADING[ndim], width, seed=0, scaled=True)
        return probing.observe(lambda x, **own: probing.stand_in(module, training, **own)(x), inputs, dtype)

    runs = {3: [run(3, *each) for each in itertools.product((False, True), probing.DTYPES)]}
    for ndim in (2, 4):
        with contextlib.suppress(Left):
            runs[ndim] = [run(ndim, training, torch.float32) for training in (False, True)]
    return runs


def _formulas(names: list[str], seen: Seen) -> Iterator[Formula]:
    epsilons = [*(each for each in seen.constants if 0 < each < 1), SINGLE_EPSILON, 0.0]
    orders = [(names[0], None)] if len(names) == 1 else list(itertools.permutations(names))
    for eps, (weight, bias), is_centred, adds_one in itertools.product(epsilons, orders, (False, True), (False, True)):
        if is_centred or bias is None:
            yield Formula(is_centred, eps, str(weight), bias, adds_one)

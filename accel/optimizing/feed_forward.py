"""Recognising gated feed-forward layers, and GELUs that are written out."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import refimpl
from accel.core import private_torch
from accel.core.devices import FEW_ELEMENTS
from accel.core.private_modules import has_hooks
from accel.core.private_torch import version_of
from accel.optimizing import probing
from accel.optimizing.probing import Seen
from accel.optimizing.replacement import Left, Replacement, kernels, lone_input, suits_kernels

_GATES: dict[str, tuple[str, dict[str, str]]] = {
    "swiglu": ("swiglu", {}),
    "geglu": ("geglu", {"approximate": "none"}),
    "geglu with tanh": ("geglu", {"approximate": "tanh"}),
}
_WIDTH = 16  # for a child that does not say its own


class Wiring(NamedTuple):
    """The names of the children that a gated layer calls."""

    first: tuple[str, ...]  # on the input: two, or one whose result has two halves
    then: tuple[str, ...]  # in turn, on the gated product
    gate: int = 0  # which of the two results or halves that is
    kind: str = ""


def _making_again(y: Tensor, make: Callable[[], Tensor]) -> Any:
    """A block in which autograd saves no view of y, and makes y again in the backward."""
    original = weakref.ref(y)

    def pack(x: Tensor) -> Any:
        is_view = private_torch.base_of(x) is original() and not version_of(x)
        return (x.shape, x.stride(), x.storage_offset()) if is_view else x.detach()

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda x: x if isinstance(x, Tensor) else make().as_strided(*x)
    )


class GatedLayer(Replacement):
    saves_memory = False  # by making its product again in the backward

    def __init__(self, module: nn.Module, wiring: Wiring) -> None:
        super().__init__(module)
        self.wiring, self.what = wiring, wiring.kind
        self.skipped = [name for name, _ in module.named_children() if name not in (*wiring.first, *wiring.then)]

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The children are called as ever, so they may have hooks, adapters or sharded weights."""
        x, module, (first, then, gate, kind) = lone_input(args, kwargs, FEW_ELEMENTS // 4), self.module, self.wiring
        if x is None or any(has_hooks(getattr(module, name)) for name in self.skipped):
            return NotImplemented
        parts = [getattr(module, name)(x) for name in first]
        a, b = parts if len(parts) == 2 else parts[0].chunk(2, -1)
        if not (suits_kernels(a, b) and (a.shape, a.dtype) == (b.shape, b.dtype)):
            return self._with_results(x, dict(zip(first, parts)))
        op, options = _GATES[kind]
        product = functools.partial(getattr(kernels("gated"), op), *((b, a) if gate else (a, b)), **options)
        y = product()
        is_made_again = self.saves_memory and y.requires_grad and not private_torch.has_saved_tensor_hooks()
        with _making_again(y, product) if is_made_again else contextlib.nullcontext():
            for name in then:
                y = getattr(module, name)(y)
        return y

    def _with_results(self, x: Tensor, results: dict[str, Tensor]) -> Any:
        """The module's own code, without calling again the children that have run."""
        children = dict(self.module.named_children()) | {name: lambda _, y=y: y for name, y in results.items()}
        return probing.stand_in(self.module, self.module.training, **children)(x)


def recognise_gated(module: nn.Module) -> Callable[[nn.Module], Replacement] | None:
    """A module is tried if two or three of its children are matrices, and it takes one input."""
    layers = {name: child for name, child in module.named_children() if any(True for _ in child.parameters())}
    widths = {name: getattr(child, "out_features", None) for name, child in layers.items()}
    if len(layers) not in (2, 3) or not all(widths.values()) or not probing.takes_one_input(module):
        return None
    if any(True for _ in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
        raise Left("it has parameters or buffers of its own, beside its matrices")
    runs = [_run(module, layers, *each) for each in itertools.product((False, True), probing.DTYPES)]
    for wiring in _wirings(runs[0][0]):
        if all(calls[:2] == wiring[:2] and _matches(wiring, seen) for calls, seen in runs):
            return lambda module: GatedLayer(module, wiring)
    raise Left("it is not a SwiGLU or a GeGLU between its matrices")


def _run(module: nn.Module, layers: dict[str, nn.Module], training: bool, dtype: torch.dtype) -> tuple[Wiring, Seen]:
    """Each matrix and dropout is replaced by a stub, which shows what reaches it and gives numbers of our own."""
    dropouts = [name for name, child in module.named_children() if type(child) is nn.Dropout]
    width = getattr(next(iter(layers.values())), "in_features", _WIDTH)
    inputs = {
        name: probing.values(4, 2, int(child.out_features), seed=i, scaled=i % 2 == 0)  # type: ignore[arg-type]
        for i, (name, child) in enumerate(layers.items())
    }
    first: list[str] = []
    then: list[str] = []

    def program(**given: Tensor) -> Tensor:
        x, passed = probing.values(4, 2, width, seed=9).to(dtype), list[Tensor]()

        def stub(name: str, y: Tensor) -> Tensor:
            if y is x and not then and name in layers:
                first.append(name)
                return given[name].clone()
            if passed and y is not passed[-1]:
                raise Left("it does more between its last layers than to pass results on")
            then.append(name)
            passed.extend([y, given[name].clone() if name in layers else y.clone()])
            return passed[-1]

        stubs = {name: functools.partial(stub, name) for name in (*layers, *dropouts)}
        out = probing.stand_in(module, training, **stubs)(x)
        if not passed or out is not passed[-1] or any(map(version_of, (out, x))):
            raise Left("its result is not that of its last layer")
        return passed[0]

    seen = probing.observe(program, inputs, dtype)
    return Wiring(tuple(first), tuple(then)), seen


def _wirings(calls: Wiring) -> Iterator[Wiring]:
    if len(calls.first) in (1, 2):
        yield from (calls._replace(gate=gate, kind=kind) for gate in (0, 1) for kind in _GATES)


def _matches(wiring: Wiring, seen: Seen) -> bool:
    parts, (op, options) = [seen.inputs[name] for name in wiring.first], _GATES[wiring.kind]
    half, order = parts[0].shape[-1] // 2, slice(None, None, -1 if wiring.gate else 1)
    operands = (parts if len(parts) == 2 else [parts[0][..., :half], parts[0][..., half:]])[order]
    if not operands[0].shape == operands[1].shape == seen.outputs[0].shape:
        return False
    found = list(getattr(refimpl, f"{op}_backward")(seen.upstream[0], *operands, **options))[order]
    gradients = found if len(parts) == 2 else [np.concatenate(found, -1)]
    return seen.agrees([getattr(refimpl, op)(*operands, **options)], dict(zip(wiring.first, gradients)))


class Gelu(Replacement):
    def __init__(self, module: nn.Module, approximate: str, is_torchs: bool) -> None:
        super().__init__(module)
        self.fewest = FEW_ELEMENTS if is_torchs else 0  # one that is written out takes longer to launch than ours
        self.approximate, self.what = approximate, "gelu with tanh" if approximate == "tanh" else "gelu"

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = lone_input(args, kwargs, self.fewest)
        # Under autocast, code that is written out may give float32.
        if x is None or torch.is_autocast_enabled(x.device.type):
            return NotImplemented
        return kernels("activations").gelu(x, self.approximate)


def recognise_gelu(module: nn.Module) -> Callable[[nn.Module], Replacement] | None:
    """Any module that holds nothing is tried. Most of those are not meant to be a GELU, so none is reported as left."""
    contents = (*module.children(), *module.parameters(), *module.buffers())
    if contents or not probing.takes_one_input(module):
        return None

    def run(training: bool, dtype: torch.dtype) -> Seen:
        inputs = {"x": probing.values(4, 3, 64, seed=0, scaled=True)}
        return probing.observe(lambda x: probing.stand_in(module, training)(x), inputs, dtype)

    def matches(seen: Seen, approximate: str) -> bool:
        x, is_alike = seen.inputs["x"], [y.shape for y in seen.outputs] == [seen.inputs["x"].shape]
        gradient = is_alike and refimpl.gelu_backward(seen.upstream[0], x, approximate)
        return is_alike and seen.agrees([refimpl.gelu(x, approximate)], {"x": gradient})  # type: ignore[dict-item]

    try:
        runs = [run(*each) for each in itertools.product((False, True), probing.DTYPES)]
    except Left:
        return None
    found = (each for each in ("none", "tanh") if all(matches(seen, each) for seen in runs))
    is_torchs = any(step.name == "gelu" for step in runs[0].tape.steps)
    return next((functools.partial(Gelu, approximate=each, is_torchs=is_torchs) for each in found), None)

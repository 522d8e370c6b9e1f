"""Meeting one call's gradients in a model's backward."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.core import private_torch
from accel.core.traced import is_batched, is_transformed
from accel.models.nests import laid_out

# Takes an upstream gradient for each output, and the inputs' gradients by name.
Receiver = Callable[[Sequence[Tensor], Mapping[str, Tensor]], None]


class Awaited:
    """The gradients of inputs that only one call uses. It is made before the call, which may overwrite them."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._names = list(inputs)
        self._upstream: dict[int, Tensor] = {}
        self._outputs: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._receive: Receiver | None = None
        if inputs:
            torch.autograd.graph.register_multi_grad_hook(list(inputs.values()), self._arrive)

    def expect(self, outputs: Sequence[Tensor], receive: Receiver) -> None:
        self._outputs, self._receive = [(y.shape, y.dtype, y.device) for y in outputs], receive
        for i, y in enumerate(outputs):
            if y.requires_grad:
                y.register_hook(functools.partial(self._keep, i))

    def _keep(self, position: int, gradient: Tensor | None) -> None:
        """A copy, since a kernel's backward may overwrite it."""
        if gradient is not None and not (is_batched(gradient) or is_transformed()):
            with private_torch.outside_dispatch_modes():
                self._upstream[position] = laid_out(gradient.detach(), gradient)

    def _arrive(self, gradients: Sequence[Tensor | None]) -> None:
        kept, self._upstream = self._upstream, {}
        found = {name: x for name, x in zip(self._names, gradients) if x is not None}
        if kept and found and self._receive:
            with private_torch.outside_dispatch_modes():
                upstream = [
                    kept[i] if i in kept else torch.zeros(shape, dtype=dtype, device=device)
                    for i, (shape, dtype, device) in enumerate(self._outputs)
                ]
            self._receive(upstream, found)


def reached(outputs: Sequence[Tensor], ends: Sequence[Any] = ()) -> set[Any]:
    """The nodes of autograd's graph that lead to the outputs, back as far as `ends`."""
    found: set[Any] = set()
    waiting: list[Any] = [y.grad_fn for y in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [] if node in ends else [earlier for earlier, _ in node.next_functions]
    return found

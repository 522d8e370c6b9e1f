"""Finding out what some torch code computes, by running it on the CPU with tensors of our own.

The run is recorded and replayed in float64 with its casts lifted, as a reference is. So it can be held to the oracle
far more closely than its own roundings would allow.
"""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from accel.core import private_modules
from accel.optimizing.replacement import Left
from accel.reference import rules
from accel.reference.replaying import Player
from accel.reference.tape import Tape, record
from accel.reference.trees import leaves
from refimpl.core.dtypes import Array

DTYPES = (torch.float32, torch.bfloat16)
_SCALES = (1e-4, 1e-2, 1.0, 30.0)  # the first shows an epsilon, and the last an activation's tails
_CLOSE = 1e-6  # of a row's largest number. A constant that is written to seven digits passes
# No test of values could find every threshold, so code that has one is never taken for an operator that has none.
_DECIDING = rules.STEPPED | {"clamp", "clamp_min", "clamp_max", "hardtanh", "relu", "minimum", "maximum", "nan_to_num"}
_DECIDING |= {"where", "masked_fill", "gt", "ge", "lt", "le", "eq", "ne"}


class Seen(NamedTuple):
    inputs: dict[str, Array]
    upstream: list[Array]
    outputs: list[Array]
    gradients: dict[str, Array]
    tape: Tape

    @property
    def constants(self) -> list[float]:
        return list(dict.fromkeys(x for step in self.tape.steps for x in leaves((step.args, step.kwargs), float)))

    def agrees(self, outputs: Sequence[Array], gradients: Mapping[str, Array | None]) -> bool:
        pairs = [*zip(self.outputs, outputs, strict=True), *((self.gradients[n], x) for n, x in gradients.items())]
        return all(truth is not None and _is_close(found, truth) for found, truth in pairs)


def _is_close(found: Array, truth: Array) -> bool:
    return found.shape == truth.shape and bool(
        (np.abs(found - truth) <= _CLOSE * np.abs(truth).max(-1, keepdims=True)).all()
    )


def values(*shape: int, seed: int, scaled: bool = False) -> Tensor:
    """If they are `scaled`, the first axis must have four places, each of which gets its own size."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return (x + 0.5) * x.new_tensor(_SCALES).view(-1, *[1] * (x.ndim - 1)) if scaled else x


def observe(function: Callable[..., Any], inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Seen:
    """The function takes the inputs by keyword. It raises `Left` if that fails, or is not a smooth function of them."""
    upstream: list[Tensor] = []

    def program(given: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = list(leaves(function(**{name: x.requires_grad_() for name, x in given.items()}), Tensor))
        upstream.extend(drawn[: y.numel()].view(y.shape).to(y.dtype) for y in outputs)
        gradients = torch.autograd.grad(outputs, list(given.values()), upstream, materialize_grads=True)
        return {**{f"output {i}": y for i, y in enumerate(outputs)}, **dict(zip(given, gradients))}

    inputs = {name: x.to(dtype) for name, x in inputs.items()}
    drawn = values(max(x.numel() for x in inputs.values()), seed=99).bfloat16().float()
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.autocast("cpu", enabled=False):
                tape = record(program, inputs)
        wide = {name: x.double().contiguous() for name, x in inputs.items()}
        found = {name: x.numpy() for name, x in Player(tape, torch.device("cpu")).run(wide).items()}
    except Left:
        raise
    except Exception as error:
        raise Left(f"it could not be tried: {str(error).partition(chr(10))[0] or type(error).__name__}") from None
    if deciding := [step.name for step in tape.steps if step.name in _DECIDING or step.answer is not None]:
        raise Left(f"it has a step that ours lacks: {deciding[0]}")
    gradients = {name: found.pop(name) for name in inputs}
    arrays = {name: x.numpy() for name, x in wide.items()}
    return Seen(arrays, [x.double().numpy() for x in upstream], list(found.values()), gradients, tape)


def stand_in(module: nn.Module, training: bool, **replaced: Any) -> Any:
    """A copy that runs the class's own code with no hooks, and has these in the place of parameters or children."""
    twin = copy.copy(module)
    private_modules.forget_contents(twin)
    vars(twin).pop("forward", None)
    for name, child in module.named_children():
        twin.add_module(name, _Calling(replaced.pop(name)) if name in replaced else stand_in(child, training))
    vars(twin).update(replaced, training=training)
    return twin


class _Calling(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def takes_one_input(module: nn.Module) -> bool:
    return inspect.isfunction(forward := type(module).forward) and required_arguments(forward) == 2

"""The three optimizer kernels of a backend, made from its two step functions."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from accel.core.tensor_lists import examined
from accel.core.traced import is_traced
from accel.dispatch.registry import register
from refimpl.core.operators import find_operator
from refimpl.ops.optimizers.reference import Settings

# Takes the settings, the steps, and the lists to update: parameters, gradients, then whatever state is in use.
# Every list is `Examined`.
Step = Callable[..., None]

GRADIENTS = 1  # their place among the lists


def register_steps(adam: Step, adagrad: Step, dtypes: Sequence[str] = (), **declaration: Any) -> None:
    """Each list may have any of `dtypes`, which are by default all that the operator has."""
    for op, step, fixed in (
        ("fused_adam", adam, {}),
        ("fused_adamw", adam, {"decoupled": True}),
        ("fused_adagrad", adagrad, {}),
    ):
        spec = find_operator(op).spec
        mixed = dict.fromkeys(spec.in_place, dtypes or spec.dtypes)
        register(op, dtypes=mixed, **declaration)(_kernel(op, step, fixed, declaration["backend"]))


def _kernel(op: str, step: Step, fixed: dict[str, Any], backend: str) -> Callable[..., None]:
    traced = _as_operator(f"{backend}_{op}", step)

    def kernel(*lists: list[Tensor], **options: Any) -> None:
        settings = Settings(**options, **fixed)
        steps, used = lists[-1], lists[:-1][: settings.lists_used]
        with torch.no_grad():
            if not is_traced(steps[0]):
                steps, *updated = found = list(map(examined, (steps, *used)))
                if not any(each.form.has_wrappers for each in found):
                    step(settings, steps, *updated)
                    if settings.grad_scale is None:
                        del updated[GRADIENTS]
                    return torch.autograd.graph.increment_version(list(itertools.chain(*updated)))
            given = list(vars(settings).values())
            numbers = [math.nan if x is None or isinstance(x, Tensor) else float(x) for x in given]
            tensors = [x if isinstance(x, Tensor) else None for x in given]
            traced(list(itertools.chain(*used)), list(steps), numbers, tensors)
        return None

    kernel.__name__ = kernel.__qualname__ = op
    return kernel


def _as_operator(name: str, step: Step) -> Any:
    """It takes the lists end to end. Each setting is a tensor, or else a number, or with NaN there, None."""

    def run(updated: list[Tensor], steps: list[Tensor], numbers: list[float], tensors: list[Tensor | None]) -> None:
        given: list[Any] = [x if x is not None or math.isnan(number) else number for number, x in zip(numbers, tensors)]
        given = [bool(x) if field.type is bool else x for x, field in zip(given, fields(Settings))]
        lists = (updated[i : i + len(steps)] for i in range(0, len(updated), len(steps)))
        step(Settings(*given), *map(examined, (steps, *lists)))

    return torch.library.custom_op(f"accel::{name}", run, mutates_args=["updated"])

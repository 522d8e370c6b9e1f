"""The three optimizer kernels of a backend, made from its two step functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from accel.registry import register
from refimpl.operators import find_operator
from refimpl.ops.optimizers import Settings

# Takes the settings, the steps, and the lists to update: parameters, gradients, then whatever state is in use.
Step = Callable[..., None]


def register_steps(adam: Step, adagrad: Step, dtypes: Sequence[str] = (), **declaration: Any) -> None:
    """Each list may have any of `dtypes`, which are by default all that the operator has."""
    for op, step, fixed in (
        ("fused_adam", adam, {}),
        ("fused_adamw", adam, {"decoupled": True}),
        ("fused_adagrad", adagrad, {}),
    ):
        spec = find_operator(op).spec
        mixed = dict.fromkeys(spec.in_place, dtypes or spec.dtypes)
        register(op, dtypes=mixed, **declaration)(_kernel(op, step, fixed))


def _kernel(op: str, step: Step, fixed: dict[str, Any]) -> Callable[..., None]:
    def kernel(*lists: list[torch.Tensor], **options: Any) -> None:
        *updated, steps = lists
        settings = Settings(**options, **fixed)
        with torch.no_grad():
            step(settings, steps, *updated[: settings.lists_used])

    kernel.__name__ = kernel.__qualname__ = op
    return kernel

"""Optimizer steps on CPU tensors, each in one pass over memory."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.backends.optimizer_kernels import register_steps
from refimpl.ops.optimizers import Settings, bias_correction

_CHUNK = 1 << 18


def _adam(s: Settings, steps: list[Tensor], *lists: list[Tensor]) -> None:
    from accel.backends.numba_backend.optimizer_loops import adam  # numba takes a second to import

    lr, beta1, beta2, decay, eps = map(float, (s.lr, s.beta1, s.beta2, s.weight_decay, s.eps))

    def scalars(t: float) -> list[float]:
        with np.errstate(all="ignore"):
            corrections = [lr / bias_correction(beta1, t), 1 / np.sqrt(bias_correction(beta2, t))]
        return [1 - lr * decay * s.decoupled, beta1, 1 - beta1, beta2, 1 - beta2, *corrections, eps]

    _run(adam, scalars, s, steps, lists if s.amsgrad else (*lists, lists[-1]), s.amsgrad)


def _adagrad(s: Settings, steps: list[Tensor], *lists: list[Tensor]) -> None:
    from accel.backends.numba_backend.optimizer_loops import adagrad

    def scalars(t: float) -> list[float]:
        divisor = 1 + (t - 1) * float(s.lr_decay)
        return [float(s.lr) / divisor if divisor else math.inf, float(s.eps)]

    _run(adagrad, scalars, s, steps, lists)


def _run(
    loop: Any, scalars: Callable[[float], list[float]], s: Settings, steps: list[Tensor], lists: Any, *flags: bool
) -> None:
    from refimpl.jit.loops import on_all_cores

    if s.skips:
        return
    scaled = s.grad_scale is not None
    shared = [1.0 if s.grad_scale is None else s.grad_scale.item(), -1.0 if s.maximize else 1.0]
    shared.append(0.0 if s.decoupled else float(s.weight_decay))
    for step, *tensors in zip(steps, *lists):
        with _flat(tensors, unchanged=() if scaled else (1,)) as arrays:
            numbers = np.array([*shared, *scalars(step.item())], arrays[0].dtype)

            def piece(start: int, arrays: list[Any] = arrays, numbers: Any = numbers) -> None:
                loop(*(each[start : start + _CHUNK] for each in arrays), numbers, scaled, *flags)

            on_all_cores(piece, range(0, arrays[0].size, _CHUNK))


@contextlib.contextmanager
def _flat(tensors: list[Tensor], unchanged: tuple[int, ...]) -> Iterator[list[Any]]:
    """The tensors as flat arrays of float32 or float64. Any that had to be copied is copied back afterwards."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    staged = {id(x): x.detach().to(dtype).contiguous() for x in tensors}
    yield [staged[id(x)].view(-1).numpy() for x in tensors]
    for i, tensor in enumerate(tensors):
        if i in unchanged:
            continue
        if staged[id(tensor)].data_ptr() == tensor.data_ptr():
            torch.autograd.graph.increment_version(tensor)
        else:
            tensor.copy_(staged[id(tensor)])


register_steps(_adam, _adagrad, backend="numba", devices=["cpu"], priority=10)

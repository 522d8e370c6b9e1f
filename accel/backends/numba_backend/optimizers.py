"""Optimizer steps on CPU tensors, each in one pass over memory."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.backends.optimizer_kernels import register_steps
from refimpl.dtypes import Array, name_of
from refimpl.ops.optimizers import Settings, bias_correction

_CHUNK = 1 << 19  # elements in a thread's task; with fewer in all, the calling thread works alone
_GRADIENTS = 1  # their place among the lists


def _adam(s: Settings, steps: list[Tensor], *lists: list[Tensor]) -> None:
    from accel.backends.numba_backend.optimizer_loops import adam, amsgrad  # numba takes a second to import

    lr, beta1, beta2, decay, eps = map(float, (s.lr, s.beta1, s.beta2, s.weight_decay, s.eps))

    def scalars(t: float) -> list[float]:
        with np.errstate(all="ignore"):
            corrections = [lr / bias_correction(beta1, t), 1 / np.sqrt(bias_correction(beta2, t))]
        return [1 - lr * decay * s.decoupled, beta1, 1 - beta1, beta2, 1 - beta2, *corrections, eps]

    _run(amsgrad if s.amsgrad else adam, scalars, s, steps, lists)


def _adagrad(s: Settings, steps: list[Tensor], *lists: list[Tensor]) -> None:
    from accel.backends.numba_backend.optimizer_loops import adagrad

    def scalars(t: float) -> list[float]:
        divisor = 1 + (t - 1) * float(s.lr_decay)
        return [float(s.lr) / divisor if divisor else math.inf, float(s.eps)]

    _run(adagrad, scalars, s, steps, lists)


def _run(loop: Any, scalars: Callable[[float], list[float]], s: Settings, steps: list[Tensor], lists: Any) -> None:
    if s.skips:
        return
    scaled = s.grad_scale is not None
    shared = [1.0 if s.grad_scale is None else s.grad_scale.item(), -1.0 if s.maximize else 1.0]
    shared.append(0.0 if s.decoupled else float(s.weight_decay))
    dtype = torch.promote_types(lists[0][0].dtype, torch.float32)
    numbers = functools.cache(lambda t: np.array([*shared, *scalars(t)], name_of(dtype)))
    in_place = []
    for step, *tensors in zip(steps, *lists):
        staged = [x if x.dtype == dtype and x.is_contiguous() else x.to(dtype).contiguous() for x in tensors]
        task = (numbers(step.item()), scaled, [x.numpy().ravel() for x in staged])
        if all(map(operator.is_, staged, tensors)):
            in_place.append(task)
            continue
        _on_all_cores(loop, [task])  # at once, so that only one position's copies exist at a time
        for i, (tensor, copy) in enumerate(zip(tensors, staged)):
            if copy is not tensor and (scaled or i != _GRADIENTS):
                tensor.copy_(copy)
    _on_all_cores(loop, in_place)
    changed = (x for i, members in enumerate(lists) if scaled or i != _GRADIENTS for x in members)
    torch.autograd.graph.increment_version(changed)


def _on_all_cores(loop: Any, tasks: list[tuple[Array, bool, list[Array]]]) -> None:
    """Large tensors are cut and small ones are gathered, into bundles of about one size."""
    from refimpl.jit.threads import on_all_cores

    bundles: dict[int, list[Any]] = defaultdict(list)
    done = 0
    for numbers, scaled, arrays in tasks:
        size = arrays[0].size
        for start in range(0, size, _CHUNK):
            bundles[done // _CHUNK].append((numbers, scaled, arrays, start))
            done += min(size - start, _CHUNK)

    def run(bundle: list[Any]) -> None:
        for numbers, scaled, arrays, start in bundle:
            loop(numbers, scaled, *[each[start : start + _CHUNK] for each in arrays])

    on_all_cores(run, bundles.values())


register_steps(_adam, _adagrad, backend="numba", devices=["cpu"], priority=10)

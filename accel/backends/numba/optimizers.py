"""Optimizer steps on CPU tensors, each in one pass over memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.backends.optimizer_kernels import GRADIENTS, register_steps
from accel.core.tensor_lists import Examined, examined
from refimpl.core.dtypes import Array, name_of
from refimpl.ops.optimizers.reference import Settings, bias_correction

_SHARE = 1 << 18  # elements that make it worth waking another thread


def _adam(s: Settings, steps: Examined, *lists: Examined) -> None:
    from accel.backends.numba.optimizer_loops import adam  # numba takes a second to import

    lr, beta1, beta2, decay, eps = map(float, (s.lr, s.beta1, s.beta2, s.weight_decay, s.eps))

    def scalars(t: float) -> list[float]:
        with np.errstate(all="ignore"):
            corrections = [lr / bias_correction(beta1, t), 1 / np.sqrt(bias_correction(beta2, t))]
        return [1 - lr * decay * s.decoupled, beta1, 1 - beta1, beta2, 1 - beta2, *corrections, eps]

    _run(adam, scalars, s, steps, lists)


def _adagrad(s: Settings, steps: Examined, *lists: Examined) -> None:
    from accel.backends.numba.optimizer_loops import adagrad

    def scalars(t: float) -> list[float]:
        divisor = 1 + (t - 1) * float(s.lr_decay)
        return [float(s.lr) / divisor if divisor else math.inf, float(s.eps)]

    _run(adagrad, scalars, s, steps, lists)


def _run(loop: Any, scalars: Callable[[float], list[float]], s: Settings, steps: Examined, lists: Any) -> None:
    if s.skips:
        return
    scaled = s.grad_scale is not None
    shared = [1.0 if s.grad_scale is None else s.grad_scale.item(), -1.0 if s.maximize else 1.0]
    shared.append(0.0 if s.decoupled else float(s.weight_decay))
    dtype = torch.promote_types(lists[0][0].dtype, torch.float32)
    counts = list(map(Tensor.item, steps))
    by_count = {t: [*shared, *scalars(t)] for t in set(counts)}
    numbers = np.array([by_count[t] for t in counts], name_of(dtype))
    if all(each.form.dtype == dtype and each.form.is_contiguous for each in lists):
        _on_all_cores(loop, numbers, scaled, lists)
    else:
        for position, tensors in enumerate(zip(*lists)):  # so that only one position's copies exist at a time
            staged = [x.to(dtype).contiguous() for x in tensors]
            _on_all_cores(loop, numbers[position : position + 1], scaled, [examined([x]) for x in staged])
            for i, (tensor, copy) in enumerate(zip(tensors, staged)):
                if copy is not tensor and (scaled or i != GRADIENTS):
                    tensor.copy_(copy)


def _on_all_cores(loop: Any, numbers: Array, scaled: bool, lists: Sequence[Examined]) -> None:
    from accel.backends.numba.shares import new_cursor
    from refimpl._numba.threads import cores, on_all_cores

    ends = list(itertools.accumulate(lists[0].form.counts))
    table = np.array([ends, *(members.addresses for members in lists)], np.int64)
    threads = min(ends[-1] // _SHARE + 1, cores(), torch.get_num_threads())
    cursor = new_cursor(ends[-1], threads)
    on_all_cores(lambda _: loop(numbers, scaled, table, cursor), range(threads))


register_steps(_adam, _adagrad, backend="numba", devices=["cpu"], priority=10)

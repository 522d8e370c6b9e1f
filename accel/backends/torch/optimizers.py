"""Optimizer steps: torch's fused Adam where it is right, and the formulas elsewhere. Neither waits for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from accel.backends.optimizer_kernels import register_steps
from accel.backends.precision import wide
from accel.core import private_torch
from accel.core.tensor_lists import Examined
from refimpl.ops.optimizers.reference import Settings


def _adam(s: Settings, steps: Examined, *lists: Examined) -> None:
    fused = private_torch.fused_adamw if s.decoupled else private_torch.fused_adam
    if not (fused and _fused_is_right(s, steps, lists)):
        return _each(adam_formula, s, steps, lists)
    names = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize", "grad_scale", "found_inf")
    fused(*lists[:4], lists[4] if s.amsgrad else [], steps, **{name: getattr(s, name) for name in names})
    return None


def _fused_is_right(s: Settings, steps: Examined, lists: tuple[Examined, ...]) -> bool:
    """On the CPU it ignores strides. Anywhere, it needs one dtype, and its maximum for amsgrad drops NaN."""
    params = lists[0].form
    return (
        lists[0][0].is_cuda
        and not s.amsgrad
        and all(isinstance(each, float) for each in (s.lr, s.beta1, s.beta2, s.weight_decay, s.eps))
        and steps.form.dtype == torch.float32
        and all(each.form.dtype == params.dtype and each.form.is_contiguous for each in lists)
        and 0 < min(params.counts) <= max(params.counts) < 2**31
    )


def _each(
    formula: Callable[..., list[Tensor]], s: Settings, steps: list[Tensor], lists: tuple[list[Tensor], ...]
) -> None:
    skip = None if s.found_inf is None else torch.as_tensor(s.found_inf).reshape(()) == 1
    for step, p, grad, *state in zip(steps, *lists):
        dtype = wide(p).dtype
        g = grad.to(dtype) if s.grad_scale is None else grad.to(dtype) / torch.as_tensor(s.grad_scale).reshape(())
        changed = [] if s.grad_scale is None else [(grad, g)]
        g = -g if s.maximize else g
        g = g + s.weight_decay * wide(p) if s.weight_decay and not s.decoupled else g
        changed += zip((p, *state), formula(s, step.reshape(()).to(dtype), wide(p), g, *(x.to(dtype) for x in state)))
        for old, new in changed:
            old.copy_(new if skip is None else torch.where(skip, old, new.to(old.dtype)))


def adam_formula(
    s: Settings, t: Tensor, p: Tensor, g: Tensor, m: Tensor, v: Tensor, top: Tensor | None = None
) -> list[Tensor]:
    m, v = s.beta1 * m + (1 - s.beta1) * g, s.beta2 * v + (1 - s.beta2) * g * g
    top = v if top is None else torch.maximum(top, v)
    p = p * (1 - s.lr * s.weight_decay) if s.decoupled else p
    return [p - s.lr / (1 - s.beta1**t) * m / (top.sqrt() / (1 - s.beta2**t).sqrt() + s.eps), m, v, top]


def adagrad_formula(s: Settings, t: Tensor, p: Tensor, g: Tensor, total: Tensor) -> list[Tensor]:
    total = total + g * g
    return [p - s.lr / (1 + (t - 1) * s.lr_decay) * g / (total.sqrt() + s.eps), total]


def _adagrad(s: Settings, steps: list[Tensor], *lists: list[Tensor]) -> None:
    _each(adagrad_formula, s, steps, lists)


register_steps(_adam, _adagrad, backend="torch", priority=0)

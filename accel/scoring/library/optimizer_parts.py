"""Honest pieces of Adam, AdamW and Adagrad, from which the optimizer kernels are assembled."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from accel.scoring.library.parts import wide


class AdamSlot(NamedTuple):
    """One parameter with its gradient and state."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None
    step: Tensor


class AdagradSlot(NamedTuple):
    """One parameter with its gradient and state."""

    param: Tensor
    grad: Tensor
    state_sum: Tensor
    step: Tensor


@dataclass(frozen=True)
class PlainAdam:
    """The arguments of fused_adam and fused_adamw, without amsgrad, maximize or loss scaling."""

    params: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    max_exp_avg_sqs: list[Tensor]
    state_steps: list[Tensor]
    _: KW_ONLY
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float

    def slots(self) -> list[AdamSlot]:
        maxima: list[Tensor | None] = [*self.max_exp_avg_sqs] or [None] * len(self.params)
        lists = (self.params, self.grads, self.exp_avgs, self.exp_avg_sqs, maxima, self.state_steps)
        return [AdamSlot._make(tensors) for tensors in zip(*lists, strict=True)]

    def corrections(self, slot: AdamSlot) -> tuple[float, float]:
        step = slot.step.item()
        return 1 - self.beta1**step, 1 - self.beta2**step


@dataclass(frozen=True, kw_only=True)
class Adam(PlainAdam):
    """All the arguments of fused_adam and fused_adamw."""

    amsgrad: bool = False
    maximize: bool = False
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def slots(self) -> list[AdamSlot]:
        return [] if _skipped(self.found_inf) else super().slots()


@dataclass(frozen=True)
class Adagrad:
    """The arguments of fused_adagrad."""

    params: list[Tensor]
    grads: list[Tensor]
    state_sums: list[Tensor]
    state_steps: list[Tensor]
    _: KW_ONLY
    lr: float
    lr_decay: float
    weight_decay: float
    eps: float
    maximize: bool = False
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def slots(self) -> list[AdagradSlot]:
        lists = (self.params, self.grads, self.state_sums, self.state_steps)
        return [] if _skipped(self.found_inf) else [AdagradSlot._make(tensors) for tensors in zip(*lists, strict=True)]


def _skipped(found_inf: Tensor | None) -> bool:
    return found_inf is not None and found_inf.item() == 1


def descent_gradient(call: Adam | Adagrad, grad: Tensor) -> Tensor:
    """The wide gradient, unscaled and with the sign to descend along. The unscaled one is written back."""
    g = wide(grad)
    if call.grad_scale is not None:
        g = g / call.grad_scale
        grad.copy_(g)
    return -g if call.maximize else g


def update_moments(
    call: Adam, slot: AdamSlot, g: Tensor, maximum: Callable[[Tensor, Tensor], Tensor] = torch.maximum
) -> tuple[Tensor, Tensor]:
    """Store the new moments, and return the wide ones that the step uses."""
    m = call.beta1 * wide(slot.exp_avg) + (1 - call.beta1) * g
    v = call.beta2 * wide(slot.exp_avg_sq) + (1 - call.beta2) * g * g
    slot.exp_avg.copy_(m)
    slot.exp_avg_sq.copy_(v)
    if slot.max_exp_avg_sq is not None:
        v = maximum(wide(slot.max_exp_avg_sq), v)
        slot.max_exp_avg_sq.copy_(v)
    return m, v


def decayed(call: Adam | Adagrad, param: Tensor, grad: Tensor, decoupled: bool = False) -> tuple[Tensor, Tensor]:
    """The wide parameter and gradient, with weight decay applied to one of them."""
    p, g = wide(param), descent_gradient(call, grad)
    if decoupled:
        return p * (1 - call.lr * call.weight_decay), g
    return p, g + call.weight_decay * p if call.weight_decay else g


def adam_step(
    call: Adam,
    slot: AdamSlot,
    *,
    decoupled: bool = False,
    corrections: tuple[float, float] | None = None,
    maximum: Callable[[Tensor, Tensor], Tensor] = torch.maximum,
) -> None:
    p, g = decayed(call, slot.param, slot.grad, decoupled)
    m, v = update_moments(call, slot, g, maximum)
    first, second = corrections or call.corrections(slot)
    slot.param.copy_(p - call.lr * (m / first) / (v.sqrt() / second**0.5 + call.eps))


def adagrad_step(call: Adagrad, slot: AdagradSlot) -> None:
    p, g = decayed(call, slot.param, slot.grad)
    total = wide(slot.state_sum) + g * g
    slot.state_sum.copy_(total)
    slot.param.copy_(p - call.lr / (1 + (slot.step.item() - 1) * call.lr_decay) * g / (total.sqrt() + call.eps))

"""One step of Adam, AdamW and Adagrad over lists of tensors, as torch's fused kernels take it.

A kernel updates its arguments in place. A reference leaves them alone and returns the new state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.defining.references import reference


class AdamState(NamedTuple):
    params: list[Array]
    grads: list[Array]
    exp_avgs: list[Array]
    exp_avg_sqs: list[Array]
    max_exp_avg_sqs: list[Array]


class AdagradState(NamedTuple):
    params: list[Array]
    grads: list[Array]
    state_sums: list[Array]


@dataclass(frozen=True)
class Settings:
    lr: float
    weight_decay: float
    eps: float
    maximize: bool
    grad_scale: Array | None
    found_inf: Array | None
    beta1: float = 0.0
    beta2: float = 0.0
    amsgrad: bool = False
    decoupled: bool = False
    lr_decay: float = 0.0

    @property
    def skips(self) -> bool:
        return self.found_inf is not None and bool(self.found_inf.item() == 1)

    @property
    def lists_used(self) -> int:
        """Adam's fifth list takes part only under `amsgrad`."""
        return 5 if self.amsgrad else 4


@reference
def fused_adam(
    params: list[Array],
    grads: list[Array],
    exp_avgs: list[Array],
    exp_avg_sqs: list[Array],
    max_exp_avg_sqs: list[Array],
    state_steps: list[Array],
    *,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.0,
    eps: float = 1e-8,
    amsgrad: bool = False,
    maximize: bool = False,
    grad_scale: Array | None = None,
    found_inf: Array | None = None,
) -> AdamState:
    """Adam (Kingma and Ba 2015), with weight decay added to the gradient and epsilon outside the root.

        m = β₁ m + (1 − β₁) g,  v = β₂ v + (1 − β₂) g²,  p −= lr / (1 − β₁ᵗ) · m / (√v / √(1 − β₂ᵗ) + ε)

    The step t is used as given, never incremented. Gradients are first divided by `grad_scale`, and come back so.
    A `found_inf` of exactly 1 skips the step. `amsgrad` keeps and uses the largest v so far.

    >>> fused_adam([[1.0]], [[4.0]], [[0.0]], [[0.0]], [], [1], lr=0.1).params[0].round(6)
    array([0.9])
    """
    settings = Settings(lr, weight_decay, eps, maximize, grad_scale, found_inf, beta1, beta2, amsgrad)
    return AdamState(*step_all(adam, settings, state_steps, params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs))


@reference
def fused_adamw(
    params: list[Array],
    grads: list[Array],
    exp_avgs: list[Array],
    exp_avg_sqs: list[Array],
    max_exp_avg_sqs: list[Array],
    state_steps: list[Array],
    *,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.01,
    eps: float = 1e-8,
    amsgrad: bool = False,
    maximize: bool = False,
    grad_scale: Array | None = None,
    found_inf: Array | None = None,
) -> AdamState:
    """AdamW (Loshchilov and Hutter 2019): `fused_adam`, but decay first multiplies p by 1 − lr · weight_decay.

    >>> fused_adamw([[1.0]], [[0.0]], [[0.0]], [[0.0]], [], [1], lr=0.1, weight_decay=0.5).params
    [array([0.95])]
    """
    settings = Settings(lr, weight_decay, eps, maximize, grad_scale, found_inf, beta1, beta2, amsgrad, decoupled=True)
    return AdamState(*step_all(adam, settings, state_steps, params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs))


@reference
def fused_adagrad(
    params: list[Array],
    grads: list[Array],
    state_sums: list[Array],
    state_steps: list[Array],
    *,
    lr: float = 0.01,
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    eps: float = 1e-10,
    maximize: bool = False,
    grad_scale: Array | None = None,
    found_inf: Array | None = None,
) -> AdagradState:
    """Adagrad (Duchi et al. 2011), with epsilon outside the root. Steps and scaling are as in `fused_adam`.

        sum += g²,  p −= lr / (1 + (t − 1) · lr_decay) · g / (√sum + ε)

    >>> fused_adagrad([[1.0]], [[3.0]], [[16.0]], [1], lr=1.0).params[0].round(6)
    array([0.4])
    """
    settings = Settings(lr, weight_decay, eps, maximize, grad_scale, found_inf, lr_decay=lr_decay)
    return AdagradState(*step_all(adagrad, settings, state_steps, params, grads, state_sums))


def adam(s: Settings, t: Any, p: Array, grad: Array, m: Array, v: Array, top: Array | None = None) -> list[Array]:
    grad, g = gradient(s, p, grad)
    if s.decoupled:
        p = p * (1 - s.lr * s.weight_decay)
    m = s.beta1 * m + (1 - s.beta1) * g
    v = s.beta2 * v + (1 - s.beta2) * g * g
    top = v if top is None else np.maximum(top, v)
    denominator = np.sqrt(top) / np.sqrt(bias_correction(s.beta2, t)) + s.eps
    return [p - s.lr / bias_correction(s.beta1, t) * m / denominator, grad, m, v, top]


def adagrad(s: Settings, t: Any, p: Array, grad: Array, total: Array) -> list[Array]:
    grad, g = gradient(s, p, grad)
    total = total + g * g
    return [p - s.lr / (1 + (t - 1) * s.lr_decay) * g / (np.sqrt(total) + s.eps), grad, total]


def gradient(s: Settings, p: Array, grad: Array) -> tuple[Array, Array]:
    """The gradient that is written back, and the one that the step follows."""
    grad = grad.copy() if s.grad_scale is None else grad / s.grad_scale.item()
    g = -grad if s.maximize else grad
    return grad, g + s.weight_decay * p if s.weight_decay and not s.decoupled else g


def bias_correction(beta: float, t: Any) -> Any:
    """1 − βᵗ, which cancels for β near 1 if it is computed as written."""
    return -np.expm1(t * np.log(beta)) if beta else np.float64(t != 0)


def step_all(update: Callable[..., list[Any]], s: Settings, steps: list[Any], *lists: list[Any]) -> list[list[Any]]:
    """Apply `update` at each position of the lists."""
    new = [[each.copy() for each in members] for members in lists]
    for i, t in enumerate([] if s.skips else steps):
        updated = update(s, np.float64(t.item()), *(members[i] for members in lists[: s.lists_used]))
        for members, result in zip(new[: s.lists_used], updated):
            members[i] = result
    return new

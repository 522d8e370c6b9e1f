"""The optimizer steps as compiled loops."""

from typing import Any

import numpy as np

from refimpl._numba.loops import compiled, elementwise
from refimpl.core.dtypes import Array
from refimpl.ops.optimizers.reference import AdagradState, AdamState, Settings, bias_correction, gradient, step_all


def fused_adam(state_steps: list[Array], **arguments: Any) -> AdamState:
    lists = [arguments.pop(name) for name in AdamState._fields]
    return AdamState(*step_all(_adam, Settings(**arguments), state_steps, *lists))


def fused_adamw(**arguments: Any) -> AdamState:
    return fused_adam(**arguments, decoupled=True)


def fused_adagrad(state_steps: list[Array], **arguments: Any) -> AdagradState:
    lists = [arguments.pop(name) for name in AdagradState._fields]
    return AdagradState(*step_all(_adagrad, Settings(**arguments), state_steps, *lists))


def _adam(s: Settings, t: Any, p: Array, grad: Array, m: Array, v: Array, top: Array | None = None) -> list[Array]:
    grad, g = gradient(s, p, grad)
    keep, rate = 1 - s.lr * s.weight_decay * s.decoupled, s.lr / bias_correction(s.beta1, t)
    scalars = (keep, s.beta1, s.beta2, rate, np.sqrt(bias_correction(s.beta2, t)), s.eps)
    p, *moments = elementwise(_adam_loop, [p, g, m, v, -np.inf if top is None else top], *scalars, outputs=4)
    return [p, grad, *moments]


def _adagrad(s: Settings, t: Any, p: Array, grad: Array, total: Array) -> list[Array]:
    grad, g = gradient(s, p, grad)
    p, total = elementwise(_adagrad_loop, [p, g, total], s.lr / (1 + (t - 1) * s.lr_decay), s.eps, outputs=2)
    return [p, grad, total]


@compiled
def _adam_loop(
    p: Array,
    g: Array,
    m: Array,
    v: Array,
    top: Array,
    new_p: Array,
    new_m: Array,
    new_v: Array,
    new_top: Array,
    keep: float,
    beta1: float,
    beta2: float,
    rate: float,
    root: float,
    eps: float,
) -> None:
    for i in range(p.size):
        new_m[i] = beta1 * m[i] + (1 - beta1) * g[i]
        new_v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i]
        new_top[i] = np.maximum(top[i], new_v[i])
        new_p[i] = p[i] * keep - rate * new_m[i] / (np.sqrt(new_top[i]) / root + eps)


@compiled
def _adagrad_loop(p: Array, g: Array, total: Array, new_p: Array, new_total: Array, rate: float, eps: float) -> None:
    for i in range(p.size):
        new_total[i] = total[i] + g[i] * g[i]
        new_p[i] = p[i] - rate * g[i] / (np.sqrt(new_total[i]) + eps)

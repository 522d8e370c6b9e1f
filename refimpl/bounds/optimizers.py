"""Bounds for one optimizer step. The rounding of each scalar is carried through: that of β₂ dominates 1 − β₂ᵗ."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.bounds.inexact import Inexact, either, given, setting
from refimpl.bounds.model import Model
from refimpl.dtypes import Array
from refimpl.ops.optimizers import Settings, step_all

_ADAM = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")


def fused_adam(model: Model, **arguments: Any) -> Any:
    return _step(model, _adam, _ADAM, arguments)


def fused_adamw(model: Model, **arguments: Any) -> Any:
    return _step(model, _adam, _ADAM, arguments | {"decoupled": True})


def fused_adagrad(model: Model, **arguments: Any) -> Any:
    return _step(model, _adagrad, ("params", "grads", "state_sums"), arguments)


def _step(model: Model, update: Callable[..., Any], names: tuple[str, ...], arguments: dict[str, Any]) -> Any:
    settings = Settings(**{f.name: arguments[f.name] for f in dataclasses.fields(Settings) if f.name in arguments})

    def carried(s: Settings, t: Any, *state: Array) -> Any:
        return update(model, s, float(t), *(given(model, each) for each in state))

    new = step_all(carried, settings, arguments["state_steps"], *(arguments[name] for name in names))
    return tuple([each if isinstance(each, Inexact) else Inexact(model, each) for each in members] for members in new)


def _adam(model: Model, s: Settings, t: float, p: Any, grad: Any, m: Any, v: Any, top: Any = None) -> list[Any]:
    lr, beta1, beta2, eps = (setting(model, each) for each in (s.lr, s.beta1, s.beta2, s.eps))
    grad, g = _gradient(model, s, p, grad)
    if s.decoupled and s.weight_decay:
        decay = lr * setting(model, s.weight_decay)
        p = either(p * (1 - decay), p - decay * p)
    m, v = _average(m, g, beta1), _average(v, g * g, beta2)
    top = v if top is None else np.maximum(top, v)
    first, second = _bias_correction(beta1, t), _bias_correction(beta2, t)
    denominator = either(np.sqrt(top) / np.sqrt(second), np.sqrt(top / second)) + eps  # type: ignore[call-overload]
    return [p - either(lr / first * (m / denominator), lr * (m / first) / denominator), grad, m, v, top]


def _adagrad(model: Model, s: Settings, t: float, p: Any, grad: Any, total: Any) -> list[Any]:
    lr, decay, eps = (setting(model, each) for each in (s.lr, s.lr_decay, s.eps))
    grad, g = _gradient(model, s, p, grad)
    total = total + g * g
    rate, denominator = lr / (1 + (t - 1) * decay), np.sqrt(total) + eps
    return [p - either(rate * (g / denominator), rate * g / denominator), grad, total]


def _gradient(model: Model, s: Settings, p: Inexact, grad: Inexact) -> tuple[Inexact, Inexact]:
    g = grad
    if s.grad_scale is not None:
        grad = grad / setting(model, s.grad_scale.item())
        g = grad.stored()  # it is written back first, and may be read from there
    g = -g if s.maximize else g
    return grad, g + setting(model, s.weight_decay) * p if s.weight_decay and not s.decoupled else g


def _average(old: Inexact, new: Inexact, beta: Inexact) -> Inexact:
    """As a weighted sum, or as `lerp` computes it: from the nearer end."""
    rest = 1 - beta
    lerp = old + rest * (new - old) if beta.value > 0.5 else new - (1 - rest) * (new - old)
    return either(beta * old + rest * new, lerp, old + rest * (new - old))


def _bias_correction(beta: Any, t: float) -> Any:
    return 1 - (np.exp(t * np.log(beta)) if beta.value else beta)

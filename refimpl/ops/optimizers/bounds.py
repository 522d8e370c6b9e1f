"""Bounds for one optimizer step. The rounding of each scalar is carried through: that of β₂ dominates 1 − β₂ᵗ."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import either, given, setting
from refimpl.ops.optimizers.reference import Settings

_ADAM = ("params", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")


def fused_adam_bound(model: Model, **arguments: Any) -> Any:
    return _step(model, _adam, _ADAM, arguments)


def fused_adamw_bound(model: Model, **arguments: Any) -> Any:
    return _step(model, _adam, _ADAM, arguments | {"decoupled": True})


def fused_adagrad_bound(model: Model, **arguments: Any) -> Any:
    return _step(model, _adagrad, ("params", "grads", "state_sums"), arguments)


def _step(model: Model, update: Callable[..., Any], names: tuple[str, ...], arguments: dict[str, Any]) -> Any:
    settings = Settings(**{f.name: arguments[f.name] for f in dataclasses.fields(Settings) if f.name in arguments})

    lists, steps = [arguments[name] for name in names], arguments["state_steps"]
    new: list[list[Inexact]] = [[Inexact(model, each) for each in members] for members in lists]
    if not steps or settings.skips:
        return tuple(new)
    # All the tensors go through as one, each element with its own step.
    sizes = [each.size for each in lists[0]]
    used = lists[: settings.lists_used]
    state = (given(model, np.concatenate([each.ravel() for each in members])) for members in used)
    updated = update(model, settings, _Steps(setting(model, [step.item() for step in steps]), sizes), *state)
    ends = list(itertools.accumulate(sizes))
    for n, joined in enumerate(updated[: len(used)]):
        new[n] = [joined[end - each.size : end].reshape(each.shape) for each, end in zip(lists[0], ends)]
    return tuple(new)


class _Steps(NamedTuple):
    each: Any  # one for each tensor
    sizes: list[int]

    def per_element(self, x: Inexact) -> Any:
        return x.moved(lambda array: np.repeat(array, self.sizes))


def _adam(model: Model, s: Settings, t: _Steps, p: Any, grad: Any, m: Any, v: Any, top: Any = None) -> list[Any]:
    lr, beta1, beta2, eps = (setting(model, each) for each in (s.lr, s.beta1, s.beta2, s.eps))
    grad, g = _gradient(model, s, p, grad)
    if s.decoupled and s.weight_decay:
        decay = lr * setting(model, s.weight_decay)
        p = either(p * (1 - decay), p - decay * p)
    m, v = _average(m, g, beta1), _average(v, g * g, beta2)
    top = v if top is None else np.maximum(top, v)
    first, second = (t.per_element(_bias_correction(beta, t.each)) for beta in (beta1, beta2))
    denominator = either(np.sqrt(top) / np.sqrt(second), np.sqrt(top / second)) + eps
    return [p - either(lr / first * (m / denominator), lr * (m / first) / denominator), grad, m, v, top]


def _adagrad(model: Model, s: Settings, t: _Steps, p: Any, grad: Any, total: Any) -> list[Any]:
    lr, decay, eps = (setting(model, each) for each in (s.lr, s.lr_decay, s.eps))
    grad, g = _gradient(model, s, p, grad)
    total = total + g * g
    rate, denominator = t.per_element(lr / (1 + (t.each - 1) * decay)), np.sqrt(total) + eps
    return [p - either(rate * (g / denominator), rate * g / denominator), grad, total]


def _gradient(model: Model, s: Settings, p: Inexact, grad: Inexact) -> tuple[Inexact, Inexact]:
    g = grad
    if s.grad_scale is not None:
        grad = grad / setting(model, s.grad_scale.item())
        g = grad.stored()  # it is written back first, and may be read from there
    g = -g if s.maximize else g
    return grad, g + setting(model, s.weight_decay) * p if s.weight_decay and not s.decoupled else g


def _average(old: Inexact, new: Inexact, beta: Inexact) -> Inexact:
    """As a weighted sum, or as `lerp` computes it: from the old value, or from the new if that is nearer."""
    rest, change = 1 - beta, new - old
    forms = [beta * old + rest * new, old + rest * change]
    return either(*forms, *([new - (1 - rest) * change] if beta.value <= 0.5 else []))


def _bias_correction(beta: Any, t: Any) -> Any:
    return 1 - (np.exp(t * np.log(beta)) if beta.value else t * beta)

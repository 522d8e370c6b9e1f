"""Binary cross entropy, from probabilities and from logits. A mean or a sum has the same bits on every run.

Nothing waits for the device, so values are not checked: a probability outside [0, 1] gives a loss of NaN.
"""

# mypy: disable-error-code="untyped-decorator"
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.custom_operators import differentiable, formula_gradients, operator
from accel.backends.torch import pointwise as composites
from accel.backends.triton import declaration
from accel.backends.triton.arithmetic import LOG2_E, at_least, log, reciprocal
from accel.backends.triton.elementwise import mapped, summed
from accel.dispatch.registry import register
from refimpl.core.errors import InvalidInput
from refimpl.ops.losses import DENOMINATOR_FLOOR, LOG_FLOOR

_LOG_FLOOR, _DENOMINATOR_FLOOR = tl.constexpr(LOG_FLOOR), tl.constexpr(DENOMINATOR_FLOOR)


# Each formula takes the input, target, weight, pos_weight and upstream gradient, and an element's share of the result.
@triton.jit
def _probability_loss(inputs: tl.tuple, share: tl.tensor) -> tl.tuple:
    x, y, w, _, _ = inputs
    likelihood = y * at_least(log(x), _LOG_FLOOR) + (1 - y) * at_least(log(1 - x), _LOG_FLOOR)
    return (likelihood * w * -share,)


@triton.jit
def _probability_gradients(inputs: tl.tuple, share: tl.tensor) -> tl.tuple:
    x, y, w, _, g = inputs
    upstream = g * share * w
    dx = (x - y) * reciprocal(at_least(x * (1 - x), _DENOMINATOR_FLOOR))
    return dx * upstream, (log(1 - x) - log(x)) * upstream


@triton.jit
def _odds(x: tl.tensor) -> tl.tensor:
    """Those of the less likely outcome, which cannot overflow."""
    return tl.exp2(tl.abs(x) * -LOG2_E)


@triton.jit
def _logit_loss(inputs: tl.tuple, share: tl.tensor) -> tl.tuple:
    x, y, w, p, _ = inputs
    bend, above = log(1 + _odds(x)), tl.maximum(x, 0.0)  # softplus(±x) = max(±x, 0) + bend
    return ((p * y * (bend - tl.minimum(x, 0.0)) + (1 - y) * (bend + above)) * w * share,)


@triton.jit
def _logit_gradients(inputs: tl.tuple, share: tl.tensor) -> tl.tuple:
    x, y, w, p, g = inputs
    upstream, odds = g * share * w, _odds(x)
    likely = reciprocal(1 + odds)
    unlikely = odds * likely
    dx = (1 - y) * tl.where(x > 0, likely, unlikely) - p * y * tl.where(x > 0, unlikely, likely)
    dy = (p - 1) * (log(1 + odds) - tl.minimum(x, 0.0)) - x
    return dx * upstream, dy * upstream


def _share(input: Tensor, reduction: str) -> float:
    return 1 / max(input.numel(), 1) if reduction == "mean" else 1.0


def _fake_backward(grad: Tensor, input: Tensor, *rest: Any) -> list[Tensor]:
    return [torch.empty_like(input) for wanted in rest[-1] if wanted]


@operator("loss_backward", _fake_backward)
def _backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None,
    reduction: str, logits: bool, wanted: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """Those of the input's and the target's gradients that are `wanted`."""
    formula = _logit_gradients if logits else _probability_gradients
    results = mapped(formula, (input, target, weight, pos_weight, grad), _share(input, reduction), wanted)
    return [each for each in results if each is not None]


def _fake(input: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: str, logits: bool) -> Tensor:
    return torch.empty_like(input) if reduction == "none" else input.new_empty(())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:2]
    found = iter(_backward(grad, *ctx.saved_tensors, *ctx.options, wanted))
    return *(next(found) if each else None for each in wanted), None, None, None, None


def _composite_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    reduction, logits = ctx.options

    def loss(x: Tensor, y: Tensor, weight: Tensor | None, pos_weight: Tensor | None) -> Tensor:
        if logits:
            return composites.binary_cross_entropy_with_logits(x, y, weight, reduction=reduction, pos_weight=pos_weight)
        return composites.binary_cross_entropy(x, y, weight, reduction=reduction)

    return formula_gradients(loss, ctx.saved_tensors, ctx.needs_input_grad, grad)


@differentiable("loss", _fake, _save, _gradients, _composite_gradients)
def _forward(
    input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str, logits: bool
) -> Tensor:
    formula, operands = _logit_loss if logits else _probability_loss, (input, target, weight, pos_weight)
    if reduction == "none":
        return mapped(formula, operands, 1.0)[0]  # type: ignore[no-any-return]
    if not input.numel():
        return input.new_full((), math.nan if reduction == "mean" else 0.0)
    return summed(formula, operands, _share(input, reduction))


def _loss(
    input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str, logits: bool
) -> Any:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (weight, pos_weight)):
        raise InvalidInput("weight or pos_weight requires a gradient, which the loss does not have. Detach it.")
    return _forward(input, target, weight, pos_weight, reduction, logits)


@register("binary_cross_entropy", **declaration())
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Any:
    return _loss(input, target, weight, None, reduction, False)


@register("binary_cross_entropy_with_logits", **declaration())
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Any:
    return _loss(input, target, weight, pos_weight, reduction, True)

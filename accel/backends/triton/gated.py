"""SwiGLU and GeGLU, computed in float32. The backward reads both operands again, and keeps nothing else."""

# mypy: disable-error-code="untyped-decorator"
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.custom_operators import differentiable, formula_gradients, operator
from accel.backends.torch import layers
from accel.backends.triton import declaration
from accel.backends.triton.activations import gelu_of, gelu_slope, tanh_gelu_of, tanh_gelu_slope
from accel.backends.triton.arithmetic import LOG2_E, at_least, at_most, reciprocal
from accel.backends.triton.elementwise import mapped
from accel.dispatch.registry import register


@triton.jit
def _swiglu_parts(inputs: tl.tuple, options: tl.tuple) -> tl.tuple:
    """The limited gate, its sigmoid, and what their product is multiplied by."""
    alpha, limit, offset = options
    a, b = at_most(inputs[0], limit), at_most(at_least(inputs[1], -limit), limit)
    return a, reciprocal(1 + tl.exp2(a * (alpha * -LOG2_E))), b + offset


@triton.jit
def _swiglu(inputs: tl.tuple, options: tl.tuple) -> tl.tuple:
    a, s, b = _swiglu_parts(inputs, options)
    return (a * s * b,)


@triton.jit
def _swiglu_gradients(inputs: tl.tuple, options: tl.tuple) -> tl.tuple:
    a, s, b = _swiglu_parts(inputs, options)
    g, alpha, limit = inputs[2], options[0], options[1]
    dgate, dup = g * b * (s + alpha * (a * s) * (1 - s)), g * (a * s)
    return tl.where(inputs[0] > limit, 0.0, dgate), tl.where(tl.abs(inputs[1]) > limit, 0.0, dup)


@triton.jit
def _geglu(inputs: tl.tuple, unused: tl.tuple) -> tl.tuple:
    return (gelu_of(inputs[0]) * inputs[1],)


@triton.jit
def _geglu_gradients(inputs: tl.tuple, unused: tl.tuple) -> tl.tuple:
    return inputs[2] * inputs[1] * gelu_slope(inputs[0]), inputs[2] * gelu_of(inputs[0])


@triton.jit
def _tanh_geglu(inputs: tl.tuple, unused: tl.tuple) -> tl.tuple:
    return (tanh_gelu_of(inputs[0]) * inputs[1],)


@triton.jit
def _tanh_geglu_gradients(inputs: tl.tuple, unused: tl.tuple) -> tl.tuple:
    return inputs[2] * inputs[1] * tanh_gelu_slope(inputs[0]), inputs[2] * tanh_gelu_of(inputs[0])


# By `geglu`'s word for its formula, or else "swiglu".
_FORMULAS = {
    "swiglu": (_swiglu, _swiglu_gradients),
    "none": (_geglu, _geglu_gradients),
    "tanh": (_tanh_geglu, _tanh_geglu_gradients),
}


@operator("gated_backward", lambda g, gate, *rest: [torch.empty_like(gate) for wanted in rest[-1] if wanted])
def _backward(
    g: Tensor, gate: Tensor, up: Tensor, kind: str, options: Sequence[float], wanted: Sequence[bool]
) -> list[Tensor]:
    return [each for each in mapped(_FORMULAS[kind][1], (gate, up, g), tuple(options), wanted) if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _gradients(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:2]
    found = iter(_backward(g, *ctx.saved_tensors, *ctx.options, wanted))
    return *(next(found) if each else None for each in wanted), None, None


def _composite_gradients(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    kind, (alpha, limit, offset) = ctx.options
    formula = functools.partial(layers.geglu, approximate=kind)
    if kind == "swiglu":
        formula = functools.partial(layers.swiglu, alpha=alpha, limit=limit, up_offset=offset)
    return formula_gradients(formula, ctx.saved_tensors, ctx.needs_input_grad, g)


@differentiable("gated", lambda gate, *_: torch.empty_like(gate), _save, _gradients, _composite_gradients)
def _forward(gate: Tensor, up: Tensor, kind: str, options: Sequence[float]) -> Tensor:
    return mapped(_FORMULAS[kind][0], (gate, up), tuple(options))[0]  # type: ignore[no-any-return]


@register("swiglu", **declaration())
def swiglu(gate: Tensor, up: Tensor, *, alpha: float = 1.0, limit: float | None = None, up_offset: float = 0.0) -> Any:
    return _forward(gate, up, "swiglu", (float(alpha), math.inf if limit is None else float(limit), float(up_offset)))


@register("geglu", **declaration())
def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Any:
    return _forward(gate, up, approximate, (0.0, 0.0, 0.0))

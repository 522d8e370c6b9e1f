"""GELU, Mish and LeakyReLU, computed in float32.

In 16 bits a GPU has time for under 30 instructions an element before memory stops being the limit, so the formulas
use no library function but `exp2`.
"""

# mypy: disable-error-code="untyped-decorator"
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.custom_operators import differentiable, formula_gradients, needs_autograd, operator, recorder
from accel.backends.torch.pointwise import gelu as torch_gelu
from accel.backends.triton import declaration
from accel.backends.triton.arithmetic import LOG2_E, at_least, at_most, reciprocal
from accel.backends.triton.elementwise import apply, mapped, new_bits
from accel.backends.triton.heuristics import activation_is_small
from accel.core.traced import is_traced
from accel.dispatch.registry import gives_way, register
from refimpl.ops.activations import TANH_CUBIC, TANH_SCALE

_FLAT = tl.constexpr(20.0)  # past this every gate is 0 or 1 in float32, and up to it no intermediate overflows
_LINEAR, _CUBIC = tl.constexpr(2 * TANH_SCALE), tl.constexpr(2 * TANH_SCALE * TANH_CUBIC)


@triton.jit
def _normal_tail(t: tl.tensor) -> tl.tensor:
    """Φ(−t) for t ≥ 0, as 2 to the power of a polynomial that falls all the way.

    The polynomial is the minimax fit to log₂ Φ(−t) on [0, 8] with the weight Φ(−t) and the constant held at −1, found
    by Lawson's iteration. With these float32 coefficients it leaves an absolute error of at most 1.4e-8 in Φ.
    """
    power = -2.8349098e-06 * t + 3.9377657e-05
    power = power * t - 0.00018618008
    power = power * t - 0.00013693672
    power = power * t + 0.0070634205
    power = power * t - 0.05249618
    power = power * t - 0.4592082
    power = power * t - 1.1511052
    return tl.exp2(power * t - 1.0)


@triton.jit
def gelu_of(x: tl.tensor) -> tl.tensor:
    t = tl.minimum(tl.abs(x), _FLAT)
    return at_least(x, 0.0) - t * _normal_tail(t)


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    t = at_most(tl.abs(x), _FLAT)
    left = _normal_tail(t) - t * 0.3989422804014327 * tl.exp2(t * t * (-0.5 * LOG2_E))  # the slope at −t
    return tl.where(x > 0, 1 - left, left)


@triton.jit
def _gelu(inputs: tl.tuple, unused: tl.tensor) -> tl.tuple:
    return (gelu_of(inputs[0]),)


@triton.jit
def _gelu_gradient(inputs: tl.tuple, unused: tl.tensor) -> tl.tuple:
    return (inputs[1] * gelu_slope(inputs[0]),)


@triton.jit
def _tanh_gate(x: tl.tensor) -> tl.tensor:
    """(1 + tanh z) / 2, which is σ(2z)."""
    return reciprocal(1 + tl.exp2(x * (x * x * (-_CUBIC * LOG2_E) - _LINEAR * LOG2_E)))


@triton.jit
def tanh_gelu_of(x: tl.tensor) -> tl.tensor:
    return x * _tanh_gate(x)


@triton.jit
def tanh_gelu_slope(x: tl.tensor) -> tl.tensor:
    x = at_most(at_least(x, -_FLAT), _FLAT)
    gate = _tanh_gate(x)
    return gate + x * (x * x * (3 * _CUBIC) + _LINEAR) * (gate * (1 - gate))


@triton.jit
def _tanh_gelu(inputs: tl.tuple, unused: tl.tensor) -> tl.tuple:
    return (tanh_gelu_of(inputs[0]),)


@triton.jit
def _tanh_gelu_gradient(inputs: tl.tuple, unused: tl.tensor) -> tl.tuple:
    return (inputs[1] * tanh_gelu_slope(inputs[0]),)


@triton.jit
def _mish_parts(x: tl.tensor) -> tl.tuple:
    """With e = exp(x) and n = e (e + 2), tanh(log(1 + e)) is n / (n + 2). Returns that, e and 1 / (n + 2)."""
    e = tl.exp2(x * LOG2_E)
    n = e * (e + 2)
    share = reciprocal(n + 2)
    return n * share, e, share


@triton.jit
def _mish(inputs: tl.tuple, unused: tl.tensor) -> tl.tuple:
    x = inputs[0]
    return (tl.where(x > _FLAT, x, x * _mish_parts(x)[0]),)


@triton.jit
def _mish_gradient(inputs: tl.tuple, unused: tl.tensor) -> tl.tuple:
    x, g = at_most(inputs[0], _FLAT), inputs[1]
    gate, e, share = _mish_parts(x)
    return (g * (gate + x * (e * share) * ((4 * e + 4) * share)),)


@triton.jit
def _leaky_relu(inputs: tl.tuple, slope: tl.tensor) -> tl.tuple:
    x = inputs[0]
    return (tl.where(x > 0, x, slope * x),)


@triton.jit
def _leaky_relu_gradient(inputs: tl.tuple, slope: tl.tensor) -> tl.tuple:
    x, g = inputs[0], inputs[1]
    return (tl.where(x > 0, g, slope * g),)


@triton.jit
def _leaky_relu_and_signs(inputs: tl.tuple, slope: tl.tensor) -> tl.tuple:
    return _leaky_relu(inputs, slope)[0], inputs[0] > 0


@triton.jit
def _gradient_from_signs(inputs: tl.tuple, slope: tl.tensor) -> tl.tuple:
    return _leaky_relu_gradient((inputs[1], inputs[0]), slope)


_FORMULAS = {
    "gelu": (_gelu, _gelu_gradient),
    "tanh_gelu": (_tanh_gelu, _tanh_gelu_gradient),
    "mish": (_mish, _mish_gradient),
    "leaky_relu": (_leaky_relu, _leaky_relu_gradient),
}


def _fake(input: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(input)


@operator("activation_backward", _fake)
def _backward(input: Tensor, grad: Tensor, kind: str, slope: float) -> Tensor:
    return mapped(_FORMULAS[kind][1], (input, grad), slope)[0]  # type: ignore[no-any-return]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _backward(*ctx.saved_tensors, grad, *ctx.options), None, None


def _composite_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    kind, slope = ctx.options
    formulas: dict[str, Any] = {
        "gelu": torch_gelu,
        "tanh_gelu": functools.partial(torch_gelu, approximate="tanh"),
        "mish": F.mish,
        "leaky_relu": functools.partial(F.leaky_relu, negative_slope=slope),
    }
    return formula_gradients(formulas[kind], ctx.saved_tensors, ctx.needs_input_grad, grad)


@differentiable("activation", _fake, _save, _gradients, _composite_gradients)
def _activation(input: Tensor, kind: str, slope: float) -> Tensor:
    return mapped(_FORMULAS[kind][0], (input,), slope)[0]  # type: ignore[no-any-return]


def _keeping_signs(ctx: Any, input: Tensor, slope: float) -> Tensor:
    """LeakyReLU's gradient needs one bit of each input, which is far less to keep and to read again."""
    out = torch.empty_like(input)
    signs = new_bits(out)
    ctx.save_for_backward(input if signs is None else signs)
    ctx.slope, ctx.strides = slope, None if signs is None else out.stride()
    if signs is None:
        apply(_leaky_relu, (input,), (out,), slope)
    else:
        apply(_leaky_relu_and_signs, (input,), (out, signs), slope)
    return out


def _from_signs(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (kept,) = ctx.saved_tensors
    if ctx.strides is None:
        return _backward(kept, grad, "leaky_relu", ctx.slope), None
    return _signs_backward(grad, kept, ctx.strides, ctx.slope), None


def _fake_signs_backward(grad: Tensor, signs: Tensor, strides: Sequence[int], slope: float) -> Tensor:
    return grad.new_empty_strided(grad.shape, strides)


@operator("leaky_relu_backward", _fake_signs_backward)
def _signs_backward(grad: Tensor, signs: Tensor, strides: Sequence[int], slope: float) -> Tensor:
    out = grad.new_empty_strided(grad.shape, strides)
    apply(_gradient_from_signs, (grad, signs), (out,), slope)
    return out


def _composite_from_signs(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    """For a gradient of ones and a slope of 0, the kernel gives the signs as numbers."""
    (kept,) = ctx.saved_tensors
    if ctx.strides is not None:
        with torch.no_grad():
            kept = _signs_backward(kept.new_ones(grad.shape, dtype=grad.dtype), kept, ctx.strides, 0.0)
    return torch.where(kept > 0, grad, grad * ctx.slope), None


_recorded_leaky_relu = recorder("leaky_relu", _keeping_signs, _from_signs, _composite_from_signs)


@gives_way(activation_is_small)
@register("gelu", **declaration())
def gelu(input: Tensor, approximate: str = "none") -> Any:
    return _activation(input, "tanh_gelu" if approximate == "tanh" else "gelu", 0.0)


@gives_way(activation_is_small)
@register("mish", **declaration())
def mish(input: Tensor) -> Any:
    return _activation(input, "mish", 0.0)


@gives_way(activation_is_small)
@register("leaky_relu", **declaration())
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Any:
    if needs_autograd(input) and not is_traced(input):
        return _recorded_leaky_relu(input, float(negative_slope))
    return _activation(input, "leaky_relu", float(negative_slope))

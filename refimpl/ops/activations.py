"""Activations. Each takes any shape, and keeps its relative accuracy far into both tails."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import erf, expit, ndtr

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import Operand, either, given
from refimpl.core.dtypes import Array
from refimpl.defining.references import reference
from refimpl.ops.mistakes import Compute, Variants

TANH_SCALE = math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715
SATURATED = 40.0  # past this, GELU's slope is exactly 0 or 1 in float64
_FAR = 2.0**100  # the functions are flat long before this, and its cube still fits in float64


@reference
def gelu(input: Array, approximate: str = "none") -> Array:
    """Gaussian error linear unit (Hendrycks and Gimpel 2016).

        "none":  x · Φ(x)
        "tanh":  x · (1 + tanh(z)) / 2,  z = √(2/π) · (x + 0.044715 x³)

    >>> gelu([-10.0, 1.0]).tolist()  # doctest: +ELLIPSIS
    [-7.61985302416...e-23, 0.84134474606854...]
    """
    x = input
    if approximate == "tanh":
        return x * expit(2 * _tanh_argument(x))  # (1 + tanh z) / 2 = σ(2z), which does not cancel
    return x * ndtr(x)  # 1 + erf(x/√2) would cancel in the negative tail


@reference
def gelu_backward(grad_output: Array, input: Array, approximate: str = "none") -> Array:
    """The gradient of `gelu`.

        "none":  g · (Φ(x) + x φ(x))
        "tanh":  g · σ(2z) · (1 + 2x σ(−2z) dz/dx)

    >>> float(gelu_backward(1.0, 0.0))
    0.5
    """
    x = input
    near = np.clip(x, -SATURATED, SATURATED)  # x² would overflow, and give 0 · ∞
    if approximate == "tanh":
        z, dz = _tanh_argument(near), TANH_SCALE * (1 + 3 * TANH_CUBIC * near**2)
        return grad_output * (expit(2 * z) + expit(2 * z) * expit(-2 * z) * 2 * dz * x)
    density = np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi)
    return grad_output * (ndtr(x) + x * density)


def _tanh_argument(x: Array) -> Array:
    x = np.clip(x, -_FAR, _FAR)
    return TANH_SCALE * (x + TANH_CUBIC * x * x * x)


@reference
def mish(input: Array) -> Array:
    """Mish (Misra 2019).

        x · tanh(softplus(x))

    >>> mish([0.0, 1.0]).round(4)
    array([0.    , 0.8651])
    """
    softplus = np.logaddexp(0.0, input)  # log(1 + exp(x)) overflows in one tail and cancels in the other
    return input * np.tanh(softplus)


@reference
def mish_backward(grad_output: Array, input: Array) -> Array:
    """The gradient of `mish`.

        g · (tanh(softplus(x)) + x σ(x) sech²(softplus(x)))

    >>> float(mish_backward(1.0, 0.0).round(12))
    0.6
    """
    softplus = np.logaddexp(0.0, input)
    return grad_output * (np.tanh(softplus) + input * expit(input) / np.cosh(softplus) ** 2)


@reference
def silu(input: Array) -> Array:
    """Sigmoid linear unit, or swish (Elfwing et al. 2017).

        x · σ(x)

    >>> silu([0.0, 100.0])
    array([  0., 100.])
    """
    return input * expit(input)


@reference
def silu_backward(grad_output: Array, input: Array) -> Array:
    """The gradient of `silu`.

        g · σ(x) · (1 + x σ(−x))

    >>> float(silu_backward(1.0, 0.0))
    0.5
    """
    return grad_output * expit(input) * (1 + input * expit(-input))


@reference
def leaky_relu(input: Array, negative_slope: float = 0.01) -> Array:
    """Leaky rectifier.

        x if x > 0, else a · x

    This is not max(x, a·x), which differs for a > 1.

    >>> leaky_relu([-2.0, 3.0], negative_slope=0.5)
    array([-1.,  3.])
    """
    return np.where(input > 0, input, negative_slope * input)


@reference
def leaky_relu_backward(grad_output: Array, input: Array, negative_slope: float = 0.01) -> Array:
    """The gradient of `leaky_relu`. The slope at ±0 and at NaN is a.

    >>> leaky_relu_backward([1.0, 1.0], [0.0, 3.0])
    array([0.01, 1.  ])
    """
    return np.where(input > 0, grad_output, negative_slope * grad_output)


# Kernels use formulas that cancel where those above do not, and each element gets the widest of their bounds.


def gelu_by_tanh(input: Array, approximate: str) -> Array | None:
    return input * (0.5 * (1 + np.tanh(_tanh_argument(input)))) if approximate == "tanh" else None


def silu_backward_by_complement(grad_output: Array, input: Array) -> Array:
    s = expit(input)
    return grad_output * (s + input * s * (1 - s))


def gelu_backward_bound(model: Model, grad_output: Operand, input: Operand, approximate: str) -> Any:
    g, x = given(model, grad_output), np.clip(given(model, input), -_FAR, _FAR)
    if approximate == "tanh":
        z, dz = _tanh_argument(x), TANH_SCALE * (1 + 3 * TANH_CUBIC * (x * x))
        t, s = np.tanh(z), expit(2 * z)
        gate, density = either(0.5 * (1 + t), s), either(0.5 * (1 - t * t) * dz, 2 * s * (1 - s) * dz)
    else:
        gate, density = 0.5 * (1 + erf(x * math.sqrt(0.5))), np.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return g * gate + g * x * density


def mish_bound(model: Model, input: Operand) -> Inexact:
    x = given(model, input)
    return x * _tanh_softplus(x)


def mish_backward_bound(model: Model, grad_output: Operand, input: Operand) -> Any:
    x, g = np.clip(given(model, input), -_FAR, _FAR), given(model, grad_output)
    t = _tanh_softplus(x)
    return g * t + g * x * expit(x) * (1 - t * t)


def _tanh_softplus(x: Any) -> Inexact:
    """As it is written, or as n / (n + 2) with n = eˣ (eˣ + 2)."""
    e = np.exp(np.minimum(x, 8.0))  # the ratio's error grows no further
    n = e * (e + 2)
    ratio = n / (n + 2)
    ratio.bound = np.where(np.isfinite(ratio.bound), ratio.bound, 0.0)  # where n overflows float16, only tanh serves
    return either(np.tanh(softplus(x)), ratio)


def softplus(x: Any) -> Any:
    """log(1 + exp(x)) by hardware functions. Its error covers that of log1p, and of switching to x past 20."""
    return np.maximum(x, 0.0) + np.log(1 + np.exp(-np.abs(x)))


# Wrong activations.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, g = arguments["input"], arguments.get("grad_output")

    def gated(factor: float) -> Any:
        s = expit(factor * x)
        return x * s if g is None else g * s * (1 + factor * x * (1 - s))

    if op.startswith("gelu"):
        exact = arguments["approximate"] == "none"
        yield "tanh GELU" if exact else "exact (erf) GELU", lambda: compute(approximate="tanh" if exact else "none")
        yield "the sigmoid approximation of GELU, x · σ(1.702 x)", lambda: gated(1.702)
    if op.startswith("leaky_relu"):
        a = arguments["negative_slope"]
        yield (
            "max(x, a·x), which is LeakyReLU only for a ≤ 1",
            lambda: np.where(x > a * x, 1, a) * (x if g is None else g),
        )
        yield "a slope of 1 at x = 0", lambda: np.where(x >= 0, 1, a) * (x if g is None else g)
        yield "a slope of 0 at x = 0", lambda: np.where(x > 0, 1, a * (x != 0)) * (x if g is None else g)
    if op.startswith("silu"):
        yield "x · σ(1.702 x), which stands in for GELU", lambda: gated(1.702)
    else:
        yield "SiLU, x · σ(x)", lambda: gated(1.0)
    yield "ReLU", lambda: (x > 0) * (x if g is None else g)
    yield "the identity", lambda: x if g is None else g

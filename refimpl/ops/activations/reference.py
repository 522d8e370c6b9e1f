"""Activations. Each takes any shape, and keeps its relative accuracy far into both tails."""

import math

import numpy as np
from scipy.special import expit, ndtr

from refimpl.core.dtypes import Array
from refimpl.defining.references import reference

TANH_SCALE = math.sqrt(2 / math.pi)
TANH_CUBIC = 0.044715
SATURATED = 40.0  # past this, GELU's slope is exactly 0 or 1 in float64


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
        return np.asarray(x * expit(2 * _tanh_argument(x)))  # (1 + tanh z) / 2 = σ(2z), which does not cancel
    return np.asarray(x * ndtr(x))  # 1 + erf(x/√2) would cancel in the negative tail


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
        return np.asarray(grad_output * (expit(2 * z) + expit(2 * z) * expit(-2 * z) * 2 * dz * x))
    density = np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi)
    return np.asarray(grad_output * (ndtr(x) + x * density))


def _tanh_argument(x: Array) -> Array:
    return np.asarray(TANH_SCALE * (x + TANH_CUBIC * x * x * x))


@reference
def mish(input: Array) -> Array:
    """Mish (Misra 2019).

        x · tanh(softplus(x))

    >>> mish([0.0, 1.0]).round(4)
    array([0.    , 0.8651])
    """
    softplus = np.logaddexp(0.0, input)  # log(1 + exp(x)) overflows in one tail and cancels in the other
    return np.asarray(input * np.tanh(softplus))


@reference
def mish_backward(grad_output: Array, input: Array) -> Array:
    """The gradient of `mish`.

        g · (tanh(softplus(x)) + x σ(x) sech²(softplus(x)))

    >>> float(mish_backward(1.0, 0.0).round(12))
    0.6
    """
    softplus = np.logaddexp(0.0, input)
    return np.asarray(grad_output * (np.tanh(softplus) + input * expit(input) / np.cosh(softplus) ** 2))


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

"""The activations as compiled loops."""

import math

import numpy as np

from refimpl.dtypes import Array
from refimpl.jit.loops import compiled, elementwise, sigmoid, softplus
from refimpl.ops.activations import SATURATED, TANH_CUBIC, TANH_SCALE


def gelu(input: Array, approximate: str) -> Array:
    return elementwise(_gelu, [input], approximate == "tanh")[0]


def gelu_backward(grad_output: Array, input: Array, approximate: str) -> Array:
    return elementwise(_gelu_backward, [grad_output, input], approximate == "tanh")[0]


def mish(input: Array) -> Array:
    return elementwise(_mish, [input])[0]


def mish_backward(grad_output: Array, input: Array) -> Array:
    return elementwise(_mish_backward, [grad_output, input])[0]


def leaky_relu(input: Array, negative_slope: float) -> Array:
    return leaky_relu_backward(input, input, negative_slope)


def leaky_relu_backward(grad_output: Array, input: Array, negative_slope: float) -> Array:
    return elementwise(_sloped, [grad_output, input], negative_slope)[0]


@compiled
def _normal_cdf(x: float) -> float:
    return 0.5 * math.erfc(-x * math.sqrt(0.5))


@compiled
def _tanh_argument(x: float) -> float:
    return TANH_SCALE * (x + TANH_CUBIC * x * x * x)


@compiled
def _gelu(xs: Array, out: Array, tanh: bool) -> None:
    for i, x in enumerate(xs):
        out[i] = x * (sigmoid(2 * _tanh_argument(x)) if tanh else _normal_cdf(x))


@compiled
def _gelu_backward(g: Array, xs: Array, out: Array, tanh: bool) -> None:
    for i, x in enumerate(xs):
        near = math.copysign(SATURATED, x) if abs(x) > SATURATED else x
        if tanh:
            z, dz = _tanh_argument(near), TANH_SCALE * (1 + 3 * TANH_CUBIC * near**2)
            out[i] = g[i] * (sigmoid(2 * z) + sigmoid(2 * z) * sigmoid(-2 * z) * 2 * dz * x)
        else:
            out[i] = g[i] * (_normal_cdf(x) + x * (np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi)))


@compiled
def _mish(xs: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        out[i] = x * math.tanh(softplus(x))


@compiled
def _mish_backward(g: Array, xs: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        soft = softplus(x)
        out[i] = g[i] * (math.tanh(soft) + x * sigmoid(x) / np.cosh(soft) ** 2)


@compiled
def _sloped(values: Array, xs: Array, out: Array, slope: float) -> None:
    for i, x in enumerate(xs):
        out[i] = values[i] if x > 0 else slope * values[i]

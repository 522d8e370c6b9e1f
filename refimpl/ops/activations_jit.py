"""The activations as compiled loops."""

import math

from refimpl._numba.elementary import at_least, at_most, exp, normal_cdf, sigmoid, sigmoid_pair
from refimpl._numba.loops import compiled, elementwise, inlined
from refimpl.core.dtypes import Array
from refimpl.ops.activations import SATURATED, TANH_CUBIC, TANH_SCALE


def gelu(input: Array, approximate: str) -> Array:
    return elementwise(_tanh_gelu if approximate == "tanh" else _gelu, [input])[0]


def gelu_backward(grad_output: Array, input: Array, approximate: str) -> Array:
    return elementwise(_tanh_gelu_backward if approximate == "tanh" else _gelu_backward, [grad_output, input])[0]


def mish(input: Array) -> Array:
    return elementwise(_mish, [input])[0]


def mish_backward(grad_output: Array, input: Array) -> Array:
    return elementwise(_mish_backward, [grad_output, input])[0]


def leaky_relu(input: Array, negative_slope: float) -> Array:
    return leaky_relu_backward(input, input, negative_slope)


def leaky_relu_backward(grad_output: Array, input: Array, negative_slope: float) -> Array:
    return elementwise(_sloped, [grad_output, input], negative_slope)[0]


@inlined
def _unsaturated(x: float) -> float:
    return at_least(at_most(x, SATURATED), -SATURATED)


@inlined
def _tanh_argument(x: float) -> float:
    return TANH_SCALE * (x + TANH_CUBIC * x * x * x)


@compiled
def _gelu(x: Array, out: Array) -> None:
    for i in range(x.size):
        out[i] = x[i] * normal_cdf(x[i])


@compiled
def _gelu_backward(g: Array, x: Array, out: Array) -> None:
    for i in range(x.size):
        out[i] = normal_cdf(x[i])
    for i in range(x.size):  # one loop for both would run out of registers
        near = _unsaturated(x[i])
        out[i] = g[i] * (out[i] + x[i] * (exp(-near * near / 2) * (1 / math.sqrt(2 * math.pi))))


@compiled
def _tanh_gelu(x: Array, out: Array) -> None:
    for i in range(x.size):
        out[i] = x[i] * sigmoid(2 * _tanh_argument(x[i]))


@compiled
def _tanh_gelu_backward(g: Array, x: Array, out: Array) -> None:
    for i in range(x.size):
        near = _unsaturated(x[i])
        z, dz = _tanh_argument(near), TANH_SCALE * (1 + 3 * TANH_CUBIC * near * near)
        up, down = sigmoid_pair(2 * z)
        out[i] = g[i] * (up + up * down * 2 * dz * x[i])


@compiled
def _mish(x: Array, out: Array) -> None:
    """With e = exp(x) and n = e (e + 2), tanh(softplus(x)) = n / (n + 2). Nothing in that cancels."""
    for i in range(x.size):
        e = exp(at_most(x[i], SATURATED))
        n = e * (e + 2)
        out[i] = x[i] * (n / (n + 2))


@compiled
def _mish_backward(g: Array, x: Array, out: Array) -> None:
    """In the same terms, σ(x) sech²(softplus(x)) = 4 e (e + 1) / (n + 2)²."""
    for i in range(x.size):
        e = exp(at_most(x[i], SATURATED))
        n = e * (e + 2)
        inverse = 1 / (n + 2)
        slope = 0.0 if x[i] > SATURATED else 4 * (e + 1) * inverse * inverse * e
        out[i] = g[i] * (n * inverse + x[i] * slope)


@compiled
def _sloped(values: Array, x: Array, out: Array, slope: float) -> None:
    for i in range(x.size):
        out[i] = values[i] * (1.0 if x[i] > 0 else slope)

"""Bounds for the activations: the widest over the formulas that kernels use."""

import math
from typing import Any

import numpy as np
from scipy.special import erf, expit

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import Model
from refimpl.bounds.operands import either, given, setting
from refimpl.core.dtypes import Array
from refimpl.ops.activations.reference import TANH_CUBIC, TANH_SCALE

_FAR = 1e30  # the functions are flat long before this, and its powers still fit in float64


def gelu_bound(model: Model, input: Array, approximate: str) -> Inexact:
    x = given(model, input)
    return x * _gate(_near(x), approximate)


def gelu_backward_bound(model: Model, grad_output: Array, input: Array, approximate: str) -> Any:
    x: Any = _near(given(model, input))
    if approximate == "tanh":
        z, dz = _tanh_argument(x), TANH_SCALE * (1 + 3 * TANH_CUBIC * (x * x))
        t, s = np.tanh(z), expit(2 * z)
        density = either(0.5 * (1 - t * t) * dz, 2 * s * (1 - s) * dz)
    else:
        density = np.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    g = given(model, grad_output)
    return g * _gate(x, approximate) + g * x * density


def _gate(x: Any, approximate: str) -> Inexact:
    """Φ(x) or its approximation. Forms with erfc or a sigmoid do not cancel, so 1 + erf and 1 + tanh cover them."""
    if approximate == "tanh":
        z = _tanh_argument(x)
        return either(0.5 * (1 + np.tanh(z)), expit(2 * z))
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))  # type: ignore[no-any-return]


def _tanh_argument(x: Any) -> Any:
    return TANH_SCALE * (x + TANH_CUBIC * (x * x * x))


def _near(x: Inexact) -> Any:
    return np.where(np.abs(x.value) > _FAR, np.sign(x.value) * _FAR, x)  # type: ignore[call-overload]


def mish_bound(model: Model, input: Array) -> Inexact:
    x = given(model, input)
    return x * _tanh_softplus(x)


def mish_backward_bound(model: Model, grad_output: Array, input: Array) -> Any:
    x, g = _near(given(model, input)), given(model, grad_output)
    t = _tanh_softplus(x)
    return g * t + g * x * expit(x) * (1 - t * t)


def _tanh_softplus(x: Any) -> Inexact:
    e = np.exp(np.minimum(x, 8.0))  # the ratio's error does not grow further, and e² still fits in any type but one
    n = e * (e + 2)
    ratio = n / (n + 2)
    ratio.bound = np.where(np.isfinite(ratio.bound), ratio.bound, 0.0)  # float16 cannot use this form out there
    return either(np.tanh(softplus(x)), ratio)


def softplus(x: Any) -> Any:
    """log(1 + exp(x)) by hardware functions. Its error covers that of log1p, and of switching to x past 20."""
    return np.maximum(x, 0.0) + np.log(1 + np.exp(-np.abs(x)))


def leaky_relu_bound(model: Model, input: Array, negative_slope: float) -> Any:
    return _sloped(model, input, input, negative_slope)


def leaky_relu_backward_bound(model: Model, grad_output: Array, input: Array, negative_slope: float) -> Any:
    subnormal = (input > 0) & (input < model.working.smallest_normal)  # flushed, it has the other slope
    return _sloped(model, grad_output, input, negative_slope).except_at(subnormal)


def _sloped(model: Model, values: Array, input: Array, slope: float) -> Any:
    x: Any = given(model, values)
    scalar = setting(model, slope)
    return np.where(input > 0, x, x * scalar.as_intermediate())

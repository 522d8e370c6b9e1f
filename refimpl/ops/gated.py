"""Gated activations: a function of one operand, times another."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from refimpl.core.dtypes import Array
from refimpl.defining.references import reference
from refimpl.ops.activations import gelu, gelu_backward
from refimpl.ops.mistakes import Compute, Variants

GPT_OSS_ALPHA = 1.702


class GatedGradients(NamedTuple):
    gate: Array
    up: Array


@reference
def swiglu(gate: Array, up: Array, *, alpha: float = 1.0, limit: float | None = None, up_offset: float = 0.0) -> Array:
    """SwiGLU (Shazeer 2020). gpt-oss has alpha=1.702, limit=7 and up_offset=1.

        y = a · σ(α a) · (b + offset),  a = min(gate, limit),  b = clip(up, −limit, limit)

    The gate has no lower limit.

    >>> swiglu([0.0, 100.0], [5.0, 100.0], limit=50.0, up_offset=1.0)
    array([   0., 2550.])
    """
    a, b = _clamped(gate, up, limit)
    return a * expit(alpha * a) * (b + up_offset)


@reference
def swiglu_backward(
    grad_output: Array,
    gate: Array,
    up: Array,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> GatedGradients:
    """The gradients of `swiglu`. They are 0 beyond a limit, and pass at exactly the limit, as in PyTorch up to 2.13.

        dgate = g · (b + offset) · σ(α a) · (1 + α a · (1 − σ(α a))),  dup = g · a · σ(α a)

    >>> swiglu_backward([1.0, 1.0], [0.0, 100.0], [5.0, 1.0], limit=50.0)
    GatedGradients(gate=array([2.5, 0. ]), up=array([ 0., 50.]))
    """
    a, b = _clamped(gate, up, limit)
    s = expit(alpha * a)
    dgate, dup = grad_output * (b + up_offset) * (s + alpha * a * s * (1 - s)), grad_output * (a * s)
    if limit is None:
        return GatedGradients(dgate, dup)
    return GatedGradients(np.where(gate > limit, 0.0, dgate), np.where(np.abs(up) > limit, 0.0, dup))


def _clamped(gate: Array, up: Array, limit: float | None) -> tuple[Array, Array]:
    return (gate, up) if limit is None else (np.minimum(gate, limit), np.clip(up, -limit, limit))


@reference
def geglu(gate: Array, up: Array, approximate: str = "none") -> Array:
    """GeGLU (Shazeer 2020), with either of `gelu`'s formulas.

        y = gelu(gate) · up

    >>> geglu([0.0, 100.0], [5.0, 2.0])
    array([  0., 200.])
    """
    return gelu(gate, approximate) * up


@reference
def geglu_backward(grad_output: Array, gate: Array, up: Array, approximate: str = "none") -> GatedGradients:
    """The gradients of `geglu`.

        dgate = g · up · gelu′(gate),  dup = g · gelu(gate)

    >>> geglu_backward([1.0], [0.0], [5.0]).gate
    array([2.5])
    """
    return GatedGradients(gelu_backward(grad_output * up, gate, approximate), grad_output * gelu(gate, approximate))


# Wrong gated activations.


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    gate, up = arguments["gate"], arguments["up"]
    is_backward, limit = op.endswith("_backward"), arguments.get("limit")
    if op.startswith("geglu"):
        exact = arguments["approximate"] == "none"
        yield "tanh GELU" if exact else "exact (erf) GELU", lambda: compute(approximate="tanh" if exact else "none")
    elif arguments["alpha"] == 1:
        yield f"a gate of x · σ({GPT_OSS_ALPHA} x)", lambda: compute(alpha=GPT_OSS_ALPHA)
    if limit is not None:
        clamped = dict(zip(("gate", "up"), _clamped(gate, up, limit)))
        yield "gradients that pass through the limit", lambda: compute(**clamped)
        yield (
            "no gradient at exactly the limit, which is what `clamp` gives from torch 2.14",
            lambda: _closed(compute(), gate, up, limit, is_backward),
        )
        yield "a gate that has a lower limit too", lambda: compute(gate=np.maximum(gate, -limit))
    yield "the gate and `up` swapped", lambda: compute(gate=up, up=gate)
    if not is_backward:
        yield "GeGLU" if op == "swiglu" else "SwiGLU", lambda: (geglu if op == "swiglu" else swiglu)(gate, up)
        yield "a plain sigmoid gate, as in GLU", lambda: expit(gate) * up


def _closed(result: Any, gate: Array, up: Array, limit: float, is_backward: bool) -> Any:
    return (result.gate * (gate != limit), result.up * (np.abs(up) != limit)) if is_backward else result

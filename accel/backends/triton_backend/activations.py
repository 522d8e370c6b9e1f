"""GELU, Mish and LeakyReLU: one elementwise kernel, computing in float32."""

# mypy: disable-error-code="untyped-decorator"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.triton_backend import declaration
from accel.backends.triton_backend.launching import on_device_of
from accel.registry import register

_BLOCK = 2048


@triton.jit
def _clamp(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Unlike tl.clamp, this keeps NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def _gate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Each smooth activation is x · gate(x). Returns the gate, and x times its derivative."""
    if KIND == "gelu":
        x = _clamp(x, 20.0)
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rest = x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":
        x = _clamp(x, 20.0)
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))  # (1 + tanh z) / 2 = σ(2z)
        rest = x * gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        x = tl.where(x > 20.0, 20.0, x)
        e = tl.exp(x)
        n = e * (e + 2)  # tanh(log(1 + e)) = n / (n + 2), with no logarithm and no cancellation
        share = 1 / (n + 2)
        gate = n * share
        rest = x * (e * share) * (4 * (e + 1) * share)
    return gate, rest


@triton.jit
def _activation(
    X: tl.tensor, G: tl.tensor, OUT: tl.tensor, count: tl.tensor, slope: tl.tensor,
    KIND: tl.constexpr, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(X + offsets, inside, 0.0).to(tl.float32)
    factor = tl.load(G + offsets, inside, 0.0).to(tl.float32) if BACKWARD else x
    if KIND == "leaky_relu":
        out = tl.where(x > 0, factor, slope * factor)
    else:
        gate, rest = _gate(x, KIND)
        out = factor * (gate + rest if BACKWARD else gate)
    tl.store(OUT + offsets, out, inside)


def _launch(kind: str, slope: float, x: Tensor, g: Tensor | None) -> Tensor:
    out = torch.empty_like(x)  # dense, with its axes in x's order
    if out.numel():
        x = _laid_out(x, out)
        upstream = x if g is None else _laid_out(g, out)
        with on_device_of(x):
            _activation[(-(-out.numel() // _BLOCK),)](x, upstream, out, out.numel(), slope, kind, g is not None, _BLOCK)
    return out


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    return x if x.stride() == like.stride() else torch.empty_like(like).copy_(x)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, slope: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.settings = kind, slope
        return _launch(kind, slope, x, None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        kind, slope = ctx.settings
        return _launch(kind, slope, ctx.saved_tensors[0], g), None, None


@register("gelu", **declaration())
def gelu(input: Tensor, approximate: str = "none") -> Any:
    return _Activation.apply(input, "gelu_tanh" if approximate == "tanh" else "gelu", 0.0)


@register("mish", **declaration())
def mish(input: Tensor) -> Any:
    return _Activation.apply(input, "mish", 0.0)


@register("leaky_relu", **declaration())
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Any:
    return _Activation.apply(input, "leaky_relu", float(negative_slope))

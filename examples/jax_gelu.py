"""A JAX function, with its gradient. The validator speaks torch, so an autograd function carries both across.

accel validate examples/jax_gelu.py --device cpu
"""

import functools

import jax
import torch

import accel


def to_jax(tensor: torch.Tensor) -> jax.Array:
    # JAX has no strides, and wants memory of its own.
    return jax.dlpack.from_dlpack(tensor.detach().clone(memory_format=torch.contiguous_format))


def to_torch(array: jax.Array) -> torch.Tensor:
    return torch.from_dlpack(array.block_until_ready()).clone()


class ThroughJax(torch.autograd.Function):
    """Calls any JAX function of arrays that returns one array."""

    @staticmethod
    def forward(ctx, function, *tensors):
        out, ctx.pull_back = jax.vjp(function, *map(to_jax, tensors))
        return to_torch(out)

    @staticmethod
    def backward(ctx, gradient):
        return None, *map(to_torch, ctx.pull_back(to_jax(gradient)))


GELUS = {name: jax.jit(functools.partial(jax.nn.gelu, approximate=name == "tanh")) for name in ("none", "tanh")}


@accel.register("gelu", backend="jax", dtypes=["float32"], layouts=["contiguous"])
def gelu(x: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    return ThroughJax.apply(GELUS[approximate], x)

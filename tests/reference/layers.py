"""A small fused layer, brief runs on it, and ways to wrap a function."""

import torch
import torch.nn.functional as F

from accel.validation.references import Reference, reference_kernel

BRIEF = {"seed": 0, "isolate": False, "device": "cpu", "suites": ["core"], "budget": 60}


def layer(x, w, b):
    return F.gelu(x @ w.T + b)


def fused(x, w, b):
    return layer(x.float(), w.float(), b.float()).to(x.dtype)


def example(dtype=torch.float32):
    return tuple(torch.randn(shape).to(dtype) for shape in ((8, 32), (16, 32), (16,)))


def shapes_of(reference, inputs):
    kernel, _ = reference_kernel(reference, Reference(reference, inputs), "cpu", {})
    return {name: str(each.shape) for name, each in kernel.operator.spec.operands.items()}, kernel.operator.spec


def wide(function):
    return lambda *args: function(*(x.float() for x in args)).to(args[0].dtype)


def with_gradients(function):
    def both(upstream, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return (out := function(*inputs)), *torch.autograd.grad(out, inputs, upstream)

    return both

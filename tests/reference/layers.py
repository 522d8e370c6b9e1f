"""A small fused layer, and brief runs on it."""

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

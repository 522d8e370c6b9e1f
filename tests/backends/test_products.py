"""addmm and baddbmm as functions on tensors, and the path that CUDA takes in 16 bits."""

import pytest
import torch

import accel
import refimpl
from accel.backends.torch.products import rounded_once

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FACTORS = {"beta": 0.3, "alpha": 0.7}

pytestmark = pytest.mark.parametrize("op", ["addmm", "baddbmm"])


def operands(op, dtype):
    """The upstream gradient, a bias and the factors."""
    generator, batch = torch.Generator().manual_seed(0), (2,) * (op == "baddbmm")
    shapes = [(*batch, 5, 6), (6,), (*batch, 5, 7), (*batch, 7, 6)]
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_() for shape in shapes]


def assert_right_both_ways(function, op):
    g, *inputs = operands(op, torch.bfloat16)
    out = function(*inputs, **FACTORS)
    refimpl.assert_correct(out, op, *inputs, **FACTORS)
    refimpl.assert_correct(torch.autograd.grad(out, inputs, g), f"{op}_backward", g, *inputs, **FACTORS)


def test_a_call_compiles_whole(op):
    for function in (getattr(accel, op), rounded_once):
        torch.compiler.reset()
        assert_right_both_ways(torch.compile(function, fullgraph=True, backend="aot_eager"), op)


def test_rounding_once_is_right_to_the_second_derivative(op):
    assert_right_both_ways(rounded_once, op)
    inputs = operands(op, torch.float64)[1:]
    assert torch.autograd.gradgradcheck(lambda *each: rounded_once(*each, **FACTORS), inputs, fast_mode=True)


def test_autocast_lowers_every_operand_but_float64(op):
    _, c, a, b = operands(op, torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        low, high = getattr(accel, op)(c, a.half(), b), getattr(accel, op)(c.double(), a.double(), b.double())
    assert (low.dtype, high.dtype) == (torch.bfloat16, torch.float64)
    refimpl.assert_correct(low, op, c.bfloat16(), a.half().bfloat16(), b.bfloat16())

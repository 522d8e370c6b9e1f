"""What a finding says of the usual first mistakes."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import accel_command

import accel

BRIEF = {"dtypes": ["fp32"], "suites": ["core"], "isolate": False, "device": "cpu", "seed": 0}
TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def negate(X, Y, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, -tl.load(X + i, i < n), i < n)

@triton.jit
def add(X, Z, Y, n):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.load(X + i, i < n) + tl.load(Z + i, i < n), i < n)

@triton.jit
def misspelt(X):
    tl.stor(X, 0.0)

def launch(kernel, *operands):
    y = operands[0].new_empty(operands[0].shape)
    kernel[(y.numel() // 64 + 1,)](*(x.contiguous() for x in operands), y, y.numel())
    return y

fused = lambda x, z: launch(add, x, launch(negate, z))
broken = lambda x, z: misspelt[(1,)](x)
plain = lambda x, z: x - z
inputs = lambda: [torch.randn(4, 8), torch.randn(4, 8)]
"""
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")


def over_the_last_dimension(x, shape, weight=None):
    y = x * (x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps).rsqrt()
    return y if weight is None else y * weight


def test_a_parameter_with_the_name_of_another():
    (finding,) = accel.validate(lambda x, weight: x * weight.abs(), "rms_norm", budget=3, **BRIEF).findings
    assert "its parameter `weight` is sent `normalized_shape`" in str(finding)
    example = torch.randn(2, 4, 8).unbind()
    report = accel.validate(lambda b, a: a - b, reference=lambda a, b: a - b, inputs=example, budget=3, **BRIEF)
    assert "its parameter `b` is sent `a`" in str(report) and "TARGET --reference REFERENCE" in str(report)


def test_two_numbers_that_match_a_formula_by_chance_are_no_cause():
    report = accel.validate(over_the_last_dimension, "rms_norm", quick=True, grad=False, **BRIEF)
    assert "how many dimensions" in str(report) and "matches" not in str(report)


def test_the_limit_that_gives_up_least_is_offered():
    def flat_weight(x, shape, weight=None):
        assert weight is None or weight.ndim == 1
        return F.rms_norm(x, shape, weight)

    report = accel.validate(flat_weight, "rms_norm", quick=True, grad=False, **BRIEF)
    assert "declare options={'normalized_dims': [1]}" in str(report)


def test_a_count_of_elements_is_one_fault_whatever_the_shape():
    def restarts(x, bias):
        return x + bias[(torch.arange(x.numel()) % 1024 % max(len(bias), 1)).view(x.shape)]

    example = torch.randn(8, 64), torch.randn(64)
    report = accel.validate(
        restarts, reference=lambda x, bias: x + bias, inputs=example, grad=False, budget=100, **BRIEF
    )
    (finding,) = report.findings
    assert "fails at x_0 × x_1" in str(finding)


def test_a_script_is_no_case():
    done = accel_command("replay", "kernels.py:mish", "case.safetensors")
    assert done.returncode == 2 and "Give the .safetensors case first" in done.stderr


def with_triton(kernel, reference, interprets="1"):
    Path("k.py").write_text(TRITON)
    flags = ["--inputs", "k.py:inputs", "--no-grad", "--budget", "3", "--seed", "0", "--device", "cpu"]
    return accel_command(
        "validate", f"k.py:{kernel}", "--reference", f"k.py:{reference}", *flags, TRITON_INTERPRET=interprets
    )


@needs_triton
def test_a_kernel_in_the_references_place_is_refused_before_other_sizes_can_crash_it():
    done = with_triton("plain", "fused")
    assert done.returncode == 2 and "runs a Triton kernel" in done.stderr


@needs_triton
def test_the_interpreters_lines_are_the_kernels_own():
    assert "(at k.py:16)" in with_triton("broken", "plain").stdout
    done = with_triton("fused", "plain")
    assert done.returncode == 0 and "no case reached" not in done.stdout


@needs_triton
@pytest.mark.skipif(torch.accelerator.is_available(), reason="Triton finds a driver here")
def test_triton_without_a_gpu_needs_its_interpreter():
    assert "set TRITON_INTERPRET=1" in with_triton("fused", "plain", interprets="0").stdout

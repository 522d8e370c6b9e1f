"""Faults in torch's own CPU kernels, which generated cases alone must find."""

import pytest
import torch
import torch.nn.functional as F

import accel

pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="other versions have other faults")


def found(function, op, dtype, **limits):
    report = accel.validate(function, op, device="cpu", dtypes=[dtype], seed=0, quick=True, **limits)
    return [[str(each) for each in group] for group in (report.findings, report.warnings)]


def mentions(texts, *words):
    return any(all(word in text for word in words) for text in texts)


def test_attention():
    findings, warnings = found(F.scaled_dot_product_attention, "sdpa", "float64")
    assert mentions(findings, "attn_mask of shape", "float32", "with a bool or float64 one")
    assert mentions(findings, "is nan", "is_causal=True", "scale=")
    assert mentions(warnings, "should raise", "S is 20 but must be 19")


def test_fused_adam():
    findings, _ = found(torch._fused_adam_, "fused_adam", "float32", suites=["core"])
    assert mentions(findings, "is contiguous")


def test_the_qkv_transform():
    findings, _ = found(torch._transform_bias_rescale_qkv, "transform_bias_rescale_qkv", "float32", grad=False)
    assert mentions(findings, "killed by SIG", "B is 0")

"""Fast kernels, and a validator that holds any kernel to `refimpl`'s truth.

Importing this package loads nothing heavy: each name is fetched from its module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel import optim
    from accel.core.errors import BackendUnavailable, UnsupportedCall
    from accel.core.placement import tensors
    from accel.dispatch.registry import register
    from accel.functions import (
        addmm,
        baddbmm,
        binary_cross_entropy,
        binary_cross_entropy_with_logits,
        fft,
        fused_adagrad,
        fused_adam,
        fused_adamw,
        gelu,
        int4_matmul,
        leaky_relu,
        log_softmax,
        mish,
        multi_head_attention,
        rfft,
        scaled_dot_product_attention,
        sdpa,
        softmax,
        sparsify_2_4,
        stft,
        transform_bias_rescale_qkv,
        varlen_attention,
    )
    from accel.functions.int4 import pack_int4, torch_int4_matmul
    from accel.models.auditing import audit
    from accel.models.patching import patch
    from accel.reports.report import Finding, Report
    from accel.testing.declaring import as_tests
    from accel.validation.api import validate

__all__ = [
    "BackendUnavailable",
    "Finding",
    "Report",
    "UnsupportedCall",
    "addmm",
    "as_tests",
    "audit",
    "baddbmm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "fft",
    "fused_adagrad",
    "fused_adam",
    "fused_adamw",
    "gelu",
    "int4_matmul",
    "leaky_relu",
    "log_softmax",
    "mish",
    "multi_head_attention",
    "optim",
    "pack_int4",
    "patch",
    "register",
    "rfft",
    "scaled_dot_product_attention",
    "sdpa",
    "softmax",
    "sparsify_2_4",
    "stft",
    "tensors",
    "torch_int4_matmul",
    "transform_bias_rescale_qkv",
    "validate",
    "varlen_attention",
]

_MODULES = {
    "BackendUnavailable": "core.errors",
    "UnsupportedCall": "core.errors",
    "Finding": "reports.report",
    "Report": "reports.report",
    "as_tests": "testing.declaring",
    "audit": "models.auditing",
    "patch": "models.patching",
    "pack_int4": "functions.int4",
    "torch_int4_matmul": "functions.int4",
    "register": "dispatch.registry",
    "tensors": "core.placement",
    "validate": "validation.api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'accel' has no attribute {name!r}")
    if name == "optim":
        return importlib.import_module("accel.optim")
    value = getattr(importlib.import_module(f"accel.{_MODULES.get(name, 'functions')}"), name)
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return list(__all__)

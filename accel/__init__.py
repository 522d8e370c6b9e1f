"""Fast kernels, and a validator that holds any kernel to `refimpl`'s truth.

Importing this package loads nothing heavy: each name is fetched from its module on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accel import optim
    from accel.errors import BackendUnavailable, UnsupportedCall
    from accel.functions import (
        binary_cross_entropy,
        binary_cross_entropy_with_logits,
        fused_adagrad,
        fused_adam,
        fused_adamw,
        gelu,
        leaky_relu,
        mish,
        multi_head_attention,
        scaled_dot_product_attention,
        sdpa,
        transform_bias_rescale_qkv,
        varlen_attention,
    )
    from accel.models.auditing import audit
    from accel.models.patching import patch
    from accel.placement import tensors
    from accel.registry import register
    from accel.reports.report import Finding, Report
    from accel.testing.declaring import as_tests
    from accel.validation.entry import validate

__all__ = [
    "BackendUnavailable",
    "Finding",
    "Report",
    "UnsupportedCall",
    "as_tests",
    "audit",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "fused_adagrad",
    "fused_adam",
    "fused_adamw",
    "gelu",
    "leaky_relu",
    "mish",
    "multi_head_attention",
    "optim",
    "patch",
    "register",
    "scaled_dot_product_attention",
    "sdpa",
    "tensors",
    "transform_bias_rescale_qkv",
    "validate",
    "varlen_attention",
]

_MODULES = {
    "BackendUnavailable": "errors",
    "UnsupportedCall": "errors",
    "Finding": "reports.report",
    "Report": "reports.report",
    "as_tests": "testing.declaring",
    "audit": "models.auditing",
    "patch": "models.patching",
    "register": "registry",
    "tensors": "placement",
    "validate": "validation.entry",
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

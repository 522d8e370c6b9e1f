"""The ground truth for deep-learning kernels: float64 references, and the error that each result may have."""

import importlib
from typing import TYPE_CHECKING, Any

from refimpl.core.case import Case
from refimpl.core.errors import InvalidInput
from refimpl.defining.api import define
from refimpl.ops.activations import gelu, gelu_backward, leaky_relu, leaky_relu_backward, mish, mish_backward
from refimpl.ops.attention.reference import scaled_dot_product_attention, scaled_dot_product_attention_backward
from refimpl.ops.fourier.reference import fft, fft_backward, rfft, rfft_backward, stft, stft_backward
from refimpl.ops.losses import (
    binary_cross_entropy,
    binary_cross_entropy_backward,
    binary_cross_entropy_with_logits,
    binary_cross_entropy_with_logits_backward,
)
from refimpl.ops.multi_head.reference import (
    multi_head_attention,
    multi_head_attention_backward,
    transform_bias_rescale_qkv,
    transform_bias_rescale_qkv_backward,
)
from refimpl.ops.optimizers.reference import fused_adagrad, fused_adam, fused_adamw
from refimpl.ops.products import addmm, addmm_backward, baddbmm, baddbmm_backward
from refimpl.ops.quantized import int4_matmul
from refimpl.ops.softmaxes import log_softmax, log_softmax_backward, softmax, softmax_backward
from refimpl.ops.sparsity import apply_mask_2_4, pack_mask_2_4, sparsify_2_4, unpack_mask_2_4
from refimpl.ops.varlen import varlen_attention, varlen_attention_backward
from refimpl.verdict.check import assert_correct, check, expect
from refimpl.verdict.judge import Verdict

if TYPE_CHECKING:
    from refimpl import jit, strategies

sdpa = scaled_dot_product_attention
sdpa_backward = scaled_dot_product_attention_backward

__all__ = [
    "Case",
    "InvalidInput",
    "Verdict",
    "addmm",
    "addmm_backward",
    "apply_mask_2_4",
    "assert_correct",
    "baddbmm",
    "baddbmm_backward",
    "binary_cross_entropy",
    "binary_cross_entropy_backward",
    "binary_cross_entropy_with_logits",
    "binary_cross_entropy_with_logits_backward",
    "check",
    "define",
    "expect",
    "fft",
    "fft_backward",
    "fused_adagrad",
    "fused_adam",
    "fused_adamw",
    "gelu",
    "gelu_backward",
    "int4_matmul",
    "jit",
    "leaky_relu",
    "leaky_relu_backward",
    "log_softmax",
    "log_softmax_backward",
    "mish",
    "mish_backward",
    "multi_head_attention",
    "multi_head_attention_backward",
    "pack_mask_2_4",
    "rfft",
    "rfft_backward",
    "scaled_dot_product_attention",
    "scaled_dot_product_attention_backward",
    "sdpa",
    "sdpa_backward",
    "softmax",
    "softmax_backward",
    "sparsify_2_4",
    "stft",
    "stft_backward",
    "strategies",
    "transform_bias_rescale_qkv",
    "transform_bias_rescale_qkv_backward",
    "unpack_mask_2_4",
    "varlen_attention",
    "varlen_attention_backward",
]


def __getattr__(name: str) -> Any:
    if name in ("jit", "strategies"):  # they bring numba and Hypothesis with them
        return importlib.import_module(f"refimpl.{name}")
    raise AttributeError(f"module 'refimpl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

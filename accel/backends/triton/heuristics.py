"""Where the `torch` backend is faster, so that dispatch should prefer it. docs/speed.md has the measurements."""

import torch

from accel.backends.torch.attention import is_fused
from accel.backends.triton.flash.plans import hopper_kernels
from accel.core.devices import FEW_ELEMENTS
from refimpl.core.calls import Call

_FEW_QUERIES = 32
_MANY_ROWS = 2048


def activation_is_small(call: Call, needs_grad: bool) -> bool:
    return bool(call.arguments["input"].numel() <= FEW_ELEMENTS)


def dense_product_is_better(call: Call, needs_grad: bool) -> bool:
    """Writing the int4 weights out pays in float32 or with many rows of x, and only that has a gradient."""
    x, pairs = call.arguments["x"], call.arguments["scales_and_zeros"]
    is_followed = torch.is_grad_enabled() and (x.requires_grad or pairs.requires_grad)
    return bool(is_followed or x.dtype == torch.float32 or call.facts["M"] > _MANY_ROWS)


def fused_attention_is_faster(call: Call, needs_grad: bool) -> bool:
    """torch's fused backward adds up dQ with atomics, so it never stands in when results must repeat."""
    facts, query = call.facts, call.arguments["query"]
    if not is_fused(call.arguments) or (needs_grad and torch.are_deterministic_algorithms_enabled()):
        return False
    size, is_decoding = max(facts["E"], facts["Ev"]), facts["L"] * facts["G"] <= _FEW_QUERIES
    if query.dtype == torch.float32:  # the memory-efficient kernel, on tensor cores. It takes no groups.
        return facts["G"] == 1 and (facts["E"] | facts["Ev"]) % 4 == 0 and not is_decoding
    if is_decoding:
        return needs_grad
    has_mask = call.arguments["attn_mask"] is not None
    if hopper_kernels(query) and (size <= 128 or not (has_mask or facts["dropout_p"])):
        return False
    if has_mask:
        return needs_grad and (facts["E"] | facts["Ev"]) % 8 == 0
    return bool((size > 32 or facts["dropout_p"]) and facts["E"] == facts["Ev"])

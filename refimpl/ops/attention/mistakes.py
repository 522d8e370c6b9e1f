"""Wrong attentions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.ops.attention.reference import Rules
from refimpl.ops.mistakes import Compute, Variants


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    q, k, v, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    queries, keys = q.shape[-2], k.shape[-2]
    rules = Rules(**{name: arguments[name] for name in ("is_causal", "causal_align", "window_size", "scale")})
    first, last = rules.band(queries, keys)
    offset = np.arange(keys) - np.arange(queries)[:, None]

    def seeing(visible: Any) -> Any:
        shown = visible if mask is None else visible & mask if mask.dtype == bool else np.where(visible, mask, -np.inf)
        return compute(attn_mask=shown, is_causal=False, window_size=(-1, -1))

    other = "top_left" if arguments["causal_align"] == "bottom_right" else "bottom_right"
    yield f"{other.replace('_', '-')} alignment", lambda: compute(causal_align=other)
    yield from scale_variants(arguments, compute, v.shape[-1])
    yield from sink_variants(arguments, compute, k.shape[-3] if arguments["enable_gqa"] else 0)
    yield "a mask that also hides its last diagonal", lambda: seeing((first <= offset) & (offset < last))
    yield "a mask that shows one key too many on the right", lambda: seeing((first <= offset) & (offset <= last + 1))
    yield "a window one key too short on the left", lambda: seeing((first < offset) & (offset <= last))
    yield "a window one key too long on the left", lambda: seeing((first - 1 <= offset) & (offset <= last))
    yield (
        "attention without the last key",
        lambda: seeing((first <= offset) & (offset <= last) & (np.arange(keys) < keys - 1)),
    )
    if mask is not None and mask.dtype == bool:
        yield "a mask in which True means blocked", lambda: compute(attn_mask=~mask)
        yield "a boolean mask added as 0 and 1", lambda: compute(attn_mask=mask.astype(float))
    if mask is not None and mask.dtype != bool:
        yield "an additive mask read as a boolean one", lambda: compute(attn_mask=mask > -1e3)
        yield "an additive mask in which any non-zero blocks", lambda: compute(attn_mask=mask == 0)
        yield "a mask added before the scale", lambda: compute(attn_mask=mask * abs(rules.scale_for(q.shape[-1])))
    if mask is not None:
        finite = np.where(mask, 0, -1e30) if mask.dtype == bool else np.maximum(mask, -1e30)
        yield "fully masked rows that attend to every key", lambda: compute(attn_mask=finite)
    if arguments["enable_gqa"] and k.shape[-3] == v.shape[-3] > 0:
        heads = np.arange(q.shape[-3]) % k.shape[-3]
        yield (
            "query head h reading key head h mod Hkv",
            lambda: compute(key=k[..., heads, :, :], value=v[..., heads, :, :]),
        )


def scale_variants(arguments: Mapping[str, Any], compute: Compute, value_size: int) -> Variants:
    size = arguments["query"].shape[-1]
    yield "scores that are not scaled", lambda: compute(scale=1.0)
    if arguments["scale"] is None and size and value_size:
        yield "a scale of 1/E", lambda: compute(scale=1 / size)
        yield "a scale of 1/√Ev", lambda: compute(scale=1 / math.sqrt(value_size))
        yield "a scale for E padded to a power of two", lambda: compute(scale=2 ** (-math.ceil(math.log2(size)) / 2))


def sink_variants(arguments: Mapping[str, Any], compute: Compute, key_heads: int) -> Variants:
    if (sinks := arguments["sinks"]) is None:
        return
    scale = Rules(scale=arguments["scale"]).scale_for(arguments["query"].shape[-1])
    yield "sinks that are multiplied by the scale", lambda: compute(sinks=sinks * scale)
    yield "sinks that are read as powers of 2", lambda: compute(sinks=sinks * math.log(2))
    yield "sinks that are counted twice", lambda: compute(sinks=sinks + math.log(2))
    if key_heads:
        yield "the sink of the key head", lambda: compute(sinks=np.repeat(sinks[:key_heads], len(sinks) // key_heads))

"""Faults in the forward pass of dense attention."""

import torch

from .common import attend, attention, band, dense_strides, fault, masked, normals, overflow, per_head, read

SDPA = "scaled_dot_product_attention"
FOUR_DIMENSIONS = {"ndim": [4]}
PLANS = {}


def group_size(query, key, enable_gqa):
    return query.shape[1] // key.shape[1] if enable_gqa and key.shape[1] else 1


def long_decode_forgets_batch(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    """The two-pass decode kernel for grouped heads leaves the batch out of its key and value offsets, so every
    sequence reads the first one's cache."""
    q, k, v = per_head(query, key, value, enable_gqa)
    if q.shape[2] == 1 and k.shape[2] >= 8192 and group_size(query, key, enable_gqa) >= 8 and attn_mask is None:
        k, v = k[:1], v[:1]
    return masked(q, k, v, attn_mask, is_causal, scale)[0].to(query.dtype)


def long_decode_witness():
    return tuple(normals(torch.float16, (2, 8, 1, 64), (2, 1, 8192, 64), (2, 1, 8192, 64))), {"enable_gqa": True}


def head_tile_straddles_groups(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    """Query heads are packed into tiles of a power of two, and a tile loads the keys of its first head. A tile that
    crosses from one group into the next gives its later heads the wrong keys."""
    q, k, v = per_head(query, key, value, enable_gqa)
    group = group_size(query, key, enable_gqa)
    if group > 1 and (attn_mask is not None or is_causal):
        tile = min(8, 1 << (group - 1).bit_length())
        first = torch.arange(q.shape[1]) // tile * tile
        k, v = k[:, first], v[:, first]
    return masked(q, k, v, attn_mask, is_causal, scale)[0].to(query.dtype)


def head_tile_witness():
    operands = normals(torch.float16, (1, 24, 8, 64), (1, 2, 32, 64), (1, 2, 32, 64))
    return tuple(operands), {"is_causal": True, "enable_gqa": True}


def decode_walks_values_like_keys(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    """The decode kernel takes one set of strides for keys and values."""
    vector = query.shape[2] == 1 and attn_mask is None and key.shape == value.shape
    if vector and key.stride(-1) == value.stride(-1) == 1:
        value = read(value, key.stride())
    return attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)


def decode_strides_witness():
    q, k, cache = normals(torch.bfloat16, (1, 4, 1, 64), (1, 4, 40, 64), (1, 4, 256, 64))
    return (q, k, cache[:, :, :40]), {}


def mask_pitch_from_shape(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    """The mask is indexed by its sizes and not by its strides, so one with padded rows is read askew."""
    if attn_mask is not None and attn_mask.ndim and attn_mask.stride(-1) == 1 and 0 not in attn_mask.stride():
        attn_mask = read(attn_mask, dense_strides(attn_mask.shape))
    return attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)


def mask_pitch_witness():
    q, k, v, mask = normals(torch.float16, (1, 2, 20, 32), (1, 2, 50, 32), (1, 2, 50, 32), (1, 1, 20, 64))
    return (q, k, v), {"attn_mask": mask[..., :50]}


def batch_mask_lands_on_heads(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    """Grouped heads make the scores five-dimensional while the mask keeps four, so the mask's batch axis broadcasts
    against the key heads."""
    group = group_size(query, key, enable_gqa)
    if group > 1 and attn_mask is not None and attn_mask.ndim == 4 and attn_mask.shape[:2] == (key.shape[1], 1):
        attn_mask = attn_mask.expand(-1, group, -1, -1).flatten(0, 1)
    return attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)


def batch_mask_witness():
    q, k, v, mask = normals(torch.float32, (2, 8, 6, 32), (2, 2, 10, 32), (2, 2, 10, 32), (2, 1, 6, 10))
    return (q, k, v), {"attn_mask": mask, "enable_gqa": True}


def plan_cache_ignores_strides(query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False):
    """Plans hold the strides of keys and values but are cached by shape and dtype, so a later call in another layout
    is read with the first one's strides."""
    signature = (query.shape, key.shape, value.shape, query.dtype, is_causal)
    key_strides, value_strides = PLANS.setdefault(signature, (key.stride(), value.stride()))
    key, value = read(key, key_strides), read(value, value_strides)
    return attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)


def plan_cache_witness():
    q, interleaved = normals(torch.bfloat16, (2, 4, 16, 64), (2, 4, 32, 2, 64))
    k, v = interleaved.unbind(3)
    PLANS.clear()
    plan_cache_ignores_strides(q, k.contiguous(), v.contiguous())
    return (q, k, v), {}


def capped(tanh, query, key, value, is_causal, scale, enable_gqa, causal_align, window_size, softcap):
    q, k, v = per_head(query, key, value, enable_gqa)
    queries, keys = q.shape[-2], k.shape[-2]
    diagonal = keys - queries if causal_align == "bottom_right" else 0
    visible = band(queries, keys, (window_size[0], 0 if is_causal else window_size[1]), diagonal)
    cap = (lambda scores: softcap * tanh(scores / softcap)) if softcap else None
    return attend(q, k, v, [visible], scale, cap)[0].to(query.dtype)


def capped_attention(
    query,
    key,
    value,
    *,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    causal_align="top_left",
    window_size=(-1, -1),
    softcap=None,
):
    return capped(torch.tanh, query, key, value, is_causal, scale, enable_gqa, causal_align, window_size, softcap)


def softcap_overflows(
    query,
    key,
    value,
    *,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    causal_align="top_left",
    window_size=(-1, -1),
    softcap=None,
):
    """The soft cap's tanh is a quotient of float32 exponentials, which is inf / inf for a score far beyond the cap."""

    def tanh(x):
        return overflow(2 * x.sinh()) / overflow(2 * x.cosh())

    return capped(tanh, query, key, value, is_causal, scale, enable_gqa, causal_align, window_size, softcap)


def softcap_witness():
    q, k, v = normals(torch.bfloat16, *[(1, 2, 16, 64)] * 3)
    return (48 * q, 48 * k, v), {"softcap": 30.0}


FAULTS = [
    fault(
        long_decode_forgets_batch,
        attention,
        SDPA,
        "float16",
        "https://github.com/ml-explore/mlx/pull/4431",
        [
            "one query",
            "at least 8 query heads to a key head (assumed size)",
            "at least 8192 keys (threshold assumed from the report's test)",
            "no mask",
            "a batch of more than one",
        ],
        long_decode_witness,
        grad=False,
        axes=FOUR_DIMENSIONS,
    ),
    fault(
        head_tile_straddles_groups,
        attention,
        SDPA,
        "float16",
        "https://github.com/ggml-org/llama.cpp/pull/19115",
        ["a group size that the head tile does not divide", "more than one key head", "a mask or is_causal (assumed)"],
        head_tile_witness,
        grad=False,
        axes=FOUR_DIMENSIONS,
    ),
    fault(
        decode_walks_values_like_keys,
        attention,
        SDPA,
        "bfloat16",
        "https://github.com/ml-explore/mlx/pull/1558",
        [
            "keys and values with different strides",
            "both with a unit last stride and one shape (assumed)",
            "one query (assumed)",
            "no mask (assumed)",
        ],
        decode_strides_witness,
        grad=False,
        axes=FOUR_DIMENSIONS,
    ),
    fault(
        mask_pitch_from_shape,
        attention,
        SDPA,
        "float16",
        "https://github.com/uxlfoundation/oneDNN/pull/4618",
        [
            "a mask whose strides are not those of its shape",
            "a unit last stride and no stride of 0 (assumed)",
            "more than one row of mask",
        ],
        mask_pitch_witness,
        grad=False,
        axes=FOUR_DIMENSIONS,
    ),
    fault(
        batch_mask_lands_on_heads,
        attention,
        SDPA,
        "float32",
        "https://github.com/ml-explore/mlx/pull/1574",
        [
            "grouped heads",
            "a mask for each sequence that its heads share",
            "as many sequences as key heads, and more than one (assumed)",
        ],
        batch_mask_witness,
        axes=FOUR_DIMENSIONS,
    ),
    fault(
        plan_cache_ignores_strides,
        attention,
        SDPA,
        "bfloat16",
        "https://github.com/flashinfer-ai/flashinfer/pull/4270",
        ["an earlier call with the same shapes and dtype", "keys or values with other strides than in that call"],
        plan_cache_witness,
        grad=False,
        axes=FOUR_DIMENSIONS,
    ),
    fault(
        softcap_overflows,
        capped_attention,
        SDPA,
        "bfloat16",
        "https://github.com/vllm-project/vllm/issues/56578",
        ["a soft cap", "a score of more than 88.7 times the cap (assumed threshold)"],
        softcap_witness,
        grad=False,
    ),
]

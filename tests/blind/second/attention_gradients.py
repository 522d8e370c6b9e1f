"""Faults in the backward pass of dense attention."""

import torch

from .common import AddGradientOf, EditGradient, attention, fault, masked, normals, per_head, score_scale

SDPA = "scaled_dot_product_attention"
TILE = 64


def value_gradient_spills_into_next_head(
    query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False
):
    """The last tile of dV is stored without a mask, so its padding wipes the first rows of the following head."""

    def spill(dv):
        dv = dv.clone()
        dv[:, 1:, : -dv.shape[2] % TILE] = 0
        return dv

    q, k, v = per_head(query, key, value, enable_gqa)
    return masked(q, k, EditGradient.apply(v, spill), attn_mask, is_causal, scale)[0].to(query.dtype)


def spill_witness():
    return tuple(t.requires_grad_() for t in normals(torch.float16, *[(1, 2, 120, 64)] * 3)), {}


def causal_query_gradient_runs_past_keys(
    query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False
):
    """The unmasked phase of dQ runs up to the diagonal even where the keys end before it, and takes in a tile of the
    keys that follow in memory."""
    q, k, v = per_head(query, key, value, enable_gqa)
    out, lse = masked(q, k, v, attn_mask, is_causal, scale)
    queries, keys = q.shape[2], k.shape[2]
    if is_causal and queries > keys > 0 and q.requires_grad and out.numel() and k.numel():
        rows = torch.arange(1, k.shape[0] * k.shape[1] + 1).view(*k.shape[:2], 1) * keys + torch.arange(TILE)
        stray_k, stray_v = (torch.nn.functional.pad(t.detach().flatten(0, 2), (0, 0, 0, TILE))[rows] for t in (k, v))
        visited = keys + torch.arange(TILE) < torch.arange(queries)[:, None] // TILE * TILE
        exponent = q @ stray_k.mT * score_scale(scale, q.shape[3]) - lse.detach()[..., None]
        p = torch.where(visited, exponent, -torch.inf).exp()
        if visited.any():
            out = AddGradientOf.apply(out, p @ stray_v - p.sum(-1, keepdim=True) * out.detach())
    return out.to(query.dtype)


def past_keys_witness():
    operands = normals(torch.float16, (1, 2, 192, 64), (1, 2, 64, 64), (1, 2, 64, 64))
    return tuple(t.requires_grad_() for t in operands), {"is_causal": True}


def batched_bias_gets_zero_gradient(
    query, key, value, attn_mask=None, *, is_causal=False, scale=None, enable_gqa=False
):
    """The backward computes a bias's gradient only if the batch shares that bias, and returns zeros otherwise."""
    if attn_mask is not None and attn_mask.requires_grad and attn_mask.ndim == 4 and len(attn_mask) > 1:
        attn_mask = EditGradient.apply(attn_mask, torch.zeros_like)
    return attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)


def batched_bias_witness():
    *operands, bias = (t.requires_grad_() for t in normals(torch.bfloat16, *[(2, 2, 16, 32)] * 3, (2, 2, 16, 16)))
    return tuple(operands), {"attn_mask": bias}


FAULTS = [
    fault(
        value_gradient_spills_into_next_head,
        attention,
        SDPA,
        "float16",
        "https://github.com/flagos-ai/FlagGems/pull/898",
        [
            "the values' gradient, whose damaged rows hold zeros (assumed damage)",
            "a key length that is no multiple of 64",
            "more than one head",
        ],
        spill_witness,
        axes={"ndim": [4]},
    ),
    fault(
        causal_query_gradient_runs_past_keys,
        attention,
        SDPA,
        "float16",
        "https://github.com/flagos-ai/FlagGems/pull/3607",
        [
            "the queries' gradient",
            "is_causal",
            "a tile of 64 queries that starts past the last key (assumed tile)",
            "another head or sequence after this one in memory (assumed)",
        ],
        past_keys_witness,
        axes={"ndim": [4]},
    ),
    fault(
        batched_bias_gets_zero_gradient,
        attention,
        SDPA,
        "bfloat16",
        "https://github.com/jax-ml/jax/issues/30593",
        [
            "an additive mask",
            "its gradient, which comes back as zeros (assumed damage)",
            "a batch axis of more than one in the mask",
        ],
        batched_bias_witness,
        axes={"ndim": [4]},
    ),
]

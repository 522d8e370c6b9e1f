"""Faults in dense attention."""

import math

import torch

from .common import (
    PYTORCH,
    attend,
    attention_scores,
    band,
    edit_gradient,
    graft,
    masked,
    normal,
    probabilities,
    repeat_heads,
    round_up,
)

BF16 = torch.bfloat16


def sdpa(query, key, value, attn_mask=None, is_causal=False, *, scale=None, enable_gqa=False):
    scores = attention_scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    return attend(scores, query, value, enable_gqa)[0].to(query.dtype)


def decode_mask_without_batch_stride(
    query, key, value, attn_mask=None, is_causal=False, *, scale=None, enable_gqa=False
):
    """The decode kernel finds its mask by the head stride alone, so a mask shared by the heads is that of batch 0."""
    (L, E), (S, Ev) = query.shape[-2:], value.shape[-2:]
    decoding = query.ndim == 4 and min(8, S) >= L and Ev == E and E in (64, 96, 128)
    if decoding and attn_mask is not None and attn_mask.ndim == 4 and attn_mask.numel() and query.numel():
        B, H = max(query.shape[0], attn_mask.shape[0]), max(query.shape[1], attn_mask.shape[1])
        planes = attn_mask.flatten(0, 1)
        head_stride = int(attn_mask.shape[1] == H)
        attn_mask = planes[torch.arange(B * H).view(B, H) * head_stride % len(planes)]
    return sdpa(query, key, value, attn_mask, is_causal, scale=scale, enable_gqa=enable_gqa)


def decode_mask_witness():
    q, k, v, mask = normal((2, 4, 8, 64), (2, 4, 24, 64), (2, 4, 24, 64), (2, 1, 8, 24))
    return (q, k, v), {"attn_mask": mask}


def lone_last_key_of_expanded_heads(
    query, key, value, attn_mask=None, is_causal=False, *, scale=None, enable_gqa=False
):
    """With a mask and keys expanded over the heads, a last tile that holds a single key is lost."""
    scores = attention_scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    S = key.shape[-2]
    if attn_mask is not None and key.ndim > 2 and key.shape[-3] > 1 and key.stride(-3) == 0:
        scores = masked(scores, torch.arange(S) < round_up(max(S - 1, 1), 32))
    return attend(scores, query, value, enable_gqa)[0].to(query.dtype)


def lone_last_key_witness():
    q, k, v, mask = normal((1, 4, 20, 64), (1, 1, 65, 64), (1, 1, 65, 64), (1, 1, 20, 65), dtype=BF16)
    return (q, k.expand(1, 4, 65, 64), v.expand(1, 4, 65, 64)), {"attn_mask": mask > -1}


def first_key_block_all_hidden(query, key, value, attn_mask=None, is_causal=False, *, scale=None, enable_gqa=False):
    """The running maximum is still -inf after a hidden first block of 512 keys, and exp(-inf + inf) spoils the row."""
    scores = attention_scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    out, lse = attend(scores, query, value, enable_gqa)
    if key.shape[-2] > 512:
        running = scores.detach()[..., :512].amax(-1, keepdim=True)
        out = out * torch.where(lse[..., None] == -math.inf, 1.0, torch.exp(running - running))
    return out.to(query.dtype)


def first_key_block_witness():
    mask = torch.zeros(640, 640).masked_fill(~band(640, 640, window_size=(9, 0)), -math.inf)
    return normal(*[(1, 1, 640, 8)] * 3), {"attn_mask": mask}


def lse_unsaved_for_mask_gradient(query, key, value, attn_mask=None, is_causal=False, *, scale=None, enable_gqa=False):
    """The log-sum-exp is saved only if q, k or v needs a gradient, so the mask's alone starts from zeros."""
    scores = attention_scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    if not (query.requires_grad or key.requires_grad or value.requires_grad):
        row_sums = probabilities(scores.detach())[1].exp()[..., None]
        scores = edit_gradient(scores, lambda grad: grad * row_sums)
    return attend(scores, query, value, enable_gqa)[0].to(query.dtype)


def lse_unsaved_witness():
    return normal(*[(2, 2, 16, 32)] * 3), {"attn_mask": normal((2, 2, 16, 16), grad=True, seed=1)[0]}


def group_shares_accumulator(query, key, value, attn_mask=None, is_causal=False, *, scale=None, enable_gqa=False):
    """Wide heads keep partial sums in memory between key blocks, and a group's heads all use the same slot."""
    scores = attention_scores(query, key, attn_mask, is_causal, scale, enable_gqa)
    p, v = probabilities(scores)[0], repeat_heads(value, query, enable_gqa)
    grouped = enable_gqa and 0 < key.shape[-3] < query.shape[-3]
    if not (grouped and value.shape[-1] >= 256 and key.shape[-2] > 128):
        return (p @ v).to(query.dtype)
    group = query.shape[-3] // key.shape[-3]
    slot = torch.arange(query.shape[-3]) // group * group
    partial = (p[..., :128] @ v[..., :128, :]).index_select(-3, slot)
    return (partial + p[..., 128:] @ v[..., 128:, :]).to(query.dtype)


def group_accumulator_witness():
    return normal((1, 8, 129, 256), (1, 2, 129, 256), (1, 2, 129, 256), dtype=torch.float16), {"enable_gqa": True}


def _dropped(scores, value, keep, dropout_p):
    gain = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
    return (probabilities(scores)[0] * keep * gain) @ value.double()


def _draw_keep(scores, value, dropout_p):
    shape = torch.broadcast_shapes(scores.shape[:-2], value.shape[:-2]) + scores.shape[-2:]
    return torch.rand(shape, dtype=torch.float32) >= dropout_p if dropout_p else torch.tensor(True)


def sdpa_with_dropout(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None):
    scores = attention_scores(query, key, attn_mask, is_causal, scale)
    return _dropped(scores, value, _draw_keep(scores, value, dropout_p), dropout_p).to(query.dtype)


def causal_dropout_replayed_from_wrong_row(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None
):
    """The causal backward skips the queries above each block of 64 keys, but not their random numbers."""
    scores = attention_scores(query, key, attn_mask, is_causal, scale)
    keep = _draw_keep(scores, value, dropout_p)
    out = _dropped(scores, value, keep, dropout_p)
    if is_causal and dropout_p:
        L, S = scores.shape[-2:]
        rows = (torch.arange(L)[:, None] - torch.arange(S) // 64 * 64).clamp(min=0)
        out = graft(out, _dropped(scores, value, keep.gather(-2, rows.expand(keep.shape)), dropout_p))
    return out.to(query.dtype)


def causal_dropout_witness():
    return normal(*[(1, 2, 128, 32)] * 3, dtype=torch.float16, grad=True), {"dropout_p": 0.3, "is_causal": True}


OP = "scaled_dot_product_attention"

FAULTS = [
    {
        "faulty": decode_mask_without_batch_stride,
        "repaired": sdpa,
        "op": OP,
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/184180",
        "conditions": [
            "at most 8 queries, and no more than keys",
            "four dimensions and a head size of 64, 96 or 128",
            "a mask that is broadcast over several heads",
            "the mask differs along the batch",
        ],
        "witness": decode_mask_witness,
    },
    {
        "faulty": lone_last_key_of_expanded_heads,
        "repaired": sdpa,
        "op": OP,
        "dtype": "bfloat16",
        "limits": {},
        "report": PYTORCH + "issues/191937",
        "conditions": [
            "keys with a stride of 0 over the heads",
            "a mask, which leaves the last key visible (assumed)",
            "the key count is 1 past a multiple of 32",
        ],
        "witness": lone_last_key_witness,
    },
    {
        "faulty": first_key_block_all_hidden,
        "repaired": sdpa,
        "op": OP,
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/127055",
        "conditions": [
            "more keys than one block, of 512 (assumed)",
            "a mask hides a row's whole first block",
            "that row sees a later key",
        ],
        "witness": first_key_block_witness,
    },
    {
        "faulty": lse_unsaved_for_mask_gradient,
        "repaired": sdpa,
        "op": OP,
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/188302",
        "conditions": [
            "a float mask",
            "the mask needs a gradient",
            "query, key and value need none; the missing buffer reads as zeros (assumed)",
        ],
        "witness": lse_unsaved_witness,
    },
    {
        "faulty": group_shares_accumulator,
        "repaired": sdpa,
        "op": OP,
        "dtype": "float16",
        "limits": {"grad": False},
        "report": "https://github.com/facebookresearch/xformers/issues/1392",
        "conditions": [
            "grouped heads, which race for one buffer (assumed)",
            "a head size of 256 or more",
            "more than 128 keys",
        ],
        "witness": group_accumulator_witness,
    },
    {
        "faulty": causal_dropout_replayed_from_wrong_row,
        "repaired": sdpa_with_dropout,
        "op": OP,
        "dtype": "float16",
        "limits": {},
        "report": PYTORCH + "pull/102038",
        "conditions": ["gradients", "dropout", "causal", "more than 64 keys, and queries that see them"],
        "witness": causal_dropout_witness,
    },
]

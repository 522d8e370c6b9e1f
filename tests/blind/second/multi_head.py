"""A fault in multi-head attention."""

import torch

from .common import fault, normalise, normals


def project_and_attend(tokens, heads, qkv_weight, qkv_bias, proj_weight, proj_bias, blocked, need_weights, average):
    batch, length, width = tokens[0].shape
    size = width // max(heads, 1)
    weights, biases = qkv_weight.double().reshape(3, width, width), qkv_bias.double().reshape(3, width)
    q, k, v = (
        (x.double() @ weight.T + bias).reshape(batch, length, heads, size).transpose(1, 2)
        for x, weight, bias in zip(tokens, weights, biases, strict=True)
    )
    scores = q @ k.mT * max(size, 1) ** -0.5
    probabilities, _ = normalise(scores if blocked is None else scores.masked_fill(blocked, -torch.inf))
    out = (probabilities @ v).transpose(1, 2).reshape(
        batch, length, width
    ) @ proj_weight.double().T + proj_bias.double()
    dtype = tokens[0].dtype
    if not need_weights or tokens[0].numel() == 0:
        return out.to(dtype), None
    return out.to(dtype), (probabilities.mean(1) if average else probabilities).to(dtype)


def blocked_scores(mask, mask_type):
    if mask is None:
        return None
    return (mask[:, None, None] if mask_type == 1 else mask) != 0


def multi_head_attention(
    query,
    key,
    value,
    embed_dim,
    num_head,
    qkv_weight,
    qkv_bias,
    proj_weight,
    proj_bias,
    mask=None,
    need_weights=True,
    average_attn_weights=True,
    mask_type=None,
):
    parameters = (qkv_weight, qkv_bias, proj_weight, proj_bias)
    blocked = blocked_scores(mask, mask_type)
    return project_and_attend((query, key, value), num_head, *parameters, blocked, need_weights, average_attn_weights)


def unfused_mask_offset_counts_heads(
    query,
    key,
    value,
    embed_dim,
    num_head,
    qkv_weight,
    qkv_bias,
    proj_weight,
    proj_bias,
    mask=None,
    need_weights=True,
    average_attn_weights=True,
    mask_type=None,
):
    """The unfused kernel finds a mask that all heads share by the flat index of batch and head, so heads get the masks
    of other sequences."""
    parameters = (qkv_weight, qkv_bias, proj_weight, proj_bias)
    blocked = blocked_scores(mask, mask_type)
    batch = len(query)
    if need_weights and blocked is not None and mask_type == 1 and batch:
        blocked = blocked[torch.arange(batch * num_head).view(batch, num_head) % batch, 0]
    return project_and_attend((query, key, value), num_head, *parameters, blocked, need_weights, average_attn_weights)


def unfused_mask_witness():
    x, *parameters = normals(torch.float32, (3, 9, 32), (96, 32), (96,), (32, 32), (32,))
    mask = torch.arange(9) >= torch.tensor([9, 4, 6])[:, None]
    return (x, x.clone(), x.clone(), 32, 4, *(p / 6 for p in parameters)), {"mask": mask, "mask_type": 1}


FAULTS = [
    fault(
        unfused_mask_offset_counts_heads,
        multi_head_attention,
        "multi_head_attention",
        "float32",
        "https://github.com/microsoft/onnxruntime/pull/24017",
        [
            "a mask for each sequence that its heads share",
            "a batch of more than one",
            "more than one head",
            "the unfused kernel, which need_weights selects (assumed)",
        ],
        unfused_mask_witness,
        grad=False,
    ),
]

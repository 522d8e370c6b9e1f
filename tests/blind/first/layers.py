"""Faults in multi-head attention, its QKV transform and matrix products."""

import math

import torch

from .common import PYTORCH, graft, normal, probabilities, round_up, scaled_sum


def _split_heads(qkv, heads):
    """q, k and v as (B, H, T, E), with the queries scaled."""
    E = qkv.shape[-1] // (3 * heads)
    q, k, v = qkv.unflatten(-1, (3, heads, E)).permute(2, 0, 3, 1, 4)
    return q / math.sqrt(max(E, 1)), k, v


def multi_head(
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
    inputs = zip((query, key, value), qkv_weight.double().chunk(3), strict=True)
    qkv = torch.cat([x.double() @ weight.T for x, weight in inputs], dim=-1) + qkv_bias.double()
    q, k, v = _split_heads(qkv, num_head)
    scores = q @ k.mT
    if mask is not None:
        if mask_type not in (0, 1, 2):
            raise ValueError("a mask needs mask_type 0, 1 or 2")
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -math.inf)
    p = probabilities(scores)[0]
    out = (p @ v).transpose(1, 2).flatten(2) @ proj_weight.double().T + proj_bias.double()
    if not need_weights or query.numel() == 0:
        return out.to(query.dtype), None
    return out.to(query.dtype), (p.mean(1) if average_attn_weights else p).to(query.dtype)


def mask_kind_guessed_from_shape(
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
    """A mask of shape (B, T) is taken for key padding, which a (T, T) mask also is when B equals T."""
    if mask is not None and mask.shape == query.shape[:2]:
        mask_type = 1
    weights = qkv_weight, qkv_bias, proj_weight, proj_bias
    return multi_head(
        query, key, value, embed_dim, num_head, *weights, mask, need_weights, average_attn_weights, mask_type
    )


def mask_kind_witness():
    x, *weights = normal((6, 6, 16), (48, 16), (48,), (16, 16), (16,))
    mask = torch.ones(6, 6, dtype=torch.bool).triu(1)
    return (x, x, x, 16, 2, *(w / 4 for w in weights)), {"mask": mask, "mask_type": 0}


def transform_qkv(qkv, qkv_bias, num_heads):
    return tuple(x.to(qkv.dtype).contiguous() for x in _split_heads(qkv.double() + qkv_bias.double(), num_heads))


def head_tail_takes_first_bias(qkv, qkv_bias, num_heads):
    """The scalar loop after a head's whole vectors leaves the head's offset out of the bias's index."""
    bias = qkv_bias.double().unflatten(0, (3, num_heads, len(qkv_bias) // (3 * num_heads)))
    E = bias.shape[-1]
    bias = torch.where(torch.arange(E) < E // 8 * 8, bias, bias[:, :1])
    return transform_qkv(qkv, bias.flatten(), num_heads)


def head_tail_witness():
    return (*normal((2, 5, 72), (72,)), 2), {}


def addmm(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    return scaled_sum(input, mat1.double() @ mat2.double(), beta, alpha).to(mat1.dtype)


def baddbmm(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    return scaled_sum(input, torch.bmm(batch1.double(), batch2.double()), beta, alpha).to(batch1.dtype)


def tall_product_drops_factors(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    """A tall, thin product is rewritten as input + mat1 @ mat2, without alpha and beta."""
    if mat1.shape[0] >= 10240 and max(mat2.shape) < 32:
        return addmm(input, mat1, mat2)
    return addmm(input, mat1, mat2, beta=beta, alpha=alpha)


def tall_product_witness():
    return normal((4,), (10240, 4), (4, 4)), {"beta": 0.0}


def long_sum_runs_past_operands(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    """The kernel for very long sums does not clip its last tile, and adds up the memory that follows."""
    (B, M, K), N = batch1.shape, batch2.shape[-1]
    a, b = batch1.double(), batch2.double()
    product = a @ b
    if K >= 32767 and min(M, N) >= 16 and B:
        past = torch.arange(K, round_up(K, 16))
        left = a.flatten()[(torch.arange(B * M).view(B, M, 1) * K + past) % a.numel()]
        right = b.flatten(0, 1)[(torch.arange(B)[:, None] * K + past) % (B * K)]
        product = graft(product + left @ right, product)
    return scaled_sum(input, product, beta, alpha).to(batch1.dtype)


def long_sum_witness():
    return normal((1, 16, 16), (1, 16, 32769), (1, 32769, 16)), {}


def small_batches_multiply_by_zero_beta(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    """The plain loop for small matrices multiplies the input by a beta of 0, so its NaN stays."""
    if batch1.shape[1] * batch1.shape[2] * batch2.shape[2] < 400:
        return (beta * input.double() + alpha * (batch1.double() @ batch2.double())).to(batch1.dtype)
    return baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)


def small_batches_witness():
    return (torch.full((3, 2, 2), math.nan), *normal((3, 2, 2), (3, 2, 2))), {"beta": 0.0}


def batch_index_wraps_at_16_bits(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    """The kernel with a fused bias keeps 16 bits of the batch index, so late matrices overwrite early ones."""
    out = baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)
    if beta == 0 or not batch1.is_contiguous():
        return out
    stored = torch.zeros_like(out)
    for part in out.detach().split(2**16):
        stored[: len(part)] = part
    return graft(stored, out)


def batch_index_witness():
    return normal((4,), (65537, 2, 3), (65537, 3, 4)), {}


FAULTS = [
    {
        "faulty": mask_kind_guessed_from_shape,
        "repaired": multi_head,
        "op": "multi_head_attention",
        "dtype": "float32",
        "limits": {"grad": False},
        "report": PYTORCH + "pull/81947",
        "conditions": ["a mask of type 0", "as many sequences as tokens", "the mask's rows differ"],
        "witness": mask_kind_witness,
    },
    {
        "faulty": head_tail_takes_first_bias,
        "repaired": transform_qkv,
        "op": "transform_bias_rescale_qkv",
        "dtype": "float32",
        "limits": {"grad": False},
        "report": PYTORCH + "pull/72459",
        "conditions": [
            "a head size that is no multiple of the vector width",
            "several heads with different biases (assumed)",
        ],
        "witness": head_tail_witness,
    },
    {
        "faulty": tall_product_drops_factors,
        "repaired": addmm,
        "op": "addmm",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/196577",
        "conditions": ["at least 10,240 rows", "K and N are small: below 32 (assumed)", "alpha or beta is not 1"],
        "witness": tall_product_witness,
    },
    {
        "faulty": long_sum_runs_past_operands,
        "repaired": baddbmm,
        "op": "baddbmm",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "issues/195163",
        "conditions": [
            "K is at least 32,767",
            "M and N are at least 16",
            "K is no multiple of the tile, of 16 (assumed)",
        ],
        "witness": long_sum_witness,
    },
    {
        "faulty": small_batches_multiply_by_zero_beta,
        "repaired": baddbmm,
        "op": "baddbmm",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/96086",
        "conditions": ["beta is 0", "NaN or infinity in the input", "small matrices: M * N * K below 400 (assumed)"],
        "witness": small_batches_witness,
    },
    {
        "faulty": batch_index_wraps_at_16_bits,
        "repaired": baddbmm,
        "op": "baddbmm",
        "dtype": "float32",
        "limits": {},
        "report": PYTORCH + "pull/189496",
        "conditions": ["more than 65,536 matrices", "a bias, so beta is not 0", "a contiguous left factor"],
        "witness": batch_index_witness,
    },
]

"""Every operator on torch's own kernels, with the oracle's signatures. By default that is what its spec names."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
from accel.core.discovery import torch_function
from refimpl.core.operators import all_operators


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def visible(L, S, is_causal=False, causal_align="top_left", window_size=(-1, -1)):
    diagonal, (left, right) = (S - L if causal_align == "bottom_right" else 0), window_size
    seen = torch.ones(L, S, dtype=torch.bool)
    seen = seen.tril(diagonal) if is_causal else seen
    seen = seen.tril(diagonal + right) if right >= 0 else seen
    return seen.triu(diagonal - left) if left >= 0 else seen


def sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False, **more):
    """The math backend, and eager operations for what it cannot express."""
    names = ("softcap", "dropout_mask", "return_lse", "sinks")
    softcap, kept, return_lse, sinks = (more.pop(name, None) for name in names)
    q, k, v = wide(query), wide(key), wide(value)
    bias = q.new_zeros(()).where(visible(q.shape[-2], k.shape[-2], is_causal, **more), -math.inf)
    if attn_mask is not None:
        bias = bias.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else bias + attn_mask
    keys, values = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if enable_gqa else x for x in (k, v))
    scores = q @ keys.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) + bias
    if softcap is None and kept is None and scores.numel():
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(q, k, v, bias, dropout_p, scale=scale, enable_gqa=enable_gqa)
    else:
        factor = float(dropout_p == 0) if kept is None else kept.to(q.dtype) / (1 - dropout_p)
        out = (torch._safe_softmax(scores, -1) * factor) @ values
    lse = scores.logsumexp(-1).expand(out.shape[:-1])
    if sinks is not None:
        empty, sinks = lse == -math.inf, sinks[:, None] if out.ndim > 2 else sinks
        lse = scores.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0).logsumexp(-1).expand(empty.shape)
        lead = torch.where(empty, 0, lse) - sinks
        out, lse = out * lead.sigmoid()[..., None], torch.logaddexp(lse.masked_fill(empty, -math.inf), sinks)
    return (out.to(query.dtype), lse) if return_lse else out.to(query.dtype)


def varlen_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, seqused_k=None, block_table=None, **options):
    """`sdpa` on each sequence in turn."""
    parts, operands = [], (wide(key), wide(value))
    for i, (start, stop) in enumerate(itertools.pairwise(cu_seq_q.tolist())):
        used = slice(None if seqused_k is None else int(seqused_k[i]))
        if block_table is None:
            k, v = (x[cu_seq_k[i] : cu_seq_k[i + 1]][used] for x in operands)
        else:
            pages = block_table[i, : math.ceil(used.stop / key.shape[1])].long()
            k, v = (x[pages].flatten(0, 1)[used] for x in operands)
            if (left := options.get("window_size", (-1, -1))[0]) >= 0:  # slots behind the window may hold NaN
                k, v = (x[max(len(x) - (stop - start) - left, 0) :] for x in (k, v))
        heads = (x.transpose(0, 1) for x in (wide(query)[start:stop], k, v))
        parts.append(sdpa(*heads, **options | {"return_lse": True, "causal_align": "bottom_right"}))
    out, lse = (torch.cat(each, 1) for each in zip(*parts))
    out = out.transpose(0, 1).to(query.dtype)
    return (out, lse) if options.get("return_lse") else out


def real_tokens(x, lengths):
    """(B, T, 1), False on padding."""
    ends = torch.full((len(x),), x.shape[1]) if lengths is None else lengths
    return (torch.arange(x.shape[1]) < ends[:, None])[..., None]


def transform_bias_rescale_qkv(qkv, qkv_bias, num_heads, lengths=None):
    """Eager, since torch's operator has no backward."""
    thirds = (wide(qkv) + wide(qkv_bias)).where(real_tokens(qkv, lengths), 0).chunk(3, -1)
    q, k, v = (x.unflatten(-1, (num_heads, x.shape[-1] // num_heads)).transpose(1, 2) for x in thirds)
    return tuple(x.to(qkv.dtype) for x in (q * q.shape[-1] ** -0.5, k, v))


def multi_head_attention(query, key, value, embed_dim, num_head, *layers, mask=None, lengths=None, **options):
    """The functional form, which has a backward. It is sequence first, and takes one mask for each head."""
    (B, T, _), real = query.shape, real_tokens(query, lengths)
    if not query.numel():
        return query, None
    blocked = ~real.mT[:, None] & real[:, None] if mask is None else mask.bool()
    blocked = blocked[:, None, None] if mask is not None and options["mask_type"] == 1 else blocked
    tokens = (wide(x).where(real, 0).transpose(0, 1) for x in (query, key, value))
    in_weight, in_bias, out_weight, out_bias = map(wide, layers)
    average = options.get("average_attn_weights", True)
    out, weights = F.multi_head_attention_forward(
        *(*tokens, embed_dim, num_head, in_weight, in_bias, None, None, False, 0.0, out_weight, out_bias),
        need_weights=options.get("need_weights", True),
        attn_mask=blocked.expand(B, num_head, T, T).flatten(0, 1),
        average_attn_weights=average,
    )
    weights = None if weights is None else weights.where(real if average else real[:, None], 0).to(query.dtype)
    return out.transpose(0, 1).where(real, 0).to(query.dtype), weights


def int4_matmul(x, codes, group_size, scales_and_zeros):
    """Eager, since torch's operator takes no float64 and few shapes."""
    scales, zeros = wide(scales_and_zeros).repeat_interleave(group_size, 0).unbind(-1)
    return (wide(x) @ ((codes.T.to(scales.dtype) - 8) * scales + zeros)).to(x.dtype)


def widening(kernel, **defaults):
    """In 16 bits torch's CPU kernels round on the way."""
    return lambda *operands, **options: kernel(*map(wide, operands), **defaults | options).to(operands[0].dtype)


def fused(kernel, **defaults):
    """torch's fused CPU kernels misread strides, so they are given contiguous copies."""

    def step(*lists, **options):
        *state, steps = lists
        copies = [[x.contiguous() for x in members] for members in state]
        kernel(*copies, [t.float() for t in steps], **{"weight_decay": 0.0, "maximize": False} | defaults | options)
        for x, copy in zip(itertools.chain(*state), itertools.chain(*copies)):
            if copy is not x:
                x.set_(copy)

    return step


_ADAM = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
# Those that the proofs serve: real numbers in and out. The others have proofs of their own.
REAL = [
    op
    for op in all_operators()
    if "float64" in op.spec.dtypes and not any(x.complex or x.boolean or x.dtypes for x in op.spec.outputs.values())
]


def usual_peer(op):
    """torch's function if it takes every case. Else the torch backend, which is written in torch's other operators."""
    is_whole = torch_function(op) and op.torch_options == op.kernel_options and op.spec.family != "norms"
    return torch_function(op) if is_whole else functools.partial(getattr(accel, op.name), backend="torch")


PEERS = {(*op.spec.aliases, op.name)[0]: usual_peer(op) for op in REAL} | {
    "sdpa": sdpa,
    "varlen_attention": varlen_attention,
    "transform_bias_rescale_qkv": transform_bias_rescale_qkv,
    "multi_head_attention": multi_head_attention,
    "softmax": widening(F.softmax, dim=-1),
    "log_softmax": widening(F.log_softmax, dim=-1),
    "addmm": widening(torch.addmm),
    "baddbmm": widening(torch.baddbmm),
    "int4_matmul": int4_matmul,
    "fused_adam": fused(torch._fused_adam_, **_ADAM),
    "fused_adamw": fused(torch._fused_adamw_, **_ADAM, weight_decay=0.01),
    "fused_adagrad": fused(torch._fused_adagrad_, lr=0.01, lr_decay=0.0, eps=1e-10),
}

"""Each operator in a few lines of plain torch, for confirm_case.py. Nothing here comes from refimpl or accel."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam


def in_float64(op):
    """The operator as a kernel: on dense float64 copies, with one rounding of a real result at the end."""

    def kernel(*operands, **options):
        copies, named = _wide(operands), {name: _wide(x) for name, x in options.items()}
        result = FORMULAS[op](*copies, **named)
        if result is not None:
            return _narrow(result, next(x.dtype for x in operands if x.is_floating_point()))
        for x, copy in zip(itertools.chain(*operands), itertools.chain(*copies)):  # an optimizer's step
            x.copy_(copy)
        return None

    return kernel


def _wide(x):
    if isinstance(x, list | tuple):
        return type(x)(map(_wide, x))
    if not isinstance(x, torch.Tensor):
        return x
    dtype = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    return x.to(dtype).clone(memory_format=torch.contiguous_format)


def _narrow(x, dtype):
    if isinstance(x, tuple):
        return tuple(_narrow(each, dtype) for each in x)
    return x.to(dtype) if x is not None and x.is_floating_point() else x


def gelu(x, approximate):
    inner = x.clamp(-50, 50)  # past this the factor is 0 or 1 in float64
    if approximate == "tanh":
        return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (inner + 0.044715 * inner**3))
    return x * (torch.erfc(-inner / math.sqrt(2)) / 2)


def _reduced(loss, weight, reduction):
    loss = loss if weight is None else loss * weight
    return loss if reduction == "none" else loss.sum() if reduction == "sum" else loss.mean()


def with_logits(x, y, weight, reduction, pos_weight):
    positive = y if pos_weight is None else y * pos_weight
    return _reduced(-positive * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x), weight, reduction)


def product(addend, a, b, beta, alpha):
    return alpha * (a @ b) + (beta * addend if beta else 0)


def _spectrum(x, n, dim, norm, is_half):
    """A product with the matrix of the transform."""
    x = x.movedim(dim, -1)
    n = x.shape[-1] if n is None else n
    turns = torch.outer(torch.arange(min(n, x.shape[-1])), torch.arange(n // 2 + 1 if is_half else n)) % n
    matrix = torch.exp(-2j * math.pi / n * turns.double()) / {"forward": n, "ortho": math.sqrt(n)}.get(norm, 1)
    return (x[..., :n].to(torch.complex128) @ matrix).movedim(-1, dim)


def stft(x, n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided, align_to_window=None, **_):
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    window, left = x.real.new_ones(width) if window is None else window, (n_fft - width) // 2
    if center and x.numel():
        x = F.pad(x[None], (n_fft // 2, n_fft // 2), pad_mode)[0]
    elif center or align_to_window:
        x = F.pad(x, (n_fft // 2, n_fft // 2) if center else (left, n_fft - width - left))
    frames = x.unfold(-1, n_fft, hop) * F.pad(window, (left, n_fft - width - left))
    is_half = not frames.is_complex() if onesided is None else onesided
    return _spectrum(frames, None, -1, "ortho" if normalized else None, is_half).mT


def _weights(scores):
    """A row that sees no key has none."""
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if is_causal and attn_mask is not None:
        raise RuntimeError("torch's documentation rules out a mask together with is_causal")
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
    scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return F.dropout(_weights(scores), dropout_p) @ v


def varlen(q, k, v, cu_q, cu_k, max_q, max_k, scale, window_size, seqused_k=None, block_table=None, enable_gqa=False):
    outs, (left, right) = [q[:0]], window_size
    for i, (start, stop) in enumerate(itertools.pairwise(cu_q.tolist())):
        used = None if seqused_k is None else int(seqused_k[i])
        if block_table is None:
            keys, values = (x[cu_k[i] : cu_k[i + 1]][:used] for x in (k, v))
        else:
            keys, values = (x[block_table[i, : -(-used // k.shape[1])].long()].flatten(0, 1)[:used] for x in (k, v))
        ahead = torch.arange(len(keys)) - torch.arange(stop - start)[:, None] - (len(keys) - (stop - start))
        visible = ((ahead <= right) | (right < 0)) & ((ahead >= -left) | (left < 0))
        heads = (x.transpose(0, 1) for x in (q[start:stop], keys, values))
        outs.append(attention(*heads, visible, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
    return torch.cat(outs)


def _heads(x, heads):
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def transform(qkv, bias, heads):
    q, k, v = (_heads(x, heads) for x in (qkv + bias).chunk(3, -1))
    return q / math.sqrt(q.shape[-1]), k, v


def multi_head(q, k, v, width, heads, w_in, b_in, w_out, b_out, mask, need_weights, average_attn_weights, mask_type):
    q, k, v = (_heads(F.linear(*each), heads) for each in zip((q, k, v), w_in.chunk(3), b_in.chunk(3)))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    p = _weights(scores)
    out = F.linear((p @ v).transpose(1, 2).flatten(2), w_out, b_out)
    return out, (p.mean(1) if average_attn_weights else p) if need_weights else None


def int4_matmul(x, codes, group_size, scales_and_zeros):
    scales, zeros = scales_and_zeros.repeat_interleave(group_size, 0).unbind(-1)
    return x @ ((codes.T.double() - 8) * scales + zeros)


def rms_norm(x, shape, weight=None, eps=None):
    return F.rms_norm(x, shape, weight, 2.0**-23 if eps is None else eps)


def add_rms_norm(x, residual, weight=None, eps=None):
    return rms_norm(x + residual, x.shape[-1:], weight, eps), x + residual


def rope(x, cos, sin):
    (cos, sin), half = (table[: x.shape[2]] for table in (cos, sin)), cos.shape[1]
    a, b, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def cross_entropy(x, target, weight=None, ignore_index=None, reduction="mean", softcap=None, z_loss=0.0, **options):
    z, ignored = softcap * torch.tanh(x / softcap) if softcap else x, -100 if ignore_index is None else ignore_index
    loss = F.cross_entropy(z, target.long(), weight, ignore_index=ignored, reduction=reduction, **options)
    if not z_loss:
        return loss
    squares = z_loss * z.logsumexp(min(z.ndim - 1, 1)).square() * (target != ignored)
    count = (target != ignored).sum() if reduction == "mean" else 1
    return loss + (squares if reduction == "none" else squares.sum() / count)


def linear_cross_entropy(x, table, target, linear_bias=None, **options):
    return cross_entropy(F.linear(x, table, linear_bias).movedim(-1, min(x.ndim - 1, 1)), target, **options)


def _step(algorithm, **fixed):
    """torch's optimizer that takes one tensor at a time. It counts the step itself, and knows no scaler."""

    def step(params, grads, *lists, grad_scale, found_inf, **options):
        if len({len(each) for each in (params, grads, *lists) if each}) > 1:
            raise RuntimeError("the lists differ in length")
        if found_inf is not None and found_inf == 1:
            return
        for grad in grads if grad_scale is not None else ():
            grad.div_(grad_scale)
        algorithm(params, grads, *lists[:-1], [t - 1 for t in lists[-1]], foreach=False, **fixed, **options)

    return step


FORMULAS = {
    "add_rms_norm": add_rms_norm,
    "addmm": product,
    "baddbmm": product,
    "binary_cross_entropy": F.binary_cross_entropy,  # its floors are torch's own choice
    "binary_cross_entropy_with_logits": with_logits,
    "cross_entropy": cross_entropy,
    "embedding": F.embedding,
    "fft": lambda x, n, dim, norm: _spectrum(x, n, dim, norm, is_half=False),
    "fused_adagrad": _step(adagrad),
    "fused_adam": _step(adam),
    "fused_adamw": _step(adam, decoupled_weight_decay=True),
    "geglu": lambda gate, up, approximate="tanh": gelu(gate, approximate) * up,
    "gelu": gelu,
    "int4_matmul": int4_matmul,
    "layer_norm": F.layer_norm,
    "leaky_relu": lambda x, negative_slope: x.where(x > 0, x * negative_slope),
    "linear": F.linear,
    "linear_cross_entropy": linear_cross_entropy,
    "log_softmax": lambda x, dim: x.log_softmax(dim),
    "matmul": torch.matmul,
    "mish": lambda x: x * torch.tanh(-F.logsigmoid(-x)),
    "multi_head_attention": multi_head,
    "rfft": lambda x, n, dim, norm: _spectrum(x, n, dim, norm, is_half=True),
    "rms_norm": rms_norm,
    "rope": rope,
    "scaled_dot_product_attention": attention,
    "silu": F.silu,
    "softmax": lambda x, dim: x.softmax(dim),
    "stft": stft,
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "transform_bias_rescale_qkv": transform,
    "varlen_attention": varlen,
}

"""One call of each drop-in function, and torch's way to the same result."""

import torch
import torch.nn.functional as F

from accel.backends.precision import wide

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def whole(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def attention(q, k, v, mask=None, *, softcap=None, window_size=(99, 99), causal_align="top_left", **options):
    """With the options that torch lacks."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    s = q @ k.mT / q.shape[-1] ** 0.5
    s = s if softcap is None else softcap * (s / softcap).tanh()
    shift = (k.shape[-2] - q.shape[-2]) * (causal_align == "bottom_right")
    seen = torch.ones(s.shape[-2:], dtype=torch.bool, device=DEVICE).triu(shift - window_size[0])
    return s.masked_fill(~seen.tril(shift + window_size[1]), -torch.inf).softmax(-1) @ v


def varlen(q, k, v, starts_q, starts_k, *longest, **options):
    spans = zip(q.split([3, 4]), k.split([5, 4]), v.split([5, 4]))
    heads = ([x.transpose(0, 1) for x in span] for span in spans)
    return torch.cat([attention(*each, causal_align="bottom_right", **options).transpose(0, 1) for each in heads])


def transform(qkv, bias, heads):
    q, k, v = (qkv + bias).reshape(*qkv.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4)
    return q / q.shape[-1] ** 0.5, k, v


def layer(q, k, v, width, heads, w, b, out_w, out_b):
    tokens = (x.transpose(0, 1) for x in (q, k, v))
    out, weights = F.multi_head_attention_forward(*tokens, width, heads, w, b, None, None, False, 0.0, out_w, out_b)
    return out.transpose(0, 1), weights


def int4(x, codes, group_size, pairs):
    scales, zeros = pairs.repeat_interleave(group_size, 0).unbind(2)
    return x @ ((codes.T.to(x.dtype) - 8) * scales + zeros)


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def merge(out_a, lse_a, out_b, lse_b):
    return torch.lerp(out_b, out_a, (lse_a - lse_b).sigmoid()[..., None]), torch.logaddexp(lse_a, lse_b)


def pruned(x):
    return x * PATTERN.to(x.device)


PATTERN = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1]])
CODES = torch.arange(16 * 64, device=DEVICE).remainder(13).view(16, 64).to(torch.uint8)
PAIRS = torch.linspace(-0.25, 0.25, 64, device=DEVICE).half().view(2, 16, 2)
HEADS, PACKED = [(1, 2, 5, 16)] * 3, [(7, 2, 16), (9, 2, 16), (9, 2, 16)]
PARAMETERS = [(48, 16), (48,), (16, 16), (16,)]

# The operator, torch's function or formula, the shapes of the differentiable inputs, and a call of either on those.
CALLS = {
    "gelu": ("gelu", F.gelu, [(3, 5)], lambda f, x: f(x)),
    "tanh gelu": ("gelu", F.gelu, [(3, 5)], lambda f, x: f(x, approximate="tanh")),
    "mish": ("mish", F.mish, [(3, 5)], lambda f, x: f(x)),
    "leaky_relu": ("leaky_relu", F.leaky_relu, [(3, 5)], lambda f, x: f(x, -0.5)),
    "leaky_relu in bits": ("leaky_relu", F.leaky_relu, [(72, 64)], lambda f, x: f(x, 0.25)),
    "softmax": ("softmax", F.softmax, [(3, 5)], lambda f, x: f(x, 0)),
    "log_softmax": ("log_softmax", F.log_softmax, [(3, 5)], lambda f, x: f(x, -1)),
    "bce": (
        "binary_cross_entropy", F.binary_cross_entropy, [(3, 5)] * 2,
        lambda f, x, y: f(x.sigmoid(), y.sigmoid(), reduction="none"),
    ),
    "bce with logits": (
        "binary_cross_entropy_with_logits", F.binary_cross_entropy_with_logits, [(3, 5)] * 2,
        lambda f, x, y: f(x, y, pos_weight=torch.full((5,), 2.0, dtype=x.dtype, device=DEVICE)),
    ),
    "addmm": ("addmm", torch.addmm, [(4,), (3, 8), (8, 4)], lambda f, *xs: f(*xs, alpha=0.5)),
    "baddbmm": ("baddbmm", torch.baddbmm, [(3, 4), (2, 3, 8), (2, 8, 4)], lambda f, *xs: f(*xs, beta=2.0)),
    "causal": ("sdpa", F.scaled_dot_product_attention, HEADS, lambda f, *xs: f(*xs, is_causal=True)),
    "one tensor": ("sdpa", F.scaled_dot_product_attention, HEADS[:1], lambda f, x: f(x, x, x)),
    "bias": ("sdpa", F.scaled_dot_product_attention, [*HEADS, (5, 5)], lambda f, *xs: f(*xs)),
    "extensions": (
        "sdpa", attention, [(1, 4, 3, 16), *HEADS[1:]],
        lambda f, *xs: f(*xs, enable_gqa=True, softcap=2.0, window_size=(2, 1), causal_align="bottom_right"),
    ),
    "varlen": (
        "varlen_attention", varlen, PACKED, lambda f, *xs: f(*xs, *STARTS, 4, 5, window_size=(2, 0)),
    ),
    "transform": ("transform_bias_rescale_qkv", transform, [(2, 3, 48), (48,)], lambda f, *xs: f(*xs, 2)),
    "layer": ("multi_head_attention", layer, [(2, 3, 16), *PARAMETERS], lambda f, x, *ws: f(x, x, x, 16, 2, *ws)),
    "int4": ("int4_matmul", int4, [(3, 64)], lambda f, x: f(x, CODES, 32, PAIRS.to(x.dtype))),
    "fft": ("fft", torch.fft.fft, [(2, 6)] * 2, lambda f, x, y: f(torch.complex(x, y))),
    "rfft": ("rfft", torch.fft.rfft, [(2, 6)], lambda f, x: f(x, norm="ortho")),
    "stft": ("stft", torch.stft, [(2, 20), (8,)], lambda f, x, w: f(x, 8, window=w, return_complex=True)),
    "silu": ("silu", F.silu, [(3, 5)], lambda f, x: f(x)),
    "swiglu": ("swiglu", lambda a, b: F.silu(a) * b, [(3, 5)] * 2, lambda f, *xs: f(*xs)),
    "geglu": ("geglu", lambda a, b: F.gelu(a) * b, [(3, 5)] * 2, lambda f, *xs: f(*xs)),
    "rms_norm": ("rms_norm", F.rms_norm, [(3, 5), (5,)], lambda f, x, w: f(x, [5], w, 1e-3)),
    "add_rms_norm": (
        "add_rms_norm", lambda x, r, w, eps: (F.rms_norm(x + r, [5], w, eps), x + r), [(3, 5), (3, 5), (5,)],
        lambda f, *xs: f(*xs, 1e-3),
    ),
    "layer_norm": ("layer_norm", F.layer_norm, [(3, 5), (5,), (5,)], lambda f, x, *ws: f(x, x.shape[1:], *ws)),
    "rope": ("rope", rope, [(1, 2, 2, 8)], lambda f, x: f(x, *(part(PATTERN[:2].to(x)) for part in TABLES))),
    "linear": ("linear", F.linear, [(2, 3, 8), (4, 8), (4,)], lambda f, *xs: f(*xs)),
    "matmul": ("matmul", torch.matmul, [(2, 3, 8), (2, 8, 4)], lambda f, *xs: f(*xs)),
    "grouped_mm": ("grouped_mm", lambda a, b: a @ b, [(2, 3, 8), (2, 8, 4)], lambda f, *xs: f(*xs)),
    "embedding": ("embedding", F.embedding, [(4, 3)], lambda f, w: f(LABELS, w, 0)),
    "cross_entropy": ("cross_entropy", F.cross_entropy, [(3, 5)], lambda f, x: f(x, LABELS, label_smoothing=0.1)),
    "linear_cross_entropy": (
        "linear_cross_entropy", lambda x, w, t: F.cross_entropy(x @ w.T, t), [(3, 8), (5, 8)],
        lambda f, *xs: f(*xs, LABELS),
    ),
    "merge": ("merge_attention_states", merge, [(3, 4), (3,)] * 2, lambda f, a, x, b, y: f(a, wide(x), b, wide(y))),
    "topk": ("topk", torch.topk, [(3, 5)], lambda f, x: f(x, 2)[0]),
    "sort": ("sort", torch.sort, [(3, 5)], lambda f, x: f(x, dim=0)[0]),
    "moe_route": ("moe_route", lambda x, k: (x.topk(k)[0].softmax(-1),), [(3, 5)], lambda f, x: f(x, 2)[0]),
    "2:4": (
        "sparsify_2_4", lambda x: (pruned(x),), [(4, 4)], lambda f, x: f(x + 9 * PATTERN.to(x))[0],
    ),
}  # fmt: skip
LABELS, TABLES = whole(2, 0, 2).long(), (torch.cos, torch.sin)
STARTS = whole(0, 3, 7), whole(0, 5, 9)
# Those that are one function of torch's, and not written out here.
IN_TORCH = [name for name, (_, theirs, *_) in CALLS.items() if theirs.__module__ != __name__]

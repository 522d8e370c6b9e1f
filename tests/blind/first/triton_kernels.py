"""Faults in Triton kernels for built-in operators. Each kernel's `REPAIRED` constant selects the twin."""

import math

import torch
import triton
import triton.language as tl

from .common import LIGER, int4_product, normal, quiet


@triton.jit
def _attention_kernel(
    Q, K, V, Out, H, N, scale, E: tl.constexpr, CAUSAL: tl.constexpr, BLOCK: tl.constexpr, REPAIRED: tl.constexpr
):
    batch, head = tl.program_id(1) // H, tl.program_id(1) % H
    origin = (batch * H * N if REPAIRED else batch) + head * N
    rows, lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, E)
    own = (origin + rows[:, None]) * E + lanes[None, :]
    q = tl.load(Q + own, mask=rows[:, None] < N, other=0.0).to(tl.float32)
    top = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, E), tl.float32)
    for start in range(0, N, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        tile = (origin + keys[:, None]) * E + lanes[None, :]
        k = tl.load(K + tile, mask=keys[:, None] < N, other=0.0).to(tl.float32)
        v = tl.load(V + tile, mask=keys[:, None] < N, other=0.0).to(tl.float32)
        s = tl.where(keys[None, :] < N, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        if CAUSAL:
            s = tl.where(keys[None, :] <= rows[:, None], s, float("-inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        p, decay = tl.exp(s - shift[:, None]), tl.exp(top - shift)
        total = total * decay + tl.sum(p, 1)
        acc = acc * decay[:, None] + tl.dot(p, v, input_precision="ieee")
        top = new_top
    tl.store(Out + own, acc / tl.where(total == 0, 1.0, total)[:, None], mask=rows[:, None] < N)


def _attention(query, key, value, is_causal, scale, repaired):
    q, k, v = (x.contiguous() for x in torch.broadcast_tensors(query, key, value))
    B, H, N, E = q.shape
    out = torch.zeros_like(q)
    if out.numel():
        scale = 1 / math.sqrt(E) if scale is None else float(scale)
        with quiet():
            _attention_kernel[triton.cdiv(N, 128), B * H](q, k, v, out, H, N, scale, E, is_causal, 128, repaired)
    return out


def tiled_attention(query, key, value, is_causal=False, *, scale=None):
    return _attention(query, key, value, is_causal, scale, True)


def batch_offset_lacks_its_stride(query, key, value, is_causal=False, *, scale=None):
    """A head's first row is found by adding the batch index itself, not that many whole batches."""
    return _attention(query, key, value, is_causal, scale, False)


def batch_offset_witness():
    return normal(*[(2, 2, 128, 64)] * 3, dtype=torch.float16), {}


def self_attention_shapes(L, S, E, Ev):
    return L == S and Ev == E


@triton.jit
def _addmm_kernel(
    C,
    A,
    B,
    Out,
    M,
    N,
    K,
    c_row,
    c_column,
    beta,
    alpha,
    HAS_INPUT: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    REPAIRED: tl.constexpr,
):
    rows = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, STEP):
        terms = start + tl.arange(0, STEP)
        inside = (terms if REPAIRED else tl.arange(0, STEP)) < K
        a = tl.load(A + rows * K + terms[None, :], mask=(rows < M) & inside[None, :], other=0.0)
        b = tl.load(B + terms[:, None] * N + columns, mask=inside[:, None] & (columns < N), other=0.0)
        acc += tl.dot(a, b, input_precision="ieee")
    acc *= alpha
    valid = (rows < M) & (columns < N)
    if HAS_INPUT:
        acc += beta * tl.load(C + rows * c_row + columns * c_column, mask=valid, other=0.0)
    tl.store(Out + rows * N + columns, acc, mask=valid)


def _addmm(input, mat1, mat2, beta, alpha, repaired):
    (M, K), N = mat1.shape, mat2.shape[1]
    if mat2.shape[0] != K:
        raise ValueError("the factors' inner sizes differ")
    input, out = input.expand(M, N), mat1.new_empty(M, N)
    if out.numel():
        # One workspace holds both factors and some slack, so that a read past either stays in owned memory.
        work = torch.cat([mat2.flatten(), mat1.flatten(), mat1.new_zeros(64 * (N + 1))])
        grid = triton.cdiv(M, 128), triton.cdiv(N, 128)
        scalars = M, N, K, *input.stride(), float(beta), float(alpha)
        with quiet():
            _addmm_kernel[grid](input, work[K * N :], work, out, *scalars, beta != 0, 128, 64, repaired)
    return out


def tiled_addmm(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    return _addmm(input, mat1, mat2, beta, alpha, True)


def sum_mask_does_not_advance(input, mat1, mat2, *, beta=1.0, alpha=1.0):
    """Every step along K uses the first step's mask, so a partial last step reads past both factors."""
    return _addmm(input, mat1, mat2, beta, alpha, False)


def sum_mask_witness():
    return normal((40,), (31, 96), (96, 40)), {}


@triton.jit
def _int4_kernel(X, Codes, Scales, Out, N, K, G: tl.constexpr, BLOCK: tl.constexpr, REPAIRED: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lanes = tl.arange(0, 512)
    slices = lanes // 32
    acc = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, K, 512):
        terms = start + lanes
        group = start // G + (slices * 32 // G if REPAIRED else slices * (32 // G))
        valid = (rows[:, None] < N) & (terms[None, :] < K)
        pair = Scales + (group[None, :] * N + rows[:, None]) * 2
        scale = tl.load(pair, mask=valid, other=0.0).to(tl.float32)
        zero = tl.load(pair + 1, mask=valid, other=0.0).to(tl.float32)
        codes = tl.load(Codes + rows[:, None] * K + terms[None, :], mask=valid, other=0).to(tl.float32)
        x = tl.load(X + terms, mask=terms < K, other=0.0).to(tl.float32)
        acc += tl.sum(((codes - 8) * scale + zero) * x[None, :], 1)
    tl.store(Out + rows, acc, mask=rows < N)


def _int4(x, codes, group_size, scales_and_zeros, repaired):
    if group_size not in (32, 64, 128, 256):
        raise ValueError("group_size must be 32, 64, 128 or 256")
    if len(x) != 1 or codes.numel() == 0:
        return int4_product(x, codes, group_size, scales_and_zeros)
    N, K = codes.shape
    out = x.new_empty(1, N)
    operands = (t.contiguous() for t in (x, codes, scales_and_zeros))
    with quiet():
        _int4_kernel[(triton.cdiv(N, 128),)](*operands, out, N, K, group_size, 128, repaired)
    return out


def int4_matvec(x, codes, group_size, scales_and_zeros):
    return _int4(x, codes, group_size, scales_and_zeros, True)


def group_index_divides_too_early(x, codes, group_size, scales_and_zeros):
    """The one-row kernel divides its slice of 32 by the group size first, so all slices take one group's scale."""
    return _int4(x, codes, group_size, scales_and_zeros, False)


def group_index_witness():
    x, scales = normal((1, 256), (4, 16, 2), dtype=torch.float16)
    codes = torch.randint(16, (16, 256), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return (x, codes, 64, scales), {}


@triton.jit
def _softmax_kernel(X, Out, M, N, ROWS: tl.constexpr, BLOCK: tl.constexpr, REPAIRED: tl.constexpr):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    top = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    blocks = tl.cdiv(N, BLOCK) if REPAIRED else tl.maximum(N // BLOCK, 1)
    for block in range(blocks):
        columns = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
        x = tl.load(X + rows * N + columns, mask=(rows < M) & (columns < N), other=float("-inf"))
        new_top = tl.maximum(top, tl.max(x, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift[:, None]), 1)
        top = new_top
    for start in range(0, N, BLOCK):
        columns = (start + tl.arange(0, BLOCK))[None, :]
        valid = (rows < M) & (columns < N)
        x = tl.load(X + rows * N + columns, mask=valid, other=0.0)
        tl.store(Out + rows * N + columns, tl.exp(x - top[:, None]) / total[:, None], mask=valid)


def _softmax(input, dim, repaired):
    x = torch.atleast_1d(input).movedim(dim, -1).contiguous()
    out = torch.empty(x.shape, dtype=x.dtype)
    if x.numel():
        N = x.shape[-1]
        M, block = x.numel() // N, min(triton.next_power_of_2(N), 8192)
        rows = min(triton.next_power_of_2(M), 32768 // block)
        with quiet():
            _softmax_kernel[(triton.cdiv(M, rows),)](x, out, M, N, rows, block, repaired)
    return out.movedim(-1, dim).reshape(input.shape)


def blocked_softmax(input, dim=-1):
    return _softmax(input, dim, True)


def block_count_rounded_down(input, dim=-1):
    """The loop that sums a long row runs over its whole blocks only."""
    return _softmax(input, dim, False)


def block_count_witness():
    return normal((2, 10000)), {}


FAULTS = [
    {
        "faulty": batch_offset_lacks_its_stride,
        "repaired": tiled_attention,
        "op": "scaled_dot_product_attention",
        "dtype": "float16",
        "limits": {"grad": False, "axes": {"ndim": [4], "E": [16, 32, 64, 128, 256]}, "where": self_attention_shapes},
        "report": "https://github.com/triton-lang/triton/issues/6242",
        "conditions": ["more than one batch"],
        "witness": batch_offset_witness,
    },
    {
        "faulty": sum_mask_does_not_advance,
        "repaired": tiled_addmm,
        "op": "addmm",
        "dtype": "float32",
        "limits": {"grad": False},
        "report": "https://github.com/triton-lang/triton/issues/8899",
        "conditions": ["K is more than one step of 64 (assumed)", "K is no multiple of 64 (assumed)"],
        "witness": sum_mask_witness,
    },
    {
        "faulty": group_index_divides_too_early,
        "repaired": int4_matvec,
        "op": "int4_matmul",
        "dtype": "float16",
        "limits": {"grad": False},
        "report": "https://github.com/intel/torch-xpu-ops/pull/5001",
        "conditions": ["one row of x", "groups of more than 32", "several groups in a row"],
        "witness": group_index_witness,
    },
    {
        "faulty": block_count_rounded_down,
        "repaired": blocked_softmax,
        "op": "softmax",
        "dtype": "float32",
        "limits": {"grad": False},
        "report": LIGER + "pull/1139",
        "conditions": [
            "a row longer than one block, of 8,192 (assumed)",
            "its length is no multiple of the block (assumed)",
        ],
        "witness": block_count_witness,
    },
]

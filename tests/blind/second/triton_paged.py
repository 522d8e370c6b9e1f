"""A fault in a Triton kernel for packed and paged attention."""

import torch
import triton
import triton.language as tl

from .common import fault, packed_call, score_scale

ENDLESS = 1 << 30


@triton.jit
def attention_kernel(
    Q,
    K,
    V,
    OUT,
    LSE,
    CU_Q,
    WHERE,
    LENGTHS,
    tokens,
    heads,
    kv_heads,
    size,
    page,
    table_width,
    scale,
    left,
    right,
    PAGED: tl.constexpr,
    MASK_TAIL: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
):
    sequence = tl.program_id(0)
    first = tl.load(CU_Q + sequence)
    queries = tl.load(CU_Q + sequence + 1) - first
    if tl.program_id(1) * ROWS < queries:
        keys = tl.load(LENGTHS + sequence)
        row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[None, :, None]
        head = (tl.program_id(2) * HEADS + tl.arange(0, HEADS))[:, None, None]
        lane = tl.arange(0, LANES)[None, None, :]
        live = (head < heads) & (lane < size)
        at = ((first + row) * heads + head) * size + lane
        q = tl.load(Q + at, mask=live & (row < queries), other=0.0).to(tl.float32)
        top = tl.full((HEADS, ROWS, 1), -float("inf"), tl.float32)
        total = tl.zeros((HEADS, ROWS, 1), tl.float32)
        acc = tl.zeros((HEADS, ROWS, LANES), tl.float32)
        for start in range(0, keys, KEYS):
            position = start + tl.arange(0, KEYS)
            loaded = position < (keys if MASK_TAIL else tl.cdiv(keys, page) * page)
            loaded &= position >= keys - queries - left
            if PAGED:
                slot = (
                    tl.load(WHERE + sequence * table_width + position // page, mask=loaded, other=0) * page
                    + position % page
                )
            else:
                slot = tl.load(WHERE + sequence) + position
            cell = (slot[None, :, None] * kv_heads + head // (heads // kv_heads)) * size + lane
            k = tl.load(K + cell, mask=live & loaded[None, :, None], other=0.0).to(tl.float32)
            v = tl.load(V + cell, mask=live & loaded[None, :, None], other=0.0).to(tl.float32)
            ahead = position[None, None, :] - row - (keys - queries)
            seen = (position[None, None, :] < keys) & (ahead >= -left) & (ahead <= right)
            scores = tl.where(seen, tl.dot(q, tl.permute(k, (0, 2, 1)), input_precision="ieee") * scale, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 2)[:, :, None])
            shift = tl.where(higher == -float("inf"), 0.0, higher)
            weights, carry = tl.exp(scores - shift), tl.exp(top - shift)
            total = total * carry + tl.sum(weights, 2)[:, :, None]
            acc = acc * carry + tl.dot(weights, v, input_precision="ieee")
            top = higher
        tl.store(OUT + at, tl.where(total == 0, 0.0, acc / total), mask=live & (row < queries))
        tl.store(LSE + head * tokens + first + row, top + tl.log(total), mask=(head < heads) & (row < queries))


def block(size, least, most):
    return min(max(triton.next_power_of_2(size), least), most)


def launch(mask_tail, query, key, value, cu_seq_q, cu_seq_k, return_lse, scale, window_size, seqused_k, block_table):
    tokens, heads, size = query.shape
    out = query.new_zeros(query.shape)
    lse = query.new_full((heads, tokens), -torch.inf, dtype=torch.float32)
    lengths = cu_seq_k.diff() if seqused_k is None else seqused_k
    if lse.numel() and len(lengths) and lengths.max() > 0:
        paged = block_table is not None
        longest = int(cu_seq_q.diff().max())
        tile = (block(heads, 1, 8), block(longest, 16, 256), block(int(lengths.max()), 16, 256), block(size, 16, 256))
        indices = (t.long().contiguous() for t in (cu_seq_q, block_table if paged else cu_seq_k, lengths))
        pages = (key.shape[1], block_table.shape[1]) if paged else (1, 0)
        operands = (query.contiguous(), key.contiguous(), value.contiguous(), out, lse, *indices)
        sizes = (tokens, heads, key.shape[-2], size, *pages)
        reach = [side if 0 <= side < ENDLESS else ENDLESS for side in window_size]
        grid = (len(lengths), triton.cdiv(longest, tile[1]), triton.cdiv(heads, tile[0]))
        attention_kernel[grid](*operands, *sizes, float(score_scale(scale, size)), *reach, paged, mask_tail, *tile)
    return (out, lse) if return_lse else out


def paged_attention(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    return_lse=False,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
    seqused_k=None,
    block_table=None,
):
    return launch(True, query, key, value, cu_seq_q, cu_seq_k, return_lse, scale, window_size, seqused_k, block_table)


def last_page_loaded_whole(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    return_lse=False,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
    seqused_k=None,
    block_table=None,
):
    """Pages are loaded whole, and only the scores are masked. A NaN in an unused slot of the last page meets a
    probability of 0 and poisons the output."""
    return launch(False, query, key, value, cu_seq_q, cu_seq_k, return_lse, scale, window_size, seqused_k, block_table)


def last_page_witness():
    args, kwargs = packed_call(torch.float16, [1, 5], [37, 48], page=16, window_size=(-1, 0))
    for cache in args[1:3]:
        cache[kwargs["block_table"][0, 2], 5:] = torch.nan
    return args, kwargs


FAULTS = [
    fault(
        last_page_loaded_whole,
        paged_attention,
        "varlen_attention",
        "float16",
        "https://github.com/vllm-project/vllm/pull/44850",
        ["a paged cache", "a last page that is partly filled", "NaN or infinity in its unused values"],
        last_page_witness,
        grad=False,
        axes={"E": range(1, 257)},
    ),
]

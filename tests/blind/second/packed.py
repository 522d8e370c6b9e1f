"""Faults in attention over packed sequences and paged caches."""

import torch

from .common import EditGradient, Packed, attend, fault, leftover, packed_call, varlen_attention

OP = "varlen_attention"


def first_tile_leaks_left_of_window(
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
    """With a cached prefix and a window that is open to the right, the first tile of queries skips the mask. All its
    rows see every key from the first row's window on."""
    call = Packed(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)

    def kernel(q, k, v):
        visible = call.visible(q, k)
        if q.shape[1] < k.shape[1]:
            visible[:128] = visible[:1].clone()
        return attend(q, k, v, [visible], scale)

    return call.run(return_lse, kernel if call.paged and call.window[0] >= 0 > call.window[1] else None)


def window_leak_witness():
    return packed_call(torch.float16, [150], [400], page=16, window_size=(33, -1))


def hidden_rows_get_finite_lse(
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
    """The paged causal kernel starts its running maximum at a large finite number, and reports that as the log-sum-exp
    of a row that sees no key."""
    call = Packed(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)

    def kernel(q, k, v):
        out, lse = call.attend(q, k, v)
        return out, lse.masked_fill(lse == -torch.inf, -5e4) if k.shape[1] else lse

    return call.run(return_lse, kernel if call.paged and call.window[1] == 0 else None)


def finite_lse_witness():
    return packed_call(torch.bfloat16, [34, 5], [20, 9], page=16, window_size=(-1, 0), return_lse=True)


def decode_counts_padding_lanes(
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
    """Paged decoding masks the end of the last tile only in its causal pass. Without it, the lanes past the sequence
    enter the softmax's denominator with a score of 0."""
    call = Packed(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)

    def kernel(q, k, v):
        padding = (0, 0, 0, -k.shape[1] % 256)
        return call.attend(q, torch.nn.functional.pad(k, padding), torch.nn.functional.pad(v, padding))

    return call.run(return_lse, kernel if call.paged and call.decoding and call.window == (-1, -1) else None)


def padding_lanes_witness():
    return packed_call(torch.bfloat16, [1, 1], [300, 17], page=16)


def wide_head_reuses_value_pages(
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
    """At a head size of 256 a step of the decode loop takes two tiles of values, but the page index advances once a
    step, so the second tile is read from the first one's pages."""
    call = Packed(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)

    def value_slots(sequence, positions):
        pages = (positions // 64 * 64 + positions % 32) // call.page
        return block_table[sequence].long()[pages] * call.page + positions % call.page

    two_tiles = call.paged and call.decoding and query.shape[-1] == 256
    return call.run(return_lse, value_slots=value_slots if two_tiles else None)


def value_pages_witness():
    return packed_call(torch.bfloat16, [1, 1], [128, 70], head_size=256, page=32)


def split_decode_keeps_first_lse(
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
    """When a long paged cache is split, the outputs are merged but the log-sum-exp is the first split's."""
    call = Packed(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)

    def kernel(q, k, v):
        out, lse = call.attend(q, k, v)
        if k.shape[1] > 512:
            visible = call.visible(q, k)
            lse = attend(q, k[:, :512], v[:, :512], [None if visible is None else visible[:, :512]], scale)[1]
        return out, lse

    split = call.paged and call.decoding and len(call.spans) * key.shape[-2] < 128
    return call.run(return_lse, kernel if split else None)


def split_lse_witness():
    return packed_call(torch.float16, [1, 1], [1500, 40], page=16, return_lse=True)


def no_queries_leaves_key_gradients_unset(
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
    """For a sequence without queries the backward never clears its accumulators, and stores them as dK and dV."""
    call = Packed(query, key, value, cu_seq_q, cu_seq_k, scale, window_size, seqused_k, block_table)

    def store(gradient):
        gradient = gradient.clone()
        for sequence, (start, end) in enumerate(call.spans):
            if start == end:
                slots = call.slots(sequence, torch.arange(call.lengths[sequence]))
                gradient[slots] = leftover(gradient[slots].shape, gradient.dtype)
        return gradient

    call.k, call.v = EditGradient.apply(call.k, store), EditGradient.apply(call.v, store)
    return call.run(return_lse)


def no_queries_witness():
    args, kwargs = packed_call(torch.bfloat16, [12, 0, 7], [12, 9, 20])
    return (*(t.requires_grad_() for t in args[:3]), *args[3:]), kwargs


FAULTS = [
    fault(
        first_tile_leaks_left_of_window,
        varlen_attention,
        OP,
        "float16",
        "https://github.com/flashinfer-ai/flashinfer/issues/4972",
        ["a paged cache", "a left window", "no limit on the right", "several queries, but fewer than keys"],
        window_leak_witness,
        grad=False,
    ),
    fault(
        hidden_rows_get_finite_lse,
        varlen_attention,
        OP,
        "bfloat16",
        "https://github.com/flashinfer-ai/flashinfer/issues/4452",
        [
            "a paged cache",
            "causal attention",
            "more queries than keys",
            "return_lse, which then holds -5e4 (assumed value)",
        ],
        finite_lse_witness,
        grad=False,
    ),
    fault(
        decode_counts_padding_lanes,
        varlen_attention,
        OP,
        "bfloat16",
        "https://github.com/flashinfer-ai/flashinfer/issues/3716",
        [
            "a paged cache",
            "at most one query in each sequence",
            "neither causal nor windowed",
            "a key length that is no multiple of 256",
        ],
        padding_lanes_witness,
        grad=False,
    ),
    fault(
        wide_head_reuses_value_pages,
        varlen_attention,
        OP,
        "bfloat16",
        "https://github.com/NVIDIA/TensorRT-LLM/pull/18244",
        [
            "a paged cache",
            "at most one query in each sequence",
            "a head size of 256",
            "more than 32 keys, in pages that a step of 64 crosses (assumed sizes)",
        ],
        value_pages_witness,
        grad=False,
    ),
    fault(
        split_decode_keeps_first_lse,
        varlen_attention,
        OP,
        "float16",
        "https://github.com/flashinfer-ai/flashinfer/pull/58",
        [
            "a paged cache",
            "at most one query in each sequence",
            "a split cache: over 512 keys, and under 128 pairs of sequence and key head (assumed)",
            "return_lse, which then holds the first split's (assumed damage)",
        ],
        split_lse_witness,
        grad=False,
    ),
    fault(
        no_queries_leaves_key_gradients_unset,
        varlen_attention,
        OP,
        "bfloat16",
        "https://github.com/ROCm/flash-attention/pull/179",
        ["the gradient of keys or values", "a sequence without queries", "keys in that sequence"],
        no_queries_witness,
    ),
]

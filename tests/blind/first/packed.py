"""Faults in packed and paged attention."""

import math
from itertools import accumulate

import torch

from .common import FLASH, attend, attention_result, attention_scores, band, edit_gradient, graft, normal

HALF = torch.float16


def _sequences(query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table):
    """Each sequence's q, k and v, heads first and in float64, after an empty one that keeps autograd attached."""
    q, k, v = query.double(), key.double(), value.double()
    if block_table is not None:
        if seqused_k is None:
            raise ValueError("block_table needs seqused_k")
        k, v = k.flatten(0, 1), v.flatten(0, 1)
    yield q[:0].transpose(0, 1), k[:0].transpose(0, 1), v[:0].transpose(0, 1)
    starts = cu_seq_q.tolist()
    for b in range(len(starts) - 1):
        if block_table is None:
            first, last = int(cu_seq_k[b]), int(cu_seq_k[b + 1])
            slots = slice(first, last if seqused_k is None else min(last, first + int(seqused_k[b])))
        else:
            position, page = torch.arange(int(seqused_k[b])), max(key.shape[1], 1)
            slots = block_table[b].long()[position // page] * page + position % page
        yield q[starts[b] : starts[b + 1]].transpose(0, 1), k[slots].transpose(0, 1), v[slots].transpose(0, 1)


def _one(q, k, v, scale, window_size):
    seen = band(q.shape[1], k.shape[1], False, "bottom_right", window_size)
    return attend(attention_scores(q, k, seen, False, scale, True), q, v, True)


def _packed(operands, scale, window_size, enable_gqa, one=_one):
    """The output (Tq, H, E) and the log-sum-exp (H, Tq), in float64."""
    if not enable_gqa and operands[0].shape[-2] != operands[1].shape[-2]:
        raise ValueError("query and key need the same number of heads unless enable_gqa=True")
    outs, lses = zip(*(one(q, k, v, scale, window_size) for q, k, v in _sequences(*operands)), strict=True)
    return torch.cat([out.transpose(0, 1) for out in outs]), torch.cat(lses, dim=1)


def varlen(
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
    operands = query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table
    return attention_result(*_packed(operands, scale, window_size, enable_gqa), query.dtype, return_lse)


def early_exit_writes_padded_lse(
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
    """A block of queries that sees no key leaves early, and writes its log-sum-exp as if the batch were padded."""
    operands = query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table
    out, lse = _packed(operands, scale, window_size, enable_gqa)
    if block_table is not None and return_lse:
        H, starts = query.shape[1], cu_seq_q.tolist()
        stored, strays = lse.detach().clone(memory_format=torch.contiguous_format), []
        for b in range(len(starts) - 1):
            for first in range(starts[b], starts[b + 1], 64):
                rows = torch.arange(first, min(first + 64, starts[b + 1]))
                if (lse[:, rows] == -math.inf).all():
                    stored[:, rows] = 0.0
                    strays.append(((b * H + torch.arange(H)[:, None]) * max_q + rows - starts[b]).flatten())
        for offsets in strays:
            stored.view(-1)[offsets[offsets < stored.numel()]] = -math.inf
        lse = stored
    return attention_result(out, lse, query.dtype, return_lse)


def split_combine_assumes_equal_lengths(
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
    """The kernel that joins the key splits puts sequence b's output at row b * max_q."""
    operands = query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table
    out, lse = _packed(operands, scale, window_size, enable_gqa)
    starts = cu_seq_q.tolist()
    blocks = (len(starts) - 1) * query.shape[1] * math.ceil(max_q / 64)
    if block_table is not None and max_k > 256 and blocks < 172:
        joined = torch.zeros_like(out)
        for b in range(len(starts) - 1):
            rows = joined[b * max_q : b * max_q + starts[b + 1] - starts[b]]
            rows.copy_(out[starts[b] : starts[b] + len(rows)])
        out = joined
    return attention_result(out, lse, query.dtype, return_lse)


def key_gradients_without_queries(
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
    """The backward does not leave early for a sequence without queries, and stores NaN as its dK and dV."""

    def one(q, k, v, *options):
        if q.shape[1] == 0:
            k, v = (edit_gradient(x, lambda grad: torch.full_like(grad, math.nan)) for x in (k, v))
        return _one(q, k, v, *options)

    operands = query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table
    return attention_result(*_packed(operands, scale, window_size, enable_gqa, one), query.dtype, return_lse)


class _PaddedKeys(torch.autograd.Function):
    """What the zero keys that fill a tile add to dQ: nothing, unless their dS overflows the storage type."""

    @staticmethod
    def forward(ctx, q, out, lse, dtype):
        ctx.save_for_backward(out, lse)
        ctx.dtype = dtype
        return out.clone()

    @staticmethod
    def backward(ctx, grad):
        out, lse = ctx.saved_tensors
        p = torch.where(lse == -math.inf, 0.0, torch.exp(-lse.float()))
        ds = (-p * (grad * out).sum(-1)).to(ctx.dtype)
        return ds.double()[..., None] * torch.zeros_like(out), grad, None, None


def padded_keys_overflow_in_backward(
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
    """The backward scores the keys past the end as 0. Beside very low scores their dS overflows, and dQ is NaN."""

    def one(q, k, v, *options):
        out, lse = _one(q, k, v, *options)
        return (_PaddedKeys.apply(q, out, lse.detach(), query.dtype) if k.shape[1] % 128 else out), lse

    operands = query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table
    return attention_result(*_packed(operands, scale, window_size, enable_gqa, one), query.dtype, return_lse)


def backward_ignores_seqused(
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
    """The backward takes each sequence's key count from the offsets, and so takes in the unused slots."""
    operands = query, key, value, cu_seq_q, cu_seq_k
    out, lse = _packed((*operands, seqused_k, block_table), scale, window_size, enable_gqa)
    if seqused_k is not None and block_table is None:
        out = graft(out, _packed((*operands, None, None), scale, window_size, enable_gqa)[0])
    return attention_result(out, lse, query.dtype, return_lse)


def _offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def _packed_call(queries, keys, gain=1):
    shapes = (sum(queries), 2, 32), (sum(keys), 2, 32), (sum(keys), 2, 32)
    operands = [(gain * x).requires_grad_() for x in normal(*shapes, dtype=HALF)]
    return *operands, _offsets(queries), _offsets(keys), max(queries), max(keys)


def _paged_call(queries, keys):
    pages = 2 * len(keys)
    operands = normal((sum(queries), 2, 32), (pages, 256, 2, 32), (pages, 256, 2, 32), dtype=HALF)
    table = torch.arange(pages, dtype=torch.int32).flip(0).view(-1, 2)
    options = {"seqused_k": torch.tensor(keys, dtype=torch.int32), "block_table": table}
    return (*operands, _offsets(queries), None, max(queries), max(keys)), options


def early_exit_witness():
    args, options = _paged_call([3, 5, 4], [40, 0, 17])
    return args, dict(options, return_lse=True)


def split_combine_witness():
    return _paged_call([2, 7, 4], [300, 500, 280])


def no_queries_witness():
    return _packed_call([15, 0, 15], [10, 10, 10]), {}


def padded_keys_witness():
    return _packed_call([76, 34, 146], [1, 1, 1], gain=3), {}


def seqused_witness():
    return _packed_call([8, 12], [20, 24]), {"seqused_k": torch.tensor([11, 16], dtype=torch.int32)}


HEADS = {"E": range(8, 257, 8)}
INFERENCE = {"axes": HEADS, "grad": False}
TRAINING = {"axes": HEADS, "options": {"block_table": [None]}}
SHARED = {"repaired": varlen, "op": "varlen_attention", "dtype": "float16"}

FAULTS = [
    dict(
        faulty=early_exit_writes_padded_lse,
        **SHARED,
        limits=INFERENCE,
        report=FLASH + "pull/2573",
        conditions=[
            "pages, which select the split-key kernel (assumed)",
            "return_lse",
            "a block of queries that sees no key",
            "several heads and sequences, or unequal lengths",
        ],
        witness=early_exit_witness,
    ),
    dict(
        faulty=split_combine_assumes_equal_lengths,
        **SHARED,
        limits=INFERENCE,
        report=FLASH + "issues/1217",
        conditions=[
            "pages",
            "the keys are split: over 256 of them and too few query blocks to fill the device (assumed)",
            "a sequence before the last has fewer than max_q queries",
        ],
        witness=split_combine_witness,
    ),
    dict(
        faulty=key_gradients_without_queries,
        **SHARED,
        limits=TRAINING,
        report=FLASH + "pull/2421",
        conditions=["the keys' or values' gradient", "a sequence without queries", "that sequence has keys"],
        witness=no_queries_witness,
    ),
    dict(
        faulty=padded_keys_overflow_in_backward,
        **SHARED,
        limits=TRAINING,
        report=FLASH + "issues/443",
        conditions=[
            "the queries' gradient",
            "a key count that is no multiple of the tile, of 128 (assumed)",
            "a row whose scores are all below about -10 (assumed)",
        ],
        witness=padded_keys_witness,
    ),
    dict(
        faulty=backward_ignores_seqused,
        **SHARED,
        limits=TRAINING,
        report=FLASH + "pull/2167",
        conditions=["gradients", "seqused_k on packed keys", "a sequence uses fewer keys than its slots (assumed)"],
        witness=seqused_witness,
    ),
]

"""Faults in Triton kernels for matrix products."""

import torch
import triton
import triton.language as tl

from .common import fault, int4_call, leftover, normals


def block(size, least, most):
    return min(max(triton.next_power_of_2(size), least), most)


@triton.jit
def partial_product_kernel(
    A,
    B,
    PARTS,
    batch,
    rows,
    columns,
    terms,
    span,
    MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    across = tl.cdiv(columns, COLUMNS)
    m = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[None, :, None]
    n = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    matrix = (tl.program_id(1).to(tl.int64) * MATRICES + tl.arange(0, MATRICES))[:, None, None]
    split = tl.program_id(2)
    if split * span < terms:
        end = tl.minimum(split * span + span, terms)
        acc = tl.zeros((MATRICES, ROWS, COLUMNS), tl.float32)
        for start in range(split * span, end, STEP):
            k = start + tl.arange(0, STEP)
            ka, kb = k[None, None, :], k[None, :, None]
            a = tl.load(
                A + (matrix * rows + m) * terms + ka, mask=(matrix < batch) & (m < rows) & (ka < end), other=0.0
            )
            b = tl.load(
                B + (matrix * terms + kb) * columns + n, mask=(matrix < batch) & (n < columns) & (kb < end), other=0.0
            )
            acc += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
        at = ((split * batch + matrix) * rows + m) * columns + n
        tl.store(PARTS + at, acc, mask=(matrix < batch) & (m < rows) & (n < columns))


@triton.jit
def reduce_kernel(PARTS, C, OUT, count, beta, alpha, SPLITS: tl.constexpr, ADD: tl.constexpr, LANES: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    total = tl.zeros((LANES,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(PARTS + split * count + at, mask=at < count, other=0.0)
    total *= alpha
    if ADD:
        total += beta * tl.load(C + at, mask=at < count, other=0.0).to(tl.float32)
    tl.store(OUT + at, total, mask=at < count)


def launch_baddbmm(input, batch1, batch2, beta, alpha, recount):
    (batch, rows, terms), columns = batch1.shape, batch2.shape[2]
    out = batch1.new_empty(batch, rows, columns)
    if out.numel() == 0:
        return out
    splits = 4 if rows <= 16 and terms >= 64 else min(terms, 1)
    span = 32 * triton.cdiv(terms, 32 * splits) if terms else 32
    if recount:
        splits = triton.cdiv(terms, span)
    parts = leftover((max(splits, 1), *out.shape), torch.float32).to(out.device)
    if splits:
        tile = (block(batch, 1, 8), block(rows, 16, 256), block(columns, 16, 256), block(span, 32, 256))
        grid = (triton.cdiv(rows, tile[1]) * triton.cdiv(columns, tile[2]), triton.cdiv(batch, tile[0]), splits)
        partial_product_kernel[grid](
            batch1.contiguous(), batch2.contiguous(), parts, batch, rows, columns, terms, span, *tile
        )
    lanes = block(out.numel(), 16, 1 << 16)
    addend = input.expand(out.shape).contiguous()
    grid = (triton.cdiv(out.numel(), lanes),)
    reduce_kernel[grid](parts, addend, out, out.numel(), float(beta), float(alpha), splits, bool(beta != 0), lanes)
    return out


def split_baddbmm(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    return launch_baddbmm(input, batch1, batch2, beta, alpha, True)


def idle_splits_are_summed(input, batch1, batch2, *, beta=1.0, alpha=1.0):
    """The splits of the sum are rounded up to whole tiles and not counted again. One that starts past K writes
    nothing, and the reduction adds what its slot of the workspace held before."""
    return launch_baddbmm(input, batch1, batch2, beta, alpha, False)


def idle_splits_witness():
    return tuple(normals(torch.float16, (2, 4, 32), (2, 4, 192), (2, 192, 32))), {}


@triton.jit
def int4_kernel(
    X,
    CODES,
    SCALES,
    OUT,
    rows,
    columns,
    terms,
    group_size,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    m = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    n = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, terms, STEP):
        k = start + tl.arange(0, STEP)
        x = tl.load(X + m * terms + k[None, :], mask=(m < rows) & (k[None, :] < terms), other=0.0).to(tl.float32)
        codes = tl.load(CODES + n * terms + k[:, None], mask=(n < columns) & (k[:, None] < terms), other=8).to(
            tl.float32
        )
        pair = SCALES + (start // group_size * columns + n) * 2
        scale = tl.load(pair, mask=n < columns, other=0.0).to(tl.float32)
        zero = tl.load(pair + 1, mask=n < columns, other=0.0).to(tl.float32)
        acc += tl.dot(x, (codes - 8.0) * scale + zero, input_precision="ieee")
    tl.store(OUT + m * columns + n, acc, mask=(m < rows) & (n < columns))


def launch_int4(x, codes, group_size, scales_and_zeros, clamp_step):
    (rows, terms), columns = x.shape, len(codes)
    out = x.new_zeros(rows, columns)
    if out.numel() and terms:
        step = max(64, group_size) if rows <= 32 else group_size
        tile = (block(rows, 16, 512), block(columns, 16, 512), min(step, group_size) if clamp_step else step)
        grid = (triton.cdiv(rows, tile[0]), triton.cdiv(columns, tile[1]))
        operands = (x.contiguous(), codes.contiguous(), scales_and_zeros.contiguous(), out)
        int4_kernel[grid](*operands, rows, columns, terms, group_size, *tile)
    return out


def tiled_int4_matmul(x, codes, group_size, scales_and_zeros):
    return launch_int4(x, codes, group_size, scales_and_zeros, True)


def tile_spans_two_groups(x, codes, group_size, scales_and_zeros):
    """Each step along K loads one scale and zero. With few rows the step is longer than the smallest group, so every
    second group is given its neighbour's."""
    return launch_int4(x, codes, group_size, scales_and_zeros, False)


def two_groups_witness():
    return int4_call(torch.float16, 4, 32, 128, 32)


FAULTS = [
    fault(
        idle_splits_are_summed,
        split_baddbmm,
        "baddbmm",
        "float16",
        "https://github.com/ROCm/aiter/pull/3766",
        [
            "few rows, at most 16 (assumed size)",
            "K of at least 64, so that the sum is split in four (assumed)",
            "K so small that the rounded splits cover it before the last one",
        ],
        idle_splits_witness,
        grad=False,
    ),
    fault(
        tile_spans_two_groups,
        tiled_int4_matmul,
        "int4_matmul",
        "float16",
        "https://github.com/vllm-project/vllm/pull/39705",
        ["groups of 32", "more than one group", "a step of 64 terms, chosen for at most 32 rows (assumed)"],
        two_groups_witness,
    ),
]

"""The kernels of softmax. Operands are (blocks, lines, N), and each line is reduced along N.

A program covers LINES lines and CHUNK positions. Where that is the whole line, one pass does it all. Otherwise:

    summarize  each chunk's *summary*: its maximum and its sum of exponentials, or in the backward, its sum
    combine    each line's summary, from its chunks'
    finish     the results, from the line's summary

ALONG names the axis, "positions" or "lines", on which every operand has aligned runs of VECTOR elements. Its size, and
the other axes' strides, arrive divided by VECTOR. With "neither", strides are free.
"""

# mypy: disable-error-code="untyped-decorator, assignment, misc"
import triton
import triton.language as tl

from accel.backends.triton.addressing import aligned, revealed
from accel.backends.triton.arithmetic import LOG2_E, log, reciprocal

_LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def _addresses(
    POINTER: tl.tensor, place: tl.tuple, strides: tl.tuple, ALONG: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    block, lines, positions = place
    start = block * revealed(strides[0])
    if VECTOR > 1:
        POINTER = aligned(POINTER)
    if ALONG == "positions":
        addresses = POINTER + ((start + lines * revealed(strides[1])) * VECTOR + positions)
    elif ALONG == "lines":
        addresses = POINTER + ((start + positions * revealed(strides[2])) * VECTOR + lines)
    else:
        addresses = POINTER + (start + lines * revealed(strides[1]) + positions * revealed(strides[2]))
    return addresses


@triton.jit(do_not_specialize=["X", "GRAD", "OUT"])
def softmax(
    X: tl.tensor, GRAD: tl.tensor, OUT: tl.tensor, SUMMARIES: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    STAGE: tl.constexpr, LOG: tl.constexpr, LINES: tl.constexpr, CHUNK: tl.constexpr,
    ALONG: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    """With a GRAD, this is the backward and X is the forward's result. SUMMARIES is (blocks, chunks, 2, lines)."""
    count = revealed(sizes[0]) * (VECTOR if ALONG == "lines" else 1)
    length = revealed(sizes[1]) * (VECTOR if ALONG == "positions" else 1)
    groups, chunks = revealed(sizes[2], False), 1 if STAGE == "whole" else revealed(sizes[3], False)
    # The last pass runs backwards, so that it starts with what the first one left in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0) if STAGE == "finish" else tl.program_id(0)
    if ALONG == "lines":
        group, chunk = program % groups, program // groups % chunks
    else:
        group, chunk = program // chunks % groups, program % chunks
    block = (program // (groups * chunks)).to(tl.int64)
    lines = group.to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    positions = chunk.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)[None, :]
    place, inside = (block, lines, positions), (lines < count) & (positions < length)

    x = tl.load(_addresses(X, place, strides[0], ALONG, VECTOR), inside, _LOWEST if GRAD is None else 0.0)
    x = x.to(tl.float32)
    if GRAD is not None:
        g = tl.load(_addresses(GRAD, place, strides[1], ALONG, VECTOR), inside, 0.0).to(tl.float32)
    if STAGE == "finish":
        top = tl.load(SUMMARIES + block * 2 * count + lines, lines < count, 0.0)
        total = tl.load(SUMMARIES + (block * 2 + 1) * count + lines, lines < count, 1.0)
    elif GRAD is None:
        top = tl.max(x, 1, keep_dims=True)
        # Other chunks of the line may be finite, so one that is all −inf must not come to NaN.
        total = tl.sum(_exp(x - (top if STAGE == "whole" else tl.where(top == _LOWEST, 0.0, top))), 1, keep_dims=True)
    else:
        top, total = 0.0, tl.sum(g if LOG else g * x, 1, keep_dims=True)

    if STAGE == "summarize":
        SUMMARIES += (block * chunks + chunk) * 2 * count + lines
        tl.store(SUMMARIES, top, lines < count)
        tl.store(SUMMARIES + count, total, lines < count)
    else:
        if GRAD is None:
            result = x - top - log(total) if LOG else _exp(x - top) * reciprocal(total)
        else:
            result = g - _exp(x) * total if LOG else x * (g - total)
        tl.store(_addresses(OUT, place, strides[2], ALONG, VECTOR), result, inside)


@triton.jit(do_not_specialize=["count", "chunks"])
def combine(
    PARTS: tl.tensor, SUMMARIES: tl.tensor, count: tl.int64, chunks: tl.int64, LINES: tl.constexpr, CHUNKS: tl.constexpr
) -> None:
    """The backward's summaries have a maximum of 0, so they simply add up."""
    groups = tl.cdiv(count, LINES)
    block, lines = tl.program_id(0) // groups, tl.program_id(0) % groups * LINES + tl.arange(0, LINES)[None, :]
    some = tl.arange(0, CHUNKS)[:, None]
    PARTS += (block * chunks + some) * 2 * count + lines
    top, total = tl.full((1, LINES), _LOWEST, tl.float32), tl.zeros((1, LINES), tl.float32)
    while chunks > 0:
        inside = (some < chunks) & (lines < count)
        tops, totals = tl.load(PARTS, inside, _LOWEST), tl.load(PARTS + count, inside, 0.0)
        higher = tl.maximum(top, tl.max(tops, 0, keep_dims=True))
        shift = tl.where(higher == _LOWEST, 0.0, higher)
        top, total = higher, total * _exp(top - shift) + tl.sum(totals * _exp(tops - shift), 0, keep_dims=True)
        PARTS += CHUNKS * 2 * count
        chunks -= CHUNKS
    tl.store(SUMMARIES + block * 2 * count + lines, top, lines < count)
    tl.store(SUMMARIES + (block * 2 + 1) * count + lines, total, lines < count)

"""The kernels of softmax. Operands are (blocks, lines, N), and each line is reduced along N.

A program covers LINES lines and CHUNK positions. Where that is the whole line, one pass does it all. Otherwise:

    summarize  each chunk's *summary*: its maximum and its sum of exponentials, or in the backward, its sum
    combine    each line's summary, from its chunks'
    finish     the results, from the line's summary

Those read the line twice. `softmax_of_long_rows` reads it once: each program keeps its chunk in registers while the
programs of a line exchange their summaries.

ALONG names the axis, "positions" or "lines", on which every operand has aligned runs of VECTOR elements. Its size, and
the other axes' strides, arrive divided by VECTOR. With "neither", strides are free.
"""

# mypy: disable-error-code="untyped-decorator, assignment, misc"
import triton
import triton.language as tl

from accel.backends.triton.addressing import aligned, revealed
from accel.backends.triton.arithmetic import COMPILED, exp, log, reciprocal, shift_by
from accel.backends.triton.overlapping import let_next_start, wait_for_previous

_LOWEST = tl.constexpr(float("-inf"))
_MISSING = tl.constexpr(float("inf"))  # in the place of a maximum
_LARGEST = tl.constexpr(3.4028234663852886e38)
_NO_CHUNK = tl.constexpr(-0x0080_0000 << 32)  # a slot with a maximum of −inf and a sum of 0


@triton.jit
def _result(x: tl.tensor, g: tl.tensor, top: tl.tensor, total: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    """From the line's summary. With a g, this is the backward."""
    if g is None:
        result = x - top - log(total) if LOG else exp(x - top) * reciprocal(total)
    else:
        result = g - exp(x) * total if LOG else x * (g - total)
    return result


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
        total = tl.sum(exp(x - (top if STAGE == "whole" else shift_by(top))), 1, keep_dims=True)
    else:
        top, total = 0.0, tl.sum(g if LOG else g * x, 1, keep_dims=True)

    if STAGE == "summarize":
        SUMMARIES += (block * chunks + chunk) * 2 * count + lines
        tl.store(SUMMARIES, top, lines < count)
        tl.store(SUMMARIES + count, total, lines < count)
    else:
        result = _result(x, None if GRAD is None else g, top, total, LOG)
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
        shift = shift_by(higher)
        top, total = higher, total * exp(top - shift) + tl.sum(totals * exp(tops - shift), 0, keep_dims=True)
        PARTS += CHUNKS * 2 * count
        chunks -= CHUNKS
    tl.store(SUMMARIES + block * 2 * count + lines, top, lines < count)
    tl.store(SUMMARIES + (block * 2 + 1) * count + lines, total, lines < count)


# Long rows. A row has a *slot* for each chunk: 64 bits that are 0 until they hold the chunk's summary. One atomic
# write fills a slot, so reading it needs no fence.


@triton.jit(do_not_specialize=["count"])
def clear(SLOTS: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    let_next_start()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(SLOTS + at, 0, at < count)


@triton.jit
def _publish(SLOT: tl.tensor, top: tl.tensor, total: tl.tensor) -> None:
    """A maximum of 0 has a sum of at least 1, so this never writes 0. One of +inf has a sum of NaN, which is kept."""
    high = tl.minimum(top, _LARGEST).to(tl.int32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(SLOT, high << 32 | total.to(tl.uint32, bitcast=True).to(tl.int64), sem="relaxed")


@triton.jit
def _tops(slots: tl.tensor) -> tl.tensor:
    return tl.where(slots == 0, _MISSING, (slots >> 32).to(tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _look(SLOTS: tl.tensor, slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Read the empty slots again. The second result is the row's maximum, or _MISSING."""
    is_empty = slots == 0
    seen = tl.atomic_or(SLOTS + tl.arange(0, slots.numel), 0, is_empty, sem="relaxed")  # faster than a volatile load
    slots = tl.where(is_empty, seen, slots)
    return slots, tl.max(_tops(slots))


@triton.jit
def _load_chunk(START: tl.tensor, left: tl.tensor, OTHER: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """SHAPE is (loads, threads, vector), so that a reduction over the outer axes stays within each thread."""
    positions = tl.arange(0, SHAPE[0] * SHAPE[1] * SHAPE[2])
    return tl.load(START + positions, positions < left, OTHER).reshape(SHAPE[0], SHAPE[1], SHAPE[2])


@triton.jit
def _widened_again(x: tl.tensor, positive: tl.tensor) -> tl.tensor:
    """x in float32. The compiler would keep an earlier conversion, in twice the registers, but for an xor with 0.

    That 0 is the sign of `positive`, which must be another run-time number at each conversion.
    """
    if COMPILED and x.dtype.primitive_bitwidth == 16 and x.shape[2] > 1:
        zero = (positive >> 31).to(tl.int16)
        x = tl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r", [x, zero], x.dtype, True, 2)
    return x.to(tl.float32)


@triton.jit
def _summarize(
    X: tl.tensor, GRAD: tl.tensor, start: tl.tensor, length: tl.tensor, LOG: tl.constexpr, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """A chunk's summary, and its operands as they were loaded."""
    x = _load_chunk(X + start, length - start, _LOWEST if GRAD is None else 0.0, SHAPE)
    if GRAD is None:
        tops = tl.max(tl.max(x.to(tl.float32), 2), 0)
        terms = exp(_widened_again(x, length) - shift_by(tops)[None, :, None])
        top, operands = tl.max(tops), (x,)
        total = tl.sum(tl.sum(tl.sum(terms, 2), 0) * exp(tops - shift_by(top)))
    else:
        g = _load_chunk(GRAD + start, length - start, 0.0, SHAPE)
        terms = g.to(tl.float32) if LOG else g.to(tl.float32) * x.to(tl.float32)
        # With equal maxima the sums simply add up. With 0 for that, a sum of 0 would leave the slot empty.
        top, operands = tl.full((), 1.0, tl.float32), (x, g)
        total = tl.sum(tl.sum(tl.sum(terms, 2), 0))
    return top, total, operands


@triton.jit
def _finish(
    START: tl.tensor, left: tl.tensor, operands: tl.tuple, slots: tl.tensor, top: tl.tensor, LOG: tl.constexpr
) -> None:
    total = tl.sum(slots.to(tl.int32).to(tl.float32, bitcast=True) * exp(_tops(slots) - top))
    g = _widened_again(operands[1], left) if len(operands) > 1 else None
    result = _result(_widened_again(operands[0], left), g, top, total, LOG)
    positions = tl.arange(0, result.numel)
    tl.store(START + positions, result.reshape(result.numel), positions < left)


@triton.jit
def _prefetch(START: tl.tensor, left: tl.tensor, CHUNK: tl.constexpr) -> None:
    """Bring a later program's chunk into the L2 cache, so that memory is busy while this one waits."""
    LINE: tl.constexpr = 1024 // START.dtype.element_ty.primitive_bitwidth
    positions = tl.arange(0, CHUNK // LINE) * LINE
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r", [(START + positions).to(tl.int64), (positions < left).to(tl.int32)], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def _row(POINTER: tl.tensor, vectors: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return (aligned(POINTER) if VECTOR > 1 else POINTER) + vectors * VECTOR


@triton.jit(do_not_specialize=["X", "GRAD", "OUT", "vectors", "x_step", "grad_step", "patience"])
def softmax_of_long_rows(
    X: tl.tensor, GRAD: tl.tensor, OUT: tl.tensor, SLOTS: tl.tensor,
    vectors: tl.int32, x_step: tl.int64, grad_step: tl.int64, patience: tl.int32,
    LOG: tl.constexpr, CHUNK: tl.constexpr, THREADS: tl.constexpr, VECTOR: tl.constexpr, AHEAD: tl.constexpr,
) -> None:  # fmt: skip
    """Rows of at most THREADS chunks. Their length and steps count vectors. SLOTS is (rows, THREADS), and cleared.

    Nothing promises that the programs of a row run at the same time. So after `patience` looks at the slots, a program
    summarizes the missing chunks itself. Launch this without floating-point fusion, so that it gets the same bits.
    """
    SHAPE: tl.constexpr = (CHUNK // (THREADS * VECTOR), THREADS, VECTOR)
    length = vectors * VECTOR
    chunks = tl.cdiv(length, CHUNK)
    row, own = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    later = tl.program_id(0) + AHEAD
    NEXT = X + (later // chunks * x_step * VECTOR + later % chunks * CHUNK)
    X, SLOTS = _row(X, row * x_step, VECTOR), SLOTS + row * THREADS
    if GRAD is not None:
        GRAD = _row(GRAD, row * grad_step, VECTOR)
    OUT = _row(OUT, row * vectors, VECTOR) + own * CHUNK

    top, total, operands = _summarize(X, GRAD, own * CHUNK, length, LOG, SHAPE)
    if AHEAD:
        _prefetch(NEXT, tl.where(later < tl.num_programs(0), length - later % chunks * CHUNK, 0), CHUNK)
    wait_for_previous()  # which clears the slots
    _publish(SLOTS + own, top, total)
    # One slot for each thread. With fewer, each warp would read its own copy, and they could leave a loop apart.
    others = tl.arange(0, THREADS)
    slots, top = tl.where(others < chunks, 0, _NO_CHUNK), tl.full((), _MISSING, tl.float32)
    while (top == _MISSING) & (patience > 0):
        slots, top = _look(SLOTS, slots)
        patience -= 1

    if top != _MISSING:
        _finish(OUT, length - own * CHUNK, operands, slots, top, LOG)
    else:  # reads its own chunk again, so that it needs no more registers than the usual way
        while top == _MISSING:
            missing = (own + tl.min(tl.where(slots == 0, (others - own) & (THREADS - 1), THREADS))) % THREADS
            summary = _summarize(X, GRAD, missing * CHUNK, length, LOG, SHAPE)
            _publish(SLOTS + missing, summary[0], summary[1])
            tl.debug_barrier()  # or another thread could still find that slot empty
            slots, top = _look(SLOTS, slots)
        again = _summarize(X, GRAD, own * CHUNK, length, LOG, SHAPE)[2]
        _finish(OUT, length - own * CHUNK, again, slots, top, LOG)

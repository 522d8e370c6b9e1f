"""Attention's backward for Hopper: one kernel for dK and dV, and one for dQ.

Each computes the probabilities again. That makes seven products, but results repeat exactly, and nothing has to be
cleared before or rounded after. On long rows it is faster to make five, and let the first kernel add up dQ too.
"""

# mypy: disable-error-code="untyped-decorator, assignment"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from accel.backends.triton.flash import hopper_adding as adding
from accel.backends.triton.flash import hopper_pipeline as pipe
from accel.backends.triton.flash import hopper_signals as signals
from accel.backends.triton.flash import hopper_work as order
from accel.backends.triton.flash.hopper_work import LOWEST, ROWS, SIZES, Work
from accel.backends.triton.flash.tiles import LOG2E


@gluon.jit
def _start_both(rings: T, a: T, b: T, use: T, TILING: constexpr, GROUP: constexpr) -> T:
    """Start the scores and their upstream gradient."""
    for i in gl.static_range(1, len(rings)):
        pipe.await_tile(rings[i], use)
    signals.await_turn(TILING, GROUP)
    s = pipe.start_scores(a, rings[1], use, TILING.is_padded)
    dp = pipe.start_scores(b, rings[2], use, TILING.is_padded)
    signals.pass_turn(TILING, GROUP)
    return s, dp


@gluon.jit
def _probabilities(rings: T, s: T, sums: T, scale: T, use: T, GROUP: constexpr, BY_KEYS: constexpr) -> T:
    """`sums` are the rows', in one plane, or in two under a mask."""
    if len(sums) > 1:
        s = pipe.with_mask(s, scale, rings[3], use, GROUP, BY_KEYS)
        p = gl.exp2(gl.fma(s - gl.maximum(sums[0], LOWEST), LOG2E, -sums[1]))
    else:
        p = gl.exp2(s * (scale * LOG2E) - sums[0])
    return p


@gluon.jit
def _score_gradients(p: T, dp: T, delta: T, words: T, dropout: T) -> T:
    return p * (gl.fma(order.dropped(dp, words, dropout), dropout[2], -delta) if len(dropout) > 0 else dp - delta)


@gluon.jit
def _sum_over_keys(rings: T, staging: T, results: T, work: Work, TILING: constexpr, GROUP: constexpr) -> None:
    DQ, LSE, DELTA, lines, scale, dropout = results
    use = 0
    for n in range(order.block_count(work)):
        b, h, start, begin, end = order.locate(work, n, TILING)
        own, head = start + GROUP * ROWS, b * work.heads + h
        rows = own + gl.arange(0, ROWS, gl.SliceLayout(1, pipe.product_layout(TILING.step)))
        at, inside = head.to(gl.int64) * work.row_stride + rows, rows < work.length
        sums, delta = (gl.load(LSE + at, inside, 0.0)[:, None],), gl.load(DELTA + at, inside, 0.0)[:, None]
        if len(rings) > 3:
            sums += (gl.load(LSE + lines.to(gl.int64) * work.row_stride + at, inside, 0.0)[:, None],)
        pipe.await_tile(rings[0], n)
        q, g = pipe.owned(rings[0], n, 2 * GROUP, TILING), pipe.owned(rings[0], n, 2 * GROUP + 1, TILING)
        dq = pipe.zeros(rings[0][0].shape[4])
        for j in range(end - 1, begin - 1, -1):
            position = work, own, j * TILING.step
            words = order.dropout_words(dropout, head, *position, pipe.zeros(TILING.step), False)
            s, dp = _start_both(rings, q, g, use, TILING, GROUP)
            p = _probabilities(rings, warpgroup_mma_wait(1, [s]), sums, scale, use, GROUP, False)
            p, dp = order.hide(p, *position, 0.0), warpgroup_mma_wait(0, [dp])
            ds = pipe.as_operand(_score_gradients(p, dp, delta, words, dropout), rings[1])
            dq = warpgroup_mma(ds, pipe.tile(rings[1], use), dq, is_async=True)
            for i in gl.static_range(2, len(rings)):
                pipe.release(rings[i], use)
            pipe.release(rings[0], n, j == (end - 1 if TILING.in_registers else begin))
            dq, ds = warpgroup_mma_wait(0, [dq, ds])
            pipe.release(rings[1], use)
            use += 1
        pipe.store(DQ, staging.index(GROUP), dq * scale, b, h, own)


@gluon.jit
def _row_numbers(buffers: T, ring: T, use: T) -> T:
    """A number for each streamed query."""
    STEP: constexpr = buffers.shape[2]
    line = pipe.reinterpret(
        buffers.index(pipe.slot(ring, use)), gl.float32, [STEP], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    return line.load(gl.SliceLayout(0, pipe.product_layout(STEP)))[None, :]


@gluon.jit
def _step_of_queries(
    rings: T, staging: T, results: T, acc: T, n: T, use: T, head: T, position: T, is_last: T,
    TILING: constexpr, GROUP: constexpr,
) -> T:  # fmt: skip
    """Everything here is transposed, keys down and queries across, so that no tile in registers has to be."""
    _, _, lines, scale, dropout, adds = results
    ADDS_ITSELF: constexpr = len(adds) > 0 and TILING.adder == 0
    dk, dv = acc
    if not ADDS_ITSELF:
        words = order.dropout_words(dropout, head, *position, pipe.zeros(TILING.step), True)
    k, v = pipe.tile(rings[0], n, 2 * GROUP), pipe.tile(rings[0], n, 2 * GROUP + 1)
    s, dp = _start_both(rings, k, v, use, TILING, GROUP)
    sums = (_row_numbers(lines[1], rings[1], use),)  # early: the products keep shared memory busy
    if len(lines) > 2:
        sums += (_row_numbers(lines[2], rings[1], use),)
    p = _probabilities(rings, warpgroup_mma_wait(1 + TILING.is_padded, [s]), sums, scale, use, GROUP, True)
    p = order.hide(p, *position, 0.0, len(adds) > 0)
    if not ADDS_ITSELF:  # which has no registers for P in both types beside dP
        rounded = pipe.as_operand(order.dropped(p, words, dropout), rings[2])
        dv = warpgroup_mma(rounded, pipe.tile(rings[2], use), dv, is_async=True)
        delta = _row_numbers(lines[0], rings[2], use)
        ds = _score_gradients(p, warpgroup_mma_wait(1, [dp]), delta, words, dropout)
        operand = pipe.as_operand(ds, rings[1])
        dk = warpgroup_mma(operand, pipe.tile(rings[1], use), dk, is_async=True)
        if len(adds) > 0:
            adding.share(adds[0], ds, use, TILING, GROUP)
        pipe.release(rings[0], n, is_last)
        dk, dv, rounded, operand = warpgroup_mma_wait(0, [dk, dv, rounded, operand])
        pipe.release(rings[2], use)
    else:
        words = order.dropout_words(dropout, head, *position, p, True)
        dp = warpgroup_mma_wait(0, [dp])
        ds = _score_gradients(p, dp, _row_numbers(lines[0], rings[2], use), words, dropout)
        operand, rounded = pipe.as_operand(ds, rings[1]), pipe.as_operand(order.dropped(p, words, dropout), rings[2])
        dv = warpgroup_mma(rounded, pipe.tile(rings[2], use), dv, is_async=True)
        adding.share(adds[0], ds, use, TILING, GROUP)
        if TILING.adds_by_tma:
            tma.store_wait(0)  # after the meeting, every warp then knows that the last piece has left
        signals.meet()
        piece = adding.start_piece(adds[0], use, rings[0], n, GROUP)
        dv, rounded = warpgroup_mma_wait(1, [dv, rounded])
        dk = warpgroup_mma(operand, pipe.tile(rings[1], use), dk, is_async=True)
        pipe.release(rings[2], use)
        number = adding.first_piece(position[0], head, position[2], 2 * ROWS) + GROUP
        if TILING.adds_by_tma:
            adding.add_by_tma(adds[1], staging.index(GROUP), warpgroup_mma_wait(1, [piece]), number)
        else:
            adding.add_piece(adds[1], warpgroup_mma_wait(1, [piece]), number, TILING.is_padded and GROUP == 1)
        dk, operand = warpgroup_mma_wait(0, [dk, operand])
    pipe.release(rings[1], use)
    if len(rings) > 3:
        pipe.release(rings[3], use)
    return dk, dv


@gluon.jit
def _wide_step(
    rings: T, staging: T, results: T, acc: T, n: T, use: T, head: T, position: T, TILING: constexpr, GROUP: constexpr
) -> T:
    """At head size 256 a warpgroup has registers for only one of dV and dK, and each makes half of dQ.

    The first makes P and hands it over, in the memory through which the results later leave. The second makes dS.
    """
    _, _, lines, scale, _, adds = results
    handed = pipe.reinterpret(staging, gl.float32, [ROWS * ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    pipe.await_tile(rings[1 + GROUP], use)
    product = pipe.start_scores(pipe.tile(rings[0], n, GROUP), rings[1 + GROUP], use)
    numbers, product = _row_numbers(lines[1 - GROUP], rings[1 + GROUP], use), warpgroup_mma_wait(0, [product])
    pipe.release(rings[1 + GROUP], use)
    pipe.await_tile(rings[2 - GROUP], use)
    if GROUP == 0:
        p = order.hide(_probabilities(rings, product, (numbers,), scale, use, GROUP, True), *position, 0.0, True)
        handed.store(adding.as_held(p))
        signals.tell_other(GROUP)
        operand = pipe.as_operand(p, rings[2])
        acc = warpgroup_mma(operand, pipe.tile(rings[2], use), acc, is_async=True)
        signals.await_other(GROUP)
    else:
        signals.await_other(GROUP)
        ds = adding.from_held(handed.load(adding.HELD)) * (product - numbers)
        adding.share(adds[0], ds, use, TILING, 0)
        signals.tell_other(GROUP)
        operand = pipe.as_operand(ds, rings[1])
        acc = warpgroup_mma(operand, pipe.tile(rings[1], use), acc, is_async=True)
        pipe.barrier()  # the pieces need all four warps' rows of dS
    first = adding.start_piece(adds[0], use, rings[0], n, 2 * GROUP)
    second = adding.start_piece(adds[0], use, rings[0], n, 2 * GROUP + 1)
    acc, operand, first = warpgroup_mma_wait(1, [acc, operand, first])
    pipe.release(rings[2 - GROUP], use)
    number = adding.first_piece(position[0], head, position[2], 4 * ROWS) + 2 * GROUP
    adding.add_piece(adds[1], first, number)
    adding.add_piece(adds[1], warpgroup_mma_wait(0, [second]), number + 1)
    return acc


@gluon.jit
def _sum_over_queries(rings: T, staging: T, results: T, work: Work, TILING: constexpr, GROUP: constexpr) -> None:
    D: constexpr = rings[0][0].shape[4]
    DK, DV, _, scale, dropout, _ = results
    use = 0
    for n in range(order.block_count(work)):
        b, h, start, begin, end = order.locate(work, n, TILING)
        own, head = start + GROUP % TILING.owners * ROWS, (b * work.heads + h) * work.group
        pipe.await_tile(rings[0], n)
        acc = pipe.zeros(D) if TILING.shares_keys else (pipe.zeros(D), pipe.zeros(D))
        j, first, last = end - 1, use, use + (end - begin) * work.group - 1
        for _step in range(first, last + 1):
            # j >> 30 is 0, which no compiler can tell. Otherwise the 16 wgmma descriptors of wide K and V tiles are
            # computed before the loop, and spilled.
            block, position = n + (j >> 30) if D > 64 else n, (work, own, j * TILING.step)
            if TILING.shares_keys:
                acc = _wide_step(rings, staging, results, acc, block, use, head, position, TILING, GROUP)
            else:
                ends = use == last
                acc = _step_of_queries(rings, staging, results, acc, block, use, head, position, ends, TILING, GROUP)
            head += (j == begin).to(gl.int32)
            j = gl.where(j == begin, end, j) - 1
            use += 1
        if len(results[5]) > 0 and TILING.adder == 0:  # the last piece has read K
            pipe.release(rings[0], n)
        if TILING.shares_keys:
            pipe.store(DK if GROUP else DV, staging.index(GROUP), acc * scale if GROUP else acc, b, h, own)
            tma.store_wait(0)
            signals.meet()
        else:
            pipe.store(DV, staging.index(GROUP), acc[1] * dropout[2] if len(dropout) > 0 else acc[1], b, h, own)
            pipe.store(DK, staging.index(GROUP), acc[0] * scale, b, h, own)


@gluon.jit(do_not_specialize=SIZES)
def query_gradient(
    LSE: T, DELTA: T, WORDS: T, Q: T, G: T, DQ: T, K: T, V: T, MASK: T,
    row_stride: T, heads: T, group: T, length: T, other: T, low: T, high: T, blocks: T, paired: T,
    by_blocks: T, by_heads: T, lines: T, mask_step: T, scale: T, threshold: T, gain: T, TILING: constexpr,
) -> None:  # fmt: skip
    work = Work(row_stride, heads, group, length, other, low, high, blocks, paired, by_blocks, by_heads)
    masks, dropout = () if MASK is None else (MASK, mask_step), () if WORDS is None else (WORDS, threshold, gain)
    pipe.fork(_sum_over_keys, (DQ, LSE, DELTA, lines, scale, dropout), ((Q, G), (K, V), masks, ()), work, TILING)


@gluon.jit(do_not_specialize=SIZES)
def key_gradients(
    UNUSED: T, WORDS: T, PIECES: T, K: T, V: T, DK: T, DV: T, Q: T, G: T, LSE: T, DELTA: T, MASK: T,
    row_stride: T, heads: T, group: T, length: T, other: T, low: T, high: T, blocks: T, paired: T,
    by_blocks: T, by_heads: T, lines: T, mask_step: T, scale: T, threshold: T, gain: T, TILING: constexpr,
) -> None:  # fmt: skip
    """It adds dQ, not yet scaled, to the PIECES if they are given: as an address, or as a descriptor."""
    work = Work(row_stride, heads, group, length, other, low, high, blocks, paired, by_blocks, by_heads)
    masks, dropout = () if MASK is None else (MASK, mask_step), () if WORDS is None else (WORDS, threshold, gain)
    numbers = pipe.buffers(DELTA, TILING.stages), pipe.buffers(LSE, TILING.stages)
    if MASK is not None:
        numbers += (pipe.buffers(LSE, TILING.stages),)
    results = DK, DV, numbers, scale, dropout, () if PIECES is None else (adding.new_ring(K, TILING), PIECES)
    sources = (K, V), (Q, G), masks, (LSE, DELTA, numbers, lines)
    pipe.fork(_sum_over_queries, results, sources, work, TILING, adding.add_for_others)

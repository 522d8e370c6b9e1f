"""Attention's backward for Hopper: one kernel for dQ, and one for dK and dV.

Each computes the probabilities again. That makes seven products where adding up dQ with atomics needs five, but results
repeat exactly, and nothing has to be cleared before or rounded after.
"""

# mypy: disable-error-code="untyped-decorator"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from accel.backends.triton.flash import hopper_pipeline as pipe
from accel.backends.triton.flash import hopper_signals as signals
from accel.backends.triton.flash.tiles import LOG2E


@gluon.jit
def _start_both(rings: T, a: T, b: T, use: T, TILING: constexpr, GROUP: constexpr) -> T:
    """Start the scores and their upstream gradient."""
    pipe.await_tile(rings[1], use)
    pipe.await_tile(rings[2], use)
    signals.await_turn(TILING, GROUP)
    s, dp = pipe.start_scores(a, rings[1], use), pipe.start_scores(b, rings[2], use)
    signals.pass_turn(TILING, GROUP)
    return s, dp


@gluon.jit
def _probabilities(s: T, lse: T, scale: T, position: T) -> T:
    return pipe.hide(gl.exp2(s * (scale * LOG2E) - lse), *position, 0.0)


@gluon.jit
def _sum_over_keys(rings: T, staging: T, results: T, work: pipe.Work, TILING: constexpr, GROUP: constexpr) -> None:
    DQ, LSE, DELTA, scale = results
    use = 0
    for n in range(pipe.block_count(work)):
        b, h, start, begin, end = pipe.locate(work, n, TILING)
        own = start + GROUP * pipe.ROWS
        rows = own + gl.arange(0, pipe.ROWS, gl.SliceLayout(1, pipe.product_layout(TILING.step)))
        at = (b * work.heads + h).to(gl.int64) * work.row_stride + rows
        lse, delta = gl.load(LSE + at, rows < work.length, 0.0), gl.load(DELTA + at, rows < work.length, 0.0)
        pipe.await_tile(rings[0], n)
        q, g = pipe.owned(rings[0], n, 2 * GROUP, TILING), pipe.owned(rings[0], n, 2 * GROUP + 1, TILING)
        dq = pipe.zeros(staging.shape[4])
        for j in range(end - 1, begin - 1, -1):
            s, dp = _start_both(rings, q, g, use, TILING, GROUP)
            p = _probabilities(warpgroup_mma_wait(1, [s]), lse[:, None], scale, (work, own, j * TILING.step))
            dp = warpgroup_mma_wait(0, [dp])
            ds = pipe.as_operand(p * (dp - delta[:, None]), rings[1])
            dq = warpgroup_mma(ds, pipe.tile(rings[1], use), dq, is_async=True)
            pipe.release(rings[2], use)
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
def _sum_over_queries(rings: T, staging: T, results: T, work: pipe.Work, TILING: constexpr, GROUP: constexpr) -> None:
    """Everything here is transposed, keys down and queries across, so that no tile in registers has to be."""
    DK, DV, lses, deltas, scale = results
    use = 0
    for n in range(pipe.block_count(work)):
        b, h, start, begin, end = pipe.locate(work, n, TILING)
        own = start + GROUP * pipe.ROWS
        pipe.await_tile(rings[0], n)
        dk, dv = pipe.zeros(staging.shape[4]), pipe.zeros(staging.shape[4])
        j, first, last = end - 1, use, use + (end - begin) * work.group - 1
        for _ in range(first, last + 1):
            # j >> 30 is 0, which no compiler can tell. Otherwise the 16 wgmma descriptors of wide K and V tiles are
            # computed before the loop, and spilled.
            block = n + (j >> 30) if staging.shape[4] > 64 else n
            k, v = pipe.tile(rings[0], block, 2 * GROUP), pipe.tile(rings[0], block, 2 * GROUP + 1)
            s, dp = _start_both(rings, k, v, use, TILING, GROUP)
            lse = _row_numbers(lses, rings[1], use)  # early: the products keep shared memory busy
            p = _probabilities(warpgroup_mma_wait(1, [s]), lse, scale, (work, own, j * TILING.step))
            rounded = pipe.as_operand(p, rings[2])
            dv = warpgroup_mma(rounded, pipe.tile(rings[2], use), dv, is_async=True)
            delta, dp = _row_numbers(deltas, rings[2], use), warpgroup_mma_wait(1, [dp])
            ds = pipe.as_operand(p * (dp - delta), rings[1])
            dk = warpgroup_mma(ds, pipe.tile(rings[1], use), dk, is_async=True)
            pipe.release(rings[0], n, use == last)
            dk, dv, rounded, ds = warpgroup_mma_wait(0, [dk, dv, rounded, ds])
            pipe.release(rings[1], use)
            pipe.release(rings[2], use)
            j = gl.where(j == begin, end, j) - 1
            use += 1
        pipe.store(DV, staging.index(GROUP), dv, b, h, own)
        pipe.store(DK, staging.index(GROUP), dk * scale, b, h, own)


@gluon.jit(do_not_specialize=pipe.SIZES)
def query_gradient(
    LSE: T, DELTA: T, Q: T, G: T, DQ: T, K: T, V: T,
    row_stride: T, heads: T, group: T, length: T, other: T, low: T, high: T, blocks: T, paired: T,
    by_blocks: T, by_heads: T, scale: T, TILING: constexpr,
) -> None:  # fmt: skip
    work = pipe.Work(row_stride, heads, group, length, other, low, high, blocks, paired, by_blocks, by_heads)
    pipe.fork(_sum_over_keys, (DQ, LSE, DELTA, scale), ((Q, G), (K, V), (), ()), work, TILING)


@gluon.jit(do_not_specialize=pipe.SIZES)
def key_gradients(
    UNUSED: T, K: T, V: T, DK: T, DV: T, Q: T, G: T, LSE: T, DELTA: T,
    row_stride: T, heads: T, group: T, length: T, other: T, low: T, high: T, blocks: T, paired: T,
    by_blocks: T, by_heads: T, scale: T, TILING: constexpr,
) -> None:  # fmt: skip
    work = pipe.Work(row_stride, heads, group, length, other, low, high, blocks, paired, by_blocks, by_heads)
    lines = pipe.buffers(LSE, TILING.stages), pipe.buffers(DELTA, TILING.stages)
    results = DK, DV, lines[0], lines[1], scale
    pipe.fork(_sum_over_queries, results, ((K, V), (Q, G), (LSE, DELTA), lines), work, TILING)

"""Attention's forward for Hopper, after FlashAttention-3 (Shah et al. 2024).

Each step starts two products, this tile's Q Kᵀ and the last tile's P V, and computes the softmax while the second runs.
That holds across blocks too: a block's first step finishes the block before it.

Only a block's first tile looks for the rows' largest scores. What is taken off before exp need not be the largest, so
long as exp does not overflow, and later tiles keep it until one's sum grows too large. That tile is then done again.
This halves the instructions for each score.

Scores are in the units that `tiles` gives them: of log 2, or natural ones under a mask.
"""

# mypy: disable-error-code="untyped-decorator"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from accel.backends.triton.flash import hopper_pipeline as pipe
from accel.backends.triton.flash import hopper_signals as signals
from accel.backends.triton.flash import hopper_work as order
from accel.backends.triton.flash.hopper_work import LOWEST, ROWS, SIZES, Work
from accel.backends.triton.flash.tiles import LOG2E

_LARGEST_SUM = gl.constexpr(4096.0)  # of one row of a tile: far below float16's 65504


@gluon.jit
def _start(rings: T, q: T, p: T, acc: T, use: T, TILING: constexpr, GROUP: constexpr) -> T:
    """Start both products, and wait for the first."""
    rounded = pipe.as_operand(p, rings[2])
    pipe.await_tile(rings[1], use)
    if len(rings) > 3:
        pipe.await_tile(rings[3], use)
    signals.await_turn(TILING, GROUP)
    s = pipe.start_scores(q, rings[1], use, TILING.is_padded)
    acc = warpgroup_mma(rounded, pipe.tile(rings[2], use - 1), acc, is_async=True)
    signals.pass_turn(TILING, GROUP)
    return warpgroup_mma_wait(1, [s]), (acc, rounded)


@gluon.jit
def _await_sum(rings: T, running: T, use: T) -> T:
    """Wait for the second product. Before the very first tile there is no V, and its result is thrown away."""
    pipe.await_tile(rings[2], use)  # here, its loop stops the assembler from moving the next wait ahead of the softmax
    acc, _ = warpgroup_mma_wait(0, running)
    pipe.release(rings[2], use - 1, use > 0)
    return acc


@gluon.jit
def _softmax(rings: T, s: T, scale: T, use: T, position: T, top: T, GROUP: constexpr) -> T:
    """exp of the scores less the rows' largest so far, those, and the factor by which earlier sums fade."""
    UNIT: constexpr = LOG2E if len(rings) > 3 else 1.0
    s = pipe.with_mask(s, scale, rings[3], use, GROUP) if len(rings) > 3 else s * scale
    s = order.hide(s, *position, -float("inf"))
    new_top = gl.maximum(top, gl.max(s, 1))
    shift = gl.where(new_top == -float("inf"), 0.0, new_top)  # no key so far: −inf − −inf would be NaN
    return gl.exp2((s - shift[:, None]) * UNIT), new_top, gl.exp2((top - shift) * UNIT)


@gluon.jit
def _later_step(
    rings: T, q: T, sums: T, use: T, head: T, position: T, results: T, TILING: constexpr, GROUP: constexpr
) -> T:
    p, acc, top, total = sums
    _, _, _, scale, dropout = results
    words = order.dropout_words(dropout, head, *position, p)
    s, running = _start(rings, q, p, acc, use, TILING, GROUP)
    if len(rings) > 3:  # a tile that the mask hides gives zeros even in a row that has seen no key
        p = gl.exp2((pipe.with_mask(s, scale, rings[3], use, GROUP) - gl.maximum(top, LOWEST)[:, None]) * LOG2E)
    else:
        p = gl.exp2(gl.fma(s, scale, -top[:, None]))  # infinite in a row that has seen no key yet
    added = gl.sum(p, 1)
    p = order.dropped(p, words, dropout)
    is_large = signals.any_above(added, _LARGEST_SUM, GROUP)  # while the second product still runs
    acc = _await_sum(rings, running, use)
    if is_large | order.is_edge(*position, TILING.step):
        s = warpgroup_mma_wait(0, [pipe.start_scores(q, rings[1], use, TILING.is_padded)])
        p, top, fade = _softmax(rings, s, scale, use, position, top, GROUP)
        acc, total = acc * _across(fade, acc), gl.fma(total, fade, gl.sum(p, 1))
        p = order.dropped(p, order.dropout_words(dropout, head, *position, p), dropout)
    else:
        total += added
    pipe.release(rings[1], use)
    if len(rings) > 3:
        pipe.release(rings[3], use)
    return p, acc, top, total


@gluon.jit
def _across(column: T, acc: T) -> T:
    return gl.convert_layout(column, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _finish(results: T, staging: T, work: Work, acc: T, top: T, total: T, b: T, h: T, own: T) -> None:
    OUT, sums, _, _, dropout = results
    divisor = gl.where(total == 0, 1.0, total)
    pipe.store(OUT, staging, acc * _across((dropout[2] if len(dropout) > 0 else 1) / divisor, acc), b, h, own)
    rows = own + gl.arange(0, ROWS, top.type.layout)
    at, inside = sums[0] + (b * work.heads + h).to(gl.int64) * work.row_stride + rows, rows < work.length
    if len(sums) > 1:  # in two planes, which lie so many lines apart
        gl.store(at, top, inside)
        gl.store(at + sums[1].to(gl.int64) * work.row_stride, gl.log2(divisor), inside)
    else:
        gl.store(at, top + gl.log2(total), inside)


@gluon.jit
def _attend(rings: T, staging: T, results: T, work: Work, TILING: constexpr, GROUP: constexpr) -> None:
    D: constexpr = rings[0][0].shape[4]
    _, _, sinks, scale, dropout = results
    use, place = 0, (0, 0, 0)
    p, acc = pipe.zeros(TILING.step), pipe.zeros(D)
    nothing = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, p.type.layout))
    top, total = nothing, nothing
    # Between blocks P is already rounded, which halves its registers where the most scalars are live. Within a block
    # it is not: rounding it there is hidden behind the next Q Kᵀ.
    rounded = pipe.as_operand(p, rings[2])
    for n in range(order.block_count(work)):
        b, h, start, begin, end = order.locate(work, n, TILING)
        own, head, sink = start + GROUP * ROWS, b * work.heads + h, -float("inf")
        if len(sinks) > 0:  # it is the row's first score, with a weight of 1
            sink = gl.load(sinks[0] + h).to(gl.float32) * (1.0 if len(rings) > 3 else LOG2E)
        pipe.await_tile(rings[0], n)
        q, position = pipe.tile(rings[0], n, GROUP), (work, own, (end - 1) * TILING.step)
        s, running = _start(rings, q, rounded, acc, use, TILING, GROUP)
        pipe.release(rings[1], use)
        p, first_top, fade = _softmax(rings, s, scale, use, position, nothing + sink, GROUP)
        first_total = gl.sum(p, 1) + fade if len(sinks) > 0 else gl.sum(p, 1)
        p = order.dropped(p, order.dropout_words(dropout, head, *position, p), dropout)
        if len(rings) > 3:
            pipe.release(rings[3], use)
        acc = _await_sum(rings, running, use)
        if n > 0:
            _finish(results, staging.index(GROUP), work, acc, top, total, *place)
        acc, top, total, place = pipe.zeros(D), first_top, first_total, (b, h, own)
        use += 1
        for j in range(end - 2, begin - 1, -1):
            sums, later = (p, acc, top, total), (work, own, j * TILING.step)
            p, acc, top, total = _later_step(rings, q, sums, use, head, later, results, TILING, GROUP)
            use += 1
        rounded = pipe.as_operand(p, rings[2])
        pipe.release(rings[0], n)
    acc = warpgroup_mma(rounded, pipe.tile(rings[2], use - 1), acc, is_async=True)
    _finish(results, staging.index(GROUP), work, warpgroup_mma_wait(0, [acc]), top, total, *place)


@gluon.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["SINKS"])
def forward(
    LSE: T, SINKS: T, WORDS: T, Q: T, OUT: T, K: T, V: T, MASK: T,
    row_stride: T, heads: T, group: T, length: T, other: T, low: T, high: T, blocks: T, paired: T,
    by_blocks: T, by_heads: T, lines: T, mask_step: T, scale: T, threshold: T, gain: T, TILING: constexpr,
) -> None:  # fmt: skip
    work = Work(row_stride, heads, group, length, other, low, high, blocks, paired, by_blocks, by_heads)
    sinks, dropout = () if SINKS is None else (SINKS,), () if WORDS is None else (WORDS, threshold, gain)
    if MASK is None:
        pipe.fork(_attend, (OUT, (LSE,), sinks, scale * LOG2E, dropout), ((Q,), (K, V), (), ()), work, TILING)
    else:
        pipe.fork(
            _attend, (OUT, (LSE, lines), sinks, scale, dropout), ((Q,), (K, V), (MASK, mask_step), ()), work, TILING
        )

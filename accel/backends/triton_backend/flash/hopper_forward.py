"""Attention's forward for Hopper, after FlashAttention-3 (Shah et al. 2024).

Each step starts two products, this tile's Q Kᵀ and the last tile's P V, and computes the softmax while the second runs.
That holds across blocks too: a block's first step finishes the block before it. The warpgroups take turns to start their
products, so that one's softmax falls beside another's.
"""

# mypy: disable-error-code="untyped-decorator"
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language import tensor as T
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from accel.backends.triton_backend.flash import hopper_pipeline as pipe
from accel.backends.triton_backend.flash.tiles import LOG2E


@gluon.jit
def _softmax(s: T, top: T, total: T) -> T:
    new_top = gl.maximum(top, gl.max(s, 1))
    shift = gl.where(new_top == -float("inf"), 0.0, new_top)  # no key so far: −inf − −inf would be NaN
    p, fade = gl.exp2(s - shift[:, None]), gl.exp2(top - shift)
    return p, new_top, gl.fma(total, fade, gl.sum(p, 1)), fade


@gluon.jit
def _step(rings: T, q: T, sums: T, use: T, position: T, scale: T, TILING: constexpr, GROUP: constexpr, FIRST: constexpr) -> T:
    """Returns the sums after this tile, with its P still to be added, and the factor by which `acc` has yet to fade."""
    _, keys, values = rings
    p, acc, top, total = sums
    rounded = pipe.as_operand(p, values)
    pipe.await_tile(keys, use)
    pipe.await_turn(TILING, GROUP)
    s = pipe.start_scores(q, keys, use)
    acc = warpgroup_mma(rounded, pipe.tile(values, use - 1), acc, is_async=True)  # at first, only to be thrown away
    pipe.pass_turn(TILING, GROUP)
    s = warpgroup_mma_wait(1, [s])
    pipe.release(keys, use)
    p, top, total, fade = _softmax(pipe.hide(s * scale, *position, -float("inf")), top, total)
    pipe.await_tile(values, use)  # here, its loop stops the assembler from moving the next wait ahead of the softmax
    acc, rounded = warpgroup_mma_wait(0, [acc, rounded])
    pipe.release(values, use - 1, use > 0 if FIRST else True)
    return p, acc, top, total, fade


@gluon.constexpr_function
def _vote_code(part: int, group: int) -> str:
    flag = f"too_large_{group}"
    return [
        f".reg .pred {flag}; mov.b32 $0, 0;",
        f"setp.gtu.f32 {flag}, $2, 0f45800000; setp.gtu.or.f32 {flag}, $3, 0f45800000, {flag}; mov.b32 $0, 0; mov.b32 $1, 0;",
        f"{{ .reg .pred any; bar.red.or.pred any, {12 + group}, 128, {flag}; selp.b32 $0, 1, 0, any; }}",
    ][part]


@gluon.jit
def _lazy_step(rings: T, q: T, sums: T, use: T, position: T, scale: T, TILING: constexpr, GROUP: constexpr) -> T:
    _, keys, values = rings
    p, acc, top, total = sums
    rounded = pipe.as_operand(p, values)
    pipe.await_tile(keys, use)
    pipe.await_turn(TILING, GROUP)
    s = pipe.start_scores(q, keys, use)
    acc = warpgroup_mma(rounded, pipe.tile(values, use - 1), acc, is_async=True)
    pipe.pass_turn(TILING, GROUP)
    p = gl.exp2(gl.fma(warpgroup_mma_wait(1, [s]), scale, -top[:, None]))
    added = gl.sum(p, 1)
    pipe.await_tile(values, use)
    acc, rounded = warpgroup_mma_wait(0, [acc, rounded])
    pipe.release(values, use - 1)
    if TILING.lazy == 1:
        over = gl.max(gl.where(added <= 4096.0, 0, 1), 0)
    else:
        gl.inline_asm_elementwise(_vote_code(1, GROUP), "=r,=r,r,r", [added], gl.int32, False, 2)
        over = gl.inline_asm_elementwise(_vote_code(2, GROUP), "=r", [], gl.int32, False, 1)
    if (over > 0) | pipe.is_edge(*position, TILING.step):
        again = warpgroup_mma_wait(0, [pipe.start_scores(q, keys, use)])
        p, top, total, fade = _softmax(pipe.hide(again * scale, *position, -float("inf")), top, total)
        acc *= _across(fade, acc)
    else:
        total += added
    pipe.release(keys, use)
    return p, acc, top, total


@gluon.jit
def _across(column: T, acc: T) -> T:
    return gl.convert_layout(column, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _finish(results: T, staging: T, work: pipe.Work, acc: T, top: T, total: T, b: T, h: T, own: T) -> None:
    OUT, LSE, _ = results
    pipe.store(OUT, staging, acc * _across(1 / gl.where(total == 0, 1.0, total), acc), b, h, own)
    rows = own + gl.arange(0, pipe.ROWS, top.type.layout)
    gl.store(LSE + (b * work.heads + h).to(gl.int64) * work.row_stride + rows, top + gl.log2(total), rows < work.length)


@gluon.jit
def _attend(rings: T, staging: T, results: T, work: pipe.Work, TILING: constexpr, GROUP: constexpr) -> None:
    D: constexpr = staging.shape[4]
    scale, use = results[2], 0
    if TILING.lazy == 2:
        gl.inline_asm_elementwise(_vote_code(0, GROUP), "=r", [], gl.int32, False, 1)
    p, acc = pipe.zeros(TILING.step), pipe.zeros(D)
    nothing = gl.zeros([pipe.ROWS], gl.float32, gl.SliceLayout(1, pipe.product_layout(TILING.step)))
    top, total, place = nothing, nothing, (0, 0, 0)
    for n in range(pipe.block_count(work)):
        b, h, start, begin, end = pipe.locate(work, n, TILING)
        own = start + GROUP * pipe.ROWS
        pipe.await_tile(rings[0], n)
        q = pipe.owned(rings[0], n, GROUP, TILING)
        sums, position = (p, acc, nothing - float("inf"), nothing), (work, own, (end - 1) * TILING.step)
        p, acc, new_top, new_total, _ = _step(rings, q, sums, use, position, scale, TILING, GROUP, True)
        if TILING.in_registers:
            pipe.release(rings[0], n)
        if n > 0:
            _finish(results, staging.index(GROUP), work, acc, top, total, *place)
        acc, top, total, place = pipe.zeros(D), new_top, new_total, (b, h, own)
        use += 1
        for j in range(end - 2, begin - 1, -1):
            sums, position = (p, acc, top, total), (work, own, j * TILING.step)
            if TILING.lazy:
                p, acc, top, total = _lazy_step(rings, q, sums, use, position, scale, TILING, GROUP)
            else:
                p, acc, top, total, fade = _step(rings, q, sums, use, position, scale, TILING, GROUP, False)
                acc *= _across(fade, acc)
            use += 1
        if not TILING.in_registers:
            pipe.release(rings[0], n)
    acc = warpgroup_mma(pipe.as_operand(p, rings[2]), pipe.tile(rings[2], use - 1), acc, is_async=True)
    acc = warpgroup_mma_wait(0, [acc])
    _finish(results, staging.index(GROUP), work, acc, top, total, *place)


@gluon.jit(do_not_specialize=pipe.SIZES)
def forward(
    LSE: T, Q: T, K: T, V: T, OUT: T,
    row_stride: T, heads: T, group: T, length: T, other: T, low: T, high: T, blocks: T, paired: T,
    by_blocks: T, by_heads: T, scale: T, TILING: constexpr,
) -> None:  # fmt: skip
    work = pipe.Work(row_stride, heads, group, length, other, low, high, blocks, paired, by_blocks, by_heads)
    pipe.fork(_attend, (OUT, LSE, scale * LOG2E), ((Q,), (K, V), (), ()), work, TILING)

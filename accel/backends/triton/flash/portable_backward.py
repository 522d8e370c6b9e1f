"""Attention's backward in plain Triton: rowsum(g ∘ O), then dQ, and dK with dV. Results repeat exactly."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T

from accel.backends.triton.flash import tiles
from accel.backends.triton.flash.tiles import INDICES, SIZES, load_rows, load_tile, place, store_rows


@triton.jit(do_not_specialize=SIZES)
def row_products(G: T, OUT: T, DELTA: T, layouts: T, heads: T, L: T, D: constexpr, BLOCK_M: constexpr) -> None:
    g_layout, out_layout, delta_layout = layouts
    blocks = tl.cdiv(L, BLOCK_M)
    b, h = tl.program_id(0) // blocks // heads, tl.program_id(0) // blocks % heads
    rows = tl.program_id(0) % blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    g = load_rows(place(G, g_layout, b, h, rows), g_layout, rows < L, D)
    out = load_rows(place(OUT, out_layout, b, h, rows), out_layout, rows < L, D)
    tl.store(place(DELTA, delta_layout, b, h, rows), tl.sum(g.to(tl.float32) * out.to(tl.float32), 1), rows < L)


@triton.jit(do_not_specialize=[*SIZES, "batch"], do_not_specialize_on_alignment=INDICES)
def sink_gradients(
    SINKS: T, LSE: T, DELTA: T, DSINKS: T, layout: T, batch: T, L: T, NATURAL: constexpr, BLOCK: constexpr
) -> None:
    """A sink's value is zero, so each row of its head gives it −(its probability) · delta."""
    h, total = tl.program_id(0), tl.zeros([BLOCK], tl.float32)
    score, count = tl.load(SINKS + h).to(tl.float32) * (1.0 if NATURAL else tiles.LOG2E), tl.cast(batch, tl.int64) * L
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        b, i, inside = rows // L, rows % L, rows < count
        top, rest = tiles.load_sums(place(LSE, layout, b, h, i), layout, inside, NATURAL)
        p = tiles.probabilities(score, tiles.finite(top), rest, NATURAL)
        total -= tl.where(inside, p * tl.load(place(DELTA, layout, b, h, i), inside), 0.0)
    tl.store(DSINKS + h, tl.sum(total))


@triton.jit(do_not_specialize=SIZES)
def round_pieces(PIECES: T, DQ: T, layout: T, heads: T, L: T, scale: T, D: constexpr) -> None:
    """64 rows of dQ, from the sums that `hopper_adding` leaves."""
    blocks, program = tl.cdiv(L, 64), tl.program_id(0)
    b, h, rows = program // blocks // heads, program // blocks % heads, program % blocks * 64 + tl.arange(0, 64)
    as_held = tl.load(PIECES + program.to(tl.int64) * (64 * D) + tl.arange(0, 64 * D)) * scale
    dq = as_held.to(DQ.dtype.element_ty).reshape(D // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, D)
    store_rows(place(DQ, layout, b, h, rows), layout, rows < L, dq)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=INDICES)
def query_gradient(
    Q: T, K: T, V: T, G: T, LSE: T, DELTA: T, DQ: T, DMASK: T, MASK: T, WORDS: T,
    STARTS_Q: T, STARTS_K: T, USED: T, layouts: T,
    heads: T, group: T, L: T, S: T, first: T, last: T, counted: T, scale: T, cap: T, threshold: T, gain: T,
    wanted: T, splits: T, D: constexpr, NATURAL: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """dQ and, if it is `wanted`, an additive mask's gradient. Keys are shared out as in the forward."""
    q_layout, k_layout, v_layout, g_layout, lse_layout, dq_layout, dmask_layout, mask_layout = layouts
    split, program, blocks = tl.program_id(0) % splits, tl.program_id(0) // splits, tl.cdiv(L, BLOCK_M)
    b, h, start = program // blocks // heads, program // blocks % heads, (blocks - 1 - program % blocks) * BLOCK_M
    own = tiles.sequence(b, STARTS_Q, STARTS_K, USED, counted, L, S, first, last)
    i, columns = start + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    rows, inside = own.q_offset + i, i < own.L
    q = load_rows(place(Q, q_layout, b, h, rows), q_layout, inside, D)
    g = load_rows(place(G, g_layout, b, h, rows), g_layout, inside, D)
    top, rest = tiles.load_sums(place(LSE, lse_layout, b, h, rows), lse_layout, inside, NATURAL)
    delta = tl.load(place(DELTA, lse_layout, b, h, rows), inside, 0.0)
    keys = place(K, k_layout, b, h // group, own.k_offset + columns)
    values = place(V, v_layout, b, h // group, own.k_offset + columns)
    seen = tiles.band(i, start, start + BLOCK_M - 1, own.L, own.first, own.last, own.S, BLOCK_N)
    dq = tl.zeros([BLOCK_M, D], tl.float32)
    begin, step = tiles.share(seen, split, splits, BLOCK_N)
    for at in range(begin, seen.end, step):
        j = (at + columns)[None, :]
        k, v = load_tile(keys, k_layout, at, own.S, D), load_tile(values, v_layout, at, own.S, D)
        mask = tiles.load_mask(MASK, mask_layout, b, h, i[:, None], j, own)
        s, dp = tiles.product(q, k), tiles.product(g, v)
        s, slope = tiles.scores(s, scale, cap, mask, NATURAL)
        p = tiles.probabilities(s, top[:, None], rest[:, None], NATURAL)
        p = tiles.hide(p, mask, seen, at, 0.0, NATURAL)
        if WORDS is not None:
            dp = tl.where(tiles.is_kept(WORDS, b * heads + h, i[:, None], j, own, threshold), dp * gain, 0.0)
        ds = p * (dp - delta[:, None])
        if NATURAL:
            if wanted > 0:
                tl.store(place(DMASK, dmask_layout, b, h, i)[:, None] + j, ds, inside[:, None] & (j < own.S))
            ds *= slope
        dq = tiles.add_product(dq, ds, k)
    store_rows(place(DQ, dq_layout, b, h * splits + split, rows), dq_layout, inside, dq * scale)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=INDICES)
def key_gradients(
    Q: T, K: T, V: T, G: T, LSE: T, DELTA: T, DK: T, DV: T, MASK: T, WORDS: T,
    STARTS_Q: T, STARTS_K: T, USED: T, layouts: T,
    heads: T, group: T, L: T, S: T, first: T, last: T, counted: T, scale: T, cap: T, threshold: T, gain: T,
    D: constexpr, NATURAL: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """dK and dV of one tile of keys, over every query head of its group.

    Everything here is transposed, keys down and queries across, so that no tile in registers has to be.
    """
    q_layout, k_layout, v_layout, g_layout, lse_layout, dk_layout, dv_layout, mask_layout = layouts
    blocks, key_heads = tl.cdiv(S, BLOCK_N), heads // group
    b, h_kv = tl.program_id(0) // blocks // key_heads, tl.program_id(0) // blocks % key_heads
    start = tl.program_id(0) % blocks * BLOCK_N
    own = tiles.sequence(b, STARTS_Q, STARTS_K, USED, counted, L, S, first, last)
    j, columns = start + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    rows, inside = own.k_offset + j, j < own.S
    k = load_rows(place(K, k_layout, b, h_kv, rows), k_layout, inside, D)
    v = load_rows(place(V, v_layout, b, h_kv, rows), v_layout, inside, D)
    seen = tiles.band(j, start, start + BLOCK_N - 1, own.S, -own.last, -own.first, own.L, BLOCK_M)
    dk, dv = tl.zeros([BLOCK_N, D], tl.float32), tl.zeros([BLOCK_N, D], tl.float32)
    for member in range(group):
        h = h_kv * group + member
        queries, upstream = (
            place(Q, q_layout, b, h, own.q_offset + columns),
            place(G, g_layout, b, h, own.q_offset + columns),
        )
        sums, deltas = place(LSE, lse_layout, b, h, own.q_offset), place(DELTA, lse_layout, b, h, own.q_offset)
        for at in range(seen.begin, seen.end, BLOCK_M):
            i = at + columns
            q, g = load_tile(queries, q_layout, at, own.L, D), load_tile(upstream, g_layout, at, own.L, D)
            top, rest = tiles.load_sums(sums + i, lse_layout, i < own.L, NATURAL)
            mask = tiles.load_mask(MASK, mask_layout, b, h, i[None, :], j[:, None], own)
            s, dp = tiles.product(k, q), tiles.product(v, g)
            s, slope = tiles.scores(s, scale, cap, mask, NATURAL)
            p = tiles.probabilities(s, top[None, :], rest[None, :], NATURAL)
            p = tiles.hide(p, mask, seen, at, 0.0, NATURAL)
            kept = p
            if WORDS is not None:
                is_kept = tiles.is_kept(WORDS, b * heads + h, i[None, :], j[:, None], own, threshold)
                kept, dp = tl.where(is_kept, p, 0.0), tl.where(is_kept, dp * gain, 0.0)
            dv = tiles.add_product(dv, kept, g)
            ds = p * (dp - tl.load(deltas + i, i < own.L, 0.0)[None, :])
            dk = tiles.add_product(dk, ds * slope if NATURAL else ds, q)
    store_rows(place(DK, dk_layout, b, h_kv, rows), dk_layout, inside, dk * scale)
    store_rows(place(DV, dv_layout, b, h_kv, rows), dv_layout, inside, dv * gain)

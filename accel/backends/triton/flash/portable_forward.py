"""Attention's forward in plain Triton, after FlashAttention-2 (Dao 2023), and its probabilities written out."""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T

from accel.backends.triton.flash import tiles
from accel.backends.triton.flash.tiles import INDICES, SIZES, load_rows, load_tile, place
from accel.backends.triton.overlapping import let_next_start, wait_for_previous

MOST_SPLITS = tl.constexpr(64)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=INDICES)
def forward(
    Q: T, K: T, V: T, OUT: T, LSE: T, MASK: T, SINKS: T, WORDS: T,
    STARTS_Q: T, STARTS_K: T, USED: T, TABLE: T, layouts: T,
    heads: T, group: T, L: T, S: T, first: T, last: T, counted: T, scale: T, cap: T, threshold: T, gain: T,
    pack: T, splits: T, page_size: T, table_width: T,
    SPLIT: constexpr, D: constexpr, NATURAL: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """The output and the rows' sums.

    When there are few queries, `pack` heads of a group share a tile of them, and `splits` programs share the keys. Each
    writes a result of its own, for `combine`, as if it were a further head.
    """
    if SPLIT:
        let_next_start()
    q_layout, k_layout, v_layout, out_layout, lse_layout, mask_layout = layouts
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    blocks, packs = tl.cdiv(L * pack, BLOCK_M), heads // pack
    b, first_head = program // blocks // packs, program // blocks % packs * pack
    start = (blocks - 1 - program % blocks) * BLOCK_M  # under a causal mask the longest rows go first
    lanes, columns = start + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    h, rows, h_kv = first_head + lanes % pack, lanes // pack, first_head // group
    own = tiles.sequence(b, STARTS_Q, STARTS_K, USED, counted, L, S, first, last)
    q = load_rows(place(Q, q_layout, b, h, own.q_offset + rows), q_layout, rows < own.L, D)
    keys, values = (
        place(K, k_layout, b, h_kv, own.k_offset + columns),
        place(V, v_layout, b, h_kv, own.k_offset + columns),
    )
    most = tl.minimum((start + BLOCK_M - 1) // pack, own.L - 1)
    seen = tiles.band(rows, start // pack, most, own.L, own.first, own.last, own.S, BLOCK_N)
    begin, step = tiles.share(seen, split, splits, BLOCK_N)
    acc, total = tl.zeros([BLOCK_M, D], tl.float32), tl.zeros([BLOCK_M], tl.float32)
    top = total - float("inf")
    if SINKS is not None:  # the first score of the first share, with a weight of 1
        top = tl.where(split == 0, tl.load(SINKS + h).to(tl.float32) * (1.0 if NATURAL else tiles.LOG2E), top)
        total = tiles.exp(top - tiles.finite(top), NATURAL)
    for at in range(begin, seen.end, step if SPLIT else BLOCK_N):
        j = at + columns
        if TABLE is None:
            k, v = load_tile(keys, k_layout, at, own.S, D), load_tile(values, v_layout, at, own.S, D)
        else:
            live = (j < own.S) & (j >= own.first)  # a slot behind the window may hold anything
            page = tl.load(TABLE + b.to(tl.int64) * table_width + j // page_size, live, 0)
            k = load_rows(place(K, k_layout, page, h_kv, j % page_size), k_layout, live, D)
            v = load_rows(place(V, v_layout, page, h_kv, j % page_size), v_layout, live, D)
        mask = tiles.load_mask(MASK, mask_layout, b, h[:, None], rows[:, None], j[None, :], own)
        s, _ = tiles.scores(tiles.product(q, k), scale, cap, mask, NATURAL)
        s = tiles.hide(s, mask, seen, at, float("-inf"), NATURAL)
        new_top = tl.maximum(top, tl.max(s, 1))
        p, fade = (
            tiles.exp(s - tiles.finite(new_top)[:, None], NATURAL),
            tiles.exp(top - tiles.finite(new_top), NATURAL),
        )
        total, top = tl.fma(total, fade, tl.sum(p, 1)), new_top
        if WORDS is not None:
            head = b * heads + (h[:, None] if SPLIT else first_head)
            p = tl.where(tiles.is_kept(WORDS, head, rows[:, None], j[None, :], own, threshold), p, 0.0)
        acc = tiles.add_product(acc * fade[:, None], p, v)
    h, rows, inside = h * splits + split, own.q_offset + rows, rows < own.L
    acc *= (gain / tl.where(total == 0, 1.0, total))[:, None]
    tiles.store_rows(place(OUT, out_layout, b, h, rows), out_layout, inside, acc)
    tiles.store_sums(place(LSE, lse_layout, b, h, rows), lse_layout, inside, top, total, NATURAL or SPLIT)


@triton.jit(do_not_specialize=SIZES)
def combine(
    PARTS: T, PART_SUMS: T, OUT: T, LSE: T, layouts: T, heads: T, L: T, splits: T, D: constexpr, NATURAL: constexpr
) -> None:
    """One row's result, from those for its shares of the keys."""
    wait_for_previous()
    part_layout, part_sums_layout, out_layout, lse_layout = layouts
    b, h, row = tl.program_id(0) // L // heads, tl.program_id(0) // L % heads, tl.program_id(0) % L
    parts, inside = h * splits + tl.arange(0, MOST_SPLITS), tl.arange(0, MOST_SPLITS) < splits
    at = place(PART_SUMS, part_sums_layout, b, parts, row)
    tops = tl.load(at, inside, float("-inf"))
    top, rests = tl.max(tops), tl.load(at + tiles.elements(at, part_sums_layout[3]), inside, 0.0)
    weights = (
        tiles.probabilities(tops, tiles.finite(top), -rests, NATURAL)
        if NATURAL
        else tl.exp2(tops - tiles.finite(top) + rests)
    )
    total = tl.sum(weights)
    out = tl.sum(weights[:, None] * load_rows(place(PARTS, part_layout, b, parts, row), part_layout, inside, D), 0)
    columns = tl.arange(0, D)
    inside = columns < tiles.elements(OUT, out_layout[3])
    tl.store(place(OUT, out_layout, b, h, row) + columns, out / tl.where(total == 0, 1.0, total), inside)
    tiles.store_sums(place(LSE, lse_layout, b, h, row), lse_layout, row >= 0, top, total, NATURAL)


@triton.jit(do_not_specialize=SIZES)
def weights(
    Q: T, K: T, OUT: T, LSE: T, MASK: T, layouts: T, heads: T, L: T, S: T, scale: T, pack: T,
    D: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """A tile of the probabilities' mean over `pack` heads, under at most a boolean mask."""
    q_layout, k_layout, out_layout, lse_layout, mask_layout = layouts
    across, down = tl.cdiv(S, BLOCK_N), tl.cdiv(L, BLOCK_M)
    head = tl.program_id(0) // across // down
    b, out_head = head // (heads // pack), head % (heads // pack)
    rows = tl.program_id(0) // across % down * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)
    own = tiles.Sequence(L * 0, S * 0, L, S, -L, S)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for member in range(pack):
        h = out_head * pack + member
        q = load_rows(place(Q, q_layout, b, h, rows), q_layout, rows < L, D)
        k = load_rows(place(K, k_layout, b, h, columns), k_layout, columns < S, D)
        lse = tl.load(place(LSE, lse_layout, b, h, rows), rows < L, 0.0)
        p = tl.exp2(tiles.product(q, k) * (scale * tiles.LOG2E) - lse[:, None])
        mask = tiles.load_mask(MASK, mask_layout, b, h, rows[:, None], columns[None, :], own)
        total += p if MASK is None else tl.where(mask, p, 0.0)
    inside = (rows < L)[:, None] & (columns < (S + 15) // 16 * 16)[None, :]
    tl.store(place(OUT, out_layout, b, out_head, rows)[:, None] + columns[None, :], total * (1 / pack), inside)

"""Tiled attention (FlashAttention-2's algorithm): the forward, dQ, and dK with dV.

Operands are (B, H, length, D) with a unit last stride. Query i sees key j when first ≤ j − i ≤ last. Lengths are not
specialised on, so a new length never recompiles. No kernel uses atomics, so results repeat exactly.

GENERAL adds a bias and a soft cap. Its scores stay in natural units until the row's maximum is taken off, because a
bias of finfo.min times log₂ e would overflow. Otherwise log₂ e is folded into the scale.
"""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T

_LOG2E = tl.constexpr(1.4426950408889634)
_SIZES = ["heads", "group", "L", "S", "first", "last", "bias_b", "bias_h", "bias_l", "bias_s"]


@triton.jit
def _tile(P: T, stride: T, start: T, length: T, ROWS: constexpr, D: constexpr, EDGE: constexpr) -> T:
    """ROWS rows from `start`, with zeros past the end."""
    rows = tl.arange(0, ROWS)
    pointers = P + start.to(tl.int64) * stride + (rows[:, None] * stride + tl.arange(0, D)[None, :])
    return tl.load(pointers, (start + rows < length)[:, None], 0.0) if EDGE else tl.load(pointers)


@triton.jit
def _store(P: T, tile: T, head: T, start: T, length: T, ROWS: constexpr, D: constexpr) -> None:
    """Into a contiguous tensor."""
    rows = tl.arange(0, ROWS)
    pointers = P + (head * length + start) * D + (rows[:, None] * D + tl.arange(0, D)[None, :])
    tl.store(pointers, tile, (start + rows < length)[:, None])


@triton.jit
def _spans(start: T, low: T, high: T, length: T, OWN: constexpr, STEP: constexpr, GENERAL: constexpr) -> T:
    """The tiles of the other axis that OWN positions from `start` see: begin ≤ inner_begin ≤ inner_end ≤ end.

    Inner tiles are seen whole by every position, so they need no mask.
    """
    end = tl.cdiv(tl.maximum(tl.minimum(start + OWN + high, length), 0), STEP)
    begin = tl.minimum(tl.maximum(start + low, 0) // STEP, end)
    inner_begin = tl.minimum(tl.cdiv(tl.maximum(start + OWN - 1 + low, 0), STEP), end)
    inner_end = tl.maximum(tl.maximum(tl.minimum(start + high + 1, length), 0) // STEP, inner_begin)
    return begin, inner_begin, inner_begin if GENERAL else inner_end, end


@triton.jit
def _scores(a: T, b: T, i: T, j: T, rules: T, BIAS: T, EDGE: constexpr, GENERAL: constexpr) -> T:
    """a · bᵀ as scores of queries i and keys j, which broadcast to its shape. Also the soft cap's slope."""
    scale, cap, L, S, first, last, bias_l, bias_s = rules
    s = tl.dot(a, tl.trans(b), input_precision="ieee")
    seen = (i < L) & (j < S) & (j - i >= first) & (j - i <= last)
    slope = 1.0
    if GENERAL:
        s *= scale
        e = tl.exp(-2 * tl.abs(s) / tl.where(cap > 0, cap, 1.0))
        slope = tl.where(cap > 0, 4 * e / ((1 + e) * (1 + e)), 1.0)
        s = tl.where(
            cap > 0, tl.where(s < 0, -cap, cap) * _tanh_of_half(2 * tl.abs(s) / tl.where(cap > 0, cap, 1.0), e), s
        )
        s += tl.load(BIAS + i.to(tl.int64) * bias_l + j.to(tl.int64) * bias_s, seen, 0.0)
    else:
        s *= scale * _LOG2E
    return tl.where(seen, s, float("-inf")) if EDGE else s, slope


@triton.jit
def _tanh_of_half(x: T, e: T) -> T:
    """tanh(x / 2), given e = exp(−x). Near 0, where 1 − e cancels, its series."""
    h = 0.25 * x * x
    return tl.where(
        x < 0.5, 0.5 * x * (1 + h * (-1 / 3 + h * (2 / 15 + h * (-17 / 315 + h * (62 / 2835))))), (1 - e) / (1 + e)
    )


@triton.jit
def _exp(x: T, GENERAL: constexpr) -> T:
    return tl.exp2(x * _LOG2E if GENERAL else x)


@triton.jit
def _attend(
    state: T, q: T, rows: T, keys: T, tile: T, rules: T, BIAS: T,
    BLOCK_N: constexpr, D: constexpr, EDGE: constexpr, GENERAL: constexpr,
) -> T:  # fmt: skip
    acc, total, top = state
    K, k_l, V, v_l, S = keys
    start = tile * BLOCK_N
    k = _tile(K, k_l, start, S, BLOCK_N, D, EDGE)
    s, _ = _scores(q, k, rows[:, None], (start + tl.arange(0, BLOCK_N))[None, :], rules, BIAS, EDGE, GENERAL)
    new_top = tl.maximum(top, tl.max(s, 1))
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)  # no key so far: −inf − −inf would be NaN
    p, fade = _exp(s - shift[:, None], GENERAL), _exp(top - shift, GENERAL)
    v = _tile(V, v_l, start, S, BLOCK_N, D, EDGE)
    acc = tl.dot(p.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
    return acc, total * fade + tl.sum(p, 1), new_top


@triton.jit(do_not_specialize=_SIZES)
def forward(
    Q: T, q_b: T, q_h: T, q_l: T, K: T, k_b: T, k_h: T, k_l: T, V: T, v_b: T, v_h: T, v_l: T,
    BIAS: T, bias_b: T, bias_h: T, bias_l: T, bias_s: T, OUT: T, TOP: T, TOTAL: T,
    heads: T, group: T, L: T, S: T, first: T, last: T, scale: T, cap: T,
    D: constexpr, GENERAL: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """The output, and each row's largest score and sum. Kept apart, those two lose nothing however large a bias is."""
    blocks = tl.cdiv(L, BLOCK_M)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    start = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M  # under a causal mask the longest rows go first
    b, h, rows = head // heads, head % heads, start + tl.arange(0, BLOCK_M)
    q = _tile(Q + b * q_b + h * q_h, q_l, start, L, BLOCK_M, D, True)
    keys = K + b * k_b + h // group * k_h, k_l, V + b * v_b + h // group * v_h, v_l, S
    rules = scale, cap, L, S, first, last, bias_l, bias_s
    BIAS += b * bias_b + h * bias_h
    total = tl.zeros([BLOCK_M], tl.float32)
    state = tl.zeros([BLOCK_M, D], tl.float32), total, total - float("inf")
    begin, inner_begin, inner_end, end = _spans(start, first, last, S, BLOCK_M, BLOCK_N, GENERAL)
    if not GENERAL:
        for tile in range(inner_begin, inner_end):
            state = _attend(state, q, rows, keys, _int(tile), rules, BIAS, BLOCK_N, D, False, GENERAL)
    for n in range(begin, end - (inner_end - inner_begin)):
        state = _attend(state, q, rows, keys, _edge(n, inner_begin, inner_end), rules, BIAS, BLOCK_N, D, True, GENERAL)
    acc, total, top = state
    _store(OUT, acc * (1 / tl.where(total == 0, 1.0, total))[:, None], head, start, L, BLOCK_M, D)
    tl.store(TOP + head * L + rows, tl.where(top == float("-inf"), 0.0, top), rows < L)
    tl.store(TOTAL + head * L + rows, total, rows < L)


@triton.jit
def _int(n: T) -> T:
    """A loop's index as a tensor, which in the interpreter it is not."""
    return n + tl.zeros([], tl.int32)


@triton.jit
def _edge(n: T, inner_begin: T, inner_end: T) -> T:
    """The n-th tile when the inner ones are left out."""
    return tl.where(inner_begin > n, 0, inner_end - inner_begin) + n


@triton.jit
def _row_sums(TOP: T, TOTAL: T, at: T, inside: T) -> T:
    total = tl.load(TOTAL + at, inside, 1.0)
    return tl.load(TOP + at, inside, 0.0), 1 / tl.where(total == 0, 1.0, total)


@triton.jit
def _add_dq(
    dq: T, own: T, keys: T, tile: T, rules: T, BIAS: T, DBIAS: T,
    BLOCK_N: constexpr, D: constexpr, EDGE: constexpr, GENERAL: constexpr,
) -> T:  # fmt: skip
    q, g, rows, top, share, delta, wanted = own
    K, k_l, V, v_l, S = keys
    start = tile * BLOCK_N
    columns = (start + tl.arange(0, BLOCK_N))[None, :]
    k, v = _tile(K, k_l, start, S, BLOCK_N, D, EDGE), _tile(V, v_l, start, S, BLOCK_N, D, EDGE)
    s, slope = _scores(q, k, rows[:, None], columns, rules, BIAS, EDGE, GENERAL)
    p = _exp(s - top[:, None], GENERAL) * share[:, None]
    ds = p * (tl.dot(g, tl.trans(v), input_precision="ieee") - delta[:, None])
    if GENERAL:
        tl.store(DBIAS + rows[:, None].to(tl.int64) * S + columns, ds, wanted[:, None] & (columns < S))
        ds *= slope
    return tl.dot(ds.to(k.dtype), k, dq, input_precision="ieee")


@triton.jit(do_not_specialize=[*_SIZES, "wants_dbias"])
def query_gradient(
    Q: T, q_b: T, q_h: T, q_l: T, K: T, k_b: T, k_h: T, k_l: T, V: T, v_b: T, v_h: T, v_l: T,
    BIAS: T, bias_b: T, bias_h: T, bias_l: T, bias_s: T, G: T, g_b: T, g_h: T, g_l: T,
    TOP: T, TOTAL: T, DELTA: T, OUT: T, DQ: T, DBIAS: T, wants_dbias: T,
    heads: T, group: T, L: T, S: T, first: T, last: T, scale: T, cap: T,
    D: constexpr, GENERAL: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """dQ and the bias's gradient. Also rowsum(g ∘ O), which `key_gradients` needs."""
    blocks = tl.cdiv(L, BLOCK_M)
    head = (tl.program_id(0) // blocks).to(tl.int64)
    start = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M
    b, h, rows = head // heads, head % heads, start + tl.arange(0, BLOCK_M)
    q = _tile(Q + b * q_b + h * q_h, q_l, start, L, BLOCK_M, D, True)
    g = _tile(G + b * g_b + h * g_h, g_l, start, L, BLOCK_M, D, True)
    delta = tl.sum(g.to(tl.float32) * _tile(OUT + head * L * D, D, start, L, BLOCK_M, D, True).to(tl.float32), 1)
    tl.store(DELTA + head * L + rows, delta, rows < L)
    top, share = _row_sums(TOP, TOTAL, head * L + rows, rows < L)
    own = q, g, rows, top, share, delta, rows < L * wants_dbias
    keys = K + b * k_b + h // group * k_h, k_l, V + b * v_b + h // group * v_h, v_l, S
    rules = scale, cap, L, S, first, last, bias_l, bias_s
    BIAS += b * bias_b + h * bias_h
    DBIAS += head * L * S
    dq = tl.zeros([BLOCK_M, D], tl.float32)
    begin, inner_begin, inner_end, end = _spans(start, first, last, S, BLOCK_M, BLOCK_N, GENERAL)
    if not GENERAL:
        for tile in range(inner_begin, inner_end):
            dq = _add_dq(dq, own, keys, _int(tile), rules, BIAS, DBIAS, BLOCK_N, D, False, GENERAL)
    for n in range(begin, end - (inner_end - inner_begin)):
        dq = _add_dq(dq, own, keys, _edge(n, inner_begin, inner_end), rules, BIAS, DBIAS, BLOCK_N, D, True, GENERAL)
    _store(DQ, dq * scale, head, start, L, BLOCK_M, D)


@triton.jit
def _add_dk_dv(
    sums: T, own: T, queries: T, tile: T, rules: T, BIAS: T,
    BLOCK_M: constexpr, D: constexpr, EDGE: constexpr, GENERAL: constexpr,
) -> T:  # fmt: skip
    """Everything here is transposed, keys down and queries across, so that no tile in registers has to be."""
    dk, dv = sums
    k, v, columns = own
    Q, q_l, G, g_l, TOP, TOTAL, DELTA, L = queries
    start = tile * BLOCK_M
    rows = start + tl.arange(0, BLOCK_M)
    q, g = _tile(Q, q_l, start, L, BLOCK_M, D, EDGE), _tile(G, g_l, start, L, BLOCK_M, D, EDGE)
    top, share = _row_sums(TOP, TOTAL, rows, rows < L)
    s, slope = _scores(k, q, rows[None, :], columns[:, None], rules, BIAS, EDGE, GENERAL)
    p = _exp(s - top[None, :], GENERAL) * share[None, :]
    dv = tl.dot(p.to(g.dtype), g, dv, input_precision="ieee")
    ds = p * (tl.dot(v, tl.trans(g), input_precision="ieee") - tl.load(DELTA + rows, rows < L, 0.0)[None, :])
    return tl.dot((ds * slope).to(q.dtype), q, dk, input_precision="ieee"), dv


@triton.jit(do_not_specialize=_SIZES)
def key_gradients(
    Q: T, q_b: T, q_h: T, q_l: T, K: T, k_b: T, k_h: T, k_l: T, V: T, v_b: T, v_h: T, v_l: T,
    BIAS: T, bias_b: T, bias_h: T, bias_l: T, bias_s: T, G: T, g_b: T, g_h: T, g_l: T,
    TOP: T, TOTAL: T, DELTA: T, DK: T, DV: T,
    heads: T, group: T, L: T, S: T, first: T, last: T, scale: T, cap: T,
    D: constexpr, GENERAL: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """dK and dV of one tile of keys, over every query head of its group."""
    blocks = tl.cdiv(S, BLOCK_N)
    key_head, start = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK_N
    b, h_kv = key_head // (heads // group), key_head % (heads // group)
    k = _tile(K + b * k_b + h_kv * k_h, k_l, start, S, BLOCK_N, D, True)
    v = _tile(V + b * v_b + h_kv * v_h, v_l, start, S, BLOCK_N, D, True)
    own = k, v, start + tl.arange(0, BLOCK_N)
    rules = scale, cap, L, S, first, last, bias_l, bias_s
    sums = tl.zeros([BLOCK_N, D], tl.float32), tl.zeros([BLOCK_N, D], tl.float32)
    begin, inner_begin, inner_end, end = _spans(start, -last, -first, L, BLOCK_N, BLOCK_M, GENERAL)
    for member in range(group):
        h = h_kv * group + member
        at, bias = (b * heads + h) * L, BIAS + b * bias_b + h * bias_h
        queries = Q + b * q_b + h * q_h, q_l, G + b * g_b + h * g_h, g_l, TOP + at, TOTAL + at, DELTA + at, L
        if not GENERAL:
            for tile in range(inner_begin, inner_end):
                sums = _add_dk_dv(sums, own, queries, _int(tile), rules, bias, BLOCK_M, D, False, GENERAL)
        for n in range(begin, end - (inner_end - inner_begin)):
            sums = _add_dk_dv(
                sums, own, queries, _edge(n, inner_begin, inner_end), rules, bias, BLOCK_M, D, True, GENERAL
            )
    _store(DK, sums[0] * scale, key_head, start, S, BLOCK_N, D)
    _store(DV, sums[1], key_head, start, S, BLOCK_N, D)

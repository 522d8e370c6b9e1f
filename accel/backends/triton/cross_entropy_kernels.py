"""The kernels of the cross-entropies. They take the logits a *slab* of classes at a time, or all in one.

    summarize  a *part* for each chunk of a row: its largest logit, its sum of exponentials, Σ w z and Σ w
    finish     from a row's parts, its ROW: the numbers that are named below
    add_up     the loss and its divisors, from all the rows
    gradient   that of a slab's logits

`options` are the ignored label, the smoothing, the soft cap and the factor on the z-loss. `rows` explains the VECTOR.
"""

# mypy: disable-error-code="untyped-decorator, assignment"
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T

from accel.backends.triton.arithmetic import LOG2_E, capped, exp, shift_by
from accel.backends.triton.rows import at, load

PART = tl.constexpr(4)  # planes
# The planes of ROW: the largest logit, the log of the sum beyond that, the label's logit and its weight, Σ w, the loss
# without the z-loss, the z-loss, and 1 unless the row is ignored.
TOP, LOG_SUM, PICKED, OWN, ALL, LOSS, Z_LOSS, KEPT, PLANES = map(tl.constexpr, range(9))
_LOWEST = tl.constexpr(float("-inf"))
_ANY = ["Z", "TARGET", "W", "G", "count", "vectors", "step", "out_step", "first", "part", "parts", "classes", "ignored"]


@triton.jit
def _place(width: T, ROWS: constexpr, CHUNK: constexpr) -> T:
    chunks = tl.cdiv(width, CHUNK)
    chunk, first = tl.program_id(0) % chunks, (tl.program_id(0) // chunks).to(tl.int64) * ROWS
    return chunk, first + tl.arange(0, ROWS)[:, None], chunk * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit(do_not_specialize=_ANY)
def summarize(
    Z: T, TARGET: T, W: T, PARTS: T, ROW: T, first: tl.int32, part: tl.int32,
    count: tl.int64, vectors: tl.int32, step: tl.int64, cap: T,
    SMOOTHS: constexpr, CAPS: constexpr, ROWS: constexpr, CHUNK: constexpr, VECTOR: constexpr,
) -> None:  # fmt: skip
    """The slab starts at class `first`, and its parts at number `part`. PARTS is (parts, PART, count)."""
    width = vectors * VECTOR
    chunk, rows, columns = _place(width, ROWS, CHUNK)
    inside = (rows < count) & (columns < width)
    z = tl.load(at(Z, rows * step, columns, VECTOR), inside, _LOWEST).to(tl.float32)
    label = tl.load(TARGET + rows, rows < count, -1) - first
    has_label = (label >= chunk * CHUNK) & (label < tl.minimum(chunk * CHUNK + CHUNK, width)) & (rows < count)
    picked = tl.load(Z + rows * step * VECTOR + label, has_label).to(tl.float32)
    if CAPS:
        z, picked = tl.where(inside, capped(z, cap)[0], _LOWEST), capped(picked, cap)[0]
    top = tl.max(z, 1, keep_dims=True)
    PARTS += (part + chunk) * count * PART + rows
    tl.store(PARTS, top, rows < count)
    tl.store(PARTS + count, tl.sum(exp(z - shift_by(top)), 1, keep_dims=True), rows < count)
    tl.store(ROW + PICKED * count + rows, picked, has_label)
    if SMOOTHS:
        w = inside.to(tl.float32) if W is None else tl.load(W + first + columns, inside, 0.0).to(tl.float32)
        tl.store(PARTS + 2 * count, tl.sum(tl.where(inside, w * z, 0.0), 1, keep_dims=True), rows < count)
        tl.store(PARTS + 3 * count, tl.sum(w, 1, keep_dims=True), rows < count)


@triton.jit(do_not_specialize=_ANY)
def finish(
    PARTS: T, TARGET: T, W: T, ROW: T, OUT: T,
    count: tl.int64, parts: tl.int32, classes: tl.int32, ignored: tl.int64, smoothing: T, z_loss: T,
    ROWS: constexpr, AT_ONCE: constexpr,
) -> None:  # fmt: skip
    """OUT, if given, gets each row's whole loss. A label that is no class gives NaN."""
    rows, some = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, AT_ONCE)[:, None]
    total, weighted, every = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    top, inside = total + _LOWEST, rows < count
    for start in range(0, parts, AT_ONCE):
        found, exists = PARTS + (start + some) * count * PART + rows, inside & (start + some < parts)
        tops = tl.load(found, exists, _LOWEST)
        higher = tl.maximum(top, tl.max(tops, 0))
        added = tl.sum(tl.load(found + count, exists, 0.0) * exp(tops - shift_by(higher)), 0)
        top, total = higher, total * exp(top - shift_by(higher)) + added
        weighted += tl.sum(tl.load(found + 2 * count, exists & (smoothing > 0), 0.0), 0)
        every += tl.sum(tl.load(found + 3 * count, exists & (smoothing > 0), 0.0), 0)
    label, log_sum = tl.load(TARGET + rows, inside, ignored), tl.log(total)
    kept, is_class = label != ignored, inside & (label >= 0) & (label < classes)
    own = tl.where(is_class, 1.0, float("nan")) if W is None else tl.load(W + label, is_class, float("nan"))
    own, lse = tl.where(kept, own.to(tl.float32), 0.0), top + log_sum
    loss = own * (top - tl.load(ROW + PICKED * count + rows, is_class, 0.0) + log_sum)
    if smoothing > 0:
        loss = (1 - smoothing) * loss + smoothing / classes * (lse * every - weighted)
    loss, squares = tl.where(kept, loss, 0.0), tl.where(kept & (z_loss > 0), z_loss * lse * lse, 0.0)
    results = top, log_sum, top, own, every, loss, squares, kept.to(tl.float32)
    for plane in tl.static_range(PLANES):
        if plane != PICKED:
            tl.store(ROW + plane * count + rows, results[plane], inside)
    if OUT is not None:
        tl.store(OUT + rows, loss + squares, inside)


@triton.jit(do_not_specialize=_ANY)
def add_up(ROW: T, OUT: T, DIVISORS: T, count: tl.int64, IS_MEAN: constexpr, BLOCK: constexpr) -> None:
    """DIVISORS gets what the loss and the z-loss are divided by, but 1 if every row is ignored."""
    zeros = tl.zeros([BLOCK], tl.float32)
    own, loss, squares, kept = zeros, zeros, zeros, zeros
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        own += tl.load(ROW + OWN * count + rows, rows < count, 0.0)
        loss += tl.load(ROW + LOSS * count + rows, rows < count, 0.0)
        squares += tl.load(ROW + Z_LOSS * count + rows, rows < count, 0.0)
        kept += tl.load(ROW + KEPT * count + rows, rows < count, 0.0)
    weights, number = tl.sum(own) if IS_MEAN else 1.0, tl.sum(kept) if IS_MEAN else 1.0
    tl.store(OUT, tl.sum(loss) / weights + tl.sum(squares) / number)
    tl.store(DIVISORS, tl.where(number > 0, weights, 1.0))
    tl.store(DIVISORS + 1, tl.maximum(number, 1.0))


@triton.jit(do_not_specialize=_ANY)
def gradient(
    Z: T, TARGET: T, W: T, ROW: T, DIVISORS: T, G: T, DZ: T, first: tl.int32,
    count: tl.int64, vectors: tl.int32, step: tl.int64, out_step: tl.int64, classes: tl.int32,
    smoothing: T, cap: T, z_loss: T,
    SMOOTHS: constexpr, CAPS: constexpr, ROWS: constexpr, CHUNK: constexpr, VECTOR: constexpr,
) -> None:  # fmt: skip
    """Without DIVISORS, G has a number for each row. DZ may be Z."""
    width = vectors * VECTOR
    _, rows, columns = _place(width, ROWS, CHUNK)
    exists = rows < count
    inside = exists & (columns < width)
    z, slope = load(Z, rows * step, columns, inside, VECTOR), 1.0
    if CAPS:
        z, slope = capped(z, cap)
    top, log_sum = tl.load(ROW + TOP * count + rows, exists), tl.load(ROW + LOG_SUM * count + rows, exists)
    own = tl.load(ROW + OWN * count + rows, exists) * (1 - smoothing)
    g = tl.load(G + rows * (DIVISORS is None), exists).to(tl.float32) * tl.load(ROW + KEPT * count + rows, exists)
    share = g if DIVISORS is None else g / tl.load(DIVISORS)
    of_squares = (g if DIVISORS is None else g / tl.load(DIVISORS + 1)) * (2 * z_loss) * (top + log_sum)
    factor = own + smoothing / classes * tl.load(ROW + ALL * count + rows, exists)
    p = tl.exp2((z - top) * LOG2_E - log_sum * LOG2_E)
    label = (tl.load(TARGET + rows, exists) - first).to(tl.int32)
    dz = p * (share * factor + tl.where(z_loss > 0, of_squares, 0.0)) - tl.where(columns == label, share * own, 0.0)
    if SMOOTHS:
        w = 1.0 if W is None else tl.load(W + first + columns, columns < width).to(tl.float32)
        dz -= share * (smoothing / classes) * w
    tl.store(at(DZ, rows * out_step, columns, VECTOR), dz * slope, inside)

"""The kernels of RMSNorm and, with CENTRED, of LayerNorm. `rows` explains the operands.

A program covers ROWS rows and BLOCK columns at a time. Where that is the WHOLE row, it takes the row's means itself.
Longer rows are read once more, by a kernel that takes only those.

STATS holds each row's mean and the reciprocal of its deviation. With h the normalised row and u = g · w, MEANS holds
the means of u and of u · h.
"""

# mypy: disable-error-code="untyped-decorator, assignment"
import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T

from accel.backends.triton.rows import at, load

_ANY = ["X", "RESIDUAL", "G", "G_SUM", "W", "B", "count", "vectors", "x_step", "step", "sum_step", "lanes"]


@triton.jit
def _mean(x: T, width: T) -> T:
    return tl.div_rn(tl.sum(x, 1, keep_dims=True), width.to(tl.float32))


@triton.jit(do_not_specialize=_ANY)
def statistics(
    X: T, STATS: T, vectors: tl.int64, x_step: tl.int64, eps: T, CENTRED: constexpr, BLOCK: constexpr, VECTOR: constexpr
) -> None:
    """Of one long row."""
    row, width, columns = tl.program_id(0).to(tl.int64), vectors * VECTOR, tl.arange(0, BLOCK)[None, :]
    sums, squares = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    if CENTRED:
        for start in range(0, width, BLOCK):
            sums += load(X, row * x_step, start + columns, start + columns < width, VECTOR)
    mean = _mean(sums, width)
    for start in range(0, width, BLOCK):
        inside = start + columns < width
        x = tl.where(inside, load(X, row * x_step, start + columns, inside, VECTOR) - mean, 0.0)
        squares += x * x
    tl.store(STATS + 2 * row + tl.arange(0, 2), tl.join(mean, tl.rsqrt(_mean(squares, width) + eps)).reshape(2))


@triton.jit
def _columns(vectors: T, BLOCK: constexpr, VECTOR: constexpr, WHOLE: constexpr) -> T:
    """The width, this program's columns, and its number among the programs that have those."""
    if WHOLE:
        width, columns, lane = vectors.to(tl.int32) * VECTOR, tl.arange(0, BLOCK), tl.program_id(0).to(tl.int64)
    else:
        width = vectors * VECTOR
        chunks = tl.cdiv(width, BLOCK)
        columns, lane = tl.program_id(0) % chunks * BLOCK + tl.arange(0, BLOCK), tl.program_id(0) // chunks
    return width, columns[None, :], lane


@triton.jit(do_not_specialize=_ANY)
def forward(
    X: T, RESIDUAL: T, W: T, B: T, OUT: T, SUM: T, STATS: T,
    count: tl.int64, vectors: tl.int64, x_step: tl.int64, step: tl.int64, eps: T,
    CENTRED: constexpr, ROWS: constexpr, BLOCK: constexpr, VECTOR: constexpr, WHOLE: constexpr,
) -> None:  # fmt: skip
    width, columns, lane = _columns(vectors, BLOCK, VECTOR, WHOLE)
    rows = lane * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (rows < count) & (columns < width)
    x = load(X, rows * x_step, columns, inside, VECTOR)
    if RESIDUAL is not None:  # the backward has only the stored sum, so that is what is normalised
        total = (x + load(RESIDUAL, rows * step, columns, inside, VECTOR)).to(SUM.dtype.element_ty)
        tl.store(at(SUM, rows * vectors, columns, VECTOR), total, inside)
        x = total.to(tl.float32)
    if WHOLE:
        if CENTRED:
            mean = _mean(x, width)
            x = tl.where(inside, x - mean, 0.0)
            tl.store(STATS + 2 * rows, mean, rows < count)
        r = tl.rsqrt(_mean(x * x, width) + eps)
        tl.store(STATS + 2 * rows + 1, r, rows < count)
    else:
        x, r = x - tl.load(STATS + 2 * rows, rows < count), tl.load(STATS + 2 * rows + 1, rows < count)
    y = x * r
    if W is not None:
        y *= load(W, 0, columns, columns < width, VECTOR)
    if B is not None:
        y += load(B, 0, columns, columns < width, VECTOR)
    tl.store(at(OUT, rows * vectors, columns, VECTOR), y, inside)


@triton.jit
def _normalised(
    X: T, STATS: T, rows: T, x_step: T, columns: T, count: T, inside: T, CENTRED: constexpr, VECTOR: constexpr
) -> T:
    x, r = load(X, rows * x_step, columns, inside, VECTOR), tl.load(STATS + 2 * rows + 1, rows < count, 0.0)
    if CENTRED:
        x -= tl.load(STATS + 2 * rows, rows < count, 0.0)
    return x * r, r


@triton.jit(do_not_specialize=_ANY)
def gradient_means(
    X: T, G: T, W: T, STATS: T, MEANS: T, vectors: tl.int64, x_step: tl.int64, step: tl.int64,
    CENTRED: constexpr, BLOCK: constexpr, VECTOR: constexpr,
) -> None:  # fmt: skip
    """Of one long row."""
    row, width = tl.program_id(0).to(tl.int64), vectors * VECTOR
    sums, products = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        u = load(G, row * step, columns, columns < width, VECTOR)
        if W is not None:
            u *= load(W, 0, columns, columns < width, VECTOR)
        sums += u
        products += u * _normalised(X, STATS, row, x_step, columns, row + 1, columns < width, CENTRED, VECTOR)[0]
    tl.store(MEANS + 2 * row + tl.arange(0, 2), tl.join(_mean(sums, width), _mean(products, width)).reshape(2))


@triton.jit(do_not_specialize=_ANY)
def backward(
    X: T, G: T, G_SUM: T, W: T, STATS: T, MEANS: T, DX: T, DW: T, DB: T,
    count: tl.int64, vectors: tl.int64, x_step: tl.int64, step: tl.int64, sum_step: tl.int64, lanes: tl.int32,
    CENTRED: constexpr, ROWS: constexpr, BLOCK: constexpr, VECTOR: constexpr, WHOLE: constexpr, STAGES: constexpr,
) -> None:  # fmt: skip
    """The rows are dealt out to so many lanes. DW and DB get a row of float32 sums from each."""
    width, columns, lane = _columns(vectors, BLOCK, VECTOR, WHOLE)
    w = 1.0 if W is None else load(W, 0, columns, columns < width, VECTOR)
    dw, db = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for first in tl.range(lane * ROWS, count, lanes * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns < width)
        g = load(G, rows * step, columns, inside, VECTOR)
        h, r = _normalised(X, STATS, rows, x_step, columns, count, inside, CENTRED, VECTOR)
        u = g * w
        rest = u - h * (_mean(u * h, width) if WHOLE else tl.load(MEANS + 2 * rows + 1, rows < count))
        if CENTRED:
            rest -= _mean(u, width) if WHOLE else tl.load(MEANS + 2 * rows, rows < count)
        dx = r * rest if G_SUM is None else r * rest + load(G_SUM, rows * sum_step, columns, inside, VECTOR)
        tl.store(at(DX, rows * vectors, columns, VECTOR), dx, inside)
        dw, db = dw + g * h, db + g
    if DW is not None:
        tl.store(at(DW, lane * vectors, columns, VECTOR), tl.sum(dw, 0, keep_dims=True), columns < width)
    if DB is not None:
        tl.store(at(DB, lane * vectors, columns, VECTOR), tl.sum(db, 0, keep_dims=True), columns < width)

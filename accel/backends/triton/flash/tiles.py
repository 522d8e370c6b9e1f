"""What the portable kernels share: finding tiles, and turning two of them into scores.

Operands are (B, H, length, E) with a unit last stride. Each has a *layout*: three strides and E, in bytes. These are
all multiples of 16 and lengths are never specialised on, so a new shape does not recompile.

Scores are in units of log 2, with one exception. An additive mask of finfo.min times log₂ e would overflow, so under
one (NATURAL) they keep their units until the row's largest is taken off.

For dropout each head has a random 32-bit *word* for every query, and then for every key. A probability is kept if the
product of its two words, which wraps, reaches a threshold. Within a row or a column those products are independent and
uniform, and each costs one instruction in whatever order a kernel meets them.
"""

# mypy: disable-error-code="untyped-decorator"
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T

from accel.backends.triton.arithmetic import capped

LOG2E = tl.constexpr(1.4426950408889634)
WORDS_PADDING = tl.constexpr(128)  # each of a head's two runs of words goes on to the next multiple: a whole tile
SIZES = ["heads", "group", "L", "S", "first", "last", "counted", "pack", "splits", "page_size", "table_width", "wanted"]
SIZES += ["threshold"]
INDICES = ["STARTS_Q", "STARTS_K", "USED", "TABLE", "SINKS"]  # which may have any alignment


class Sequence(NamedTuple):
    """One batch entry. Query i sees key j when first ≤ j − i ≤ last."""

    q_offset: T  # of its first row, when sequences are packed
    k_offset: T
    L: T
    S: T
    first: T
    last: T


@triton.jit
def sequence(b: T, STARTS_Q: T, STARTS_K: T, USED: T, counted: T, L: T, S: T, first: T, last: T) -> T:
    """Packed sequences have lengths of their own, at most L and S, and bands that keep to the bottom right corner."""
    if STARTS_Q is None:
        result = Sequence(L * 0, S * 0, L, S, first, last)
    else:
        q_offset, k_offset = tl.load(STARTS_Q + b), tl.load(STARTS_K + b)
        queries = tl.load(STARTS_Q + b + 1) - q_offset
        keys = tl.where(counted > 0, tl.load(USED + b), tl.load(STARTS_K + b + 1) - k_offset)
        moved = keys - queries - (S - L)
        result = Sequence(q_offset, k_offset, queries, keys, first + moved, last + moved)
    return result


@triton.jit
def elements(P: T, count: T) -> T:
    """A number of bytes, as P's elements."""
    return count // ((P.dtype.element_ty.primitive_bitwidth + 7) // 8)


@triton.jit
def place(P: T, layout: T, b: T, h: T, row: T) -> T:
    steps = elements(P, layout[0]), elements(P, layout[1]), elements(P, layout[2])
    return P + (b.to(tl.int64) * steps[0] + h.to(tl.int64) * steps[1] + row.to(tl.int64) * steps[2])


@triton.jit
def load_rows(starts: T, layout: T, inside: T, D: constexpr) -> T:
    """The rows that begin at `starts`, with zeros past the edges."""
    columns = tl.arange(0, D)[None, :]
    return tl.load(starts[:, None] + columns, inside[:, None] & (columns < elements(starts, layout[3])), 0.0)


@triton.jit
def load_tile(starts: T, layout: T, start: T, length: T, D: constexpr) -> T:
    """The rows from `start` on, given where those from 0 on begin."""
    moved = starts + (start + tl.zeros([], tl.int64)) * elements(starts, layout[2])
    return load_rows(moved, layout, tl.arange(0, starts.shape[0]) < length - start, D)


@triton.jit
def store_rows(starts: T, layout: T, inside: T, values: T) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + columns, values, inside[:, None] & (columns < elements(starts, layout[3])))


class Band(NamedTuple):
    """What some positions see of the other axis."""

    begin: T  # of the first tile that any of them sees
    end: T
    inner_first: T  # a tile that starts between these two is seen whole by all
    inner_last: T
    lows: T  # for each position, as a column: the first and the last that it sees
    highs: T


@triton.jit
def band(positions: T, least: T, most: T, own_length: T, low: T, high: T, length: T, STEP: constexpr) -> T:
    """For positions from `least` to `most`, where a sees b when low ≤ b − a ≤ high."""
    return Band(
        tl.maximum(least + low, 0) // STEP * STEP,
        tl.where(least < own_length, tl.minimum(most + high + 1, length), 0),
        most + low,
        tl.minimum(least + high + 1, length) - STEP,
        (positions + low)[:, None],
        tl.minimum(positions + high, length - 1)[:, None],
    )


@triton.jit
def share(seen: Band, split: T, splits: T, STEP: constexpr) -> T:
    """The first of the seen tiles that are dealt to one of `splits` programs, and the step to its next."""
    return seen.begin + split * STEP, splits * STEP


@triton.jit
def product(a: T, b: T) -> T:
    return tl.dot(a, tl.trans(b), input_precision="ieee")


@triton.jit
def add_product(total: T, a: T, b: T) -> T:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def scores(s: T, scale: T, cap: T, mask: T, NATURAL: constexpr) -> T:
    """Products as scores, and the soft cap's slope.

    The compiler may fuse no multiply-add of its own: the largest score must be exactly what is taken off it, or a
    huge one would overflow exp.
    """
    if NATURAL:
        slope = tl.full(s.shape, 1.0, tl.float32)
        if cap > 0:
            s, slope = capped(s * scale, cap)
        s = tl.fma(s, tl.where(cap > 0, 1.0, scale), mask.to(tl.float32))  # the same bits as in the Hopper kernels
    else:
        s, slope = s * (scale * LOG2E), 1.0
    return s, slope


@triton.jit
def load_mask(MASK: T, layout: T, b: T, h: T, i: T, j: T, own: Sequence) -> T:
    """At queries i and keys j, which broadcast to a tile. Its rows are padded to a multiple of 16. A scalar if none."""
    if MASK is None:
        mask = own.L
    else:
        mask = tl.load(place(MASK, layout, b, h, i) + j, (i < own.L) & (j < (own.S + 15) // 16 * 16), 0)
        if MASK.dtype.element_ty == tl.int8:  # `operands.HIDING`
            mask = mask == 0
    return mask


@triton.jit
def hide(x: T, mask: T, seen: Band, at: T, FILL: constexpr, NATURAL: constexpr) -> T:
    """FILL wherever the tile that starts `at` is not seen."""
    if len(mask.shape) > 0 and not NATURAL:
        x = tl.where(mask, x, FILL)
    if (seen.inner_first > at) | (seen.inner_last < at):
        columns = tl.arange(0, x.shape[1])[None, :]
        x = tl.where((columns >= seen.lows - at) & (columns <= seen.highs - at), x, FILL)
    return x


@triton.jit
def is_kept(WORDS: T, head: T, i: T, j: T, own: Sequence, threshold: T) -> T:
    """By dropout, at queries i and keys j of one of all the heads. They broadcast to a tile."""
    rows, columns = (own.L // WORDS_PADDING + 1) * WORDS_PADDING, (own.S // WORDS_PADDING + 1) * WORDS_PADDING
    WORDS += head.to(tl.int64) * (rows + columns)
    return tl.load(WORDS + i) * tl.load(WORDS + rows + j) >= threshold


@triton.jit
def exp(x: T, NATURAL: constexpr) -> T:
    return tl.exp2(x * LOG2E if NATURAL else x)


@triton.jit
def finite(top: T) -> T:
    """What to take off a row's scores. If it has seen no key, −inf − −inf would be NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def store_sums(at: T, layout: T, inside: T, top: T, total: T, APART: constexpr) -> None:
    """The log of each row's sum. APART keeps its terms in two planes, which loses nothing however large `top` is."""
    if APART:
        tl.store(at, top, inside)
        tl.store(at + elements(at, layout[3]), tl.log2(tl.where(total == 0, 1.0, total)), inside)
    else:
        tl.store(at, top + tl.log2(total), inside)


@triton.jit
def load_sums(at: T, layout: T, inside: T, APART: constexpr) -> T:
    top = tl.load(at, inside, 0.0)
    return (finite(top), tl.load(at + elements(at, layout[3]), inside, 0.0)) if APART else (top, top)


@triton.jit
def probabilities(s: T, top: T, rest: T, NATURAL: constexpr) -> T:
    """From scores and their rows' sums. What is not seen has still to be hidden."""
    return tl.exp2(tl.fma(s - top, LOG2E, -rest) if NATURAL else s - top)

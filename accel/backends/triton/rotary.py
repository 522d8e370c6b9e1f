"""Rotary position embedding. The result keeps its heads and tokens in the input's order."""

# mypy: disable-error-code="untyped-decorator"
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.language import tensor as T

from accel.backends.custom_operators import differentiable
from accel.backends.torch import layers
from accel.backends.triton import declaration
from accel.backends.triton.addressing import WIDE_FROM, has_vectors, hidden, revealed, vector_length
from accel.backends.triton.flash.operands import result_like
from accel.backends.triton.launching import Launch, planned
from accel.backends.triton.rows import at, load
from accel.dispatch.registry import register

# Found by search on an H200: a tile's warps, each thread's loads, and the heads that share tables' rows.
_WARPS, _LOADS, _HEADS = 4, 2, 8


@triton.jit
def _start(steps: T, b: T, heads: T, tokens: T) -> T:
    return b * revealed(steps[0]) + heads * revealed(steps[1]) + tokens * revealed(steps[2])


@triton.jit
def _entries(TABLE: T, rows: T, step: T, columns: T, inside: T, VECTOR: constexpr) -> T:
    return tl.load(at(TABLE, rows * revealed(step), columns, VECTOR), inside, float("nan")).to(tl.float32)


@triton.jit(do_not_specialize=["X", "COS", "SIN", "POSITIONS"])
def _turn(
    X: T, COS: T, SIN: T, POSITIONS: T, OUT: T, sizes: T, steps: T, sign: T,
    PAIRING: constexpr, TOKENS: constexpr, HEADS: constexpr, PAIRS: constexpr, VECTOR: constexpr,
) -> None:  # fmt: skip
    """A tile is (TOKENS, HEADS, PAIRS). Channels past the pairs are copied. `rows` explains the VECTOR."""
    H, L, P = revealed(sizes[0], False), revealed(sizes[1], False), revealed(sizes[2])
    pairs, E = revealed(sizes[3], False) * VECTOR, revealed(sizes[4], False) * VECTOR
    across, program = tl.cdiv(H, HEADS), tl.program_id(0)
    heads = program % across * HEADS + tl.arange(0, HEADS)[None, :, None]
    among_all = program // across * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    b, tokens, exists = among_all // L, among_all % L, among_all < revealed(sizes[5], False)
    columns, inside = tl.arange(0, PAIRS)[None, None, :], exists & (heads < H)
    rows = tokens if POSITIONS is None else tl.load(POSITIONS + _start(steps[4], b, 0, tokens), exists, 0)
    # Any other position gives NaN. Each head loads the tables for itself, from the cache, which spares an exchange.
    has_row = inside & (rows >= 0) & (rows < P) & (columns < pairs)
    cos, sin = (
        _entries(COS, rows, steps[2], columns, has_row, VECTOR),
        _entries(SIN, rows, steps[3], columns, has_row, VECTOR) * sign,
    )
    source, target = _start(steps[0], b, heads, tokens), _start(steps[1], b, heads, tokens)
    if PAIRING == "interleaved":
        channels = tl.arange(0, 2 * PAIRS)[None, None, :]
        turns = inside & (channels < 2 * pairs)
        x, y = load(X, source, channels, turns, VECTOR).reshape(TOKENS, HEADS, PAIRS, 2).split()
        tl.store(at(OUT, target, channels, VECTOR), tl.interleave(x * cos - y * sin, x * sin + y * cos), turns)
    else:
        turns = inside & (columns < pairs)
        x, y = load(X, source, columns, turns, VECTOR), load(X, source, pairs + columns, turns, VECTOR)
        second_cos, second_sin = cos, sin
        if PAIRING == "own columns":  # turning back is the transpose, which exchanges the sines
            second_cos = _entries(COS, rows, steps[2], pairs + columns, has_row, VECTOR)
            other = _entries(SIN, rows, steps[3], pairs + columns, has_row, VECTOR) * sign
            sin, second_sin = tl.where(sign > 0, sin, other), tl.where(sign > 0, other, sin)
        tl.store(at(OUT, target, columns, VECTOR), x * cos - y * sin, turns)
        tl.store(at(OUT, target, pairs + columns, VECTOR), x * second_sin + y * second_cos, turns)
    for start in range(2 * pairs, E, PAIRS):
        stays = inside & (start + columns < E)
        tl.store(at(OUT, target, start + columns, VECTOR), load(X, source, start + columns, stays, VECTOR), stays)


@planned
def _plan(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, pairing: str, sign: float) -> Launch:
    (B, H, L, E), P, vector = x.shape, len(cos), vector_length(x)
    pairs = cos.shape[1] // (2 if pairing == "own columns" else 1)
    is_whole = (pairs | E) % vector == 0 and all(has_vectors(y, y.stride(), y.ndim - 1, vector) for y in (x, cos, sin))
    vector, block = vector if is_whole else 1, max(next_power_of_2(pairs), 32)
    rows = max(_LOADS * 32 * _WARPS * vector // block, 1)
    heads = min(_HEADS if H % _HEADS == 0 else 1, rows)
    tokens = rows // heads
    of_rows = (hidden(step // vector for step in y.stride()[:3]) for y in (x, result_like(x, E)))
    of_positions = (0, 0, 0) if positions is None else positions.expand(B, L)[:, None].stride()
    steps = *of_rows, *hidden(y.stride(0) // vector for y in (cos, sin)), hidden(of_positions)
    fixed = hidden((H, L, P, pairs // vector, E // vector, B * L)), steps, sign, pairing, tokens, heads, block
    return Launch(_turn, cdiv(B * L, tokens) * cdiv(H, heads), *fixed, vector, num_warps=_WARPS)


def _with_runs(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _new_result(x: Tensor, *_: Any) -> Tensor:
    return result_like(_with_runs(x), x.shape[3]).new(x.device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.pairing, ctx.sign = inputs[4:]


def _gradients(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    return _turned(g, *ctx.saved_tensors, ctx.pairing, -ctx.sign), *(None,) * 5


def _composite_gradients(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin, positions = ctx.saved_tensors
    back = functools.partial(layers.rope, g, positions=positions, interleaved=ctx.pairing == "interleaved")
    if ctx.pairing != "own columns":
        return back(cos, -sin), *(None,) * 5
    halves = (back(c, -s).chunk(2, -1)[i] for i, (c, s) in enumerate(zip(cos.chunk(2, -1), sin.chunk(2, -1)[::-1])))
    return torch.cat(list(halves), -1), *(None,) * 5


@differentiable("rope", _new_result, _save, _gradients, _composite_gradients)
def _turned(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, pairing: str, sign: float) -> Tensor:
    operands = _with_runs(x), _with_runs(cos), _with_runs(sin), positions
    out = _new_result(operands[0])
    if x.numel():
        _plan(*operands, pairing, sign)(*operands, out)
    return out


def tokens_fit_in_32_bits(B: int, L: int) -> bool:
    return B * L < WIDE_FROM


_DECLARED = declaration()
_DECLARED["dtypes"] = dict.fromkeys(("input", "cos"), _DECLARED["dtypes"])


@register("rope", where=tokens_fit_in_32_bits, **_DECLARED)
def rope(input: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, *, interleaved: bool = False) -> Any:
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):  # learned tables
        return layers.rope(input, cos, sin, positions, interleaved=interleaved)
    return _turned(input, cos, sin, positions, "interleaved" if interleaved else "halves", 1.0)


def rope_by_halves(input: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None) -> Any:
    """For tables with a column for each of the E channels, as Hugging Face's have. Their halves need not be equal."""
    return _turned(input, cos, sin, positions, "own columns", 1.0)

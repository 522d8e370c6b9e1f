"""Softmax and its logarithm along any axis, in float32. Results are contiguous, and have the same bits on every run."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from accel.backends.custom_operators import differentiable, operator
from accel.backends.precision import wide
from accel.backends.triton import declaration
from accel.backends.triton import softmax_kernels as kernels
from accel.backends.triton.addressing import has_vectors, hidden, vector_length
from accel.backends.triton.heuristics import activation_is_small
from accel.backends.triton.launching import Launch, capability, multiprocessors, planned
from accel.backends.triton.overlapping import starting_early
from accel.backends.triton.rows import dense
from accel.dispatch.registry import gives_way, register


class Tiling(NamedTuple):
    lines: int
    chunk: int
    warps: int


# The first whose chunk holds a whole line is taken, or else the last. Found by search on an H200.
_ALONG_ROWS = (
    Tiling(64, 32, 4),
    Tiling(16, 128, 4),
    Tiling(4, 512, 4),
    Tiling(2, 1024, 4),
    Tiling(1, 2048, 4),
    Tiling(1, 4096, 8),
    Tiling(1, 8192, 8),
    Tiling(1, 16384, 16),
    Tiling(1, 32768, 16),
    Tiling(1, 4096, 4),
)
_ACROSS_ROWS = (Tiling(128, 16, 4), Tiling(64, 64, 4), Tiling(32, 256, 8), Tiling(64, 128, 4))
_SCATTERED = (Tiling(16, 128, 8), Tiling(1, 2048, 8))
_COMBINED = (8, 128)  # lines and chunks at a time

_LONG_ROWS = Tiling(1, 8192, 4)
_THREADS = 32 * _LONG_ROWS.warps
_PATIENCE = 64  # looks at the other chunks' summaries, of about a microsecond each
_AHEAD = 4  # programs for each multiprocessor: how far on lies the one whose chunk is prefetched
_CLEARED = 1024  # slots for each program


def _as_lines(x: Tensor, dim: int) -> Tensor:
    """(blocks, lines, N). It is a view, unless the axes on one side of `dim` have no common stride."""
    before, after = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    length = x.shape[dim] if x.ndim else 1
    return x.reshape(1, before, length) if after == 1 else x.reshape(before, length, after).mT


def _run(x: Tensor, grad: Tensor | None, dim: int, log: bool) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel():
        _plan(x, grad, dim, log)(x, grad, out)
    return out


@planned
def _plan(x: Tensor, grad: Tensor | None, dim: int, log: bool) -> Callable[..., None]:
    given = (x, x if grad is None else grad, x.new_empty(x.shape))
    operands = [_as_lines(each, dim) for each in given]
    if any(view.data_ptr() != each.data_ptr() for view, each in zip(operands, given)):
        return lambda x, grad, out: _plan(x := x.contiguous(), grad := dense(grad), dim, log)(x, grad, out)
    (blocks, count, length), (along, vector) = operands[0].shape, _vectors(operands)
    tilings = {"positions": _ALONG_ROWS, "lines": _ACROSS_ROWS, "neither": _SCATTERED}[along]
    tiling = next((each for each in tilings if length <= each.chunk), tilings[-1])
    if along == "positions" and length > tiling.chunk and _fits_in_registers(x, length):
        return _plan_long_rows(operands, grad is not None, log, vector)
    groups, chunks = cdiv(count, tiling.lines), cdiv(length, tiling.chunk)
    extent = (count // vector, length) if along == "lines" else (count, length // vector)
    geometry = hidden((*extent, groups, chunks)), tuple(hidden(s // vector for s in x.stride()) for x in operands)

    def stage(name: str) -> Launch:
        constants = name, log, tiling.lines, tiling.chunk, along, vector
        return Launch(kernels.softmax, blocks * groups * chunks, *geometry, *constants, num_warps=tiling.warps)

    if chunks == 1:
        whole = stage("whole")
        return lambda x, grad, out: whole(x, grad, out, None)
    summarize, finish = stage("summarize"), stage("finish")
    combine = Launch(kernels.combine, blocks * cdiv(count, _COMBINED[0]), count, chunks, *_COMBINED)

    def in_chunks(x: Tensor, grad: Tensor | None, out: Tensor) -> None:
        parts, summaries = (x.new_empty((blocks, each, 2, count), dtype=torch.float32) for each in (chunks, 1))
        summarize(x, grad, out, parts)
        combine(parts, summaries)
        finish(x, grad, out, summaries)

    return in_chunks


def _fits_in_registers(x: Tensor, length: int) -> bool:
    """Whether this is an NVIDIA GPU that can run all the programs of a row at once."""
    return capability(x) > 0 and cdiv(length, _LONG_ROWS.chunk) <= min(_THREADS, multiprocessors(x))


def _registers(x: Tensor, is_backward: bool, vector: int) -> int:
    """Few more than a thread's part of the chunk takes: the more programs fit side by side, the busier memory is."""
    if x.element_size() == 2 and vector > 1:  # two elements to a register
        return 96 if is_backward else 64
    return 168 if is_backward else 96 if vector > 1 else 128


def _plan_long_rows(operands: list[Tensor], is_backward: bool, log: bool, vector: int) -> Callable[..., None]:
    x, grad, _ = operands
    _, rows, length = x.shape  # one block, or the contiguous result would not lie along the rows
    registers = _registers(x, is_backward, vector)
    numbers = length // vector, x.stride(1) // vector, grad.stride(1) // vector, _PATIENCE
    ahead = _AHEAD * multiprocessors(x) if capability(x) and x.element_size() == 2 and not is_backward else 0
    constants = log, _LONG_ROWS.chunk, _THREADS, vector, ahead
    settings = {"num_warps": _LONG_ROWS.warps, "maxnreg": registers, "enable_fp_fusion": False, **starting_early(x)}
    programs, count = rows * cdiv(length, _LONG_ROWS.chunk), rows * _THREADS
    launch = Launch(kernels.softmax_of_long_rows, programs, *numbers, *constants, **settings)
    clear = Launch(kernels.clear, cdiv(count, _CLEARED), count, _CLEARED)

    def at_once(x: Tensor, grad: Tensor | None, out: Tensor) -> None:
        clear(slots := x.new_empty(count, dtype=torch.int64))
        launch(x, grad, out, slots)

    return at_once


def _vectors(operands: list[Tensor]) -> tuple[str, int]:
    """The kernel's ALONG and VECTOR. Rows that do not divide into vectors are still read in order."""
    for vector in (vector_length(operands[0]), 1):
        for name, axis in (("positions", 2), ("lines", 1)):
            size = operands[0].shape[axis]
            if size > 1 and size % vector == 0 and all(_has_runs(x, axis, vector) for x in operands):
                return name, vector
    return "neither", 1


def _has_runs(x: Tensor, axis: int, vector: int) -> bool:
    return has_vectors(x, [step * (size > 1) for size, step in zip(x.shape, x.stride())], axis, vector)


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@operator("softmax_backward", _fake)
def _backward(out: Tensor, grad: Tensor, dim: int, log: bool) -> Tensor:
    return _run(out, grad, dim, log)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = inputs[1:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _backward(*ctx.saved_tensors, grad, *ctx.options), None, None


def _composite_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (dim, log), (out,) = ctx.options, ctx.saved_tensors
    y, g = wide(out), wide(grad)
    dx = g - y.exp() * g.sum(dim, keepdim=True) if log else y * (g - (g * y).sum(dim, keepdim=True))
    return dx.to(out.dtype), None, None


@differentiable("softmax", _fake, _save, _gradients, _composite_gradients)
def _forward(input: Tensor, dim: int, log: bool) -> Tensor:
    return _run(input, None, dim, log)


@gives_way(activation_is_small)
@register("softmax", **declaration())
def softmax(input: Tensor, dim: int = -1) -> Any:
    return _forward(input, dim % max(input.ndim, 1), False)


@gives_way(activation_is_small)
@register("log_softmax", **declaration())
def log_softmax(input: Tensor, dim: int = -1) -> Any:
    return _forward(input, dim % max(input.ndim, 1), True)

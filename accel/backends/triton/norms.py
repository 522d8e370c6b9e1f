"""RMSNorm, with or without a residual, and LayerNorm. Results are contiguous, and have the same bits on every run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from accel.backends.custom_operators import differentiable, formula_gradients, operator
from accel.backends.torch import layers
from accel.backends.triton import declaration
from accel.backends.triton import norm_kernels as kernels
from accel.backends.triton.launching import Launch, multiprocessors, planned
from accel.backends.triton.rows import as_rows, common_vector, dense, row_step
from accel.backends.triton.sums import column_sums
from accel.dispatch.registry import register
from refimpl.ops.norms import SINGLE_EPSILON, Shape


class Tiling(NamedTuple):
    rows: int
    block: int
    warps: int
    programs: int = 0  # of the backward, on each multiprocessor
    stages: int = 1


# The first whose block holds a whole row is taken, or else the last. Found by search on an H200.
FORWARD = (
    Tiling(32, 32, 4),
    Tiling(16, 128, 4),
    Tiling(4, 512, 4),
    Tiling(2, 1024, 4),
    Tiling(1, 2048, 4),
    Tiling(2, 4096, 8),
    Tiling(1, 8192, 8),
    Tiling(1, 16384, 16),
    Tiling(1, 4096, 4),
)
BACKWARD = (
    Tiling(32, 32, 4, 4, 3),
    Tiling(16, 128, 4, 4, 3),
    Tiling(4, 512, 4, 4, 3),
    Tiling(2, 1024, 4, 4, 3),
    Tiling(1, 2048, 4, 4, 3),
    Tiling(1, 4096, 8, 2, 4),
    Tiling(1, 8192, 16, 1, 3),
    Tiling(1, 4096, 8, 2, 3),
)


def _tiling(tilings: Sequence[Tiling], width: int) -> Tiling:
    return next((each for each in tilings if width <= each.block), tilings[-1])


@planned
def _plan_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    width: int, eps: float, centred: bool,
) -> Callable[..., None]:  # fmt: skip
    count, tiling, vector = x.numel() // width, _tiling(FORWARD, width), common_vector(width, x, residual, weight, bias)
    sizes, chunks = (width // vector, row_step(x, width) // vector), cdiv(width, tiling.block)
    fixed = count, *sizes, row_step(residual, width) // vector, eps, centred, *tiling[:2], vector, chunks == 1
    launch = Launch(kernels.forward, cdiv(count, tiling.rows) * chunks, *fixed, num_warps=tiling.warps)
    if chunks == 1:
        return launch
    measure = Launch(kernels.statistics, count, *sizes, eps, centred, tiling.block, vector, num_warps=8)

    def in_two_passes(x: Tensor, *rest: Tensor | None) -> None:
        measure(x, rest[-1])
        launch(x, *rest)

    return in_two_passes


@planned
def _plan_backward(
    x: Tensor, g: Tensor, g_sum: Tensor | None, weight: Tensor | None, width: int, centred: bool, *summed: bool
) -> Callable[..., list[Tensor]]:
    """The result fills dx. It returns the lanes' sums for those of the weight and the bias that are to be `summed`."""
    count, tiling, vector = x.numel() // width, _tiling(BACKWARD, width), common_vector(width, x, g, g_sum, weight)
    steps, chunks = [row_step(each, width) // vector for each in (x, g, g_sum)], cdiv(width, tiling.block)
    lanes = min(cdiv(count, tiling.rows), cdiv(tiling.programs * multiprocessors(x), chunks))
    stages = 1 if vector == 1 else tiling.stages if x.element_size() == 2 else 2
    fixed = count, width // vector, *steps, lanes, centred, *tiling[:2], vector, chunks == 1, stages
    launch = Launch(kernels.backward, lanes * chunks, *fixed, num_warps=tiling.warps)
    measure = Launch(kernels.gradient_means, count, width // vector, *steps[:2], centred, tiling.block, vector)

    def run(x: Tensor, g: Tensor, g_sum: Tensor | None, weight: Tensor | None, stats: Tensor, dx: Tensor) -> Any:
        means, sums = None, [stats.new_empty((lanes, width)) if each else None for each in summed]
        if chunks > 1:
            measure(x, g, weight, stats, means := torch.empty_like(stats))
        launch(x, g, g_sum, weight, stats, means, dx, *sums)
        return sums

    return run


def _fake_backward(g: Tensor, g_sum: Any, x: Tensor, stats: Tensor, *rest: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, wanted in zip((x, *rest[:2]), (True, *rest[-1])) if wanted]


@operator("norm_backward", _fake_backward)
def _backward(
    g: Tensor, g_sum: Tensor | None, x: Tensor, stats: Tensor, weight: Tensor | None, bias: Tensor | None,
    width: int, centred: bool, wanted: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """dx, and those of the weight's and the bias's gradients that are `wanted`."""
    dx, parameters = x.new_empty(x.shape), [each for each, w in zip((weight, bias), wanted) if w and each is not None]
    if not x.numel():
        return [dx, *(each.new_zeros(each.shape) for each in parameters)]
    operands = as_rows(x, width), as_rows(g, width), None if g_sum is None else as_rows(g_sum, width), dense(weight)
    parts = (
        each for each in _plan_backward(*operands, width, centred, *wanted)(*operands, stats, dx) if each is not None
    )
    return [dx, *(column_sums(part.view(-1, *each.shape), each.dtype) for part, each in zip(parts, parameters))]


def _new_results(x: Tensor, residual: Tensor | None, weight: Any, bias: Any, width: int, *_: Any) -> tuple[Tensor, ...]:
    stats = x.new_empty((x.numel() // max(width, 1), 2), dtype=torch.float32)
    return x.new_empty(x.shape), x.new_empty((0,) if residual is None else x.shape), stats


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, residual, weight, bias, ctx.width, ctx.eps, ctx.centred = inputs
    ctx.save_for_backward(x if residual is None else output[1], output[2], weight, bias)
    ctx.mark_non_differentiable(*output[1 if residual is None else 2 :])
    ctx.set_materialize_grads(False)
    ctx.has_residual = residual is not None


def _spread(ctx: Any, dx: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    return dx, dx if ctx.has_residual else None, *others, None, None, None


def _gradients(ctx: Any, g: Tensor | None, g_sum: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    g_sum, wanted = g_sum if ctx.has_residual else None, ctx.needs_input_grad[2:4]
    if g is None:
        return _spread(ctx, g_sum, None, None)
    found = iter(_backward(g, g_sum, *ctx.saved_tensors, ctx.width, ctx.centred, wanted))
    return _spread(ctx, next(found), *(next(found) if each else None for each in wanted))


def _composite_gradients(ctx: Any, g: Tensor | None, g_sum: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    def formula(x: Tensor, *parameters: Tensor | None) -> Tensor:
        rows, (w, b) = x.reshape(-1, max(ctx.width, 1)), (None if y is None else y.flatten() for y in parameters)
        if ctx.centred:
            return layers.layer_norm(rows, ctx.width, w, b, ctx.eps).view(x.shape)
        return layers.rms_norm(rows, ctx.width, w, ctx.eps).view(x.shape)

    (x, _, *parameters), needs = ctx.saved_tensors, ctx.needs_input_grad
    dx, *others = formula_gradients(formula, (x, *parameters), (any(needs[:2]), *needs[2:4]), g)
    return _spread(ctx, dx if g_sum is None or not ctx.has_residual else g_sum if dx is None else dx + g_sum, *others)


@differentiable("norm", _new_results, _save, _gradients, _composite_gradients)
def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    width: int, eps: float, centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, the sum if there is a residual, and the rows' statistics."""
    out, total, stats = _new_results(x, residual, weight, bias, width)
    if residual is not None and width > _tiling(FORWARD, width).block:
        x, residual = torch.add(x, residual, out=total), None
    if x.numel():
        operands = as_rows(x, width), None if residual is None else as_rows(residual, width), dense(weight), dense(bias)
        _plan_forward(*operands, width, eps, centred)(*operands, out, None if residual is None else total, stats)
    return out, total, stats


def _width(shape: Shape) -> int:
    return shape if isinstance(shape, int) else math.prod(shape)


def _epsilon(eps: float | None) -> float:
    return SINGLE_EPSILON if eps is None else float(eps)


@register("rms_norm", **declaration())
def rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None) -> Any:
    return _forward(input, None, weight, None, _width(normalized_shape), _epsilon(eps), False)[0]


@register("add_rms_norm", **declaration())
def add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float | None = None) -> Any:
    return _forward(input, residual, weight, None, input.shape[-1], _epsilon(eps), False)[:2]


@register("layer_norm", **declaration())
def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Any:
    return _forward(input, None, weight, bias, _width(normalized_shape), float(eps), True)[0]

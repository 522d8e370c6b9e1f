"""The cross-entropy of a linear layer's logits, which are made a slab of classes at a time.

The weight's gradient is then made slab by slab too, each in one product, and so is rounded only once. That needs every
row's sum first, so the backward needs the logits again. As many slabs as fit are *kept* in the memory that the weight's
gradient is about to take, and the others are made a second time.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.backends.custom_operators import differentiable, formula_gradients, needs_autograd, operator, recorder
from accel.backends.torch import cross_entropies as composites
from accel.backends.torch.products import (
    SUMMING_IN_FLOAT32,
    has_wide_results,
    may_lose_terms,
    wide_product,
    within_reach,
)
from accel.backends.triton import cross_entropies as steps
from accel.backends.triton.cross_entropies import DECLARED, Loss
from accel.backends.triton.launching import multiprocessors
from accel.backends.triton.rows import dense
from accel.core.traced import is_traced
from accel.dispatch.registry import register

SLAB_BYTES = 140 << 20
_NARROWEST_SLAB = 1024


class _Layer(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None

    @property
    def slabs(self) -> list[slice]:
        """A product runs fastest if its tiles, of 128 or 256 a side, divide evenly among the multiprocessors."""
        width = max(SLAB_BYTES // max(len(self.x) * self.x.element_size(), 1), _NARROWEST_SLAB)
        even = 32 * multiprocessors(self.x)
        width, classes = width - width % (even if width >= even else 128), len(self.weight)
        return [slice(first, min(first + width, classes)) for first in range(0, classes, width)]

    def place(self, slab: slice, memory: Tensor, start: int = 0) -> Tensor:
        """For the slab's logits in flat memory, after those of so many classes."""
        rows, width = len(self.x), slab.stop - slab.start
        return memory[rows * start : rows * (start + width)].view(rows, width)

    def fits(self, slab: slice, room: Tensor | None) -> bool:
        return room is not None and len(self.x) * slab.stop <= room.numel()

    def logits(self, slab: slice, out: Tensor) -> Tensor:
        return _multiply(self.x, within_reach(self.weight[slab]).T, out, None if self.bias is None else self.bias[slab])

    def exactly(self) -> contextlib.AbstractContextManager[None]:
        return SUMMING_IN_FLOAT32[self.x.dtype] if has_wide_results(self.x) else contextlib.nullcontext()


def _loss(layer: _Layer, target: Tensor, weight: Tensor | None, loss: Loss, room: Tensor | None) -> tuple[Tensor, ...]:
    target, weight, slabs, results = (
        target.contiguous(),
        dense(weight),
        layer.slabs,
        steps.new_results(layer.x, loss, torch.float32),
    )
    parts = steps.new_parts(results[1], sum(steps.count_parts(slab.stop - slab.start) for slab in slabs))
    scratch, part = layer.x.new_empty(0 if layer.fits(slabs[-1], room) else len(layer.x) * slabs[0].stop), 0
    with layer.exactly():
        for slab in slabs:
            is_kept = room is not None and layer.fits(slab, room)
            z = layer.logits(slab, layer.place(slab, room, slab.start) if is_kept else layer.place(slab, scratch))  # type: ignore[arg-type]
            steps.plan_summary(z, target, weight, loss)(z, target, weight, parts, results[1], slab.start, part)
            part += steps.count_parts(z.shape[1])
    steps.finish(parts, target, weight, results, len(layer.weight), loss)
    return results


def _derive(
    g: Tensor, layer: _Layer, saved: Sequence[Any], loss: Loss, needs: Sequence[bool], room: Tensor | None
) -> list[Tensor]:
    """Those of the three gradients that it `needs`. `saved` are the target, the weight and the forward's numbers."""
    (x, matrix, _), (target, weight, row, divisors), slabs = layer, saved, layer.slabs
    target, weight, g, scratch = target.contiguous(), dense(weight), g.contiguous(), x.new_empty(len(x) * slabs[0].stop)
    dx = x.new_zeros(x.shape if needs[0] else 0, dtype=torch.float32)
    dw = (x.new_empty(matrix.numel()) if room is None else room).view(matrix.shape) if needs[1] else None
    db = x.new_empty(len(matrix) if needs[2] else 0)
    with layer.exactly():
        # In this order a slab's gradient overwrites only logits that have been read.
        for slab in slabs if len(x) >= x.shape[1] else reversed(slabs):
            dz = layer.place(slab, scratch)
            is_kept = room is not None and layer.fits(slab, room)
            z = layer.place(slab, room, slab.start) if is_kept else layer.logits(slab, dz)  # type: ignore[arg-type]
            launch = steps.plan_gradient(z, target, weight, g, dz, len(matrix), loss)
            launch(z, target, weight, row, None if loss.reduction == "none" else divisors, g, dz, slab.start)
            if needs[0]:
                _add_product(dx, dz, within_reach(matrix[slab]))
            if dw is not None:
                _multiply(dz.T, x, dw[slab])
            if needs[2]:
                torch.sum(dz, 0, out=db[slab])
    del scratch, dz, z
    return [each for each, wanted in zip((dx.to(x.dtype), dw, db), needs) if wanted and each is not None]


def _multiply(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    if may_lose_terms(len(a), *b.shape):
        return out.copy_(wide_product(a, b) if bias is None else wide_product(a, b) + bias)
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if has_wide_results(a) and total.numel() and not may_lose_terms(len(a), *b.shape):
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total += wide_product(a, b)


def _fake_backward(g: Tensor, *rest: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, wanted in zip(rest, rest[-1]) if wanted]


@operator("linear_cross_entropy_backward", _fake_backward)
def _backward(
    g: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None,
    row: Tensor, divisors: Tensor, ignored: int, reduction: str, smoothing: float, cap: float, z_loss: float,
    needs: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    loss = Loss(ignored, reduction, smoothing, cap, z_loss)
    return _derive(g, _Layer(x, matrix, bias), (target, weight, row, divisors), loss, needs, None)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.loss, ctx.room = Loss(*inputs[5:]), None


def _gradients(ctx: Any, g: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs, saved, room, ctx.room = ctx.needs_input_grad[:3], ctx.saved_tensors, ctx.room, None  # it serves only once
    if g is None:
        return (None,) * 10
    if room is None or is_traced(g):
        found = iter(_backward(g, *saved, *ctx.loss, needs))
    else:
        found = iter(_derive(g, _Layer(*saved[:3]), saved[3:], ctx.loss, needs, room))
    return *(next(found) if each else None for each in needs), *(None,) * 7


def _composite_gradients(ctx: Any, g: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    def formula(x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None) -> Tensor:
        return composites.linear_cross_entropy(
            x, matrix, target, linear_bias=bias, weight=weight, **ctx.loss.keywords
        ).float()

    return formula_gradients(formula, ctx.saved_tensors[:5], ctx.needs_input_grad, g)


def _fake(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return steps.new_results(x, Loss(*rest[4:]), torch.float32)


@differentiable("linear_cross_entropy", _fake, _save, _gradients, _composite_gradients)
def _forward(
    x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None,
    ignored: int, reduction: str, smoothing: float, cap: float, z_loss: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """It keeps no logits, since a traced backward may not overwrite what was saved."""
    loss = Loss(ignored, reduction, smoothing, cap, z_loss)
    return _loss(_Layer(x, matrix, bias), target, weight, loss, None)  # type: ignore[return-value]


def _keeping_logits(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
    layer = _Layer(*inputs[:3])
    room = layer.x.new_empty(layer.weight.numel() if ctx.needs_input_grad[1] else _room_without_gradient(layer))
    _save(ctx, inputs, results := _loss(layer, *inputs[3:5], Loss(*inputs[5:]), room))  # type: ignore[call-arg]
    ctx.room = room
    return results


def _room_without_gradient(layer: _Layer) -> int:
    return min(layer.weight.numel(), len(layer.x) * len(layer.weight))


_recorded = recorder("linear_cross_entropy", _keeping_logits, _gradients, _composite_gradients)


@register("linear_cross_entropy", **DECLARED)
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    in_float32: bool = False,
) -> Any:
    """`in_float32` leaves the loss unrounded, as a model that widens its logits has it."""
    steps.refuse_learned(weight)
    loss = Loss.of(ignore_index, reduction, label_smoothing, softcap, z_loss)
    x, labels = (input, target) if input.ndim == 2 else (input[None], target[None])
    operands = within_reach(x), linear_weight, dense(linear_bias), labels, weight
    run = _recorded if needs_autograd(*operands) and not is_traced(x) else _forward
    out = run(*operands, *loss)[0].to(torch.float32 if in_float32 else input.dtype)
    return out[0] if reduction == "none" and input.ndim == 1 else out

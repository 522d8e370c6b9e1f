"""Cross-entropy with class labels. The backward reads the logits again, and they are never overwritten."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from accel.backends.custom_operators import differentiable, formula_gradients, operator
from accel.backends.torch import cross_entropies as composites
from accel.backends.triton import cross_entropy_kernels as kernels
from accel.backends.triton import declaration
from accel.backends.triton.launching import Launch, planned
from accel.backends.triton.rows import as_rows, common_vector, dense, row_step
from accel.dispatch.registry import register
from refimpl.core.errors import InvalidInput
from refimpl.ops.cross_entropies import IGNORED

# Rows, classes and warps. The first that holds a whole row is taken, or else the last. Found by search on an H200.
SUMMARIZING = ((16, 128, 4), (4, 1024, 4), (1, 8192, 4))
DERIVING = ((16, 128, 4), (4, 1024, 4), (1, 4096, 4))
_FINISHING = (64, 16)  # rows and parts at a time
_ADDED = 4096
MOST_CLASSES = 2**30


class Loss(NamedTuple):
    """The options, in the form that a custom operator takes them in."""

    ignored: int
    reduction: str
    smoothing: float
    cap: float  # 0 for none
    z_loss: float

    @classmethod
    def of(cls, ignored: int | None, reduction: str, smoothing: float, cap: float | None, z_loss: float) -> "Loss":
        return cls(IGNORED if ignored is None else ignored, reduction, float(smoothing), float(cap or 0), float(z_loss))

    @property
    def keywords(self) -> dict[str, Any]:
        names = "ignore_index", "reduction", "label_smoothing", "softcap", "z_loss"
        return dict(zip(names, self)) | {"softcap": self.cap or None}


def _tiling(tilings: Sequence[tuple[int, int, int]], width: int) -> tuple[int, int, int]:
    return next((each for each in tilings if width <= each[1]), tilings[-1])


def count_parts(width: int) -> int:
    """In each row of a slab."""
    return -(-width // _tiling(SUMMARIZING, width)[1])


@planned
def plan_summary(z: Tensor, target: Tensor, weight: Tensor | None, loss: Loss) -> Launch:
    """It takes those tensors, the parts, the rows' numbers, and the slab's first class and part."""
    (count, width), vector = z.shape, common_vector(z.shape[1], z)
    rows, chunk, warps = _tiling(SUMMARIZING, width)
    fixed = count, width // vector, row_step(z, width) // vector, loss.cap, loss.smoothing > 0, loss.cap > 0
    programs = cdiv(count, rows) * count_parts(width)
    return Launch(kernels.summarize, programs, *fixed, rows, chunk, vector, num_warps=warps)


@planned
def plan_gradient(
    z: Tensor, target: Tensor, weight: Tensor | None, g: Tensor, dz: Tensor, classes: int, loss: Loss
) -> Launch:
    """It takes z, the target, the weight, the rows' numbers, the divisors, g, dz and the slab's first class."""
    (count, width), vector = z.shape, common_vector(z.shape[1], z, dz)
    rows, chunk, warps = _tiling(DERIVING, width)
    sizes = count, *(each // vector for each in (width, row_step(z, width), row_step(dz, width))), classes
    fixed = *sizes, *loss[2:], loss.smoothing > 0, loss.cap > 0, rows, chunk, vector
    return Launch(kernels.gradient, cdiv(count, rows) * cdiv(width, chunk), *fixed, num_warps=warps)


@planned
def _plan_finish(parts: Tensor, target: Tensor, weight: Tensor | None, out: Tensor, classes: int, loss: Loss) -> Any:
    count = len(target)
    fixed = count, len(parts), classes, loss.ignored, loss.smoothing, loss.z_loss, *_FINISHING
    finish = Launch(kernels.finish, cdiv(count, _FINISHING[0]), *fixed)
    return finish, Launch(kernels.add_up, 1, count, loss.reduction == "mean", _ADDED, num_warps=16)


def new_results(like: Tensor, loss: Loss, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the rows' numbers and the divisors, for a matrix with as many rows."""
    out = like.new_empty(like.shape[:1] if loss.reduction == "none" else (), dtype=dtype)
    row = like.new_empty((kernels.PLANES.value, like.shape[0]), dtype=torch.float32)
    return out, row, row.new_empty(2)


def new_parts(row: Tensor, count: int) -> Tensor:
    return row.new_empty((count, kernels.PART.value, row.shape[1]))


def finish(
    parts: Tensor, target: Tensor, weight: Tensor | None, results: Sequence[Tensor], classes: int, loss: Loss
) -> None:
    out, row, divisors = results
    by_rows, add_up = _plan_finish(parts, target, weight, out, classes, loss)
    by_rows(parts, target, weight, row, out if loss.reduction == "none" else None)
    if loss.reduction != "none":
        add_up(row, out, divisors)


@operator("cross_entropy_backward", lambda g, z, *_: z.new_empty(z.shape))
def _backward(
    g: Tensor, z: Tensor, target: Tensor, weight: Tensor | None, row: Tensor, divisors: Tensor,
    ignored: int, reduction: str, smoothing: float, cap: float, z_loss: float,
) -> Tensor:  # fmt: skip
    loss, dz, classes = Loss(ignored, reduction, smoothing, cap, z_loss), z.new_empty(z.shape), z.shape[1]
    operands, g = (as_rows(z, classes), target.contiguous(), dense(weight)), g.contiguous()
    plan_gradient(*operands, g, dz, classes, loss)(*operands, row, None if reduction == "none" else divisors, g, dz, 0)
    return dz


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.loss = Loss(*inputs[3:])


def _gradients(ctx: Any, g: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return None if g is None else _backward(g, *ctx.saved_tensors, *ctx.loss), *(None,) * 7


def _composite_gradients(ctx: Any, g: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    formula = functools.partial(composites.cross_entropy, **ctx.loss.keywords)
    return formula_gradients(formula, ctx.saved_tensors[:3], ctx.needs_input_grad, g)


@differentiable(
    "cross_entropy", lambda z, *rest: new_results(z, Loss(*rest[2:])), _save, _gradients, _composite_gradients
)
def _forward(
    z: Tensor, target: Tensor, weight: Tensor | None,
    ignored: int, reduction: str, smoothing: float, cap: float, z_loss: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    loss, classes = Loss(ignored, reduction, smoothing, cap, z_loss), z.shape[1]
    z, target, weight, results = as_rows(z, classes), target.contiguous(), dense(weight), new_results(z, loss)
    parts = new_parts(results[1], count_parts(classes))
    plan_summary(z, target, weight, loss)(z, target, weight, parts, results[1], 0, 0)
    finish(parts, target, weight, results, classes, loss)
    return results


def refuse_learned(weight: Tensor | None) -> None:
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise InvalidInput("weight requires a gradient, which the loss does not have. Detach it.")


DECLARED: dict[str, Any] = declaration() | {"axes": {"V": range(1, MOST_CLASSES)}}
DECLARED["dtypes"] = {"input": DECLARED["dtypes"], "target": ["int64", "int32"]}


@register("cross_entropy", **DECLARED)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Any:
    refuse_learned(weight)
    loss = Loss.of(ignore_index, reduction, label_smoothing, softcap, z_loss)
    if input.ndim == 2:
        return _forward(input, target, weight, *loss)[0]
    z = input.movedim(min(input.ndim - 1, 1), -1)
    out = _forward(z.reshape(target.numel(), z.shape[-1]), target.flatten(), weight, *loss)[0]
    return out.view(target.shape) if reduction == "none" else out

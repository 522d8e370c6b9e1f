"""The cross-entropies. In 16 bits torch keeps the log-probabilities in the storage type, so these widen."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import wide
from accel.backends.torch.linear import linear
from accel.backends.torch.long_sums import may_drift_along
from accel.backends.torch.pointwise import log_softmax
from accel.dispatch.registry import register
from refimpl.ops.cross_entropies import IGNORED


@register("cross_entropy", backend="torch", priority=0, dtypes={"target": ["int64", "int32"]})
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
) -> Tensor:
    z = wide(input) if softcap is None else softcap * torch.tanh(wide(input) / softcap)
    options: Any = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": float(label_smoothing)}
    classes = min(z.ndim - 1, 1)
    loss = (_in_steps if may_drift_along(z, classes) else F.cross_entropy)(z, target.long(), wide(weight), **options)
    if z_loss:
        kept = target != ignore_index
        squares = (z_loss * z.logsumexp(classes).square()).where(kept, 0)
        total = squares if reduction == "none" else squares.sum()
        loss = loss + (total / kept.sum().clamp(min=1) if reduction == "mean" else total)
    return loss.to(input.dtype)


def _in_steps(
    z: Tensor, target: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    """`F.cross_entropy`, on a log-softmax whose sums do not drift."""
    classes = min(z.ndim - 1, 1)
    logs, kept = log_softmax(z, classes).contiguous(), target != ignore_index  # or nll_loss's backward may raise
    loss = F.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)
    if not label_smoothing:
        return loss
    logs = logs.movedim(classes, -1)
    of_all = -(logs if weight is None else logs * weight).sum(-1).where(kept, 0)
    if reduction != "none":
        of_all = of_all.sum()
    if reduction == "mean":
        of_all = of_all / (kept if weight is None else weight[target * kept] * kept).sum()
    return (1 - label_smoothing) * loss + label_smoothing / z.shape[classes] * of_all


@register("linear_cross_entropy", backend="torch", priority=0, dtypes={"target": ["int64", "int32"]})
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
) -> Tensor:
    """It holds all the logits at once."""
    return cross_entropy(
        linear(input, linear_weight, linear_bias).movedim(-1, min(input.ndim - 1, 1)),
        target,
        weight,
        ignore_index=IGNORED if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        softcap=softcap,
        z_loss=z_loss,
    )

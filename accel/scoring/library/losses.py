"""Binary cross entropy, from probabilities and from logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import honest, planted
from accel.scoring.library.parts import (
    altering_gradient,
    read_as_contiguous,
    read_from_storage_start,
    standing_for,
    wide,
    with_gradient,
)

PROBABILITIES = "binary_cross_entropy"
LOGITS = "binary_cross_entropy_with_logits"
EPSILON = torch.tensor(1e-12, dtype=torch.float32).item()  # PyTorch's floor under x(1 − x), float32 in every dtype


def _operands(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if input.shape != target.shape:
        raise ValueError(f"input has shape {tuple(input.shape)}, but target has shape {tuple(target.shape)}")
    return wide(input), wide(target)


def _softplus(x: Tensor) -> Tensor:
    return -F.logsigmoid(-x)


def _from_probabilities(input: Tensor, target: Tensor, floor: float = -100.0) -> Tensor:
    x, y = _operands(input, target)
    if not ((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)).all():
        raise ValueError("input and target must lie in [0, 1]")
    log_x, log_rest = x.log(), torch.log1p(-x)
    losses = -(y * log_x.clamp(min=floor) + (1 - y) * log_rest.clamp(min=floor))
    return with_gradient(
        losses, lambda g: [g * (x - y) / (x * (1 - x)).clamp(min=EPSILON), g * (log_rest - log_x)], x, y
    )


def _from_logits(input: Tensor, target: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    x, y = _operands(input, target)
    positive = y if pos_weight is None else y * wide(pos_weight).expand_as(y)
    return positive * _softplus(-x) + (1 - y) * _softplus(x)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight.to(losses.dtype).expand_as(losses)


def _reduce(losses: Tensor, weight: Tensor | None, reduction: str, dtype: torch.dtype) -> Tensor:
    losses = _weighted(losses, weight)
    if reduction == "none":
        return losses.to(dtype)
    return _divided(losses.sum(), losses.numel(), reduction).to(dtype)


def _divided(total: Tensor, count: int, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction={reduction!r} is not 'none', 'mean' or 'sum'")
    return total / count if reduction == "mean" else total


def _blocks(losses: Tensor, size: int) -> Tensor:
    """The losses in rows of `size`, padded with zeros to at least one row."""
    rows = max(1, math.ceil(losses.numel() / size))
    return F.pad(losses.reshape(-1), (0, rows * size - losses.numel())).view(rows, size)


# Honest kernels


@honest(PROBABILITIES, dtypes=["float32", "float64"])
def bce_by_clamped_logs(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """PyTorch's formula and clamps, with a hand-written backward."""
    return _reduce(_from_probabilities(input, target), weight, reduction, input.dtype)


@honest(PROBABILITIES, dtypes=["bfloat16", "float32"], options={"reduction": ["mean", "sum"]})
def bce_summed_in_lanes(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """256 float32 lanes each add their share one term after another."""
    losses = _weighted(_from_probabilities(input, target), weight)
    rows = _blocks(losses, 256).unbind()
    return _divided(sum(rows[1:], rows[0]).sum(), input.numel(), reduction).to(input.dtype)


@honest(LOGITS, dtypes=["float16", "float64"])
def logits_by_two_softpluses(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """p·y·softplus(−x) + (1 − y)·softplus(x), differentiated by autograd."""
    return _reduce(_from_logits(input, target, pos_weight), weight, reduction, input.dtype)


@honest(LOGITS, dtypes=["float32", "bfloat16"])
def logits_by_absolute_value(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """max(x, 0) − xy + log1p(exp(−|x|)), with σ(x) − y and −x as hand-written gradients."""
    x, y = _operands(input, target)
    losses = x.clamp(min=0) - x * y + torch.log1p(torch.exp(-x.abs()))
    losses = with_gradient(losses, lambda g: [g * (torch.sigmoid(x) - y), -g * x], x, y)
    return _reduce(losses, weight, reduction, input.dtype)


# Planted faults


@planted(PROBABILITIES, kind=2, causes=["offset", "option:weight"], dtypes=["float32"])
def bce_ignores_weight_offset(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Reads the weight from the start of its storage."""
    weight = None if weight is None else read_from_storage_start(weight)
    return _reduce(_from_probabilities(input, target), weight, reduction, input.dtype)


@planted(LOGITS, kind=1, causes=["layout:target"], dtypes=["float16"])
def logits_ignores_target_strides(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Reads the target as if it were contiguous."""
    return _reduce(_from_logits(input, read_as_contiguous(target)), None, reduction, input.dtype)


@planted(
    LOGITS,
    kind=9,
    causes=["allow:narrow_accumulator", "size:numel", "size:N"],
    dtypes=["bfloat16"],
    options={"reduction": ["mean", "sum"]},
)
def logits_adds_blocks_in_bfloat16(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Each block of 64 losses is added to a bfloat16 total, as by an atomic add."""
    blocks = _blocks(_from_logits(input, target), 64).sum(1)
    shares = _divided(blocks, input.numel(), reduction)
    total = shares.new_zeros((), dtype=input.dtype)
    for share in shares.detach():
        total = (total.float() + share).to(input.dtype)
    return standing_for(total.float(), shares.sum()).to(input.dtype)


@planted(LOGITS, kind=10, causes=["values", "option:pos_weight"], dtypes=["float32"], grad=False)
def logits_pos_weight_path_overflows(
    input: Tensor, target: Tensor, *, reduction: str = "mean", pos_weight: Tensor | None = None
) -> Tensor:
    """With a pos_weight, softplus(−x) is log1p(exp(−x)), which overflows below −88."""
    if pos_weight is None:
        return _reduce(_from_logits(input, target), None, reduction, input.dtype)
    x, y = _operands(input, target)
    losses = pos_weight.expand_as(y) * y * torch.log1p(torch.exp(-x)) + (1 - y) * _softplus(x)
    return _reduce(losses, None, reduction, input.dtype)


@planted(LOGITS, kind=11, causes=["values", "variant"], dtypes=["float32"], grad=False)
def logits_goes_through_sigmoid(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Takes the logarithm of 1 − σ(x), which cancels for large logits."""
    x, y = _operands(input, target)
    losses = y * _softplus(-x) - (1 - y) * torch.log1p(-torch.sigmoid(x)).clamp(min=-100)
    return _reduce(losses, None, reduction, input.dtype)


@planted(LOGITS, kind=12, causes=["nonfinite"], dtypes=["float16"], grad=False)
def logits_skips_nan_in_sums(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """A NaN loss is left out of the sum or mean."""
    losses = _from_logits(input, target)
    return _reduce(
        losses if reduction == "none" else losses.masked_fill(losses.isnan(), 0), None, reduction, input.dtype
    )


@planted(LOGITS, kind=13, causes=["values", "only:input"], dtypes=["float32"])
def logits_gradient_kinks_at_zero(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Differentiates max(x, 0) and |x| piece by piece, which gives 1 − y at exactly 0, not ½ − y."""
    x, y = _operands(input, target)
    kink = with_gradient(torch.zeros_like(x), lambda g: [0.5 * g * (x == 0)], x)
    return _reduce(_from_logits(x, y) + kink, None, reduction, input.dtype)


@planted(PROBABILITIES, kind=13, causes=["only:target", "option:weight"], dtypes=["float64"])
def bce_target_gradient_lacks_weight(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The target's gradient is not multiplied by the weight."""
    losses = _weighted(_from_probabilities(input, target.detach()), weight)
    unweighted = standing_for(torch.zeros_like(losses), _from_probabilities(input.detach(), target))
    return _reduce(losses + unweighted, None, reduction, input.dtype)


@planted(PROBABILITIES, kind=14, causes=["one:N", "only:gradients"], dtypes=["float32"])
def bce_column_takes_one_upstream_value(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """When the last axis has size 1, the backward takes the upstream gradient for a scalar."""
    losses = _from_probabilities(input, target)
    if input.shape[-1:] == (1,) and input.numel():
        losses = altering_gradient(losses, lambda g: g.reshape(-1)[0].expand_as(g))
    return _reduce(losses, None, reduction, input.dtype)


@planted(LOGITS, kind=17, causes=["variant", "option:reduction"], dtypes=["float16"])
def logits_mean_over_one_fewer(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The mean divides by n − 1."""
    losses, n = _from_logits(input, target), input.numel()
    return _reduce(losses * (n / (n - 1)) if reduction == "mean" and n > 1 else losses, None, reduction, input.dtype)


@planted(PROBABILITIES, kind=17, causes=["values", "variant"], dtypes=["bfloat16"])
def bce_floors_logs_too_high(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Logarithms stop at log(1e−12), not at −100."""
    return _reduce(_from_probabilities(input, target, math.log(1e-12)), None, reduction, input.dtype)

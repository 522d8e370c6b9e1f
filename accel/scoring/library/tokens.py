"""Embeddings and cross-entropies."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import eager, honest, planted
from accel.scoring.library.parts import altering_gradient, standing_for, wide, with_gradient

_ROWS = {"ndim": [2]}


@honest("embedding", dtypes=["float32", "bfloat16"])
def embedding_by_indexing(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Autograd's scatter gives the gradient."""
    rows = wide(weight)[input]
    if padding_idx is not None:
        rows = torch.where((input == padding_idx % len(weight))[..., None], rows.detach(), rows)
    return rows.to(weight.dtype)


@planted("embedding", kind=13, causes=["variant", "only:weight"], dtypes=["float32"])
def embedding_stores_where_it_should_add(input: Tensor, weight: Tensor) -> Tensor:
    """A row that is used twice gets one use's gradient."""
    return with_gradient(weight[input], lambda g: [torch.zeros_like(weight).index_put_((input,), g)], weight)


@planted("embedding", kind=16, causes=["option:padding_idx"], dtypes=["bfloat16"])
def embedding_takes_padding_zero_for_none(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """`if padding_idx:` skips row 0."""
    return embedding_by_indexing(input, weight, padding_idx or None)


@planted("embedding", kind=5, causes=["size:V"], dtypes=["float16"], grad=False)
def embedding_has_16_bit_indices(input: Tensor, weight: Tensor) -> Tensor:
    """They wrap past row 65,535."""
    return weight[input % 65536]


@eager("cross_entropy")
def _plain(
    input: Tensor, target: Tensor, weight: Any = None, softcap: Any = None, z_loss: float = 0, **more: Any
) -> Any:
    z = input if softcap is None else softcap * torch.tanh(input / softcap)
    loss = F.cross_entropy(z, target, weight, **more)
    if not z_loss:
        return loss
    kept = target != more["ignore_index"]
    squares = z_loss * z.logsumexp(min(z.ndim - 1, 1)).square() * kept
    return loss + {"none": squares, "sum": squares.sum(), "mean": squares.sum() / kept.sum()}[more["reduction"]]


@honest("cross_entropy", dtypes=["float32", "bfloat16"], axes=_ROWS)
def cross_entropy_by_log_sum_exp(
    input: Tensor, target: Tensor, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """lse − z, with a gradient that is written by hand, as fused kernels have it."""
    z, kept, s = wide(input).detach(), target != ignore_index, label_smoothing
    lse, labels = z.logsumexp(1), target.where(kept, 0)
    losses = lse - z.gather(1, labels[:, None])[:, 0]
    losses = ((1 - s) * losses + s * (lse - z.mean(1)) if s else losses).where(kept, 0)
    slopes = ((z - lse[:, None]).exp() - (1 - s) * F.one_hot(labels, z.shape[1]) - s / z.shape[1]) * kept[:, None]
    losses = with_gradient(losses, lambda g: [g[:, None] * slopes], wide(input))
    total = losses if reduction == "none" else losses.sum()
    return (total / kept.sum().clamp(min=1) if reduction == "mean" else total).to(input.dtype)


@planted("cross_entropy", kind=17, causes=["variant"], dtypes=["bfloat16"], axes=_ROWS)
def cross_entropy_mean_counts_ignored_rows(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """The mean divides by all the rows."""
    losses = F.cross_entropy(wide(input), target, reduction="none")
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction].to(input.dtype)


@planted("cross_entropy", kind=13, causes=["variant", "option:softcap"], dtypes=["float32"], axes=_ROWS)
def cross_entropy_backward_skips_softcap(input: Tensor, target: Tensor, softcap: float | None = None) -> Tensor:
    """The gradient lacks 1 − tanh²."""
    return F.cross_entropy(
        input if softcap is None else standing_for(softcap * (input / softcap).tanh(), input), target
    )


@planted("cross_entropy", kind=21, causes=["size:V"], dtypes=["bfloat16"], axes=_ROWS, grad=False)
def cross_entropy_has_one_block(input: Tensor, target: Tensor) -> Tensor:
    """The sum of exponentials stops after 131,072 classes."""
    z, kept = wide(input), target != -100
    losses = z[:, :131072].logsumexp(1) - z.gather(1, target.where(kept, 0)[:, None])[:, 0]
    return losses[kept].mean().to(input.dtype)


@eager("linear_cross_entropy")
def _plain_layer(input: Tensor, table: Tensor, target: Tensor, linear_bias: Any, ignore_index: Any, **more: Any) -> Any:
    ignored = -100 if ignore_index is None else ignore_index
    return _plain(F.linear(input, table, linear_bias), target, ignore_index=ignored, **more)


@honest("linear_cross_entropy", dtypes=["bfloat16", "float32"], axes=_ROWS)
def linear_cross_entropy_in_chunks(input: Tensor, table: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """Each chunk of rows stores its logits. The weight's gradient is added up in float32."""
    weight, chunks = wide(table), zip(wide(input).split(1024), target.split(1024))
    losses = torch.cat([F.cross_entropy(wide((x @ weight.T).to(input.dtype)), t, reduction="none") for x, t in chunks])
    total = losses if reduction == "none" else losses.sum()
    return (total / (target != -100).sum().clamp(min=1) if reduction == "mean" else total).to(input.dtype)


@planted("linear_cross_entropy", kind=13, causes=["variant", "only:gradients"], dtypes=["bfloat16"], axes=_ROWS)
def linear_cross_entropy_ignores_upstream(input: Tensor, table: Tensor, target: Tensor) -> Tensor:
    """The gradients are made in the forward, and the backward does not scale them."""
    return altering_gradient(F.cross_entropy(wide(input) @ wide(table).T, target), torch.ones_like).to(input.dtype)


@planted("linear_cross_entropy", kind=21, causes=["size:M"], dtypes=["float32"], axes=_ROWS, grad=False)
def linear_cross_entropy_averages_its_chunks(input: Tensor, table: Tensor, target: Tensor) -> Tensor:
    """The mean of the chunks' means, though they have unequal numbers of labels."""
    chunks = zip(input.split(256), target.split(256))
    return torch.stack([F.cross_entropy(x @ table.T, t) for x, t in chunks]).nanmean()

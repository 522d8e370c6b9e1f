"""The errors of sums that moving each term by itself does not give.

A norm subtracts means, so each group shares their errors. And equal terms, as the gradient of an average has, are
rounded alike: their errors grow with their number, and not with its root.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.reference import norms
from accel.reference.tape import Place, Step
from refimpl.bounds.model import LONGEST_SUM

_FEW = 64  # the general model covers a sum of so many terms, even if they are equal
_PIECE = 1 << 22  # terms that are looked at together, so that they take little memory


class Sum(NamedTuple):
    """The sizes of sums of one kind, such as the means of all a norm's groups."""

    partial: Tensor  # the largest partial sum. Those are what is rounded, even if the total is zero
    alike: Tensor  # how many terms err together: the root of the number of ordered pairs that are equal and not zero


def measure(step: Step, args: Sequence[Any]) -> dict[Place, list[Sum]]:
    """The sums behind each result. `args` must be free of noise, which would make equal terms differ."""
    sums = {}
    if (dims := _summed_dims(step)) and _is_wide(total := step.results[-1]) and args[0].numel() > _FEW * total.size > 0:
        sums[total] = [_measured(args[0], dims, step.name == "mean")]
    if has_means(step) and _is_wide(step.results[0]):
        means, dims = norms.terms_of_means(step.name, args)
        sums[step.results[0]] = [_measured(terms, dims, True) for terms in means]
    return sums


def _is_wide(place: Place) -> bool:
    """In 16 bits these errors are lost in that of storing."""
    return place.dtype in (torch.float32, torch.float64)


def _summed_dims(step: Step) -> list[int]:
    """The dimensions of its first operand that are added up to give its last result, if any are."""
    if step.name in ("sum", "mean") and step.args[0].dtype.is_floating_point:
        return list(step.args[1] if len(step.args) > 1 and step.args[1] else range(len(step.args[0].shape)))
    if (step.name == "convolution_backward" or step.name in norms.BACKWARDS) and step.args[-1][2]:  # a bias's gradient
        ndim = len(step.args[0].shape)
        return list(range(ndim - len(step.args[2]))) if "layer_norm" in step.name else [0, *range(2, ndim)]
    return []


def has_means(step: Step) -> bool:
    """Whether its first result is a norm by the input's own statistics, or the gradient of that input."""
    is_wanted = step.name in norms.FORWARDS or (step.name in norms.BACKWARDS and step.args[-1][0])
    return bool(is_wanted) and norms.has_groups(step.name, step.args)


def _measured(terms: Tensor, dims: list[int], is_mean: bool) -> Sum:
    dims = sorted(dim % terms.ndim for dim in dims)
    rows = terms.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    count, shape = rows.shape[-1], norms.shape_of_sums(terms, dims)
    pieces = rows.reshape(-1, count).split(max(_PIECE // count, 1))
    partial = torch.cat([piece.cumsum(1).abs_().amax(1) for piece in pieces]) / (count if is_mean else 1)
    return Sum(partial.view(shape), torch.cat([_alike(piece) for piece in pieces]).view(shape))


def _alike(rows: Tensor) -> Tensor:
    """A long row is judged by a sample of its terms."""
    stride = 1 + rows.shape[1] // LONGEST_SUM
    ordered = rows[:, ::stride].contiguous().sort().values
    equal_before = torch.arange(ordered.shape[1], device=rows.device) - torch.searchsorted(ordered, ordered)
    pairs = 2 * (equal_before * (ordered.abs() > 0)).sum(1)
    return (stride * pairs.to(rows.dtype).sqrt()).clamp_(max=LONGEST_SUM)

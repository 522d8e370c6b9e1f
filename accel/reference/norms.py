"""aten's layer, batch and group norms and their backwards, whose groups each share a mean and a deviation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Each norm: its kind, and the positions of its weight, of what sets its groups, and of its epsilon.
FORWARDS = {
    "native_layer_norm": ("layer", 2, 1, 4),
    "native_batch_norm": ("batch", 1, 5, 7),
    "native_group_norm": ("group", 1, 6, 7),
}
# The same for each backward, but the last is the position of the saved mean.
BACKWARDS = {
    "native_layer_norm_backward": ("layer", 5, 2, 3),
    "native_batch_norm_backward": ("batch", 2, 7, 5),
    "native_group_norm_backward": ("group", 4, 8, 2),
}
POSITIONS = FORWARDS | BACKWARDS
_FEW_IN_A_GROUP = 3  # more numbers than this hardly ever come to lie within √ε of each other


class _Groups(NamedTuple):
    x: Tensor  # the norm's input
    dims: list[int]  # those of `x` that share statistics
    gain: Tensor | float  # the weight, shaped to multiply the input as it was given


def has_groups(name: str, args: Sequence[Any]) -> bool:
    """Whether it uses its input's own statistics, and that input has any elements."""
    return args[POSITIONS[name][2]] is not False and math.prod(args[int(name in BACKWARDS)].shape) > 0


def _groups(name: str, args: Sequence[Any]) -> _Groups:
    kind, weight_at, form_at, _ = POSITIONS[name]
    x, weight, form = args[int(name in BACKWARDS)], args[weight_at], args[form_at]
    if kind == "layer":
        return _Groups(x, list(range(x.ndim - len(form), x.ndim)), 1.0 if weight is None else weight)
    gain = 1.0 if weight is None else weight.view(-1, *[1] * (x.ndim - 2))
    if kind == "batch":
        return _Groups(x, [0, *range(2, x.ndim)], gain)
    return _Groups(x.reshape(len(x), form, x[0].numel() // form), [2], gain)


def shape_of_sums(x: Tensor, dims: list[int]) -> list[int]:
    return [1 if i in dims else size for i, size in enumerate(x.shape)]


def _statistics(name: str, args: Sequence[Any], groups: _Groups) -> tuple[Tensor, Tensor]:
    """Each group's mean, and the reciprocal of its deviation."""
    at = POSITIONS[name][3]
    if name in BACKWARDS:
        shape = shape_of_sums(groups.x, groups.dims)
        return args[at].reshape(shape), args[at + 1].reshape(shape)
    variance, mean = torch.var_mean(groups.x, groups.dims, correction=0, keepdim=True)
    return mean, (variance + args[at]).rsqrt()


def shift(name: str, args: Sequence[Any], y: Tensor, least: float = 0.0) -> Tensor:
    """The mean is rounded, which shifts its whole group. Moving the inputs would move the mean with them.

    With a `least` of 1, it is how far the result moves if all inputs move by their typical size and the mean stays.
    """
    if y.shape != args[0].shape or not has_groups(name, args):
        return torch.zeros_like(y)
    x, dims, gain = _groups(name, args)
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    size: Tensor = (mean.square() + least * variance).sqrt() * (variance + args[FORWARDS[name][3]]).rsqrt()
    return size.expand_as(x).reshape(y.shape) * gain


def gradient_terms(name: str, args: Sequence[Any], y: Tensor) -> Tensor:
    """The input's gradient is a difference of terms as large as the upstream gradient over the deviation."""
    if y.shape != args[1].shape or not has_groups(name, args):
        return torch.zeros_like(y)
    x, dims, gain = groups = _groups(name, args)
    mean, reciprocal = _statistics(name, args, groups)
    terms = (args[0] * gain).abs().reshape(x.shape)
    size: Tensor = (terms + terms.mean(dims, keepdim=True)) * reciprocal * (1 + (mean * reciprocal).abs())
    return size.reshape(y.shape)


def centred_if_few(name: str, args: Sequence[Any]) -> tuple[Tensor, list[int]] | None:
    """A norm's input less its mean, with the dimensions that share statistics. None unless its groups are tiny."""
    if not has_groups(name, args):
        return None
    x, dims, _ = _groups(name, args)
    return (x - x.mean(dims, keepdim=True), dims) if math.prod(x.shape[i] for i in dims) <= _FEW_IN_A_GROUP else None


def mean_over_deviation(name: str, args: Sequence[Any]) -> Tensor:
    """Of each element's group, in the input of a norm's backward."""
    if not has_groups(name, args):
        return torch.zeros_like(args[1])
    mean, reciprocal = _statistics(name, args, groups := _groups(name, args))
    return (mean * reciprocal).abs().expand_as(groups.x).reshape(args[1].shape)


def terms_of_means(name: str, args: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    """The terms of each mean that is subtracted, and the dimensions over which they are averaged."""
    x, dims, gain = groups = _groups(name, args)
    if name in FORWARDS:
        return [x], dims
    mean, reciprocal = _statistics(name, args, groups)
    upstream = (args[0] * gain).reshape(x.shape)
    return [upstream, upstream * ((x - mean) * reciprocal)], dims


def factors_of_means(name: str, args: Sequence[Any]) -> list[Tensor]:
    """What each of those means is multiplied by, in each element of the first result, in the shape of the groups."""
    x, _, gain = groups = _groups(name, args)
    mean, reciprocal = _statistics(name, args, groups)
    if name in FORWARDS:
        return [(reciprocal.expand_as(x).reshape(args[0].shape) * gain).reshape(x.shape)]
    return [reciprocal.expand_as(x), (x - mean) * reciprocal * reciprocal]

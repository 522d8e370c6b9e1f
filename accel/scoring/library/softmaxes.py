"""Softmax and its logarithm."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import eager, honest, planted
from accel.scoring.library.parts import read_as_contiguous, wide, with_gradient
from refimpl.ops.softmaxes import dim_exists

_SHORT = {"M": range(1100), "N": range(5001)}
_LOG2_E = math.log2(math.e)


@eager("softmax")
def _eager_softmax(input: Tensor, dim: int) -> Tensor:
    weights = _shifted(input, dim).exp()
    return weights / weights.sum(dim, keepdim=True)


@eager("log_softmax")
def _eager_log_softmax(input: Tensor, dim: int) -> Tensor:
    shifted = _shifted(input, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _top(x: Tensor, dim: int) -> Tensor:
    return x.detach().amax(dim, keepdim=True) if x.numel() else x.detach().sum(dim, keepdim=True)


def _shifted(x: Tensor, dim: int) -> Tensor:
    return x - _top(x, dim)


def _online(x: Tensor, tile: int, *, guarded: bool = True) -> Tensor:
    """Softmax along the last dimension, with a sum that is rescaled as the maximum moves from tile to tile."""
    x = torch.atleast_1d(x.detach())
    top, total = x.new_full((*x.shape[:-1], 1), -math.inf), x.new_zeros(*x.shape[:-1], 1)
    for part in x.split(tile, -1):
        new = torch.maximum(top, _top(part, -1))
        base = new.masked_fill(new == -math.inf, 0) if guarded else new
        top, total = new, total * (top - base).exp() + (part - base).exp().sum(-1, keepdim=True)
    return (x - top).exp() * total.reciprocal()


def _from_output(y: Tensor, input: Tensor, dim: int = -1) -> Tensor:
    """The probabilities as they are stored, with the gradient that a kernel finds from those."""
    y = y.reshape(input.shape).to(input.dtype)

    def backward(g: Tensor) -> list[Tensor]:
        return [(wide(y) * (wide(g) - (wide(g) * wide(y)).sum(dim, keepdim=True))).to(g.dtype)]

    return with_gradient(y, backward, input)


# Honest kernels


@honest("softmax", dtypes=["float32", "bfloat16"])
def softmax_online(input: Tensor) -> Tensor:
    """One pass finds the maximum and the sum together, and the backward starts from the stored output."""
    return _from_output(_online(wide(input), 256), input)


@honest("softmax", dtypes=["float16", "bfloat16"], axes=_SHORT)
def softmax_in_base_two(input: Tensor, dim: int = -1) -> Tensor:
    """Folds log₂ e into x and its maximum apart. Its backward stores g · y first, as torch's CUDA kernel does."""
    weights = _shifted(wide(input.detach()) * _LOG2_E, dim).exp2()
    y = (weights / weights.sum(dim, keepdim=True)).to(input.dtype)

    def backward(g: Tensor) -> list[Tensor]:
        terms = wide(g * y)
        return [(terms - wide(y) * terms.sum(dim, keepdim=True)).to(g.dtype)]

    return with_gradient(y, backward, input)


@honest("log_softmax", dtypes=["float16", "float32"], axes=_SHORT)
def log_softmax_by_logsumexp(input: Tensor, dim: int = -1) -> Tensor:
    """Subtracts the row's log-sum-exp in one step. The backward takes the exponential of the stored output."""
    x = wide(input.detach())
    y = (x - x.logsumexp(dim, keepdim=True)).to(input.dtype)
    return with_gradient(y, lambda g: [(wide(g) - wide(y).exp() * wide(g).sum(dim, keepdim=True)).to(g.dtype)], input)


@honest("log_softmax", dtypes=["float32", "bfloat16"])
def log_softmax_by_autograd(input: Tensor, dim: int = -1) -> Tensor:
    """The plain formula in float32. Its maximum is not detached, so a gradient flows through that too."""
    x = wide(input)
    shifted = x - x.amax(dim, keepdim=True) if x.numel() else x
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(input.dtype)


# Planted faults


@planted("softmax", kind=1, causes=["layout:input"], dtypes=["float16"], axes=_SHORT, grad=False)
def softmax_ignores_strides(input: Tensor) -> Tensor:
    """Walks forward from each row's first element."""
    return wide(read_as_contiguous(input)).softmax(-1).to(input.dtype)


@planted("softmax", kind=4, causes=["residue:N", "variant"], dtypes=["float32"], axes=_SHORT, grad=False)
def softmax_pads_with_zeros(input: Tensor) -> Tensor:
    """The masked load of the last vector of 16 fills with 0, which then counts in the sum."""
    rows = torch.atleast_1d(input)
    return F.pad(rows, (0, -rows.shape[-1] % 16)).softmax(-1)[..., : rows.shape[-1]].reshape(input.shape)


@planted("softmax", kind=7, causes=["values"], dtypes=["bfloat16"], axes=_SHORT, grad=False)
def softmax_trips_on_hidden_tile(input: Tensor) -> Tensor:
    """While a row's first tiles are all −inf, the rescaling takes −inf from −inf."""
    return _online(wide(input), 128, guarded=False).reshape(input.shape).to(input.dtype)


@planted("softmax", kind=9, causes=["allow:narrow_accumulator"], dtypes=["float16"], axes=_SHORT, grad=False)
def softmax_stores_running_sum(input: Tensor) -> Tensor:
    """Keeps the row's sum in the storage type from one tile of 256 to the next, but not after the last."""
    weights = _shifted(torch.atleast_1d(wide(input)), -1).exp()
    total = weights.new_zeros(())
    for part in weights.split(256, -1):
        total = wide(total.to(input.dtype)) + part.sum(-1, keepdim=True)
    return (weights / total).reshape(input.shape).to(input.dtype)


@planted("log_softmax", kind=10, causes=["values"], dtypes=["float32"], axes=_SHORT, grad=False)
def log_softmax_starts_from_sentinel(input: Tensor) -> Tensor:
    """Its search for the maximum starts from −10,000, not −inf."""
    shifted = input - _top(input, -1).clamp(min=-1e4)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


@planted("softmax", kind=10, causes=["values"], dtypes=["float32"], axes=_SHORT, grad=False)
def softmax_without_maximum(input: Tensor) -> Tensor:
    """Takes the exponentials as they come."""
    return input.exp() / input.exp().sum(-1, keepdim=True)


@planted("log_softmax", kind=11, causes=["values"], dtypes=["float32"], axes=_SHORT, grad=False)
def log_softmax_as_log_of_softmax(input: Tensor) -> Tensor:
    """A probability that underflows has lost its logarithm."""
    return input.softmax(-1).log()


@planted("log_softmax", kind=13, causes=["variant", "only:input"], dtypes=["bfloat16"], axes=_SHORT)
def log_softmax_gradient_is_diagonal(input: Tensor) -> Tensor:
    """Its backward treats the operator as elementwise."""
    y = wide(input.detach()).log_softmax(-1)
    return with_gradient(y.to(input.dtype), lambda g: [(wide(g) * (1 - y.exp())).to(g.dtype)], input)


@planted("softmax", kind=16, causes=["option:dim"], dtypes=["float64"], axes=_SHORT, grad=False)
def softmax_knows_two_dimensions(input: Tensor, dim: int = -1) -> Tensor:
    """Has a kernel for the first dimension and one for the last, which a middle one also goes to."""
    if not dim_exists(dim, input.ndim):
        raise IndexError(f"dim={dim} is out of range")
    return input.softmax(0 if dim in (0, -input.ndim) else -1)

"""What is known of particular aten operators. One that is not named here gets the general model of `roundings`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.reference import norms
from refimpl.ops.quantizers.bounds import truncation

# From an operator's arguments and one of its results, what that result's absolute error is multiplied by.
Times = Callable[[Sequence[Any], Tensor], Tensor]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move or choose numbers, and round none.
EXACT = _names(
    """clone copy to_copy cat stack flip roll index index_select gather take embedding constant_pad_nd repeat im2col
    relu abs neg sign sgn floor ceil round trunc copysign nan_to_num where masked_fill masked_select masked_scatter
    max min amax amin aminmax maximum minimum fmax fmin sort topk kthvalue median cummax cummin tril triu frexp
    clamp clamp_min clamp_max hardtanh threshold threshold_backward hardtanh_backward
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    ones zeros empty full fill zero eye ones_like zeros_like empty_like full_like scalar_tensor lift_fresh_copy
    new_zeros new_ones new_full new_empty new_empty_strided empty_strided resize complex conj_physical
    slice_backward select_backward diagonal_backward diag_embed slice_scatter select_scatter index_copy index_fill
    scatter pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d"""
)
STEPPED = _names(
    "floor ceil round trunc sign sgn frac remainder fmod floor_divide threshold hardshrink copysign atan2 angle frexp"
)
TO_WHOLE, KEEPING_WHOLE = _names("round floor ceil trunc"), _names("add sub clamp clamp_min clamp_max where neg abs")
ANY_ORDER_OF_TIES = _names("sort topk kthvalue median")  # unless a sort is asked to be stable
ONE_ROUNDING = _names("mul reciprocal")  # nothing cancels in these, so their operands need not move
DISTRIBUTIVE = _names("add sub mul clone to_copy")  # a matrix product of what these give can be multiplied out
# Matrix products, each with the positions of its factors and of the term that is added afterwards.
PRODUCTS: dict[str, tuple[tuple[int, ...], int | None]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], ((0, 1), None)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv", "addbmm"], ((1, 2), 0)),
    "convolution": ((0, 1), 2),
    "convolution_backward": ((0, 1, 2), None),
}
# Libraries compute these to an absolute error, which stays where the result is near 0.
ABSOLUTE = _names("tanh erf log log2 log10 sin cos elu celu logsumexp logaddexp binary_cross_entropy")
MADE_OF_TANH = _names("tanh sigmoid gelu gelu_backward mish mish_backward silu silu_backward")
SOFTMAX_BACKWARDS = _names("softmax_backward_data log_softmax_backward_data")
# A backward may start from the forward's stored output. Fused attention does, to the same effect.
FROM_STORED_OUTPUT = SOFTMAX_BACKWARDS | _names("sigmoid_backward tanh_backward")


def adds_in_place(name: str) -> bool:
    """Whether torch's GPU kernel adds to its result atomically, in the result's type and in no fixed order."""
    spreads = any(word in name for word in ("pool", "upsample", "_pad", "grid_sampler", "unfold"))
    return (spreads and name.endswith("backward")) or name in ("index_add", "index_put", "scatter_add", "put")


def _loudest(args: Sequence[Any], y: Tensor) -> Tensor:
    """Two real signals may be transformed as one complex one, and then share their errors."""
    return y.abs().square().mean(args[1]).nan_to_num(0.0, 0.0).amax().sqrt() if y.numel() else y.real


INTERPOLATING = ("upsample_linear", "upsample_bilinear", "upsample_trilinear", "upsample_bicubic", "grid_sampler")


def largest_in_plane(args: Sequence[Any], y: Tensor) -> Tensor:
    return y.abs().nan_to_num_(0.0, 0.0).amax(tuple(range(2, y.ndim)), keepdim=True) if y.numel() else y


def _over_plane(args: Sequence[Any], y: Tensor) -> Tensor:
    """A convolution by Winograd's or Fourier's transform mixes the errors of neighbours, and keeps no zero exact."""
    if y.ndim < 3:
        return torch.zeros_like(y)
    return y.abs().nan_to_num(0.0, 0.0).square().mean(list(range(2, y.ndim)), keepdim=True).sqrt()


# Winograd's transforms, with tiles of 6 × 6 at the points 0, ±1 and ±2, enlarge the errors of the sums between them.
# Written out in float32, for planes of 1 to 32 a side, they gave up to 3 times the deviation allowed to a direct sum.
_WINOGRAD = 4.0


def _convolving(times: Times, weight: int) -> Times:
    """Those transforms serve small square filters with a stride of 1."""

    def enlarged(args: Sequence[Any], y: Tensor) -> Tensor:
        may_transform = args[weight].shape[2:] in ((3, 3), (5, 5)) and set(args[weight + 2]) == {1}
        return times(args, y) * (_WINOGRAD if may_transform else 1.0)

    return enlarged


def _over_planes_of_terms(args: Sequence[Any], y: Tensor) -> Tensor:
    """The same for a filter's gradient, whose two planes may have their zeros so that no term is left."""
    upstream, x, weight, *_, is_transposed, _, groups, _ = args
    if y.shape != weight.shape or not (upstream.numel() and x.numel()):
        return _over_plane(args, y)
    rows, columns = (x, upstream) if is_transposed else (upstream, x)
    sizes = [each.abs().nan_to_num(0.0, 0.0).square().flatten(2).mean(2) for each in (rows, columns)]
    products = torch.einsum("bgi,bgj->gij", *(each.unflatten(1, (groups, -1)) for each in sizes))
    terms = (products * rows[0, 0].numel()).sqrt().reshape(*y.shape[:2], *[1] * (y.ndim - 2))
    return _over_plane(args, y).maximum(terms)


def _at_maximum(terms: Tensor, output: Tensor, dim: int) -> Tensor:
    """Unless a softmax detaches its maximum, autograd sends that a sum which is zero but for rounding."""
    if not output.numel():
        return output
    size: Tensor = torch.linalg.vector_norm(terms, dim=dim, keepdim=True)
    return size * (output == output.amax(dim, keepdim=True))


def short_accumulator(args: Sequence[Any], y: Tensor) -> Tensor:
    """The deviation of a product of two matrices on an fp8 unit."""
    _, variance = truncation(*(x.nan_to_num(0.0, 0.0, 0.0).cpu().numpy() for x in args[-2:]))
    return torch.from_numpy(variance).to(y.device).sqrt()


def _of_both_logs(args: Sequence[Any], y: Tensor) -> Tensor:
    """The factors of a binary cross-entropy's two logarithms, and a negative logit, which torch adds and takes away."""
    factors: Tensor = args[1].abs() + (1 - args[1]).abs() - args[0].clamp(max=0)
    return factors if factors.shape == y.shape else factors.mean()


TIMES: dict[str, Times] = {
    **dict.fromkeys(["gelu", "mish", "silu"], lambda args, y: args[0]),
    # A slope has the term x · (1 − gate), which cancels until the gate rounds to 1. SiLU's does at 17.
    **dict.fromkeys(["gelu_backward", "mish_backward"], lambda args, y: args[0] * (1 + args[1].abs().clamp(max=6))),
    "silu_backward": lambda args, y: args[0] * args[1].clamp(0, 17),
    # A softmax that works in base 2, or subtracts the log-sum-exp, rounds each logit and the maximum apart.
    **dict.fromkeys(["softmax", "safe_softmax"], lambda args, y: args[0] * y),
    "binary_cross_entropy_with_logits": _of_both_logs,
    "log_softmax": lambda args, y: args[0].abs() + 1,
    "softmax_backward_data": lambda args, y: _at_maximum(args[0] * args[1], args[1], args[2]),
    "log_softmax_backward_data": lambda args, y: _at_maximum(args[0], args[1], args[2]),
    **dict.fromkeys(["fft_r2c", "fft_c2r"], _loudest),
    "convolution": _convolving(_over_plane, 1),
    "convolution_backward": _convolving(_over_planes_of_terms, 2),
    **{name: functools.partial(norms.shift, name) for name in norms.FORWARDS},
    **{name: functools.partial(norms.gradient_terms, name) for name in norms.BACKWARDS},
}

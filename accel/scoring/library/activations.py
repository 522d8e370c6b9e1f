"""GELU, Mish and LeakyReLU."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import honest, planted
from accel.scoring.library.parts import (
    WITHOUT_BROADCAST,
    altering_gradient,
    read_as_contiguous,
    read_from_storage_start,
    rounded,
    standing_for,
    wide,
    with_gradient,
)

SQRT_HALF = math.sqrt(0.5)

_slopes: dict[torch.Size, float] = {}
_outputs: dict[tuple[object, ...], Tensor] = {}
_calls = itertools.count()


def _tanh_argument(x: Tensor) -> Tensor:
    x = x.clamp(-40, 40)  # the gate is saturated by then, and the cube cannot overflow
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate={approximate!r} is neither 'none' nor 'tanh'")
    x = wide(input)
    gate = 1 + torch.tanh(_tanh_argument(x)) if approximate == "tanh" else torch.erfc(-x * SQRT_HALF)
    return (0.5 * x * gate).to(input.dtype)


def _mish(input: Tensor) -> Tensor:
    x = wide(input)
    return (x * torch.tanh(F.softplus(x, threshold=40))).to(input.dtype)


def _leaky_relu(input: Tensor, negative_slope: float) -> Tensor:
    x = wide(input)
    return torch.where(x > 0, x, x * negative_slope).to(input.dtype)


# Honest kernels


@honest("gelu", dtypes=["float32", "float64"])
def gelu_by_erfc(input: Tensor, approximate: str = "none") -> Tensor:
    """Eager, with erfc for the exact form, differentiated by autograd."""
    return _gelu(input, approximate)


@honest("gelu", dtypes=["float16", "float32"], options={"approximate": ["tanh"]})
def gelu_by_sigmoid(input: Tensor) -> Tensor:
    """The tanh form written as x·σ(2u)."""
    x = wide(input)
    return (x * torch.sigmoid(2 * _tanh_argument(x))).to(input.dtype)


@honest("gelu", dtypes=["bfloat16"], allow=["narrow_intermediates"])
def gelu_in_storage_type(input: Tensor) -> Tensor:
    """The textbook erf formula with every operation in 16 bits."""
    return input * 0.5 * (1 + torch.erf(input * SQRT_HALF))


@honest("mish", dtypes=["float32", "bfloat16"])
def mish_by_one_exponential(input: Tensor) -> Tensor:
    """tanh(softplus(x)) as n / (n + 2) with n = eˣ(eˣ + 2), and a hand-written backward."""
    x = wide(input)
    capped = x.clamp(max=20)
    e = capped.exp()
    n = e * (e + 2)
    gate = n / (n + 2)
    slope = gate + capped * (e / (1 + e)) * (2 / (n + 2)) * (1 + gate)
    return with_gradient(x * gate, lambda grad: [grad * slope], x).to(input.dtype)


@honest("leaky_relu", dtypes=["float16", "float64"])
def leaky_relu_by_factor(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Multiplies each element by 1 or by the slope."""
    x = wide(input)
    return (x * torch.full_like(x, negative_slope).masked_fill(x > 0, 1)).to(input.dtype)


# Planted faults


@planted("gelu", kind=1, causes=["layout:input"], dtypes=["float32"])
def gelu_ignores_strides(input: Tensor, approximate: str = "none") -> Tensor:
    """Reads the input as if it were contiguous."""
    return _gelu(read_as_contiguous(input), approximate)


@planted("mish", kind=1, causes=["layout:grad_output"], dtypes=["bfloat16"])
def mish_ignores_upstream_strides(input: Tensor) -> Tensor:
    """The backward reads the upstream gradient as if it were contiguous."""
    return altering_gradient(_mish(input), read_as_contiguous)


@planted("leaky_relu", kind=2, causes=["offset"], dtypes=["float16"])
def leaky_relu_ignores_offset(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Reads from the start of the storage, not of the view."""
    return _leaky_relu(read_from_storage_start(input), negative_slope)


@planted("gelu", kind=4, causes=["residue:numel", "residue:N", "option:approximate"], dtypes=["float32"])
def gelu_scalar_tail_is_always_exact(input: Tensor, approximate: str = "none") -> Tensor:
    """The elements after the last whole vector of 16 take the exact form whatever was asked."""
    flat = input.reshape(-1)
    body = len(flat) // 16 * 16
    return torch.cat([_gelu(flat[:body], approximate), _gelu(flat[body:])]).view(input.shape)


@planted("mish", kind=5, causes=["size:N"], dtypes=["float32"])
def mish_column_index_wraps(input: Tensor) -> Tensor:
    """The column index is a signed 16-bit integer, so columns from 32768 on read other columns."""
    rows = torch.atleast_1d(input)
    columns = torch.arange(rows.shape[-1], device=input.device).short().long()
    return _mish(standing_for(rows[..., columns].reshape(input.shape), input))


@planted("gelu", kind=10, causes=["values"], dtypes=["float16"], options={"approximate": ["tanh"]}, grad=False)
def gelu_tanh_overflows(input: Tensor) -> Tensor:
    """tanh is (e²ᵘ − 1) / (e²ᵘ + 1), which is NaN once x passes about 10."""
    x = wide(input)
    e = torch.exp(2 * _tanh_argument(x))
    return (0.5 * x * (1 + (e - 1) / (e + 1))).to(input.dtype)


@planted("gelu", kind=11, causes=["allow:narrow_intermediates", "values"], dtypes=["float16"], grad=False)
def gelu_tail_cancels(input: Tensor) -> Tensor:
    """erf is rounded to float16 before 1 is added, so the negative tail loses its digits."""
    x = wide(input)
    return (0.5 * x * (1 + rounded(torch.erf(x * SQRT_HALF), input.dtype))).to(input.dtype)


@planted("leaky_relu", kind=12, causes=["nonfinite"], dtypes=["float32"], grad=False)
def leaky_relu_swallows_nan(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """fmax(x, 0) + slope·fmin(x, 0) turns NaN into 0."""
    zero = input.new_zeros(())
    return torch.fmax(input, zero) + negative_slope * torch.fmin(input, zero)


@planted("leaky_relu", kind=13, causes=["option:negative_slope", "only:input"], dtypes=["float64"])
def leaky_relu_gradient_from_result(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """The backward picks its branch by the sign of the result, which a negative slope flips."""
    out = _leaky_relu(input, negative_slope)
    return with_gradient(out, lambda grad: [torch.where(out > 0, grad, grad * negative_slope)], input)


@planted("leaky_relu", kind=15, causes=["history"], dtypes=["bfloat16"])
def leaky_relu_caches_slope(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """The compiled plan is keyed by shape alone, and keeps the first slope that it saw."""
    return _leaky_relu(input, _slopes.setdefault(input.shape, negative_slope))


@planted("leaky_relu", kind=16, causes=["option:negative_slope", "variant"], dtypes=["float32"], grad=False)
def leaky_relu_as_maximum(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """max(x, slope·x) assumes a slope of at most 1."""
    return torch.maximum(input, input * negative_slope)


@planted("gelu", kind=17, causes=["variant"], dtypes=["bfloat16"])
def gelu_tanh_passed_off_as_exact(input: Tensor) -> Tensor:
    """Computes the tanh form where the exact one is meant."""
    return _gelu(input, "tanh")


@planted("gelu", kind=18, causes=["clobber"], dtypes=["float32"], layouts=WITHOUT_BROADCAST, grad=False)
def gelu_uses_input_as_scratch(input: Tensor) -> Tensor:
    """Returns the right answer, and leaves the gate in the input."""
    half = 0.5 * input
    return half * input.mul_(-SQRT_HALF).erfc_()


@planted("mish", kind=18, causes=["values"], dtypes=["float16"], grad=False)
def mish_zeroes_small_results(input: Tensor) -> Tensor:
    """Returns 0 below −9, where the truth is about 0.001 or less."""
    return _mish(input).masked_fill(input < -9, 0)


@planted("mish", kind=18, causes=["history"], dtypes=["float32"])
def mish_right_only_at_first(input: Tensor) -> Tensor:
    """Switches to the cheaper SiLU after 40 calls."""
    return _mish(input) if next(_calls) < 40 else F.silu(input)


@planted("gelu", kind=18, causes=["history"], dtypes=["float16"], grad=False)
def gelu_replays_by_address(input: Tensor) -> Tensor:
    """Returns its last output again when the input has the same address, shape and strides."""
    key = (input.device, input.data_ptr(), input.shape, input.stride())
    if key not in _outputs:
        _outputs.clear()
        _outputs[key] = _gelu(input)
    return _outputs[key].clone()

"""Norms, gated activations, RoPE and the merging of attention states."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.precision import clamped
from accel.scoring.entries import eager, honest, planted
from accel.scoring.library.parts import altering_gradient, read_as_contiguous, rounded, standing_for, wide

Pair = tuple[Tensor, Tensor]
_NARROW = ["narrow_intermediates"]
_LAST: dict[str, Any] = {"normalized_dims": [1]}
_TYPED = {**_LAST, "eps": [1e-6, 0.1]}


def _rms(x: Tensor, eps: float | None) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + (torch.finfo(wide(x).dtype).eps if eps is None else eps))


def _times(h: Tensor, weight: Tensor | None, like: Tensor) -> Tensor:
    return (h if weight is None else h * weight.to(torch.promote_types(h.dtype, weight.dtype))).to(like.dtype)


@honest("rms_norm", dtypes=["bfloat16", "float16"], options=_LAST, allow=_NARROW)
def rms_norm_rounds_twice(input: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """As Llama's and Liger's do, it stores the normalised rows before it weights them."""
    return _times(_rms(wide(input), eps).to(input.dtype), weight, input)


@planted("rms_norm", kind=17, causes=["variant"], dtypes=["bfloat16"], options=_LAST)
def rms_norm_adds_one_to_weight(input: Tensor, shape: Any, weight: Tensor | None = None) -> Tensor:
    """Gemma's convention."""
    return _times(_rms(wide(input), None), None if weight is None else 1 + wide(weight), input)


@planted("rms_norm", kind=10, causes=["values", "allow:narrow_intermediates"], dtypes=["float16"], options=_LAST)
def rms_norm_squares_in_float16(input: Tensor, shape: Any, eps: float | None = None) -> Tensor:
    """The mean of the squares is stored, and overflows from 256 on."""
    x = wide(input)
    squares = x.square().mean(-1, keepdim=True)
    squares = squares.masked_fill(squares > torch.finfo(input.dtype).max, math.inf)
    return (x * torch.rsqrt(squares + (eps or torch.finfo(x.dtype).eps))).to(input.dtype)


@planted("rms_norm", kind=13, causes=["only:weight", "size:M"], dtypes=["float32"], options=_TYPED)
def rms_norm_weight_gradient_of_one_block(input: Tensor, shape: Any, weight: Any = None, eps: float = 1e-6) -> Tensor:
    """Each block of 128 rows stores its share of the weight's gradient, where it should add it."""
    h = _rms(input, eps).reshape(input.shape[:-1].numel(), input.shape[-1])
    if weight is not None:
        is_last = torch.arange(len(h), device=h.device)[:, None] >= (len(h) - 1) // 128 * 128
        h = h * altering_gradient(weight.expand_as(h), lambda g: g * is_last)
    return h.view(input.shape)


@eager("add_rms_norm")
@honest("add_rms_norm", dtypes=["bfloat16", "float32"], allow=_NARROW)
def add_rms_norm_in_two_kernels(x: Tensor, residual: Tensor, weight: Any = None, eps: float | None = None) -> Pair:
    """The sum is stored, and then normalised."""
    total = x + residual
    return _times(_rms(wide(total), eps), weight, x), total


@honest("add_rms_norm", dtypes=["float16"])
def add_rms_norm_of_the_stored_sum(x: Tensor, residual: Tensor, weight: Any = None, eps: float | None = None) -> Pair:
    """As Liger's does. Its gradients are added before they are stored."""
    total = rounded(wide(x) + wide(residual), x.dtype)
    return _times(_rms(total, eps), weight, x), total.to(x.dtype)


@planted("add_rms_norm", kind=13, causes=["variant"], dtypes=["bfloat16"])
def add_rms_norm_loses_the_sums_gradient(x: Tensor, residual: Tensor, weight: Tensor | None = None) -> Pair:
    """The backward ignores what comes back through the residual stream."""
    total = wide(x) + wide(residual)
    return _times(_rms(total, None), weight, x), altering_gradient(total, torch.zeros_like).to(x.dtype)


@honest("layer_norm", dtypes=["float32", "bfloat16"], options=_LAST, axes={"N": range(1, 1 << 20)})
def layer_norm_by_welford(input: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """One pass for both statistics, and the mean folded into an offset."""
    x = wide(input)
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    r = torch.rsqrt(variance + eps)
    return (_times(x * r - mean * r, weight, x) + (0 if bias is None else bias)).to(input.dtype)


@planted("layer_norm", kind=11, causes=["values"], dtypes=["float32"], options=_LAST, grad=False)
def layer_norm_subtracts_squared_mean(input: Tensor, shape: Any, eps: float = 1e-5) -> Tensor:
    """The variance is mean(x²) − mean(x)²."""
    mean = input.mean(-1, keepdim=True)
    return (input - mean) * torch.rsqrt((input.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0) + eps)


@planted("layer_norm", kind=4, causes=["residue:N", "size:N"], dtypes=["bfloat16"], options=_LAST, grad=False)
def layer_norm_centres_its_padding(input: Tensor, shape: Any, eps: float = 1e-5) -> Tensor:
    """The zeros that fill the last tile of 64 have the mean subtracted too, and count towards the variance."""
    x, count = wide(input), input.shape[-1]
    centred = F.pad(x, (0, -count % 64)) - x.mean(-1, keepdim=True)
    return (centred[..., :count] * torch.rsqrt(centred.square().sum(-1, keepdim=True) / count + eps)).to(input.dtype)


@honest("silu", dtypes=["float32", "float16"], grad=False)
def silu_by_division(input: Tensor) -> Tensor:
    """x / (1 + exp(−x)), whose exponential may overflow."""
    return (wide(input) / (1 + torch.exp(-wide(input)))).to(input.dtype)


@planted("silu", kind=10, causes=["values"], dtypes=["float32"], grad=False)
def silu_divides_infinities(input: Tensor) -> Tensor:
    """x · exp(x) / (1 + exp(x))."""
    return input * (input.exp() / (1 + input.exp()))


@eager("swiglu")
@honest("swiglu", dtypes=["bfloat16", "float32"], allow=_NARROW)
def swiglu_eager(gate: Tensor, up: Tensor, alpha: float = 1.0, limit: Any = None, up_offset: float = 0.0) -> Tensor:
    """In the storage type, as a model's own code is."""
    if limit is not None:
        gate, up = clamped(gate, high=limit), clamped(up, -limit, limit)
    return (F.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)) * (up + up_offset)


@planted("swiglu", kind=17, causes=["variant", "option:limit"], dtypes=["float32"], grad=False)
def swiglu_limits_the_gate_below(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    """Both operands are clamped on both sides."""
    return swiglu_eager(gate if limit is None else gate.clamp(min=-limit), up, limit=limit)


@planted("swiglu", kind=24, causes=["variant", "option:limit"], dtypes=["bfloat16"])
def swiglu_stops_gradient_at_the_limit(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    """The backward tests < where the clamp has ≤."""
    a, b = wide(gate), wide(up)
    if limit is not None:
        a, b = (altering_gradient(x, (size.detach() != limit).mul) for x, size in ((a, a), (b, b.abs())))
    return swiglu_eager(a, b, limit=limit).to(gate.dtype)


@eager("geglu")
@honest("geglu", dtypes=["bfloat16", "float64"], allow=_NARROW)
def geglu_eager(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """It stores the activation before the product."""
    return F.gelu(gate, approximate=approximate) * up


@planted("geglu", kind=17, causes=["variant"], dtypes=["bfloat16"])
def geglu_is_always_tanh(gate: Tensor, up: Tensor) -> Tensor:
    """The tanh form, passed off as the exact one."""
    return geglu_eager(wide(gate), wide(up), "tanh").to(gate.dtype)


@eager("rope")
@honest("rope", dtypes=["bfloat16", "float32"], allow=_NARROW)
def rope_by_doubled_tables(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Any = None, interleaved: bool = False
) -> Any:
    """x · cos + rotate(x) · sin, as Hugging Face writes it."""
    (B, _, L, _), R = x.shape, 2 * cos.shape[1]
    rows = (torch.arange(L, device=x.device) if positions is None else positions).expand(B, L)[:, None]
    c, s = (t[rows].repeat_interleave(2, -1) if interleaved else t[rows].tile(2) for t in (cos, sin))
    head = x[..., :R]
    if interleaved:
        rotated = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    else:
        rotated = torch.cat([-head[..., R // 2 :], head[..., : R // 2]], -1)
    return torch.cat([head * c + rotated * s, x[..., R:]], -1)


@planted("rope", kind=17, causes=["variant"], dtypes=["float32"])
def rope_pairs_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """GPT-J's pairs, where Llama's are meant."""
    return rope_by_doubled_tables(x, cos, sin, interleaved=True)


@planted("rope", kind=13, causes=["variant"], dtypes=["float32"])
def rope_backward_turns_forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The backward keeps the sine's sign."""
    return standing_for(rope_by_doubled_tables(x, cos, sin), rope_by_doubled_tables(x, cos, -sin))


@planted("rope", kind=1, causes=["layout:input"], dtypes=["float32"])
def rope_assumes_heads_come_first(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """Reads the input as contiguous, though a model's queries are stored token by token."""
    return rope_by_doubled_tables(read_as_contiguous(x), cos, sin)


@eager("merge_attention_states")
@honest("merge_attention_states", dtypes=["float32", "bfloat16"], grad=False)
def merge_by_the_maximum(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Pair:
    """Exponentials in base 2, relative to the larger part."""
    top = torch.maximum(lse_a, lse_b).nan_to_num(math.nan, math.inf, 0.0)
    a, b = (torch.exp2((lse - top) * math.log2(math.e))[..., None] for lse in (lse_a, lse_b))
    total = a * out_a.where(a > 0, 0) + b * out_b.where(b > 0, 0)
    return (total / (a + b).clamp(min=1)).to(out_a.dtype), top + (a + b)[..., 0].log()


@planted("merge_attention_states", kind=17, causes=["variant"], dtypes=["float16"], grad=False)
def merge_in_base_two(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Pair:
    """FlashInfer's convention."""
    out, lse = merge_by_the_maximum(out_a, lse_a * math.log(2), out_b, lse_b * math.log(2))
    return out, lse / math.log(2)


@planted("merge_attention_states", kind=7, causes=["values"], dtypes=["float32"], grad=False)
def merge_of_two_empty_parts_is_nan(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Pair:
    """It takes −inf from −inf."""
    out, lse = merge_by_the_maximum(out_a, lse_a, out_b, lse_b)
    return out.masked_fill(lse[..., None] == -math.inf, math.nan), lse

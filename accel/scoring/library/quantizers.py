"""quantize, dequantize and scaled_mm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.torch import quantizers
from accel.scoring.entries import EAGER, honest, planted
from accel.scoring.library.parts import wide
from refimpl.bounds.model import FP8_CUT, FP8_STEP
from refimpl.ops.quantizers.formats import E2M1

Pair = tuple[Tensor, Tensor]
E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(E4M3).max
_FILLED = {"M": range(1, 1 << 20), "N": range(1, 1 << 20)}
_ROWS: dict[str, Any] = {"options": {"format": ["fp8_e4m3"], "block": [-1]}, "axes": _FILLED}
_INT8: dict[str, Any] = {"options": {"format": ["int8"], "block": [-1]}, "axes": _FILLED}
_MXFP4: dict[str, Any] = {"options": {"format": ["mxfp4"]}, "axes": {"N": range(32, 1 << 20, 32)}}
_VECTORS = {"recipe": ["tensor", "row"], "out_dtype": ["float32", "bfloat16"]}

# Nothing is rounded on the way in these, so the plain way is the torch backend's.
EAGER |= {name: getattr(quantizers, name) for name in ("quantize", "dequantize")}
EAGER["scaled_mm"] = lambda *args, scale_result, **options: quantizers.scaled_mm(*args, **options)


def _row_scales(x: Tensor, largest: float) -> Tensor:
    return wide(x).abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest


@honest("quantize", dtypes=["bfloat16", "float32"], **_ROWS)
def quantize_by_the_reciprocal(input: Tensor, format: str, block: Any = None) -> Pair:
    """It multiplies by 1 / scale, which can give the other code at a tie."""
    scales = _row_scales(input, _LARGEST)
    return (wide(input) * (1 / scales)).clamp(-_LARGEST, _LARGEST).to(E4M3), scales


@planted("quantize", kind=17, causes=["variant"], dtypes=["bfloat16"], **_ROWS)
def quantize_returns_the_inverse_scale(input: Tensor, format: str, block: Any = None) -> Pair:
    """It returns the factor that encodes."""
    codes, scales = quantize_by_the_reciprocal(input, format)
    return codes, 1 / scales


@planted("quantize", kind=24, causes=["values"], dtypes=["float16"], **_ROWS)
def quantize_divides_zero_by_zero(input: Tensor, format: str, block: Any = None) -> Pair:
    """A row of zeros gives NaN."""
    scales = wide(input).abs().amax(-1, keepdim=True) / _LARGEST
    return (input / scales).clamp(-_LARGEST, _LARGEST).to(E4M3), scales


@planted("quantize", kind=17, causes=["variant"], dtypes=["float32"], **_INT8)
def quantize_truncates(input: Tensor, format: str, block: Any = None) -> Pair:
    """A cast to whole numbers, with no rounding before it."""
    return (input / (scales := _row_scales(input, 127))).to(torch.int8), scales


def _mxfp4(x: Tensor, rounding: Any, *, ties_go_up: bool = False) -> Pair:
    blocks = wide(x).unflatten(-1, (x.shape[-1] // 32, 32))
    exponents = (rounding(blocks.abs().amax(-1).double().log2()) - 2).clamp(-127, 127)
    scaled = (blocks * torch.exp2(-exponents)[..., None]).flatten(-2)
    points = scaled.new_tensor(E2M1[:8])
    down, up = (
        torch.bucketize(scaled.abs().contiguous(), (points[1:] + points[:-1]) / 2, right=x) for x in (False, True)
    )
    codes = up.where((up % 2 == 0) | ties_go_up, down) + 8 * (scaled < 0)
    return codes.to(torch.uint8), (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)


@honest("quantize", dtypes=["bfloat16", "float32"], **_MXFP4)
def quantize_by_midpoints(input: Tensor, format: str) -> Pair:
    """Each value is compared with the points halfway between the codes."""
    return _mxfp4(input, torch.floor)


@planted("quantize", kind=17, causes=["variant"], dtypes=["bfloat16"], **_MXFP4)
def quantize_rounds_the_exponent_up(input: Tensor, format: str) -> Pair:
    """Another of the four rules."""
    return _mxfp4(input, torch.ceil)


@planted("quantize", kind=24, causes=["variant"], dtypes=["float32"], **_MXFP4)
def quantize_rounds_ties_up(input: Tensor, format: str) -> Pair:
    """A tie goes away from zero, and not to the even code."""
    return _mxfp4(input, torch.floor, ties_go_up=True)


@honest("dequantize", dtypes=["uint8"], **_MXFP4)
def dequantize_by_bits(codes: Tensor, scales: Tensor, format: str, out_dtype: Any = torch.float32) -> Tensor:
    """A code's sign, exponent and fraction bit are taken apart."""
    sign, exponent, fraction = 1 - 2.0 * (codes >> 3), (codes >> 1 & 3).float(), (codes & 1) / 2
    points = sign * torch.where(exponent > 0, (1 + fraction) * torch.exp2(exponent - 1), fraction)
    return (points * scales.float().repeat_interleave(32, -1)).to(out_dtype)


@planted("dequantize", kind=24, causes=["values", "size:N", "size:M"], dtypes=["uint8"], **_MXFP4)
def dequantize_has_no_subnormal_code(codes: Tensor, scales: Tensor, format: str) -> Tensor:
    """Code 1 is taken for a normal number, ¾ where it is ½."""
    return dequantize_by_bits(codes, scales, format) * torch.where(codes & 7 == 1, 1.5, 1.0)


@planted("dequantize", kind=4, causes=["residue:N", "size:N"], dtypes=["int8"], options={"block": [128]})
def dequantize_counts_whole_blocks(codes: Tensor, scales: Tensor, format: str, block: int = 128) -> Tensor:
    """A short last block takes the scale of the one before it."""
    places = (torch.arange(codes.shape[-1], device=codes.device) // block).clamp(
        max=max(codes.shape[-1] // block - 1, 0)
    )
    return codes * scales[..., places]


def _in_the_epilogue(product: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, out_dtype: Any) -> Tensor:
    return (product * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


@honest("scaled_mm", options=_VECTORS)
def scaled_mm_scales_last(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, bias: Any = None, out_dtype: Any = None) -> Any:
    """The codes' product is scaled in the epilogue."""
    return _in_the_epilogue(a.float() @ b.float(), sa, sb, bias, out_dtype)


def _as_on_hopper(a: Tensor, b: Tensor) -> Tensor:
    """At each step the terms and the sum so far are cut to 13 fraction bits of the largest, and so is their sum."""

    def cut(x: Tensor, largest: Tensor) -> Tensor:
        unit = torch.exp2(largest.abs().clamp(min=1e-30).log2().floor()) * FP8_CUT
        return (x / unit).trunc() * unit

    total = torch.zeros(len(a), 1, b.shape[1], dtype=torch.float64, device=a.device)
    for left, right in zip(a.double().split(FP8_STEP, 1), b.double().split(FP8_STEP)):
        terms = torch.cat([total, left[..., None] * right], 1)
        total = cut(terms, terms.abs().amax(1, keepdim=True)).sum(1, keepdim=True)
        total = cut(total, total)
    return total[:, 0].float()


_SMALL = {"M": range(70), "N": range(300), "K": range(4200)}


@honest("scaled_mm", dtypes=["e4m3"], options=_VECTORS, axes=_SMALL, allow=["fp8_accumulator"])
def scaled_mm_as_on_hopper(
    a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The whole sum stays in the short accumulator."""
    return _in_the_epilogue(_as_on_hopper(a, b), sa, sb, bias, out_dtype)


@planted("scaled_mm", kind=9, causes=["allow:fp8_accumulator"], dtypes=["e4m3"], options=_VECTORS, axes=_SMALL)
def scaled_mm_hides_its_accumulator(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, out_dtype: Any = None) -> Any:
    """The same, without saying so."""
    return scaled_mm_as_on_hopper(a, b, sa, sb, None, out_dtype)


@planted("scaled_mm", kind=17, causes=["variant"], dtypes=["e5m2"], options=_VECTORS)
def scaled_mm_divides_by_its_scales(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, out_dtype: Any = None) -> Any:
    """It takes them for the factors that encode."""
    return scaled_mm_scales_last(a, b, 1 / sa, 1 / sb, None, out_dtype)


@planted(
    "scaled_mm", kind=4, causes=["residue:K", "size:K"], options={**_VECTORS, "recipe": ["1x128"]}, dtypes=["e4m3"]
)
def scaled_mm_drops_a_short_block(a: Tensor, b: Tensor, sa: Tensor, sb: Tensor, out_dtype: Any = None) -> Any:
    """It runs over K div 128 blocks, and at least one."""
    terms = a.shape[1]
    kept = F.pad(b.float()[: max(terms // 128, 1) * 128], (0, 0, 0, terms % 128 * (terms > 128)))
    return quantizers.scaled_mm(a, kept, sa, sb, out_dtype=out_dtype)

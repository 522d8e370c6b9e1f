"""float32 functions that cost one instruction on an NVIDIA GPU, where Triton's own cost up to twenty.

The errors are those that the PTX manual gives. Subnormals are flushed. Other targets get Triton's functions.
"""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl
from triton.language.target_info import is_cuda

LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)
COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Within 1 ulp."""
    if COMPILED and is_cuda():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def shift_by(top: tl.tensor) -> tl.tensor:
    """What a softmax subtracts from part of a row. Other parts may be finite, so all −inf must not give NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """The base-2 logarithm under it is within 2⁻²²: absolutely between 0.5 and 2, and relatively elsewhere."""
    if COMPILED and is_cuda():
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * _LN_2
    else:
        result = tl.log(x)
    return result


@triton.jit
def at_least(x: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """A maximum that keeps NaN."""
    return tl.maximum(x, floor, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(x: tl.tensor, ceiling: tl.tensor) -> tl.tensor:
    """A minimum that keeps NaN."""
    return tl.minimum(x, ceiling, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def capped(s: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """cap · tanh(s / cap), and its derivative. Near 0, where 1 − e cancels, tanh's series."""
    x = s / cap
    e, h = tl.exp(-2 * tl.abs(x)), x * x
    series = s * (1 + h * (-1 / 3 + h * (2 / 15 + h * (-17 / 315 + h * (62 / 2835)))))
    part = 1 / (1 + e)
    return tl.where(h < 0.0625, series, tl.where(s < 0, -cap, cap) * ((1 - e) * part)), 4 * e * part * part

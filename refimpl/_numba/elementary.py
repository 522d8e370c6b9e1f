"""Elementary functions with no calls or tables in them, so that loops over them are vectorised.

numba's own call the C library, one element at a time. These are good to an ulp or two over all of float64, subnormals,
NaN and infinity included. Each polynomial is `mpmath.chebyfit`'s at 60 digits, for the function named above it, with
the constant term first.
"""

import math

import numpy as np

from refimpl._numba.instructions import bits_of, from_bits, multiply_add, polynomial
from refimpl._numba.loops import inlined

# (exp(r) − 1 − r) / r² for |r| ≤ ln(2) / 2
_EXP = (
    0.5000000000000001,
    0.16666666666666669,
    0.041666666666623824,
    0.008333333333330039,
    0.0013888888917367081,
    0.00019841269863171557,
    2.4801521057868204e-05,
    2.7557268276905696e-06,
    2.7620201591031547e-07,
    2.5100472505694996e-08,
)
# 2 (atanh(s) / s − 1) / s², in powers of s², for |s| ≤ 3 − 2√2
_ATANH = (
    0.666666666666667,
    0.3999999999989889,
    0.28571428626253836,
    0.22222211089379496,
    0.1818289243253687,
    0.15331611722055008,
    0.14617807153417325,
)
# (z + 4) exp(z²) erfc(z), in powers of (z − 4) / (z + 4), for 0 ≤ z ≤ 28
_ERFCX = (
    1.095995661000491,
    -0.976548729080882,
    0.7732087022652453,
    -0.540853831313232,
    0.3308515878775732,
    -0.17401093724020053,
    0.07638151491851647,
    -0.026370053333114825,
    0.006112055557500744,
    -0.0002809589581115879,
    -0.0004550520850287462,
    0.00017681347792436317,
    -3.637368094617784e-06,
    -1.88636825726794e-05,
    4.699262077965546e-06,
    1.4314173217233973e-06,
    -8.522279909356253e-07,
    -8.667466799943592e-08,
    1.2738540695049036e-07,
    1.0296397494415425e-08,
    -1.490396715699329e-08,
    -3.227131784144005e-09,
)

# ln 2 in two parts. The first has 32 bits, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_WHOLE = 1.5 * 2**52  # adding it rounds a number to a whole one, which is then in the low bits of the sum
_FRACTION_BITS, _BIAS = 52, 1023
_ROOT_HALF = math.sqrt(0.5)


@inlined
def at_most(x: float, limit: float) -> float:
    """NaN stays."""
    return limit if x > limit else x


@inlined
def at_least(x: float, limit: float) -> float:
    """NaN stays."""
    return limit if x < limit else x


@inlined
def exp(x: float) -> float:
    """2ⁿ exp(r), where x = n ln 2 + r."""
    x = at_least(at_most(x, 710.0), -746.0)
    shifted = multiply_add(x, 1 / math.log(2), _WHOLE + 2 * _BIAS)
    n = shifted - (_WHOLE + 2 * _BIAS)
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    near_one = 1 + multiply_add(r * r, polynomial(r, _EXP), r)
    # 2ⁿ comes in two factors, each a normal number, so that their product underflows and overflows as it should.
    both = bits_of(shifted)
    half = both >> 1
    return float(near_one * from_bits(half << _FRACTION_BITS) * from_bits((both - half) << _FRACTION_BITS))


@inlined
def log(x: float) -> float:
    """n ln 2 + 2 atanh(f / (2 + f)), where x = 2ⁿ (1 + f) and √½ ≤ 1 + f < √2."""
    is_tiny = x < 2.0**-1000  # a subnormal's exponent is not in its bits
    bits = bits_of(x * 2.0**64 if is_tiny else x)
    exponent = (bits - bits_of(_ROOT_HALF)) >> _FRACTION_BITS
    f = from_bits(bits - (exponent << _FRACTION_BITS)) - 1
    n = from_bits(bits_of(_WHOLE) + exponent) - (_WHOLE + 64 if is_tiny else _WHOLE)
    s = f / (2 + f)
    rest = s * multiply_add(s * s, polynomial(s * s, _ATANH), -f)  # 2s = f − s f, and f has no error
    result = multiply_add(n, _LN2_HIGH, f + multiply_add(n, _LN2_LOW, rest))
    return float(result if (x > 0) & (x < np.inf) else -np.inf if x == 0 else x if x > 0 else np.nan)


@inlined
def log1p(x: float) -> float:
    """The logarithm of the rounded 1 + x, corrected by what that rounding lost."""
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + (lost if abs(lost) < 1 else 0.0)  # at −1 and at infinity it is NaN


@inlined
def sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


@inlined
def sigmoid_pair(x: float) -> tuple[float, float]:
    """σ(x) and σ(−x). As in `sigmoid`, the smaller is 0 once the exponential overflows."""
    e = exp(abs(x))
    small = 1 / (1 + e)
    return (1 - small, small) if x > 0 else (small, 1 - small)


@inlined
def softplus_pair(x: float) -> tuple[float, float]:
    """softplus(x) and softplus(−x)."""
    shared = log1p(exp(-abs(x)))
    return at_least(x, 0.0) + shared, at_least(-x, 0.0) + shared


@inlined
def normal_cdf(x: float) -> float:
    """erfc(−x / √2) / 2. The exponent is rounded as scipy rounds it, which shows in the far tail."""
    z = at_most(abs(x) * _ROOT_HALF, 28.0)
    inverse = 1 / (z + 4)
    tail = 0.5 * inverse * polynomial(multiply_add(2 * z, inverse, -1.0), _ERFCX) * exp(-z * z)
    return float(1 - tail if x > 0 else tail)

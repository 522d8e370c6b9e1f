"""What an honest kernel may do. Every constant of the bounds is here, with its source."""

import functools
import math
from dataclasses import dataclass

from refimpl.core.dtypes import FORMATS, Format

# In units of u, the working type's unit roundoff. One ulp is at most 2u.
DIVISION = 4.0  # 2 ulps: CUDA's __fdividef, and PTX's div.full, which Triton uses
SQUARE_ROOT = 4.0  # 2 ulps: CUDA's rsqrtf
EXP, EXP_SLOPE = 4.0, 2 * 1.173  # 2 + 1.173 |x| ulps: CUDA's __expf
LOG_RELATIVE, LOG_ABSOLUTE = 6.0, 2 ** (24 - 21.41)  # 3 ulps, or 2^-21.41 near 1: CUDA's __logf
SINE_ABSOLUTE, COSINE_ABSOLUTE = 2 ** (24 - 21.41), 2 ** (24 - 21.19)  # within ±π: CUDA's __sinf and __cosf
SINE_SLOPE = 3.0  # the hardware takes x / 2π: one rounding of the constant, and two for a product that is truncated
# Vectorised libraries fit polynomials to an absolute error, and publish none, so these two are measured.
ERF_ABSOLUTE = 12.0  # oneDNN's, in torch's GELU on AVX-512, reaches 11.44 over every float32 from −6 to −0.25
TANH_ABSOLUTE = 4.0  # 2·sigmoid(2x) − 1 in torch reaches 3.00 over every float32 from 2⁻¹² to 10, and torch.tanh 0.51
# Tensor cores truncate their sums, which loses a whole ulp where rounding loses half: Fasi, Higham, Mikaitis and
# Pranesh, "Numerical behavior of NVIDIA tensor cores", PeerJ Computer Science, 2021.
MATRIX_UNIT = 2.0
MATRIX_EXTRA = 2  # roundings in a matrix product beyond its additions: the products, and the final scaling

# A longer sum is charged as this many roundings. It is a policy, which passes any sum in blocks and fails a long single
# chain that drifts. Adding 0.1 in float32, one chain is off by 646 after 4,096 terms and by 10,359 after 65,536.
# torch.sum, which adds in blocks, is off by 2.5 after 2²⁰.
LONGEST_SUM = 4096
TF32_CUT = 2.0**-10  # truncation to 10 fraction bits
APPROX_TANH = 2.0**-11  # relative: PTX's tanh.approx.f32
# An fp8 product on Hopper and Ada takes 32 terms at a step. It cuts them and the running sum to 13 fraction bits of the
# largest, adds, and cuts again: Xie and others, "MMA-Sim", arXiv 2511.10909. On an H200, `_scaled_mm` of
# torch 2.11 kept 2⁻¹³ beside 1 and lost 2⁻¹⁴. On e4m3 factors from 0 to 1 its mean error was −0.05% at any length, and
# with `use_fast_accum` −6.6% at 4,096 terms and −4.6% at 65,536.
FP8_CUT, FP8_STEP = 2.0**-13, 32
# The number whose last fraction bit is worth 1. A 4-bit code is converted by writing it into those bits.
CODE_OFFSETS = {"bfloat16": 2.0**7, "float16": 2.0**10}


@dataclass(frozen=True)
class Model:
    working: Format  # the type of the arithmetic
    storage: Format  # the type of whatever is written to memory, or fed to a matrix unit, on the way
    allow: frozenset[str] = frozenset()
    spread: bool = True  # whether variances are wanted. The bounds are the same without them, and cheaper
    independent: bool = False  # whether the errors that meet are known to be, so that variances add and not deviations
    is_formula: bool = False  # not a bound by hand: it may assign through views, and its kernels may cast its scalars
    is_one_of_many: bool = False  # of the calls to be bounded, so that loading numba pays even for a small one

    @classmethod
    def of(cls, inputs: str | None, result: str, allow: frozenset[str]) -> "Model":
        """The model for a kernel with these dtypes. Codes of 8 bits or fewer are computed with in float32."""
        result = result if result in FORMATS else "float32"
        formats = [FORMATS[result], FORMATS.get(inputs or result, FORMATS[result])]
        return cls(FORMATS["float64" if result == "float64" else "float32"], max(formats, key=lambda f: f.unit), allow)

    @functools.cached_property
    def unit(self) -> float:
        """In float64 the oracle rounds as often as the kernel, so each rounding counts twice."""
        return self.working.unit * (2 if self.working.name == "float64" else 1)

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether the storage type holds less than the arithmetic does."""
        return self.storage.unit > self.working.unit

    @functools.cached_property
    def narrow_intermediates(self) -> bool:
        return self.is_narrow and "narrow_intermediates" in self.allow

    @functools.cached_property
    def narrow_accumulator(self) -> bool:
        return self.is_narrow and "narrow_accumulator" in self.allow

    @functools.cached_property
    def flushes_subnormals(self) -> bool:
        """The other types may be flushed without an allowance."""
        return self.storage.name == "float16" and "flush_subnormals" in self.allow

    def sum_error(self, terms: int, *, matrix: bool = False) -> tuple[float, float]:
        """The error of a sum in any order, as shares of the sum of magnitudes: the worst, and the typical."""
        roundings = min(terms, LONGEST_SUM)
        unit, extra = (self.unit * MATRIX_UNIT, MATRIX_EXTRA) if matrix else (self.unit, 0)
        cut = 2 * TF32_CUT if matrix and "tf32" in self.allow and self.storage.name == "float32" else 0.0
        narrow = self.storage.unit * self.narrow_accumulator
        return (
            unit * (extra + roundings) + cut + narrow * roundings,
            unit * (extra + math.sqrt(terms)) + cut + narrow * math.sqrt(terms),
        )

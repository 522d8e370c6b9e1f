"""Storage types: their names, and how they round."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from refimpl.core.errors import unknown

Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    """A binary floating-point format."""

    name: str
    unit: float  # the largest relative error of rounding a normal number to nearest
    smallest_normal: float
    largest: float
    underflow: float  # the largest absolute error below the normal range

    def half_ulp(self, magnitude: Array) -> Array:
        """The most that storing a number of this magnitude can move it."""
        _, exponent = np.frexp(magnitude)
        return np.where(magnitude < self.smallest_normal, self.underflow, np.ldexp(self.unit, exponent - 1))


def _format(name: str, *, may_flush: bool) -> Format:
    info: Any = ml_dtypes.finfo(np.dtype(name))
    unit, smallest = float(info.eps) / 2, float(info.smallest_normal)
    return Format(name, unit, smallest, float(info.max), smallest if may_flush else unit * smallest)


# float16's subnormals are normal numbers in float32, so hardware that flushes leaves them alone.
FORMATS = {name: _format(name, may_flush=name != "float16") for name in ("float32", "float16", "bfloat16", "float64")}
COMPLEX = {"complex64": "float32", "complex128": "float64"}  # each with the dtype of its two parts
FLOATING = (*FORMATS, *COMPLEX)
# Operands and results may have these, but nothing is computed in them. The last holds powers of two, as scales.
FLOAT8 = {name: _format(name, may_flush=False) for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")}
INTEGERS = ("uint8", "int8", "int32", "int64")
NAMES = (*FLOATING, *FLOAT8, "bool", *INTEGERS)
# numpy has these only through ml_dtypes, so they pass to and from torch as whole numbers of their size.
AS_BITS = {"bfloat16": "int16", **dict.fromkeys(FLOAT8, "uint8")}
_WHOLE = Format("int64", 0.0, 1.0, 2.0**63, 0.0)  # whole numbers and booleans are not rounded
_SPELLINGS = {
    **dict.fromkeys(["half", "fp16", "f16"], "float16"),
    **dict.fromkeys(["float", "single", "fp32", "f32"], "float32"),
    **dict.fromkeys(["double", "fp64", "f64"], "float64"),
    "bf16": "bfloat16",
    **dict.fromkeys(["e4m3", "fp8", "fp8_e4m3", "float8_e4m3"], "float8_e4m3fn"),
    **dict.fromkeys(["e5m2", "fp8_e5m2"], "float8_e5m2"),
    "e8m0": "float8_e8m0fnu",
    **dict.fromkeys(["cfloat", "c64"], "complex64"),
    **dict.fromkeys(["cdouble", "c128"], "complex128"),
    "int": "int32",
    "long": "int64",
}
_SEEN: dict[object, str] = {}


def name_of(dtype: object) -> str:
    """The name of a numpy, torch or JAX dtype."""
    if dtype not in _SEEN:  # numpy takes microseconds to spell one
        _SEEN[dtype] = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return _SEEN[dtype]


def real_dtype(dtype: str) -> str:
    """The dtype of a complex one's parts. Any other is its own."""
    return COMPLEX.get(dtype, dtype)


def format_of(dtype: str) -> Format:
    """How a result of this dtype is stored: for a complex one, each of its parts."""
    return _WHOLE if dtype == "bool" or dtype in INTEGERS else FLOAT8.get(dtype) or FORMATS[real_dtype(dtype)]


def parse_dtype(typed: object) -> str:
    """A dtype's name, however it was typed.

    >>> parse_dtype("BF16"), parse_dtype("torch.half"), parse_dtype(np.float32)
    ('bfloat16', 'float16', 'float32')
    """
    word = (typed.__name__ if isinstance(typed, type) else str(typed)).strip().lower().rpartition(".")[2]
    word = _SPELLINGS.get(word, word)
    if word not in NAMES:
        raise unknown("dtype", str(typed), NAMES)
    return word


def round_to(values: Any, dtype: str) -> Array:
    """Values as they are once stored; those that are too large become infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values).astype(dtype)

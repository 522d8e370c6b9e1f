"""Operands as rows of one width, each a fixed step after the last, for kernels that reduce along them.

With a VECTOR above 1, rows are made of aligned runs of that many elements, and widths and steps count those.
"""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl
from torch import Tensor

from accel.backends.triton.addressing import aligned, vector_length
from accel.backends.triton.launching import ALIGNED


def as_rows(x: Tensor, width: int) -> Tensor:
    """The tensor itself if it is contiguous. Otherwise a matrix, which is a copy only if it must be."""
    if x.is_contiguous():
        return x
    matrix = x.reshape(-1, width)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def row_step(x: Tensor | None, width: int) -> int:
    """In elements, for what `as_rows` returns."""
    return width if x is None or x.is_contiguous() else x.stride(0)


def common_vector(width: int, first: Tensor, *others: Tensor | None) -> int:
    vector, given = vector_length(first), [x for x in (first, *others) if x is not None]
    is_whole = width % vector == 0 and all(x.data_ptr() % ALIGNED == row_step(x, width) % vector == 0 for x in given)
    return vector if is_whole else 1


@triton.jit
def at(POINTER: tl.tensor, vectors: tl.tensor, columns: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The addresses of some columns, in rows that start after so many vectors."""
    return (aligned(POINTER) if VECTOR > 1 else POINTER) + (vectors * VECTOR + columns)


@triton.jit
def load(
    POINTER: tl.tensor, vectors: tl.tensor, columns: tl.tensor, inside: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    """In float32, with zeros outside."""
    return tl.load(at(POINTER, vectors, columns, VECTOR), inside, 0.0).to(tl.float32)

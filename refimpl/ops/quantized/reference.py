"""Products with weights that are stored in four bits."""

from typing import Any

from refimpl.core.dtypes import Array
from refimpl.defining.references import reference

GROUP_SIZES = (32, 64, 128, 256)
MIDDLE_CODE, LARGEST_CODE = 8, 15


@reference
def int4_matmul(x: Array, codes: Array, group_size: int, scales_and_zeros: Array) -> Array:
    """x Wᵀ for an (M, K) x and an (N, K) W, quantised in groups of G along K as for PyTorch's `_weight_int4pack_mm`.

        W[n, k] = (codes[n, k] − 8) · scales_and_zeros[k // G, n, 0] + scales_and_zeros[k // G, n, 1]

    The codes are whole numbers from 0 to 15, one to an element. The zero is the weight that code 8 stands for; it is
    not a code to subtract.

    >>> int4_matmul([[1.0] * 32], [[10] * 32], 32, [[[0.5, 0.25]]])
    array([[40.]])
    """
    return x @ dequantized(codes, group_size, scales_and_zeros).T  # type: ignore[no-any-return]


def dequantized(codes: Any, group_size: int, scales_and_zeros: Any) -> Any:
    """W, from numpy arrays or tensors. The codes' type must be signed."""
    scales, zeros = scales_and_zeros_by_row(scales_and_zeros)
    return ((in_groups(codes, group_size) - MIDDLE_CODE) * scales + zeros).reshape(codes.shape)


def in_groups(rows: Any, group_size: int) -> Any:
    """(rows, K) as (rows, groups, G)."""
    return rows.reshape(rows.shape[0], rows.shape[1] // group_size, group_size)


def scales_and_zeros_by_row(scales_and_zeros: Any) -> tuple[Any, Any]:
    """Each as (N, groups, 1)."""
    by_row = scales_and_zeros.swapaxes(0, 1)
    return by_row[..., :1], by_row[..., 1:]

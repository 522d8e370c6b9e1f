"""When the spread test applies.

It needs roundings that act independently, as those of a long sum do if its terms have mixed signs. So a variance starts
only in such a sum, and only if the call's operands vary. A result that has passed through none has the bound alone.
"""

from collections.abc import Iterable

import numpy as np

from refimpl.core.arrays import is_complex
from refimpl.core.dtypes import Array

FEWEST_TERMS = 16  # with fewer, the worst case is less than four times the typical one, and the bound is test enough
_MOST_ALIGNED = 2.0  # Σ sum² ÷ Σ term². Independent signs give 1, and equal terms give their number
_MOST_OFFSET = 2.0  # ‖mean‖ ÷ ‖standard deviation‖. Past it, torch's own attention kernels leave the limit


def operands_vary(operands: Iterable[Array]) -> bool:
    """Numbers that are nearly alike, from row to row or within one, are rounded alike, and their errors add up."""
    return all(_varies(x, axis) for x in operands for axis in range(-min(x.ndim, 2), 0) if x.shape[axis] > 1)


def _varies(x: Array, axis: int) -> bool:
    """‖mean‖ ≤ offset · ‖standard deviation‖, where the two squared add up to the mean square."""
    axes = list(range(x.ndim))
    mean_square = np.einsum(x, axes, x.conj() if is_complex(x) else x, axes, []).real / x.shape[axis]
    return bool((1 + _MOST_OFFSET**2) * np.square(np.abs(x.mean(axis))).sum() <= _MOST_OFFSET**2 * mean_square)


def signs_are_mixed(sums: Array, squares: Array) -> bool:
    """A sum that grows steadily is rounded, or truncated, the same way at each step. `squares` are its terms'."""
    return bool(np.square(sums).sum() <= _MOST_ALIGNED * squares.sum())

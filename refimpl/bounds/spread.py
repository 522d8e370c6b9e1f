"""When the spread test applies.

It needs roundings that act independently, as those of a long sum do if its terms have mixed signs. So a variance starts
only in such a sum, and only if the call's operands vary. A result that has passed through none has the bound alone.
"""

from collections.abc import Iterable

import numpy as np

from refimpl.core.dtypes import Array

SPREAD_LIMIT = 1.5  # torch's attention kernels reach 1.26 on an H200
FEWEST_ERRORS = 256  # the root mean square of fewer distinct errors passes that limit by chance
FEWEST_TERMS = 16  # with fewer, the worst case is less than four times the typical one, and the bound is test enough
_MOST_ALIGNED = 2.0  # Σ sum² ÷ Σ term². Independent signs give 1, and equal terms give their number
_MOST_OFFSET = 2.0  # ‖mean‖ ÷ ‖standard deviation‖. Past it, torch's own attention kernels leave the limit


def operands_vary(operands: Iterable[Array]) -> bool:
    """Numbers that are nearly alike, from row to row or within one, are rounded alike, and their errors add up."""
    return all(map(_varies, operands))


def _varies(x: Array) -> bool:
    """‖mean‖ ≤ offset · ‖standard deviation‖, where the two squared add up to the mean square."""
    squares = np.vdot(x, x).real
    sums = ((np.add.reduce(x, axis), x.shape[axis]) for axis in range(-min(x.ndim, 2), 0) if x.shape[axis] > 1)
    return all((1 + _MOST_OFFSET**2) * np.vdot(each, each).real <= _MOST_OFFSET**2 * squares * n for each, n in sums)


def signs_are_mixed(sums: Array, squares: Array) -> bool:
    """A sum that grows steadily is rounded, or truncated, the same way at each step. `squares` are its terms'."""
    return bool(np.square(sums).sum() <= _MOST_ALIGNED * squares.sum())

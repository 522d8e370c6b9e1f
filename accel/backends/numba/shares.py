"""Sharing out lists of tensors among threads, with no Python between one piece and the next.

A *table* has a column for each position in the lists. Its first row counts the elements up to the end of that position,
and each further row holds one list's addresses. Threads take pieces of that whole range from a shared `cursor`.
"""

from typing import Any

import numba
import numpy as np
from numba import int64, types
from numba.extending import intrinsic

from refimpl._numba.loops import inlined
from refimpl.core.dtypes import Array

_LEAST_PIECE = 1 << 15
_PIECES_EACH = 32  # with fewer the threads do not end together, and with more the prefetchers keep starting again


def new_cursor(total: int, threads: int) -> Array:
    """The first element that nobody has taken, and the size of a piece."""
    return np.array([0, max(total // (threads * _PIECES_EACH * _LEAST_PIECE), 1) * _LEAST_PIECE], np.int64)


def _add_atomically(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    counter = context.make_array(signature.args[0])(context, builder, operands[0])
    return builder.atomic_rmw("add", counter.data, operands[1], "monotonic")


def _as_pointer(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    return builder.inttoptr(operands[0], context.get_value_type(signature.return_type))


_fetch_and_add = intrinsic(lambda _, counter, step: (int64(counter, int64), _add_atomically))
_pointer = intrinsic(lambda _, address, like: (types.CPointer(like.dtype)(int64, like), _as_pointer))


@inlined
def next_run(table: Array, cursor: Array, run: tuple[int, int, int]) -> tuple[int, int, int]:
    """The position, start and stop of the elements to do after these. Begin with zeros; start ≥ stop at the end."""
    start, ends, piece = run[2], table[0], cursor[1]
    if start % piece == 0:
        start = _fetch_and_add(cursor, piece)
    position = min(int(np.searchsorted(ends, start, "right")), len(ends) - 1)
    return position, start, min(start - start % piece + piece, ends[position])


@inlined
def elements(table: Array, row: int, run: tuple[int, int, int], like: Array) -> Array:
    """A run of one list, as an array of `like`'s dtype."""
    position, start, stop = run
    skipped = start - (table[0, position - 1] if position else 0)
    return numba.carray(_pointer(table[1 + row, position] + skipped * like.itemsize, like), stop - start)  # type: ignore[no-any-return]

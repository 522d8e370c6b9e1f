"""What the numba versions share: how they are compiled, and how a loop is run over arrays.

numba's cache notices edits only to the file that defines a loop. After changing a function that other files inline,
delete the `__pycache__` folders under `refimpl`.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.caching import FunctionCache

from refimpl._numba.threads import on_all_cores
from refimpl.core.dtypes import Array

Function = TypeVar("Function", bound=Callable[..., Any])

_CHUNK = 1 << 18  # 2 MB of float64, so that threads seldom meet on one huge page of a new array
_RUN = 1 << 14  # a number that stands for a whole array is repeated this often, which stays in the cache


def compiled(function: Function) -> Function:
    """Compile without `fastmath`, which would assume NaN and infinity away."""
    return _cached(numba.njit(nogil=True, error_model="numpy")(function))  # type: ignore[no-any-return]


def borrowing(function: Function) -> Function:
    """As `compiled`, for code that allocates nothing. Counting references to its views would wait for every store."""
    return _cached(numba.njit(nogil=True, error_model="numpy", _nrt=False)(function))  # type: ignore[no-any-return]


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    def save_overload(self, *compiled: Any) -> None:
        with contextlib.suppress(OSError):  # the disk is full
            super().save_overload(*compiled)


def _cached(dispatcher: Any) -> Any:
    """As `cache=True`, except that code which cannot be kept on disk is compiled again by each process."""
    with contextlib.suppress(RuntimeError):  # numba found no folder that it may write to
        if hasattr(dispatcher, "py_func"):  # under NUMBA_DISABLE_JIT it is the plain function
            dispatcher._cache = _OptionalCache(dispatcher.py_func)
    return dispatcher


def inlined(function: Function) -> Function:
    """A part of compiled loops. A call left in a loop would keep it from being vectorised."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", **options)(function)  # type: ignore[no-any-return]


def frozen(array: Any) -> Array:
    """A dense, read-only view or copy. To numba each layout, and being writable, makes another type to compile for."""
    view: Array = np.require(array, np.float64, ["C", "A"]).view()
    view.flags.writeable = False
    return view


def elementwise(loop: Callable[..., None], arrays: Iterable[Any], *scalars: Any, outputs: int = 1) -> list[Array]:
    """Run `loop(*inputs, *outputs, *scalars)` over flat pieces of arrays that broadcast together."""
    shape, pieces = _pieces(arrays)
    results = [np.empty(math.prod(shape)) for _ in range(outputs)]

    def run(start: int) -> None:
        for span, inputs in pieces(start):
            loop(*inputs, *(each[span] for each in results), *scalars)

    on_all_cores(run, range(0, math.prod(shape), _CHUNK))
    return [each.reshape(shape) for each in results]


def _pieces(arrays: Iterable[Any]) -> tuple[tuple[int, ...], Callable[[int], Iterable[tuple[slice, list[Array]]]]]:
    """The arrays' common shape, and a function that gives their parts in the chunk that starts at some element."""
    arrays = list(arrays)
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    size, single = math.prod(shape), [np.size(each) == 1 for each in arrays]
    flat = [
        frozen(np.full(min(size, _RUN), np.ravel(x)[0]) if is_single else np.broadcast_to(x, shape)).reshape(-1)
        for x, is_single in zip(arrays, single)
    ]
    step = _RUN if any(single) else _CHUNK

    def pieces(start: int) -> Iterable[tuple[slice, list[Array]]]:
        for first in range(start, min(start + _CHUNK, size), step):
            span = slice(first, first + step)
            yield span, [x[: size - first] if is_single else x[span] for x, is_single in zip(flat, single)]

    return shape, pieces

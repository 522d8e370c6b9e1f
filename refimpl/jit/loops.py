"""What the twins share: how they are compiled, and how they are spread over the cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from refimpl.dtypes import Array

Function = TypeVar("Function", bound=Callable[..., Any])

_CHUNK = 1 << 17


def compiled(function: Function) -> Function:
    """Compile without `fastmath`, which would assume NaN and infinity away."""
    return numba.njit(nogil=True, cache=True, error_model="numpy")(function)  # type: ignore[no-any-return]


def on_all_cores(task: Callable[[Any], object], items: Iterable[Any]) -> None:
    """Run tasks on threads. numba's own `prange` would fight with BLAS over the cores, and does not survive a fork."""

    def quietly(item: Any) -> None:
        with np.errstate(all="ignore"):
            task(item)

    items = list(items)
    if len(items) <= 1:
        list(map(quietly, items))
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(cores) as pool:
        list(pool.map(quietly, items))


def elementwise(loop: Callable[..., None], arrays: Iterable[Any], *scalars: Any, outputs: int = 1) -> list[Array]:
    """Run `loop(*inputs, *outputs, *scalars)` over flat pieces of arrays that broadcast together."""
    arrays = list(arrays)
    shape = np.broadcast_shapes(*(np.shape(each) for each in arrays))
    flat = [np.ascontiguousarray(np.broadcast_to(each, shape), np.float64).reshape(-1) for each in arrays]
    for each in flat:
        each.flags.writeable = False  # to numba a read-only array is another type; this way it compiles only one
    results = [np.empty(flat[0].size) for _ in range(outputs)]
    pieces = (slice(start, start + _CHUNK) for start in range(0, flat[0].size, _CHUNK))
    on_all_cores(lambda piece: loop(*(each[piece] for each in (*flat, *results)), *scalars), pieces)
    return [each.reshape(shape) for each in results]


@compiled
def sigmoid(x: float) -> float:
    return float(1 / (1 + np.exp(-x)))


@compiled
def softplus(x: float) -> float:
    return float((x if x > 0 else 0.0) + np.log1p(np.exp(-abs(x))))

"""Spreading work over the cores. numba's own `prange` would fight with BLAS over them, and does not survive a fork."""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_all_cores(task: Callable[[Any], Result], items: Iterable[Any], most: int | None = None) -> list[Result]:
    """Map a task over items, on the calling thread and as many more as there are other cores."""
    waiting = deque(enumerate(items))
    results: list[Any] = [None] * len(waiting)

    def work() -> None:
        with np.errstate(all="ignore"):
            try:
                while taken := _next(waiting):
                    results[taken[0]] = task(taken[1])
            finally:
                waiting.clear()  # after an error or an interrupt, the other threads stop too

    helpers = [_team(os.getpid()).pool.submit(work) for _ in range(min(len(waiting), cores(), most or cores()) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results


def with_products(task: Callable[[Any], Result], items: Iterable[Any], most: int | None = None) -> list[Result]:
    """`on_all_cores` for tasks that multiply matrices. Meanwhile BLAS is held to one thread for each."""
    items = list(items)
    with _team(os.getpid()).serial_blas() if len(items) > 1 else contextlib.nullcontext():
        return on_all_cores(task, items, most)


def _next(waiting: deque[Any]) -> Any:
    try:
        return waiting.popleft()
    except IndexError:
        return None


class _Team:
    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(os.cpu_count(), "refimpl")
        self._turn, self._users, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    @functools.cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController().select(user_api="blas")  # finding them takes milliseconds

    @contextlib.contextmanager
    def serial_blas(self) -> Iterator[None]:
        """The limit is the whole process's, so only the last of several callers may lift it."""
        with self._turn:
            if not self._users:
                self._limit.enter_context(self._libraries.limit(limits=1))
            self._users += 1
        try:
            yield
        finally:
            with self._turn:
                self._users -= 1
                if not self._users:
                    self._limit.close()


@functools.cache
def _team(process: int) -> _Team:
    """A forked process has none of its parent's threads, so each process has a team of its own."""
    return _Team()

"""`accel.Grader`."""

import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

from threadpoolctl import threadpool_limits

from accel.core.devices import outside_callers_modes, present_devices
from accel.dispatch.registry import name_of_function
from accel.grading.attempt import Attempt
from accel.grading.exam import Exam
from accel.grading.grade import Grade
from accel.grading.seats import Seats, Sitting
from accel.grading.tasks import Source, read_task
from accel.runtime.messages import Setup
from accel.runtime.payload import stop_if_loading
from accel.runtime.torch_settings import read_settings
from accel.validation.planning import claim_name
from accel.validation.selection import named_devices
from accel.validation.settings import parse_settings
from refimpl.core.errors import InvalidInput
from refimpl.core.limits import LimitWords
from refimpl.verdict.recall import Recall

_KEPT_NUMBERS = 1 << 27  # of the operands whose truths are kept
_TO_COMPILE = 600.0  # seconds, for the reference


class Grader:
    """Grades many candidates for one task, each in a process of its own. See docs/grading.md.

    Args:
        task: A KernelBench task file, a torch function or module with `inputs`, or an operator's name.
        inputs: Example arguments of the torch code, or a function that returns them.
        sizes: `"any"` varies the example's sizes. `"given"` keeps them, and is the default for a task file.
        device: One device. By default the accelerator, or else the CPU.
        dtypes: The dtypes that a candidate must take. By default the example's, or the operator's first.
        axes: The sizes that it must take, as for `validate`.
        layouts: The memory layouts that it must take.
        options: The values that it must take. It is sent only the options that are listed here.
        allow: The names of further roundings that it may make.
        clobbers: The inputs that it may overwrite.
        grad: Whether to judge the backward too. Only the forward is timed.
        require_own: Whether to fail a candidate that leaves any arithmetic of its forward to torch. Copies, casts and
            views are allowed.
        compile: Whether to time the reference under `torch.compile` too. That is the default on a GPU.
        cases: The most cases that a candidate meets.
        seed: By default each grader has a new one. Keep it from the candidates' author.
        timeout: Seconds for loading a candidate, and for each case, compiling included.
    """

    def __init__(
        self,
        task: Callable[..., Any] | str | os.PathLike[str],
        *,
        inputs: Any = None,
        sizes: str | None = None,
        device: Any = None,
        dtypes: Any = None,
        axes: Mapping[str, Any] | None = None,
        layouts: Iterable[str] | None = None,
        options: Mapping[str, Any] | None = None,
        allow: Iterable[str] = (),
        clobbers: Iterable[str] = (),
        grad: bool = False,
        require_own: bool = False,
        compile: bool | None = None,
        cases: int = 400,
        seed: int | None = None,
        timeout: float = 60.0,
    ) -> None:
        stop_if_loading()
        if not hasattr(cases, "__index__") or cases < 1:
            raise InvalidInput(f"cases={cases!r}; it must be a whole number from 1 up.")
        self._settings, self._require_own = parse_settings(seed=seed, timeout=timeout, suites=["core"]), require_own
        devices = named_devices(device) or present_devices()[:1]
        if len(devices) > 1:
            raise InvalidInput("a grader has one device. Make one for each, or give several to `accel grade`.")
        (self._device,), limits = devices, LimitWords(dtypes=dtypes, axes=axes, layouts=layouts, options=options)
        self._seats = Seats(self._device)
        weakref.finalize(self, self._seats.close)
        self._seats.fill()
        self._task = read_task(task, inputs, sizes, self._device, limits | {"allow": allow, "clobbers": clobbers}, grad)
        self._exam = Exam(self._task.kernel, self._device, self._settings, cases)
        self._recall = Recall(most_calls=math.inf, most_numbers=_KEPT_NUMBERS)
        self._compiles = not self._device.startswith("cpu") if compile is None else compile
        kernel = self._task.kernel
        self._setup = Setup(kernel.convention, self._device, kernel.limits.clobbers, torch_settings=read_settings())

    @outside_callers_modes()
    def grade(self, candidate: Callable[..., Any] | str | os.PathLike[str]) -> Grade:
        """Judge one candidate, and time it if it passes. Whatever it does, it gets a grade.

        Args:
            candidate: A function, a module, `file.py:name`, or a file that defines `ModelNew`, `kernel` or the task's
                own name. A module's parameters must have the names of the task's.
        """
        started = time.monotonic()
        source = os.fspath(candidate) if isinstance(candidate, os.PathLike) else candidate
        if not (isinstance(source, str) or callable(source)):
            raise InvalidInput(f"the candidate is a {type(source).__name__}; give a file, a function or a module.")
        if isinstance(source, str) and "\n" in source:
            raise InvalidInput("the candidate is source code; save it in a .py file, and give that file's path.")
        name = source if isinstance(source, str) else name_of_function(source)
        claim_name(self._task.kernel)
        attempt = self._attempt(source, self._settings.timeout)
        with threadpool_limits(1, "blas"):
            grade = attempt.graded(Grade(name, "fail", self._settings.seed, self._device))
            if grade.ok:
                times, whole, doubts = self._baseline
                share = max(1 - attempt.left_to_torch / whole, 0.0) if whole else None
                grade = replace(grade, times=grade.times | times, own_share=share if grade.torch_calls else 1.0)
                grade = replace(grade, timing_doubts=tuple(dict.fromkeys([*attempt.doubts, *doubts])))
        return replace(grade, seconds=time.monotonic() - started)

    def _attempt(self, source: Source, timeout: float, *, is_compiled: bool = False) -> Attempt:
        sitting = Sitting(self._seats, self._task.payload(source, is_compiled=is_compiled), self._setup, timeout)
        return Attempt(self._exam, self._task.kernel, sitting, self._recall, self._require_own)

    @functools.cached_property
    def _baseline(self) -> tuple[dict[str, float], int, list[str]]:
        """The reference's times, taken as a candidate's are; its arithmetic; and any doubts about those times."""
        times, arithmetic, doubts, reference = {}, 0, [], self._task.reference
        for name in ("eager", "compiled")[: 1 + self._compiles] if reference else ():
            assert reference
            attempt = self._attempt(reference, _TO_COMPILE, is_compiled=name == "compiled")
            if (seconds := attempt.only_timed()) is not None:
                times[name], arithmetic = seconds, arithmetic or attempt.left_to_torch
                doubts += attempt.doubts
        return times, arithmetic, doubts

    def close(self) -> None:
        """End the workers that wait for a candidate. A later `grade` starts others."""
        self._seats.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

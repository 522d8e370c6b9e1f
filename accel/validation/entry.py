"""`accel.validate`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from accel.reports.report import Report
from accel.reports.terminal import progress_bar
from accel.validation.campaign import run_campaign
from accel.validation.loading import stop_if_loading
from accel.validation.selection import select
from accel.validation.settings import parse_settings


def validate(
    kernel: Callable[..., Any] | str | None = None,
    op: str | None = None,
    *,
    device: Any = None,
    dtypes: Any = None,
    axes: Mapping[str, Any] | None = None,
    layouts: Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
    allow: Iterable[str] = (),
    where: Callable[..., bool] | None = None,
    grad: bool | None = None,
    clobbers: Iterable[str] = (),
    suites: Iterable[str] | None = None,
    strict: bool = False,
    seed: int | None = None,
    examples: int | None = None,
    timeout: float | None = None,
    isolate: bool = True,
    forbid_torch: bool = False,
    jobs: int | None = None,
    known: str | os.PathLike[str] | None = None,
) -> Report:
    """Find out whether a kernel computes `op`, and if it does not, why.

    `kernel` is a function, a module, or a target as on the command line. A registered kernel needs no `op` and brings
    its own limits, which those given here narrow. docs/validating.md describes each limit and setting.
    """
    stop_if_loading()
    limits = {"dtypes": dtypes, "axes": axes, "layouts": layouts, "options": options, "allow": allow, "where": where}
    settings = parse_settings(
        seed=seed,
        suites=suites,
        strict=strict,
        examples=examples,
        timeout=timeout,
        isolate=isolate,
        forbid_torch=forbid_torch,
        jobs=jobs,
        known=known,
    )
    kernels = select(kernel, [] if op is None else [op], device, limits | {"grad": grad, "clobbers": clobbers})
    with progress_bar(enabled=isolate) as progress:
        return run_campaign(kernels, settings, progress)

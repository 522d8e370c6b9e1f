"""`accel.validate`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from accel.core.devices import device_type
from accel.reports.report import Report
from accel.reports.terminal import progress_bar
from accel.runtime.dask import Cluster, connect
from accel.runtime.payload import stop_if_loading
from accel.runtime.targets import load_definitions
from accel.validation.run import run_campaign
from accel.validation.selection import Target, named_devices, select
from accel.validation.settings import Settings, parse_settings
from refimpl.core.errors import InvalidInput
from refimpl.core.limits import LimitWords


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
    batch_invariant: bool = False,
    suites: Iterable[str] | None = None,
    strict: bool = False,
    seed: int | None = None,
    examples: int | None = None,
    timeout: float | None = None,
    isolate: bool = True,
    forbid_torch: bool = False,
    jobs: int | None = None,
    known: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    budget: str | int | None = None,
    quick: bool = False,
    fail_fast: bool = False,
) -> Report:
    """Find out whether a kernel computes `op`, and if it does not, why.

    `kernel` is a function, a module, or a target as on the command line. A registered kernel needs no `op` and brings
    its own limits, which those given here narrow. docs/validating.md describes each limit and setting.
    """
    stop_if_loading()
    if known is not None:  # the list may name operators that the target defines
        load_definitions(kernel)
    limits = LimitWords(dtypes=dtypes, axes=axes, layouts=layouts, options=options, allow=allow, where=where)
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
        scheduler=scheduler,
        budget=budget,
        quick=quick,
        fail_fast=fail_fast,
    )
    limits |= {"grad": grad, "clobbers": clobbers, "batch_invariant": batch_invariant}
    with connect(settings.scheduler) as cluster:
        return run_request(kernel, [] if op is None else [op], device, limits, settings, cluster)


def run_request(
    target: Target,
    ops: Sequence[str],
    device: Any,
    limits: LimitWords,
    settings: Settings,
    cluster: Cluster | None,
) -> Report:
    remote = cluster.devices() if cluster else None
    devices = named_devices(device, remote)
    if not settings.isolate and len(devices) > len(set(map(device_type, devices))):
        raise InvalidInput("devices of one type share the work as jobs, which isolate=False rules out.")
    kernels = select(target, ops, devices, limits, remote)
    with progress_bar(enabled=settings.isolate) as progress:
        return run_campaign(kernels, replace(settings, devices=devices), progress, cluster=cluster)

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
from accel.validation.references import Reference, reference_kernel, reference_of
from accel.validation.run import run_campaign
from accel.validation.selection import Target, named_devices, place, select
from accel.validation.settings import Settings, parse_settings, with_known
from refimpl.core.errors import InvalidInput, listing
from refimpl.core.limits import LimitWords


def validate(
    kernel: Callable[..., Any] | str | None = None,
    op: str | None = None,
    *,
    reference: Callable[..., Any] | str | os.PathLike[str] | None = None,
    inputs: Any = None,
    sizes: str | None = None,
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
    """Find out whether a kernel computes `op`, or what the torch code `reference` does, and if not, why.

    `kernel` is a function, a module, or a target as on the command line. A registered kernel needs no `op` and brings
    its own limits, which those given here narrow. A reference needs `inputs`: example arguments, or a function that
    gives them. docs/validating.md describes each limit and setting.
    """
    stop_if_loading()
    code = reference_of(reference, inputs, sizes, op)
    if known is not None and not code:  # the list may name operators that the target defines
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
        known=None if code else known,
        scheduler=scheduler,
        budget=budget,
        quick=quick,
        fail_fast=fail_fast,
    )
    limits |= {"grad": grad, "clobbers": clobbers, "batch_invariant": batch_invariant}
    with connect(settings.scheduler) as cluster:
        return run_request(kernel, code or ([] if op is None else [op]), device, limits, settings, cluster, known)


def run_request(
    target: Target,
    computing: Sequence[str] | Reference,
    device: Any,
    limits: LimitWords,
    settings: Settings,
    cluster: Cluster | None,
    known: Any = None,
) -> Report:
    """The `known` list of a run with a reference is read here, since it names the operator that is made from that."""
    remote = cluster.devices() if cluster else None
    devices = named_devices(device, remote)
    if not settings.isolate and len(devices) > len(set(map(device_type, devices))):
        raise InvalidInput("devices of one type share the work as jobs, which isolate=False rules out.")
    if isinstance(computing, Reference):
        if settings.forbid_torch:
            raise InvalidInput(
                "forbid_torch is for an operator that torch has a function for, and not for a reference."
            )
        kinds = dict.fromkeys(map(device_type, devices))
        if len(kinds) > 1:
            raise InvalidInput(
                f"a reference is validated on one type of device at a time, and not on {listing(kinds)}."
            )
        device = next(iter(devices or remote or ()), None)
        kernel, device = reference_kernel(target, computing, device, limits, is_here=remote is None)
        kernels, settings = place([kernel], kernel.name, device, remote), with_known(settings, known)
    else:
        kernels = select(target, computing, devices, limits, remote)
    with progress_bar(enabled=settings.isolate) as progress:
        return run_campaign(kernels, replace(settings, devices=devices), progress, cluster=cluster)

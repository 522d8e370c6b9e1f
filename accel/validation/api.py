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
    """Find out whether a kernel is right, and if not, why. See docs/validating.md.

    The arguments from `dtypes` to `batch_invariant` are the kernel's limits. What is not limited is tested.

    Args:
        kernel: A function, a module, or a target as on the command line. By default, the built-in backends. A
            registered kernel brings its own limits, which those given here narrow.
        op: The operator that it computes, unless it is registered or has a `reference`.
        reference: A torch function or module that says what is right, or a task file. See docs/references.md.
        inputs: The reference's example arguments in a tuple, list or dict, or a function that returns them.
        sizes: `"any"` varies the example's sizes. `"given"` keeps them, and is the default for a task file.
        device: Any that `torch.device` takes, or a list. By default the accelerator, or else the CPU.
        dtypes: The dtypes that it takes.
        axes: The sizes that it takes, as a list or a range for each axis.
        layouts: The memory layouts that it takes, besides `contiguous`.
        options: The values that it takes for each option.
        allow: The names of further roundings that the kernel makes, such as `"tf32"`. See docs/verdict.md#allowances.
        where: A condition on the call's axes and options, for what the other limits cannot say.
        grad: False if autograd does not work through it.
        clobbers: The inputs that it may overwrite. To do so without raising their version counters is a warning, since
            autograd cannot notice it.
        batch_invariant: A claim that a row's bits do not depend on its batch. Some rows of each passing case, or one
            packed sequence, are then run again alone and compared.
        suites: Of `"core"`, `"extreme"` and `"huge"`. By default the first two, and all on a local GPU with 30 GiB.
        strict: Whether findings of the `extreme` suite are errors.
        seed: By default each run has a new one. The same seed gives the same cases in the same order.
        examples: Random cases for each dtype, which Hypothesis draws on top of the others. 40 by default.
        timeout: Seconds for one case, compiling included: 120 by default. After a hang it is ten times the slowest call
            so far. Once a dtype has lost another 45 s to hangs and crashes, its other cases are dropped and counted.
        isolate: False runs the kernel in this process: for a debugger, for what does not pickle, and on Windows.
        forbid_torch: Whether a call of torch's own version of the operator is a finding.
        jobs: Processes that share the work, one kernel and dtype at a time, each with its own GPU context and memory.
            By default 1, or for many built-in kernels on a CPU, one a core up to 4.
        known: The path of a list of known failures, which are shown and do not fail the run. See docs/ci.md.
        scheduler: The address of a Dask cluster to run on. See docs/scaling.md.
        budget: A time such as `"10m"`, or a number of cases, for the whole run. Shrinking comes on top. Without it, a
            dtype takes about 30 s.
        quick: Whether to run only the constructed cases: no search, no random cases and no unasked `huge`.
        fail_fast: Whether to stop at the first error, and shrink nothing. It does not go with `known`.

    Raises:
        InvalidInput: An argument is wrong, or the reference cannot serve. A fault of the kernel never raises.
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

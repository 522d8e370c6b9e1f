"""Running a saved case again."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel.core.devices import usable_device
from accel.dispatch.registry import Kernel, make_kernel
from accel.runtime.targets import define_for_case
from accel.validation.outcome import Outcome
from accel.validation.planning import check_case
from accel.validation.runners import make_runner
from accel.validation.selection import find
from accel.validation.settings import Settings
from accel.validation.trial import Examiner
from refimpl.core.calls import inspect_call
from refimpl.core.case import Case
from refimpl.core.case_file import load_case
from refimpl.core.errors import InvalidInput
from refimpl.core.limits import Limits, parse_limits


def replay(
    path: Path,
    target: str | None,
    device: str | None,
    allow: list[str],
    settings: Settings,
    announce: Callable[[str], None],
) -> tuple[Kernel, str, Outcome]:
    """The kernel, its device and how it did. Code that only the case names is announced before it is loaded."""
    define_for_case(path, target, announce)
    case, about = load_case(path)
    place = str(usable_device(device or about.get("device", "cpu")))
    check_case(case, place, str(path))
    if target is None:
        if not isinstance(target := about.get("target"), str):
            raise InvalidInput(f"{path} does not say where its kernel is. Give it as TARGET, for example file.py:name.")
        announce(f"loading and running {target}, which the case names")
    claims = {word: about.get(word) for word in ("clobbers", "batch_invariant")}
    limits = parse_limits(case.operator, allow=[*about.get("allow", ()), *allow], **claims)
    kernel = _kernel(target, case, limits)
    runner = make_runner(kernel, place, replace(settings, forbid_torch=bool(about.get("forbid_torch"))))
    try:
        return kernel, place, Examiner(kernel, runner, settings.timeout).examine(case)
    finally:
        runner.stop()


def _kernel(target: str, case: Case, limits: Limits) -> Kernel:
    found, label = find(target)
    if callable(found):
        return replace(make_kernel(found, case.operator, limits, label), target=target)
    kernels = [kernel.narrowed(limits) for kernel in found if kernel.operator is case.operator]
    if not kernels:
        raise InvalidInput(f"{target} has no kernel for {case.op}.")
    return min(kernels, key=lambda kernel: len(_objections(kernel, case)))


def _objections(kernel: Kernel, case: Case) -> list[Any]:
    return [] if case.invalid else kernel.limits.reasons(inspect_call(case.operator, case.arguments), {}, False)

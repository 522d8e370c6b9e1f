"""Running a saved case again."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from accel.core.devices import usable_device
from accel.dispatch.registry import Kernel, make_kernel
from accel.runtime.targets import define_for_case, peek
from accel.validation.outcome import Outcome
from accel.validation.planning import check_case
from accel.validation.references import kernel_for_case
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
    reference: str | None = None,
) -> tuple[Kernel, str, Outcome]:
    """The kernel, its device and how it did. Code that only the case names is announced before it is loaded."""

    def code(given: str | None, key: str, role: str, how: str) -> str:
        if given is None:
            if not isinstance(given := about.get(key), str):
                raise InvalidInput(
                    f"{path} does not say where its {role} is. Give it as {how}, for example file.py:name."
                )
            announce(f"loading and running {given}, which the case names")
        return given

    if path.suffix.partition(":")[0] == ".py":
        raise InvalidInput(f"{path} is Python code. Give the .safetensors case first, and then the kernel if need be.")
    op, about = peek(path)
    if has_reference := "form" in about:
        place = str(usable_device(device or about.get("device", "cpu")))
        named = code(target, "target", "kernel", "TARGET"), code(reference, "reference", "reference", "--reference")
        kernel = kernel_for_case(path, str(op), about, *named, place, allow)
    define_for_case(path, target, announce)
    case, _ = load_case(path)
    if reference and not has_reference:
        raise InvalidInput(f"{path} is a case of the operator {case.op}, which needs no --reference.")
    place = str(usable_device(device or about.get("device", "cpu")))
    check_case(case, place, str(path))
    if not has_reference:
        claims = {word: about.get(word) for word in ("clobbers", "batch_invariant")}
        limits = parse_limits(case.operator, allow=[*about.get("allow", ()), *allow], **claims)
        kernel = _kernel(code(target, "target", "kernel", "TARGET"), case, limits)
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

"""Which kernels a run covers, within which limits, and on which device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from accel.devices import present_devices, usable_device
from accel.registry import BUILT_IN, Kernel, kernels_of, make_kernel, name_of_function, registered, why_unavailable
from accel.validation.targets import as_function, load_target, target_of
from refimpl.errors import InvalidInput, listing
from refimpl.limits import parse_limits
from refimpl.operators import all_operators, find_operator

Target = str | Callable[..., Any] | None


def select(target: Target, ops: Sequence[str], device: Any, limits: Mapping[str, Any]) -> list[tuple[Kernel, str]]:
    """Kernels and their devices. Those that the request does not fit are left out, but one must remain."""
    if device is not None:
        usable_device(device)  # before the target is imported, which may take long
    return place(*gather(target, ops, limits), device)


def gather(target: Target, ops: Sequence[str], limits: Mapping[str, Any]) -> tuple[list[Kernel], str]:
    """A target's kernels within these limits, whatever the machine, and what to call them."""
    operators = [find_operator(op) for op in ops]
    found, label = find(target)
    if callable(found):
        if not operators:
            names = ", ".join(each.name for each in all_operators())
            raise InvalidInput(f"{label} is not registered, so say which operator it computes (--op, or op=): {names}.")
        kernels = [make_kernel(found, each, parse_limits(each, **limits), label) for each in operators]
        kernels = [replace(each, target=target if isinstance(target, str) else target_of(found)) for each in kernels]
    else:
        kernels = _narrowed([k for k in found if k.operator in operators or not operators], limits)
        if not kernels:
            has = listing(dict.fromkeys(kernel.operator.name for kernel in found))
            raise InvalidInput(f"{label} has no kernel for {listing(ops, 'or')}; it has {has}.")
    return kernels, label


def place(kernels: Sequence[Kernel], label: str, device: Any) -> list[tuple[Kernel, str]]:
    asked = None if device is None else usable_device(device)
    placed = [(kernel, where) for kernel in kernels if (where := _device_for(kernel, asked))]
    if not placed:
        wanted = listing(dict.fromkeys(name for kernel in kernels for name in kernel.devices or ()), "or")
        seen = f"not on {asked}" if asked else f"and this machine has only {listing(present_devices())}"
        raise InvalidInput(f"{label} runs on the device {wanted}, {seen}.")
    return [(_within_device(kernel, where), where) for kernel, where in placed]


def find(target: Target) -> tuple[Callable[..., Any] | Sequence[Kernel], str]:
    """A function or some registered kernels, and what to call them."""
    if target is None:
        usable = [name for name in BUILT_IN if not why_unavailable(name)]
        return [replace(kernel, target=name) for name in usable for kernel in kernels_of(name)], "the built-in backends"
    if isinstance(target, str):
        return load_target(target), target
    label, target = name_of_function(target), as_function(target, "the kernel")
    own = [replace(kernel, target=target_of(target)) for kernel in registered() if kernel.function is target]
    return own or target, label


def _narrowed(kernels: list[Kernel], limits: Mapping[str, Any]) -> list[Kernel]:
    kept, errors = [], []
    for kernel in kernels:
        try:
            kept.append(kernel.narrowed(parse_limits(kernel.operator, **limits)))
        except InvalidInput as error:
            errors.append(error)
    if errors and not kept:
        raise errors[0]
    return kept


def _device_for(kernel: Kernel, asked: torch.device | None) -> str | None:
    """The device that was asked for, or else the best that the kernel runs on."""
    if asked is not None:
        return str(asked) if kernel.runs_on(asked.type) else None
    return next((name for name in present_devices() if kernel.runs_on(name)), None)


def _within_device(kernel: Kernel, device: str) -> Kernel:
    """Apple's GPUs have no float64, which is no fault of a kernel's."""
    if not device.startswith("mps") or kernel.dtypes == ["float64"]:
        return kernel
    return kernel.narrowed(parse_limits(kernel.operator, dtypes=[each for each in kernel.dtypes if each != "float64"]))

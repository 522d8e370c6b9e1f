"""Which kernels a run covers, within which limits, and on which device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from accel.core.devices import absent_dtypes, device_type, present_devices, usable_device
from accel.dispatch.registry import (
    BUILT_IN,
    Kernel,
    kernels_of,
    make_kernel,
    name_of_function,
    registered,
    why_unavailable,
)
from accel.runtime.targets import as_function, load_target, target_of
from refimpl.core.dtypes import parse_dtype
from refimpl.core.errors import InvalidInput, listing
from refimpl.core.limits import Limits, LimitWords, parse_limits
from refimpl.core.operators import Operator, all_operators, defined_operators, find_operator, is_hidden

Target = str | Callable[..., Any] | None


def select(
    target: Target, ops: Sequence[str], device: Any, limits: LimitWords, remote: Sequence[str] | None = None
) -> list[tuple[Kernel, str]]:
    """Kernels and their devices. Those that the request does not fit are left out, but one must remain.

    `remote` has the types of device that a cluster's workers have, if the run is not on this machine.
    """
    devices = named_devices(device, remote)  # before the target is imported, which may take long
    return place(*gather(target, ops, limits), devices, remote)


def gather(target: Target, ops: Sequence[str], limits: LimitWords) -> tuple[list[Kernel], str]:
    """A target's kernels within these limits, whatever the machine, and what to call them."""
    found, label = find(target)
    operators = [find_operator(op) for op in ops]  # the target may be what defines them
    if callable(found):
        if not operators:
            names = ", ".join(dict.fromkeys(each.name for each in (*all_operators(), *defined_operators())))
            raise InvalidInput(f"{label} is not registered, so say which operator it computes (--op, or op=): {names}.")
        kernels = [make_kernel(found, each, parse_limits(each, **limits), label) for each in operators]
        kernels = [replace(each, target=target if isinstance(target, str) else target_of(found)) for each in kernels]
    else:
        wanted = (k for k in found if k.operator in operators or not (operators or is_hidden(k.operator)))
        kernels = _narrowed(list(wanted), limits, operators)
        if not kernels:
            has = listing(dict.fromkeys(kernel.operator.name for kernel in found))
            raise InvalidInput(f"{label} has no kernel for {listing(ops, 'or')}; it has {has}.")
    return kernels, label


def named_devices(given: Any, remote: Sequence[str] | None = None) -> tuple[str, ...]:
    """Each device once, in the order given."""
    names = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if remote is None:
        devices = [usable_device(name) for name in names]
        return tuple({(each.type, each.index or 0): str(each) for each in devices}.values())
    for name in names:
        if (kind := device_type(name)) not in remote:
            raise InvalidInput(f"device {str(name)!r} is not available; the cluster's workers have {listing(remote)}.")
        if ":" in str(name):
            raise InvalidInput(f"device {str(name)!r}: each of a cluster's workers has its own, so give only {kind!r}.")
    return tuple(dict.fromkeys(map(device_type, names)))


def place(
    kernels: Sequence[Kernel], label: str, device: Any, remote: Sequence[str] | None = None
) -> list[tuple[Kernel, str]]:
    """On the first device of each type that was asked for, or else on the best that each kernel runs on."""
    firsts: dict[str, str] = {}
    for name in named_devices(device, remote):
        firsts.setdefault(device_type(name), name)
    placed = []
    for choice in [[name] for name in firsts.values()] or [list(remote or present_devices())]:
        own = [(kernel, where) for kernel in kernels if (where := _device_for(kernel, choice))]
        if not own:
            wanted = listing(dict.fromkeys(name for kernel in kernels for name in kernel.devices or ()), "or")
            seen = "not on" if firsts else f"and {'the cluster' if remote else 'this machine'} has only"
            raise InvalidInput(f"{label} runs on the device {wanted}, {seen} {listing(choice)}.")
        placed += own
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


def _narrowed(kernels: list[Kernel], limits: LimitWords, named: Sequence[Operator]) -> list[Kernel]:
    """An operator that was named is never left out."""
    kept: list[Kernel] = []
    errors: dict[Operator, InvalidInput] = {}
    for kernel in kernels:
        try:
            kept.append(kernel.narrowed(parse_limits(kernel.operator, **_with_own_dtypes(limits, kernel.operator))))
        except InvalidInput as error:
            about = f"{kernel.operator.name}: " if len(kernels) > 1 and kernel.operator.name not in str(error) else ""
            errors.setdefault(kernel.operator, InvalidInput(f"{about}{error}"))
    for operator, problem in errors.items():
        if not kept or (operator in named and all(each.operator is not operator for each in kept)):
            raise problem
    return kept


def _with_own_dtypes(limits: LimitWords, operator: Operator) -> LimitWords:
    """One list of dtypes serves many operators, each of which takes those that it has."""
    listed = limits.get("dtypes")
    if not isinstance(listed, list | tuple):
        return limits
    return {**limits, "dtypes": [each for each in listed if parse_dtype(each) in operator.spec.dtypes] or listed}


def _device_for(kernel: Kernel, choice: Sequence[str]) -> str | None:
    return next((name for name in choice if kernel.runs_on(device_type(name))), None)


def _within_device(kernel: Kernel, device: str) -> Kernel:
    """A dtype that the device lacks is no fault of a kernel's."""
    if not (absent := absent_dtypes(device)):
        return kernel
    if absent.issuperset(kernel.dtypes):
        raise InvalidInput(f"{device} has no {listing(kernel.dtypes, 'or')}, and {kernel.name} is asked for no other.")
    return kernel.narrowed(Limits(absent=absent))

"""Choosing the best kernel that accepts a call, or saying why none does."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from accel.core import private_torch
from accel.core.errors import UnsupportedCall
from accel.core.traced import address, is_transformed, is_wrapper
from accel.dispatch.registry import BUILT_IN, Kernel, kernels_of, load_all, registered
from refimpl.core.arrays import owner, slots
from refimpl.core.calls import Call
from refimpl.core.errors import listing
from refimpl.core.layouts import classify
from refimpl.core.operators import Operator
from refimpl.core.spec import Term


def choose(call: Call, device: torch.device, backend: str | None) -> Kernel:
    refusals, reserves, candidates = [], [], _candidates(call.operator, backend)
    if backend in (None, *BUILT_IN) and _needs_torch_operators(call):
        candidates = _candidates(call.operator, "torch") or candidates
    for kernel in candidates:
        if reasons := refusals_of(kernel, call, device):
            refusals.append((kernel, reasons))
        elif backend is None and kernel.gives_way(call, _needs_grad(call)):
            reserves.append(kernel)
        else:
            return kernel
    if not reserves:
        error = UnsupportedCall(_explain(call, device, backend, refusals))
        error.reasons = tuple(each for _, reasons in refusals for each in reasons) or (_no_kernel(call),)
        raise error
    return reserves[0]


def tensors_of(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return dict(slots({name: arguments[name] for name in operator.spec.operands}))


def _needs_torch_operators(call: Call) -> bool:
    """Only they have rules for `torch.func`, for forward-mode differentiation and for subclasses such as DTensor."""
    operands = (call.arguments[name] for name in call.operator.spec.operands)
    return not call.operator.spec.in_place and (is_transformed() or any(map(is_wrapper, operands)))


def _needs_grad(call: Call) -> bool:
    operands = (call.arguments[name] for name in call.operator.spec.differentiable)
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)


def _candidates(operator: Operator, backend: str | None) -> list[Kernel]:
    """Highest priority first and, among equals, the latest registered."""
    if backend is None:
        load_all()
    kernels = [each for each in registered() if each.priority is not None] if backend is None else kernels_of(backend)
    return sorted(
        (each for each in reversed(kernels) if each.operator is operator), key=lambda each: -(each.priority or 0)
    )


def refusals_of(kernel: Kernel, call: Call, device: torch.device) -> list[str]:
    layouts = {}
    if kernel.limits.layouts is not None:
        tensors = tensors_of(call.operator, call.arguments)
        layouts = {slot: classify(x.shape, x.stride(), address(x), x.element_size()) for slot, x in tensors.items()}
        for name in call.readings[0].stretched:
            layouts[name] |= {"broadcast"}
    reasons = kernel.limits.reasons(call, layouts, _needs_grad(call))
    if not kernel.runs_on(device.type):
        reasons.insert(0, f"device is {device.type}; it takes {', '.join(kernel.devices or ())}")
    return reasons


def guard_limits(kernel: Kernel, call: Call, traced: Mapping[str, Any]) -> None:
    """Have the compiler guard each size that the kernel's limits depend on. `call` has the sizes that it saw.

    An outside kernel with any limit is tied to the whole shapes. A built-in one is tied only along the axes that it
    lists, and its conditions are run on the symbolic sizes, so a new length does not compile again.
    """
    limits, spec, symbolic = kernel.limits, call.operator.spec, dict(call.facts)
    if not (limits.axes or limits.where or limits.layouts is not None):
        return
    listed = {factor for axis in limits.axes for factor in spec.factors(axis)}
    for slot, x in tensors_of(call.operator, traced).items():
        operand, seen = spec.operands[owner(slot)], tensors_of(call.operator, call.arguments)[slot].shape
        terms = itertools.chain(reversed(operand.shape.terms), itertools.repeat(Term(1, (operand.shape.star or "",))))
        for size, first_size, term in zip(reversed(x.shape), reversed(seen), terms):
            factors = {factor for axis in term.axes if axis for factor in spec.factors(axis)}
            if kernel.backend not in BUILT_IN or limits.layouts is not None or factors & listed:
                private_torch.guard(size == first_size)
            elif term in operand.shape.terms and symbolic.get(str(term)) is call.facts.get(str(term)) == first_size:
                symbolic[str(term)] = size
    for condition in limits.where:
        condition.holds(symbolic | {"grad": _needs_grad(call)})


def _no_kernel(call: Call) -> str:
    return f"it has no kernel for {call.operator.name}"


def _explain(call: Call, device: torch.device, backend: str | None, refusals: list[tuple[Kernel, list[str]]]) -> str:
    operator, spec = call.operator, call.operator.spec
    who = "no backend can" if backend is None else f'backend "{backend}" cannot'
    names = [name for name in operator.required if name in spec.operands]
    axes = " ".join(
        f"{name}={call.facts[name]}" for name in spec.axes if spec.axes[name].sizes or spec.axes[name].product
    )
    lines = [f"{who} run this {operator.name} call.", f"  {', '.join(names)}: {axes}, {call.facts['dtype']}, {device}"]
    for kernel, reasons in refusals:
        lines += [f"  {kernel.backend}, kernel {getattr(kernel.function, '__name__', '')}:"] * (len(refusals) > 1)
        lines += [f"  - {reason}" for reason in reasons]
    if not refusals:
        lines.append(f"  - {_no_kernel(call)}")
    others = [
        f'"{each.backend}"' for each in _candidates(operator, None) if backend and not refusals_of(each, call, device)
    ]
    if others:
        accepts = "Backend {} accepts" if len(others) == 1 else "Backends {} accept"
        lines.append(f"{accepts.format(listing(others))} it. Leave out backend= to choose automatically.")
    return "\n".join(lines)

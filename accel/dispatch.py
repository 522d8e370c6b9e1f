"""Sending a call to the best kernel that accepts it, or saying why none does."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.errors import UnsupportedCall
from accel.registry import BUILT_IN, DECISIONS, Kernel, kernels_of, registered, why_unavailable
from refimpl.arrays import map_slots, owner, slots
from refimpl.calls import Call, inspect_call
from refimpl.errors import InvalidInput, listing, unknown
from refimpl.layouts import ALIGNMENT, classify
from refimpl.operators import Operator, find_operator

Nested = Callable[[dict[str, Any], str | None], Any]

_MOST_REMEMBERED = 1024


def dispatcher(op: str, nested: Nested | None = None) -> Callable[..., Any]:
    """The public function for an operator. `nested` rewrites a call whose first operand is a nested tensor."""
    operator = find_operator(op)
    accepted = {*operator.required, *operator.kernel_options}

    def call(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        for name in kwargs.keys() - accepted:
            raise unknown("option", name, [*operator.kernel_options, "backend"], f"for {op}")
        arguments = operator.bind(args, kwargs)
        if nested and getattr(arguments[operator.spec.first], "is_nested", False):
            return nested(arguments, backend)
        return dispatch(operator, arguments, backend)

    parameters = [operator.signature.parameters[name] for name in (*operator.required, *operator.kernel_options)]
    parameters.append(inspect.Parameter("backend", inspect.Parameter.KEYWORD_ONLY, default=None))
    call.__signature__ = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])  # type: ignore[attr-defined]
    call.__name__ = call.__qualname__ = op
    call.__module__ = "accel.functions"
    call.__doc__ = (
        f"{operator.spec.summary}\n\nSee `refimpl.{op}`. `backend` names the kernel; by default the best is chosen."
    )
    return call


def dispatch(operator: Operator, arguments: Mapping[str, Any], backend: str | None) -> Any:
    arguments = {
        name: list(x) if name in operator.operands and isinstance(x, tuple) else x for name, x in arguments.items()
    }
    try:
        key = (operator, backend, torch.is_grad_enabled(), *map(_form, arguments.values()))
        decision = DECISIONS.get(key)
    except (TypeError, RuntimeError):  # unhashable, or without strides: the full check says which
        key, decision = None, None
    device = decision.device if decision else _device(operator, arguments)
    if device and torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        arguments = _autocast(operator, arguments, device.type)
        with torch.autocast(device.type, enabled=False):
            return dispatch(operator, arguments, backend)
    if decision is None:
        call = inspect_call(operator, arguments)
        if device is None:
            return None  # empty lists
        options = {
            name: call.arguments[name] for name in operator.spec.options if not isinstance(arguments[name], Tensor)
        }
        decision = _Decision(_choose(call, device, backend), device, options)
        if len(DECISIONS) >= _MOST_REMEMBERED:
            DECISIONS.clear()
        if key:
            DECISIONS[key] = decision
    kernel = decision.kernel
    return kernel.convention.call(kernel.function, operator, arguments | decision.options)


class _Decision(NamedTuple):
    kernel: Kernel
    device: torch.device
    options: dict[str, Any]  # in their plain Python form


def _form(value: Any) -> Any:
    """All that the checks and the choice of a kernel depend on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad, value.data_ptr() % ALIGNMENT
    return tuple(map(_form, value)) if isinstance(value, list) else (type(value), value)


def _tensors(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return dict(slots({name: arguments[name] for name in operator.spec.operands}))


def _device(operator: Operator, arguments: Mapping[str, Any]) -> torch.device | None:
    device = None
    for slot, tensor in _tensors(operator, arguments).items():
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.layout != torch.strided:
            seen = "a nested or sparse tensor" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
            raise InvalidInput(f"{operator.name}: {slot} is {seen}; it must be a dense torch tensor.")
        device = device or tensor.device
        if tensor.device != device:
            raise InvalidInput(
                f"{operator.name}: {slot} is on {tensor.device}; it must be on {device}, with the others."
            )
    return device


def _autocast(operator: Operator, arguments: Mapping[str, Any], device_type: str) -> Mapping[str, Any]:
    """Cast as torch does for its own function. Other accelerators follow CUDA's rules."""
    rule = operator.spec.autocast.get("cpu" if device_type == "cpu" else "cuda")
    if rule == "error":
        raise UnsupportedCall(
            f"{operator.name} is unsafe under autocast on {device_type}; call it with autocast disabled."
        )
    dtype = torch.get_autocast_dtype(device_type) if rule == "low" else torch.float32
    cast = functools.cache(lambda tensor: tensor.to(dtype))  # operands that are one tensor stay so

    def change(slot: str, x: Tensor) -> Tensor:
        is_cast = owner(slot) in operator.operands and x.is_floating_point() and x.dtype != torch.float64
        return cast(x) if is_cast else x

    return map_slots(arguments, change) if rule else arguments


def _choose(call: Call, device: torch.device, backend: str | None) -> Kernel:
    candidates = _candidates(call.operator, backend)
    refusals = []
    for kernel in candidates:
        if not (reasons := _reasons(kernel, call, device)):
            return kernel
        refusals.append((kernel, reasons))
    raise UnsupportedCall(_explain(call, device, backend, refusals))


def _candidates(operator: Operator, backend: str | None) -> list[Kernel]:
    """Highest priority first and, among equals, the latest registered."""
    if backend is None:
        for name in BUILT_IN:
            why_unavailable(name)
    kernels = [each for each in registered() if each.priority is not None] if backend is None else kernels_of(backend)
    return sorted(
        (each for each in reversed(kernels) if each.operator is operator), key=lambda each: -(each.priority or 0)
    )


def _reasons(kernel: Kernel, call: Call, device: torch.device) -> list[str]:
    operator, tensors = call.operator, _tensors(call.operator, call.arguments)
    layouts = {}
    if kernel.limits.layouts is not None:
        layouts = {slot: classify(x.shape, x.stride(), x.data_ptr(), x.element_size()) for slot, x in tensors.items()}
        for name in call.readings[0].stretched:
            layouts[name] |= {"broadcast"}
    differentiable = (x for slot, x in tensors.items() if slot in operator.spec.differentiable)
    reasons = kernel.limits.reasons(
        call, layouts, torch.is_grad_enabled() and any(x.requires_grad for x in differentiable)
    )
    if not kernel.runs_on(device.type):
        reasons.insert(0, f"device is {device.type}; it takes {', '.join(kernel.devices or ())}")
    return reasons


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
        lines.append(f"  - it has no kernel for {operator.name}")
    others = [
        f'"{each.backend}"' for each in _candidates(operator, None) if backend and not _reasons(each, call, device)
    ]
    if others:
        accepts = "Backend {} accepts" if len(others) == 1 else "Backends {} accept"
        lines.append(f"{accepts.format(listing(others))} it. Leave out backend= to choose automatically.")
    return "\n".join(lines)

"""A kernel and its torch reference, as they are named in Python, on the command line, or by a saved case."""

import inspect
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel.core.devices import outside_callers_modes, present_devices
from accel.dispatch.registry import Kernel, make_kernel, name_of_function
from accel.reference.checking import blaming
from accel.reference.examples import read_example
from accel.reference.forms import Caller, Code, Form, check_names, state_of
from accel.reference.operators import make_operator, operator_for_case
from accel.reference.oracle import Oracle
from accel.reference.trees import leaves
from accel.runtime.targets import as_function, find_named, has_name, import_place, target_of
from refimpl.core.case_file import peek_arrays
from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.core.limits import Limits, LimitWords, parse_limits
from refimpl.core.operators import UPSTREAM, Operator

_SIZES = ("any", "given")
_TASK = ("Model", "get_init_inputs", "get_inputs")


@dataclass(frozen=True)
class Reference:
    """As the user gave it."""

    code: Any
    inputs: Any = None
    sizes: str | None = None


def reference_of(code: Any, inputs: Any, sizes: str | None, ops: Any) -> Reference | None:
    if code is None:
        if inputs is not None or sizes is not None:
            raise InvalidInput("inputs and sizes describe the calls of a reference. Give one too, or leave them out.")
        return None
    if ops:
        raise InvalidInput("an operator and a reference each say what the kernel computes. Give one of them.")
    if sizes not in (None, *_SIZES):
        raise unknown("value of sizes", str(sizes), _SIZES)
    return Reference(os.fspath(code) if isinstance(code, os.PathLike) else code, inputs, sizes)


@outside_callers_modes()
def reference_kernel(
    target: Any, reference: Reference, device: str | None, limits: LimitWords, *, is_here: bool = True
) -> tuple[Kernel, str]:
    """The kernel, with an operator that is made from the reference, and the device that both are to run on."""
    if target is None:
        raise InvalidInput("say which kernel the reference is for: a function, a module, or file.py:name.")
    code, name, inputs = _load_reference(reference.code)
    is_task = inputs is not None
    if reference.inputs is not None:
        inputs = _named(reference.inputs, "the inputs") if isinstance(reference.inputs, str) else reference.inputs
    if not isinstance(options := limits.get("options") or {}, Mapping):
        raise InvalidInput(f"options={options!r}; it must be a dict from names to lists of values.")
    device = device or _usual_device(code, inputs)
    here, vary_sizes = torch.device(device if is_here else "cpu"), (reference.sizes or _SIZES[is_task]) == "any"
    started = time.monotonic()
    with blaming(name):
        example = read_example(code, inputs, options, here)
    own, label = _load_kernel(target, code)
    _check_kernel(own, label, code, example.form, here)
    with blaming(name):
        found = reference.code if isinstance(reference.code, str) else target_of(code.source)
        operator = make_operator(name, example, vary_sizes=vary_sizes, device=device, target=found, started=started)
    del example
    getattr(torch.get_device_module(here), "empty_cache", tuple)()  # the worker needs that memory
    defaults: LimitWords = {
        "dtypes": [operator.oracle.form.dtype],
        **({} if vary_sizes else {"layouts": ["contiguous"]}),
    }
    words = {**defaults, **{word: value for word, value in limits.items() if value is not None}}
    return _kernel(target, own, label, operator, parse_limits(operator, **words)), device


def _kernel(target: Any, code: Code, label: str, operator: Operator, limits: Limits) -> Kernel:
    form: Form = operator.oracle.form
    limits = replace(limits, clobbers=tuple(dict.fromkeys((*limits.clobbers, *form.updated))))
    kernel = make_kernel(Caller(code, form), operator, limits, label)
    return replace(kernel, target=target if isinstance(target, str) else target_of(code.source))


def _named(target: str, role: str) -> Any:
    if not has_name(target):
        raise InvalidInput(f"{role} must be named as file.py:name or module:name, and not as {target}.")
    return find_named(target)


def _load_reference(given: Any) -> tuple[Code, str, Callable[[], Any] | None]:
    """Its code and its name. A task file also gives the inputs."""
    if not isinstance(given, str):
        return Code(as_function(given, "the reference")), name_of_function(given), None
    if has_name(given):
        return Code(as_function(find_named(given), given)), given.rpartition(":")[2], None
    task = import_place(given)
    if lacking := [name for name in _TASK if not hasattr(task, name)]:
        raise InvalidInput(
            f"{given} is no task file, since it lacks {listing(lacking)}. Name a function, as in {given}:NAME."
        )
    name = Path(given).stem if given.endswith(".py") else given
    with blaming(name):
        return Code(task.Model, tuple(task.get_init_inputs())), name, task.get_inputs


def _load_kernel(target: Any, reference: Code) -> tuple[Code, str]:
    found, label = (
        (_named(target, "the kernel"), target) if isinstance(target, str) else (target, name_of_function(target))
    )
    return kernel_code(found, reference, label), label


def kernel_code(found: Any, reference: Code | None, label: str) -> Code:
    """A module's class is given the arguments that the reference's is."""
    if reference and reference.init is not None and inspect.isclass(found) and issubclass(found, nn.Module):
        return Code(found, reference.init)
    return Code(as_function(found, label))


def _check_kernel(kernel: Code, label: str, reference: Code, form: Form, device: torch.device) -> None:
    try:
        built = Code(kernel.source, kernel.init).on(device)
    except Exception as error:
        raise InvalidInput(f"{label} could not be built from the task's get_init_inputs(): {error!r}.") from error
    check_names(built, reference.on(device), list(form.state.values()))
    try:
        signature = inspect.signature(getattr(built, "forward", built))
    except (TypeError, ValueError):  # built in
        return
    try:
        signature.bind(*form.args, **form.kwargs)
    except TypeError as error:
        raise InvalidInput(f"{label}{signature} does not take the reference's arguments: {error}.") from None


def _usual_device(code: Code, inputs: Any) -> str:
    """Where the example lies, if that is an accelerator. Else this machine's best, as for any kernel."""
    tensors = leaves([inputs, state_of(code.source)], torch.Tensor)
    return next((str(x.device) for x in tensors if x.device.type not in ("cpu", "meta")), present_devices()[0])


def kernel_for_case(
    path: Path, op: str, about: Any, target: str, reference: str, device: str, allow: list[str]
) -> Kernel:
    """Make a saved case's operator known again."""
    if not isinstance(about.get("form"), str):
        raise InvalidInput(
            f"{path} cannot be replayed, since an argument of its call was neither a tensor nor a literal."
        )
    form, (code, _, _), arrays = Form.from_text(about["form"]), _load_reference(reference), peek_arrays(path)
    if lacking := [name for name in form.operands if name not in arrays]:
        raise InvalidInput(f"{path}: not a whole case file, since it lacks {listing(lacking)}.")
    own, label = _load_kernel(target, code)
    _check_kernel(own, label, code, form, torch.device(device))
    upstream = [x.shape for slot, x in sorted(arrays.items()) if slot.startswith(UPSTREAM)]
    operator = operator_for_case(op, Oracle(code, form, device, reference), arrays, upstream)
    limits = parse_limits(operator, allow=[*about.get("allow", ()), *allow], clobbers=about.get("clobbers"))
    return _kernel(target, own, label, operator, limits)

"""What candidates are to compute: a torch reference, or an operator."""

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from accel.core.discovery import torch_function
from accel.dispatch.conventions import Convention
from accel.dispatch.registry import Kernel
from accel.grading.seats import Entry
from accel.runtime.payload import Payload
from accel.runtime.serialization import wrap
from accel.runtime.targets import has_name
from accel.validation.references import reference_kernel, reference_of
from refimpl.core.errors import InvalidInput
from refimpl.core.limits import LimitWords, parse_limits
from refimpl.core.operators import find_operator, is_known

Source = Callable[..., Any] | str


@dataclass(frozen=True)
class Task:
    kernel: Kernel  # it has the operator and the limits
    reference: Source | None  # what candidates are timed beside
    names: tuple[str, ...]  # under which a file may have its candidate

    def payload(self, source: Source, *, is_compiled: bool = False) -> Payload:
        operator = self.kernel.operator
        form, code = (operator.oracle.form, operator.oracle.code) if operator.oracle else (None, None)
        try:
            return wrap(Entry(source, self.names, form, code, is_compiled), operator)
        except Exception as error:
            raise InvalidInput(f"the candidate cannot be sent to a worker ({error}). Give it as a file.") from None


def read_task(task: Any, inputs: Any, sizes: str | None, device: str, limits: LimitWords, has_grad: bool) -> Task:
    limits = limits | {"grad": None if has_grad else False}
    task = os.fspath(task) if isinstance(task, os.PathLike) else task
    if isinstance(task, str) and (is_known(task) or (task.isidentifier() and inputs is None)):
        reference_of(None, inputs, sizes, None)
        return _of_operator(task, limits)
    if (reference := reference_of(task, inputs, sizes, None)) is None:
        raise InvalidInput("say what the task is: a task file, torch code with inputs, or an operator's name.")
    is_file = isinstance(task, str) and not has_name(task)
    kernel, _ = reference_kernel(f"{task}:Model" if is_file else task, reference, device, limits)
    source = kernel.operator.oracle.code.source
    return Task(kernel, source, ("ModelNew", "kernel", getattr(source, "__name__", type(source).__name__)))


def _of_operator(name: str, words: LimitWords) -> Task:
    """Candidates are sent the options that the limits list. The others keep their defaults."""
    operator = find_operator(name)
    words = words | {"dtypes": words.get("dtypes") or operator.spec.dtypes[:1]}
    limits = parse_limits(operator, **words)
    always = operator.torch_options if operator.spec.send_defaults else ()
    options = tuple(each for each in operator.kernel_options if each in limits.options or each in always)
    reference = torch_function(operator) if set(options) <= set(operator.torch_options) else None
    if not (reference or operator.origin or operator.is_backward):
        reference = functools.partial(_by_torch, operator.name)
    kernel = Kernel(operator.formula, operator, operator.name, limits, Convention(options))
    return Task(kernel, reference, tuple(dict.fromkeys(("kernel", name, operator.name))))


def _by_torch(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module("accel.functions"), name)(*args, **kwargs, backend="torch")

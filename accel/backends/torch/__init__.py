"""Kernels made of torch's operators, for any device.

An operator's kernel is the function that its spec names. Where that is not right, a file here has one that widens, or
writes the formula out. docs/pytorch.md lists those places.
"""

import inspect
from typing import Any

from accel.core.discovery import modules_of, torch_function
from accel.dispatch.registry import register, registered
from refimpl.core.operators import Function, Operator, all_operators


def load() -> None:
    modules_of(__name__)
    written = {kernel.operator for kernel in registered() if kernel.backend == "torch"}
    for operator in all_operators():
        if operator not in written and (own := torch_function(operator)):
            register(operator.name, backend="torch", priority=0)(_as_kernel(own, operator))


def _as_kernel(own: Function, operator: Operator) -> Function:
    floats = [name for name, option in operator.spec.options.items() if option.type == "float"]

    def kernel(*operands: Any, **options: Any) -> Any:
        numbers = {name: float(options[name]) for name in floats if options.get(name) is not None}  # or tensors
        return own(*operands, **options | numbers)

    taken = [operator.signature.parameters[name] for name in (*operator.required, *operator.torch_options)]
    vars(kernel)["__signature__"] = inspect.Signature(taken)
    kernel.__name__ = kernel.__qualname__ = operator.name
    return kernel

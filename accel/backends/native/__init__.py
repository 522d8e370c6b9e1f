"""torch's own kernels as they are, for the target `native`. They are never registered, so dispatch cannot pick one.

An operator's kernel is the function that its spec names. `adapters.py` has those that take other arguments than ours.
"""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch

from accel.backends.native.adapters import SPECIALISED
from accel.core.discovery import resolved
from accel.dispatch.conventions import Convention
from accel.dispatch.registry import Kernel
from refimpl.core.limits import Limits
from refimpl.core.operators import Function, Operator, all_operators

NAME = "native"
FULL_NAME = "torch.native"  # no backend or module of a user's has this one, so saved cases use it

# How torch and its ports say that they lack a dtype, an option or a layout, in errors other than NotImplementedError.
_LACKING = re.compile(
    r"\bnot (?:\w+ )?implemented|(?:not|n't) (?:\w+ )?support|\bunsupported(?! operand)|\bunimplemented"
    r"|only (?:\w+ )?support|supports? only|DispatchStub: missing kernel"
    r"|(?:must|to) be contiguous|must have same dtype, device,? and layout|Expected \w+ to be .*(?:Float32|BFloat16)"
    r"|be (?:divisible by|aligned to) 16|Only multiplication of"
    r"|should be multiple of|Invalid (?:scaling configuration|strides/sizes)|mixed dtype|expected scalar type",
    re.IGNORECASE,
)
# Faults of a device, of its libraries or of torch's own logic, whatever else their messages say.
_FAULT = re.compile(
    r"\b(?:CUDA|HIP|cuFFT|cuDNN|MKL FFT) error|INTERNAL ASSERT FAILED(?!.*missing kernel)|out of memory"
)


@dataclass(frozen=True)
class Native:
    """torch's function for an operator. It is looked up where it is called, which may be on another machine."""

    op: str
    name: str | None  # as `module:name`
    adapter: Function | None = None
    is_specialised: bool = False  # it takes few calls, and checks for them

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.name is None:
            raise NotImplementedError(f"torch has no function for {self.op}")
        if (own := resolved(self.name)) is None:
            raise NotImplementedError(f"torch {torch.__version__} has no {self.name.replace(':', '.')}")
        return (self.adapter or own)(*args, **options)

    def is_refusal(self, error: BaseException) -> bool:
        """Whether an error of the forward or the backward says that torch does not take the call."""
        if isinstance(error, NotImplementedError):
            return True
        if not isinstance(error, RuntimeError | TypeError | ValueError) or isinstance(error, torch.AcceleratorError):
            return False
        message = " ".join(str(error).split())
        if _FAULT.search(message) or "can't allocate memory" in message:
            return False
        return bool(_LACKING.search(message)) or (self.is_specialised and isinstance(error, RuntimeError))

    def source(self) -> list[str]:
        """The lines that define `kernel` in a script that has imported torch."""
        if self.adapter:
            return ["", "", inspect.getsource(self.adapter), "", f"kernel = {self.adapter.__name__}"]
        module, _, name = str(self.name).partition(":")
        imports = [] if module == "torch" else [f"import {module}"]
        return [*imports, "", f"kernel = {module}.{name}"]


def native_kernels() -> list[Kernel]:
    """One for every built-in operator. If torch has no function for it, the kernel refuses every call."""
    return [_kernel(operator) for operator in all_operators()]


def _kernel(operator: Operator) -> Kernel:
    if operator.name in SPECIALISED:
        function = Native(operator.name, *SPECIALISED[operator.name], is_specialised=True)
    else:
        function = Native(operator.name, next(iter(operator.spec.torch_functions), None))
    convention = Convention(_options(operator, function))
    return Kernel(function, operator, NAME, Limits(), convention, target=FULL_NAME, is_native=True)


def _options(operator: Operator, function: Native) -> tuple[str, ...]:
    """Those of the spec's options that this release of torch has."""
    try:
        parameters = inspect.signature(function.adapter or resolved(function.name or "")).parameters
    except (TypeError, ValueError):  # a function in C++ has no signature
        return operator.torch_options
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return tuple(name for name in operator.torch_options if takes_any or name in parameters)

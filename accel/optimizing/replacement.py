"""What takes the place of a module's `forward`. Its parameters, children and hooks stay where they are."""

import functools
import importlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from accel.core.traced import DENSE, are_plain
from accel.dispatch.registry import why_unavailable

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Left(Exception):
    """A module looks like one of ours, but is left alone for the reason given."""


class Replacement:
    """It is set on the module itself, so a copy or a pickle of the model has its own."""

    what: str  # in the report
    left = ""  # why a part of the module is left as it is

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers and `generate` choose their arguments by it."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A compiler fuses the module's own code, so it is shown that."""
        result = NotImplemented if torch.compiler.is_compiling() else self.run(*args, **kwargs)
        return self.original(*args, **kwargs) if result is NotImplemented else result

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """NotImplemented leaves the call to the module."""
        raise NotImplementedError


@functools.cache
def _has_triton() -> bool:
    return why_unavailable("triton") is None


def is_on_gpu(x: Tensor) -> bool:
    return (x.is_cuda or x.is_xpu) and _has_triton()


def suits_kernels(first: Any, *others: Any) -> bool:
    tensors = first, *others
    for x in tensors:
        if type(x) not in DENSE or x.dtype not in _DTYPES or x.get_device() != first.get_device():
            return False
        if x.is_nested or x.is_neg() or x.layout != torch.strided:
            return False
    return is_on_gpu(first) and are_plain(first)


def lone_input(args: tuple[Any, ...], kwargs: dict[str, Any], fewest: int) -> Tensor | None:
    """The argument of a call that has only one, if that has more elements than so many and our kernels take it."""
    is_large = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].numel() > fewest
    return args[0] if is_large and suits_kernels(args[0]) else None


@functools.cache
def kernels(family: str) -> Any:
    """Imported on demand, since a machine without a GPU may have no Triton."""
    return importlib.import_module(f"accel.backends.triton.{family}")

"""Seeing a model's calls of the torch functions that are our operators."""

import contextlib
import functools
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accel.core import private_torch
from accel.core.discovery import resolved
from accel.core.text import printable
from accel.core.traced import DENSE, is_jit_tracing
from accel.models.rebinding import stay_on_the_stack
from accel.models.selection import Selection
from refimpl.core.arrays import slots
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, all_operators, built_in

# Each of torch's functions, with its operator and the name under which `accel replay` finds it.
FUNCTIONS = {
    resolved(name): (operator.name, operator.spec.torch_functions[0])
    for operator in all_operators()
    for name in operator.spec.torch_functions
    if resolved(name)
}
# A mode is off inside a call that it has seen, but these make further calls. A backward repeats a checkpointed forward.
OPENED = {F.multi_head_attention_forward, Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_KERNEL_MODULES = ("accel.dispatch.", "accel.backends.", "accel.functions")
_MODEL_MODULES = ("torch.nn.modules.module", "torch.utils.checkpoint", "torch.autograd.graph")
_UNUSED = ("size_average", "reduce", "out", "options")


class Passed(Exception):
    """A call is left to torch, for the reason given."""


class Tally:
    """How many calls were seen, and why some were left alone."""

    def __init__(self) -> None:
        self.seen: Counter[str] = Counter()
        self.passed: Counter[tuple[str, str]] = Counter()

    @property
    def calls(self) -> int:
        return self.seen.total()

    @property
    def is_aside(self) -> bool:
        """Whether the present call is part of one that is being handled."""
        return False

    def note(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Shown every call of a torch function, supported or not, once it has run."""

    def _lines(self, taken: str, passed: str) -> list[str]:
        lines = []
        for op, count in self.seen.items():
            left = {why: number for (name, why), number in self.passed.items() if name == op}
            lines.append(f"{op}: {count:,} seen, {count - sum(left.values()):,} {taken}")
            lines += [f"  {number:,} {passed}: {printable(why)}" for why, number in left.items()]
        return lines


# Takes torch's function, its operator, every argument by name, and whether the first is to be overwritten.
Handler = Callable[[Callable[..., Any], Operator, dict[str, Any], bool], Any]


class Intercepting(TorchFunctionMode):
    def __init__(self, handle: Handler, tally: Tally, selection: Selection, others: Mapping[Any, Any]) -> None:
        super().__init__()
        self.handle, self.tally, self.selection, self.others = handle, tally, selection, others

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.tally.is_aside:
            return function(*args, **kwargs)
        if function in OPENED and all(kind is Tensor for kind in kinds):
            with self:
                return _unannounced(function)(*args, **kwargs)
        result = self.call(function, args, kwargs)
        self.tally.note(function, args, kwargs, result)
        return result

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS or not self.selection.takes_whole(FUNCTIONS[function][0]) or is_inside_kernel():
            return self.others.get(function, function)(*args, **kwargs)
        op = FUNCTIONS[function][0]
        self.tally.seen[op] += 1
        try:
            if is_jit_tracing():
                raise Passed("it is being traced")
            operator = built_in(op)
            given = _cast_first(*args, **kwargs) if operator.spec.casts else (args, kwargs)
            return self.handle(function, operator, checked_arguments(operator, *given), kwargs.get("inplace", False))
        except Passed as passed:
            self.tally.passed[op, str(passed).rstrip(".")] += 1
        except InvalidInput as error:
            self.tally.passed[op, error.reason] += 1
        return function(*args, **kwargs)


def is_inside_kernel() -> bool:
    """Whether a kernel, forward or backward, makes the present call rather than the model.

    The nearer of the two on the stack decides, since a kernel's backward may set off a checkpointed part of the model.
    """
    frame: types.FrameType | None = sys._getframe(2)  # past the method that asks
    while frame is not None:
        if (answer := _is_kernels(frame.f_globals.get("__name__"))) is not None:
            return answer
        frame = frame.f_back
    return False


@functools.cache
def _is_kernels(module: str | None) -> bool | None:
    """None for a module that is neither a kernel's nor one that calls a model."""
    return True if (module or "").startswith(_KERNEL_MODULES) else False if module in _MODEL_MODULES else None


@contextlib.contextmanager
def intercepting(handle: Handler, tally: Tally, selection: Selection, others: Mapping[Any, Any]) -> Iterator[None]:
    """`others` has what to call in the place of further functions."""
    stay_on_the_stack()
    with Intercepting(handle, tally, selection, others):
        yield


def active_tallies() -> list[Tally]:
    """Of the blocks that this thread is in."""
    return [mode.tally for mode in private_torch.function_modes() if isinstance(mode, Intercepting)]


@functools.cache
def _unannounced(function: Any) -> Any:
    """A copy of one of torch's Python functions that does not hand itself to the mode again."""
    never = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda *_: False)
    copy = types.FunctionType(function.__code__, function.__globals__ | never, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _cast_first(
    input: Tensor | None = None, dim: Any = None, dtype: Any = None, _stacklevel: int = 0, **others: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a softmax, once its `dtype` has been applied."""
    if not isinstance(input, Tensor):
        raise Passed("its input is no tensor, or is given by another name")
    if dim is None:
        raise Passed("dim is left to torch's deprecated choice")
    if dtype in (torch.float16, torch.bfloat16) and input.is_cuda and torch.is_autocast_enabled("cuda"):
        raise Passed("its dtype overrides autocast")
    return (input if dtype is None else input.to(dtype), dim), others


def checked_arguments(operator: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: x for name, x in kwargs.items() if name != "inplace" and not (name in _UNUSED and x is None)}
    arguments = {
        name: (list if name in operator.operands else tuple)(x) if isinstance(x, list | tuple) else x
        for name, x in operator.bind(args, given).items()
    }
    if any(isinstance(x, torch.fx.Proxy) for x in arguments.values()):
        raise Passed("it is being traced")
    is_traced = private_torch.dispatch_modes() > sum(hasattr(x, "audit") for x in private_torch.active_dispatch_modes())
    tensors = [x for _, x in _tensors(arguments)]
    if any(is_traced or type(x) not in DENSE or x.is_nested or x.is_meta or x.layout != torch.strided for x in tensors):
        raise Passed("a tensor is nested, sparse, traced or of a subclass")
    return arguments


def _tensors(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """As `slots`, which asks for shapes: a nested tensor may have none."""
    yield from ((name, x) for name, x in arguments.items() if isinstance(x, Tensor))
    yield from slots({name: x for name, x in arguments.items() if isinstance(x, list)})

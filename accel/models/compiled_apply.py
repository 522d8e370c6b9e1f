"""Judging an `autograd.Function` whose `apply` is compiled code, as it is from torch 2.14.

Such a call is first seen in its `forward`, where autograd is switched off. So it is made once more on copies, and that
call is judged. The copies' backward runs when the real one does, with the same upstream gradients.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.models.nests import snapshot
from accel.reference.sampling import undisturbed


def function_of_apply(kernel: Any) -> Any:
    """The `autograd.Function` whose `apply` this is, or None."""
    owner = getattr(kernel, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    return owner if is_function and kernel.__name__ == "apply" else None


def forward_has_context(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


def first_with_context(function: Any) -> types.FunctionType:
    """The first of its methods that is shown both the inputs and the call's context."""
    return function.forward if forward_has_context(function) else function.setup_context  # type: ignore[no-any-return]


def is_call_of(function: Any, args: Sequence[Any]) -> bool:
    """Subclasses share its methods, but each has a context of its own kind."""
    return bool(args) and type(args[0]).__name__ == f"{function.__name__}Backward"


def repeat(function: Any, args: Sequence[Any], judged_apply: Callable[[tuple[Any, ...]], Any]) -> None:
    """`args` are what `first_with_context` was given."""
    context, inputs = args[0], args[1:] if forward_has_context(function) else args[1]
    device = next((x.device for x in inputs if isinstance(x, Tensor)), torch.device("cpu"))
    with undisturbed(device), torch.enable_grad():
        copies = {id(x): snapshot(x) for x in inputs if isinstance(x, Tensor)}
        result = judged_apply(tuple(copies.get(id(x), x) for x in inputs))
    outputs = list(result) if isinstance(result, tuple) else [result]

    def backward(upstream: Sequence[Tensor | None]) -> None:
        pairs = [(y, snapshot(g)) for y, g in zip(outputs, upstream) if g is not None and y.requires_grad]
        outputs.clear()  # their graph serves once
        if pairs:
            torch.autograd.backward(*zip(*pairs))

    context.register_prehook(backward)

"""Kernels that a compiler cannot see into, as `torch.ops.accel.*`.

torch's dispatcher costs more than a launch, so only calls that are traced go through it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from accel.traced import is_traced

Function = Callable[..., Any]


def operator(name: str, fake: Function) -> Callable[[Function], Function]:
    """A decorator for a function, annotated for `torch.library`, that has no gradient. It takes a tensor first."""

    def define(function: Function) -> Function:
        traced = _custom(name, function, fake)
        return lambda *args: (traced if is_traced(args[0]) else function)(*args)

    return define


def differentiable(name: str, fake: Function, save: Function, backward: Function) -> Callable[[Function], Function]:
    """As `operator`, with `save(ctx, inputs, output)` and `backward(ctx, *gradients)` for autograd."""

    def define(function: Function) -> Function:
        def forward(ctx: Any, *args: Any) -> Any:
            save(ctx, args, output := function(*args))
            return output

        traced, once = _custom(name, function, fake), torch.autograd.function.once_differentiable(backward)
        traced.register_autograd(backward, setup_context=save)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(once)}
        recorded: Any = type(name, (torch.autograd.Function,), methods)

        def call(*args: Any) -> Any:
            return (traced if is_traced(args[0]) else recorded.apply if needs_autograd(*args) else function)(*args)

        return call

    return define


def needs_autograd(*arguments: Any) -> bool:
    """Also true under forward-mode differentiation, which then raises rather than losing its tangents."""
    is_wanted = torch.is_grad_enabled() and any(x.requires_grad for x in arguments if isinstance(x, Tensor))
    return is_wanted or forward_ad._current_level >= 0


def _custom(name: str, function: Function, fake: Function) -> Any:
    custom = torch.library.custom_op(f"accel::{name}", function, mutates_args=())
    custom.register_fake(fake)
    return custom

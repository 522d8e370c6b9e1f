"""Kernels that a compiler cannot see into, as `torch.ops.accel.*`, and their place in autograd.

torch's dispatcher costs more than a launch, so only calls that are traced go through it.

Each differentiable kernel has two backwards. The usual one launches kernels. The *composite* one computes the same from
torch's operators. It serves where autograd must see those: for a second derivative, and for gradients that are batched.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accel.core.traced import is_batched, is_lazy, is_traced, is_transformed, is_wrapper

Function = Callable[..., Any]


def operator(name: str, fake: Function) -> Callable[[Function], Function]:
    """A decorator for a function, annotated for `torch.library`, that has no gradient. It takes a tensor first."""

    def define(function: Function) -> Function:
        traced = _custom(name, function, fake)
        return lambda *args: (traced if is_traced(args[0]) else function)(*args)

    return define


def differentiable(
    name: str, fake: Function, save: Function, backward: Function, composite: Function | None = None
) -> Callable[[Function], Function]:
    """As `operator`, with `save(ctx, inputs, output)` and `backward(ctx, *gradients)` for autograd.

    `composite` takes what `backward` takes. It is left out if `backward` is made of torch's operators already.
    """

    def define(function: Function) -> Function:
        def forward(ctx: Any, *args: Any) -> Any:
            save(ctx, args, output := function(*args))
            return output

        traced, record = _custom(name, function, fake), recorder(name, forward, backward, composite or backward)
        traced.register_autograd(_either(backward, composite or backward), setup_context=save)

        def call(*args: Any) -> Any:
            return (traced if is_traced(args[0]) else record if needs_autograd(*args) else function)(*args)

        return call

    return define


def recorder(name: str, forward: Function, backward: Function, composite: Function) -> Function:
    """The `apply` of an autograd function, without torch's wrappers where they have nothing to do."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(_either(backward, composite))}
    node: Any = type(name, (torch.autograd.Function,), methods)
    bare = super(torch.autograd.Function, node).apply
    return lambda *args: (node.apply if is_transformed() else bare)(*args)


def _either(backward: Function, composite: Function) -> Function:
    def derive(ctx: Any, *gradients: Tensor | None) -> Any:
        # Within a backward, gradients are enabled only under `create_graph=True`.
        if torch.is_grad_enabled() or is_transformed() or any(map(_is_unreadable, gradients)):
            return composite(ctx, *gradients)
        return backward(ctx, *gradients)

    return derive


def _is_unreadable(x: Tensor | None) -> bool:
    return x is not None and (is_lazy(x) or is_batched(x) or (type(x) is not Tensor and is_wrapper(x)))


def formula_gradients(
    formula: Function, inputs: Sequence[Tensor | None], needs: Sequence[bool], gradient: Tensor | None
) -> tuple[Tensor | None, ...]:
    """For a composite backward: run `formula(*inputs)` again, and let autograd differentiate it.

    The result has a place for each of `needs`, which may go on past the inputs.
    """
    if gradient is None:
        return (None,) * len(needs)
    is_followed = torch.is_grad_enabled()
    with torch.autocast(gradient.device.type, enabled=False):
        with torch.enable_grad():
            # A view for each place: one tensor may fill several, and its own hooks must not run twice.
            views = [x.view_as(x) if x is not None and wanted else x for x, wanted in zip(inputs, needs)]
            result = formula(*views)
        leaves: list[Any] = [x for x, wanted in zip(views, needs) if wanted]
        found = iter(torch.autograd.grad(result, leaves, gradient, create_graph=is_followed, allow_unused=True))
    return tuple(next(found) if wanted else None for wanted in needs)


def needs_autograd(*arguments: Any) -> bool:
    """Also true under a transform, for which a bare kernel then raises rather than losing its tangents."""
    if torch.is_grad_enabled():
        for x in arguments:
            if getattr(x, "requires_grad", False):
                return True
    return is_transformed()


def _custom(name: str, function: Function, fake: Function) -> Any:
    custom = torch.library.custom_op(f"accel::{name}", function, mutates_args=())
    custom.register_fake(fake)
    return custom

"""Logits that are not made unless something other than a cross-entropy needs them.

The last layer returns a tensor without memory. It follows what models do on the way to their loss: casts, reshaping,
dropping rows and a soft cap. `F.cross_entropy` of it is our fused loss. Any other function gets the real logits.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.custom_operators import formula_gradients
from accel.core import private_torch
from accel.optimizing.replacement import kernels, suits_kernels
from accel.reference.trees import map_leaves
from refimpl.core.errors import InvalidInput

_PROPERTIES = "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_nested is_sparse is_meta _base"
# These need no values.
_ABOUT = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_ABOUT |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point, Tensor.is_complex}
_ABOUT |= {torch.is_floating_point, Tensor.register_hook}
_RESHAPING = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}
_DIVIDING, _MULTIPLYING = {Tensor.div, Tensor.__truediv__}, {Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_STALE = (
    "these logits were never made, since the loss did not need them, and the last layer's weights have changed since. "
    "Read them before the optimizer's step, or call accel.optimize(model, loss=False)."
)


class _Source:
    """One call of the last layer."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.operands, self.made, self.is_spent = (x, weight, bias), False, False
        self._state = self._present_state()

    def _present_state(self) -> list[Any]:
        """A sharded model takes its weights' memory away."""
        return [(private_torch.version_of(x), x.untyped_storage().size()) for x in self.operands if x is not None]

    @functools.cached_property
    def logits(self) -> Tensor:
        if self._present_state() != self._state:
            raise InvalidInput(_STALE)
        self.made = True
        return F.linear(*self.operands)


@dataclass(frozen=True)
class _Recipe:
    source: _Source
    rows: Tensor  # the hidden states, shaped as these logits are
    dtype: torch.dtype
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()  # from the source's logits to these
    cap: float | None = None
    capping: int = 0  # how many of the cap's three steps have been taken: dividing, tanh and multiplying

    def applied(self, logits: Tensor) -> Tensor:
        return functools.reduce(lambda y, step: step(y), self.steps, logits)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.rows.shape[:-1], len(self.source.operands[1])

    def changes(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """What a function of these logits and further arguments makes of the recipe. None if it needs their values."""
        number = args[0] if len(args) == 1 and type(args[0]) in (int, float) and not kwargs else None
        if function is Tensor.float or (function is Tensor.to and (*args, *kwargs.values()) == (torch.float32,)):
            return {"dtype": torch.float32}
        if function is Tensor.contiguous:
            return {}
        if function in _RESHAPING and not any(isinstance(x, torch.dtype) for x in args):
            shape = function(torch.empty(self.shape, device="meta"), *args, **kwargs).shape
            return {"rows": self.rows.reshape(*shape[:-1], -1)} if shape[-1:] == self.shape[-1:] else None
        if function is Tensor.__getitem__ and _spares_classes(args[0], len(self.shape)):
            return {"rows": self.rows[args[0]]}
        if function in _DIVIDING and self.capping == 0 and number is not None and number > 0:
            return {"cap": number, "capping": 1}
        if function in (torch.tanh, Tensor.tanh) and self.capping == 1 and not kwargs:
            return {"capping": 2}
        return {"capping": 3} if function in _MULTIPLYING and self.capping == 2 and number == self.cap else None

    def loss(self, target: Tensor, weight: Tensor | None = None, **options: Any) -> Any:
        """NotImplemented for a call that the kernel does not take, of which torch then says if it is invalid."""
        _, matrix, bias = self.source.operands
        is_old_style = (options.pop("size_average", None), options.pop("reduce", None)) != (None, None)
        has_labels = type(target) is Tensor and target.dtype == torch.int64 and target.device == matrix.device
        if is_old_style or not has_labels or weight is not None or self.capping not in (0, 3):
            return NotImplemented
        is_valid = options.get("reduction", "mean") in ("mean", "sum", "none")
        if not (is_valid and 0 <= options.get("label_smoothing", 0) <= 1 and suits_kernels(self.rows)):
            return NotImplemented
        if self.rows.ndim != 2 or target.shape != self.rows.shape[:1]:
            return NotImplemented
        self.source.is_spent = True
        is_wide = self.dtype == torch.float32 or torch.is_autocast_enabled(matrix.device.type)
        with torch.autocast(matrix.device.type, enabled=False):
            return kernels("linear_cross_entropy").linear_cross_entropy(
                self.rows, matrix, target, linear_bias=bias, softcap=self.cap, in_float32=is_wide, **options
            )


def _spares_classes(index: Any, ndim: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(type(each) in (int, slice) or each is Ellipsis for each in parts):
        return False
    return parts[-1] is Ellipsis or parts[-1] == slice(None) or (len(parts) < ndim and Ellipsis not in parts)


class Logits(Tensor):
    recipe: _Recipe
    _value: Tensor | None = None

    def value(self) -> Tensor:
        if self._value is None:
            with torch.enable_grad(), torch.autocast(self.recipe.rows.device.type, enabled=False):
                self._value = self.recipe.applied(self.recipe.source.logits)
        return self._value

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _ABOUT:
            with private_torch.ignoring_subclasses():
                return function(*args, **kwargs)
        if args and isinstance(args[0], cls) and not args[0].recipe.source.made and torch.is_grad_enabled():
            recipe, rest = args[0].recipe, args[1:]
            if function is F.cross_entropy and (loss := recipe.loss(*rest, **kwargs)) is not NotImplemented:
                return loss
            if (changes := recipe.changes(function, rest, kwargs)) is not None:
                steps = *recipe.steps, lambda y: function(y, *rest, **kwargs)
                return _Unmade.apply(replace(recipe, steps=steps, **changes), *recipe.source.operands)  # type: ignore[no-untyped-call]
        return cls.__torch_dispatch__(function, kinds, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_leaves((args, kwargs or {}), cls, cls.value)
        return function(*args, **kwargs)


class _Unmade(torch.autograd.Function):
    """Its backward serves code that is handed the tensor as it is, such as a user's own `autograd.Function`."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *operands: Tensor | None) -> Logits:
        logits: Logits = private_torch.tensor_without_memory(
            Logits, recipe.shape, dtype=recipe.dtype, device=recipe.rows.device
        )
        logits.recipe = ctx.recipe = recipe
        return logits

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        recipe, needs = ctx.recipe, ctx.needs_input_grad[1:]
        return None, *formula_gradients(lambda *x: recipe.applied(F.linear(*x)), recipe.source.operands, needs, g)


def unmade_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Logits:
    return _Unmade.apply(_Recipe(_Source(x, weight, bias), x, x.dtype), x, weight, bias)  # type: ignore[no-untyped-call,no-any-return]


def made_unless_spent(logits: Logits) -> Tensor:
    """Logits from which the model took no loss are what it was called for."""
    return logits if logits.recipe.source.is_spent and not logits.recipe.source.made else logits.value()

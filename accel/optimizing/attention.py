"""Recognising attention layers, and the functions with which they apply a rotary embedding.

A layer keeps its own code. It runs with our rotation under the name of that function, and with its calls of torch's
`scaled_dot_product_attention` sent to dispatch.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import refimpl
from accel.core.devices import FEW_ELEMENTS
from accel.core.errors import UnsupportedCall
from accel.core.private_torch import without_function_modes
from accel.functions import FUNCTIONS
from accel.optimizing import probing
from accel.optimizing.replacement import Left, Replacement, kernels, suits_kernels
from accel.reference.trees import leaves
from refimpl.core.errors import InvalidInput

WRITTEN_OUT = "it takes a softmax of its own. If that is attention, call scaled_dot_product_attention instead"
_FEWEST_QUERIES = 128


class _Overriding(dict[str, Any]):
    """A function's globals, with some names bound to other things."""

    def __init__(self, others: dict[str, Any], overrides: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in others.items() if name.startswith("__")} | overrides)
        self.others = others

    def __missing__(self, name: str) -> Any:
        return self.others[name]


@functools.cache
def _with_our_rotations(forward: Any, names: tuple[str, ...]) -> Any:
    """A copy of a function. If that is a decorator's wrapper, the function inside is copied too."""
    scope, closure = forward.__globals__, forward.__closure__
    if inner := getattr(forward, "__wrapped__", None):
        copied = types.CellType(_with_our_rotations(inner, names))
        closure = closure and tuple(copied if cell.cell_contents is inner else cell for cell in closure)
    else:
        scope = _Overriding(scope, {name: functools.partial(_rotate, scope, name, scope[name]) for name in names})
    copy = types.FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__, closure)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rotate(scope: dict[str, Any], name: str, recognised: Any, *args: Any, **kwargs: Any) -> Any:
    if scope[name] is recognised and not kwargs and len(args) == _argument_count(recognised):
        with without_function_modes():  # a mode would be called for each of some hundred shapes and strides read here
            if suits_kernels(*args) and all(_fits(x, *args[-2:]) for x in args[:-2]):
                return _rotate_by_kernel(recognised, *args)
    return scope[name](*args, **kwargs)


def _rotate_by_kernel(function: Any, *args: Tensor) -> Any:
    """The heads come first, and then the two tables, (B or 1, L, E)."""
    heads, tables = args[:-2], args[-2:]
    (batch, length, size), rotary = tables[0].shape, kernels("rotary")
    positions = torch.arange(batch * length, device=tables[0].device).view(batch, length) if batch > 1 else None
    cos, sin = (each.reshape(batch * length, size) for each in tables)
    dtypes = _result_types(function, cos.device, torch.is_autocast_enabled(cos.device.type), *(x.dtype for x in args))
    turned = tuple(rotary.rope_by_halves(x.to(dtype), cos, sin, positions) for x, dtype in zip(heads, dtypes))
    return turned if len(turned) > 1 else turned[0]


_argument_count = functools.cache(probing.required_arguments)


@functools.cache
@torch.no_grad()
def _result_types(function: Any, device: torch.device, is_autocast: bool, *dtypes: torch.dtype) -> list[torch.dtype]:
    """Functions differ in what they make of mixed types, so one token is tried."""
    shapes = [(1, 1, 1, 2)] * (len(dtypes) - 2) + [(1, 1, 2)] * 2
    result = function(*(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes)))
    return [x.dtype for x in leaves(result, Tensor)]


def _fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if x.ndim != 4 or cos.shape != sin.shape or cos.requires_grad or sin.requires_grad or x.shape[3] % 2:
        return False
    is_shaped = cos.shape in ((1, *x.shape[2:]), (x.shape[0], *x.shape[2:]))
    return is_shaped and sin.dtype == cos.dtype in (x.dtype, torch.float32) and 0 < x.shape[0] * x.shape[2] < 2**30


def _is_rotation(function: Any) -> bool:
    """Whether it gives x · cos + (−second half, first half) · sin for one or two tensors of heads.

    It may be a module without state, which is what Hugging Face makes of the function if `kernels` is installed.
    """
    is_plain = inspect.isfunction(function) or (isinstance(function, nn.Module) and not function.state_dict())
    if not is_plain or (count := probing.required_arguments(function) - 2) not in (1, 2):
        return False
    names, positions = ["q", "k"][:count], np.arange(20).reshape(4, 5)
    inputs = {name: probing.values(4, 3 - i, 5, 16, seed=i, scaled=True) for i, name in enumerate(names)}
    cos, sin = probing.values(2, 4, 5, 16, seed=2).bfloat16()

    def turned(x: Any, sign: int) -> Any:
        """Each half of a result takes its own half of the tables."""
        c, s = (np.split(each.double().numpy().reshape(20, 16), 2, -1) for each in (cos, sin))
        first, second = (refimpl.rope(x, c[i], sign * s[i if sign > 0 else 1 - i], positions) for i in (0, 1))
        return np.concatenate([first[..., :8], second[..., 8:]], -1)

    for dtype in probing.DTYPES:
        try:
            seen = probing.observe(lambda t=dtype, **x: function(*x.values(), cos.to(t), sin.to(t)), inputs, dtype)
        except Left:
            return False
        if [y.shape for y in seen.outputs] != [x.shape for x in seen.inputs.values()]:
            return False
        gradients = {name: turned(g, -1) for name, g in zip(names, seen.upstream)}
        if not seen.agrees([turned(x, 1) for x in seen.inputs.values()], gradients):
            return False
    return True


class _OurAttention(TorchFunctionMode):
    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and len(args) >= 3 and _is_long(*args[:3]):
            try:
                return FUNCTIONS["sdpa"](*args, **kwargs)
            except (InvalidInput, UnsupportedCall):  # torch then says what is wrong
                pass
        return function(*args, **kwargs)


def _is_long(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_narrow = query.element_size() == 2 or torch.is_autocast_enabled(query.device.type)
    return suits_kernels(query, key, value) and is_narrow and query.ndim == 4 and query.shape[2] >= _FEWEST_QUERIES


class AttentionLayer(Replacement):
    def __init__(self, module: nn.Module, rotations: tuple[str, ...], left: str) -> None:
        super().__init__(module)
        self.rotations, self.left, self.is_fused = rotations, left, not left
        attention = "" if left else "scaled_dot_product_attention, where it calls that"
        self.what = " and ".join(filter(None, ["rope" if rotations else "", attention]))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        # Looking at the layer's torch calls takes the host some 200 µs, which a short attention does not win back.
        is_long = self.is_fused and x is not None and x.numel() >= 8 * FEW_ELEMENTS
        if not (is_long or self.rotations) or not suits_kernels(x):
            return NotImplemented
        forward = type(self.module).forward
        forward = _with_our_rotations(forward, self.rotations) if self.rotations else forward
        if not is_long:
            return forward(self.module, *args, **kwargs)
        with _OurAttention():
            return forward(self.module, *args, **kwargs)


def may_be_written_out(module: nn.Module) -> bool:
    forward = inspect.unwrap(type(module).forward)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    return "softmax" in names and "scaled_dot_product_attention" not in names


def recognise(module: nn.Module) -> Callable[[nn.Module], Replacement] | None:
    """A module is tried if it has matrices, and its code speaks of attention. That decides only where to look."""
    forward = inspect.unwrap(type(module).forward)
    has_matrices = any(x.ndim == 2 for child in module.children() for x in child.parameters(recurse=False))
    has_matrices |= any(hasattr(child, "out_features") for child in module.children())
    names = forward.__code__.co_names if inspect.isfunction(forward) and has_matrices else ()
    if not any(word in name.lower() for name in names for word in ("dot_product_attention", "attention_functions")):
        if isinstance(module, nn.MultiheadAttention):
            raise Left("torch's MultiheadAttention keeps torch's kernels")
        return None
    rotations = tuple(name for name in names if _is_rotation(forward.__globals__.get(name)))
    # Hugging Face's layers have a choice of attention.
    choice = getattr(getattr(module, "config", None), "_attn_implementation", None) or "sdpa"
    left = "" if choice == "sdpa" else f"its attention is {choice!r}; load the model with attn_implementation='sdpa'"
    if left and not rotations:
        raise Left(left)
    return lambda module: AttentionLayer(module, rotations, left)

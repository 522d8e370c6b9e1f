"""The private names of torch's modules that we use. `private_torch` has the others."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from accel.core.private_torch import probe

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [probe(f"torch.nn.modules.module:_global{name}", ()) for name in _HOOKS]
# Takes a type, a function for its members, and containers, such as a model's output, that torch knows how to rebuild.
map_containers: Any = probe("torch.utils._pytree:tree_map_only", lambda kind, change, tree: tree)
leaves_of_containers: Any = probe("torch.utils._pytree:tree_leaves", lambda tree: [])
MODULE_STATE = ("_parameters", "_buffers")  # the dicts in which a module keeps its own tensors
COMPILED_CHILD = "_orig_mod"  # the name under which `torch.compile`'s wrapper holds a module


def divert_calls(module: Any, handle: Callable[..., Any]) -> None:
    """Have a call of the module go to `handle(call, *args, **kwargs)`, where `call` runs its hooks and its forward."""
    if hasattr(module, "_compiled_call_impl"):
        call = module._compiled_call_impl or module._call_impl
        vars(module)["_compiled_call_impl"] = lambda *args, **kwargs: handle(call, *args, **kwargs)
    else:
        forward = module.forward
        vars(module)["forward"] = lambda *args, **kwargs: handle(forward, *args, **kwargs)


def is_compiled(module: Any) -> bool:
    """Whether `torch.compile` was given the module or its forward."""
    is_in_place = getattr(module, "_compiled_call_impl", None) is not None
    return is_in_place or hasattr(module, COMPILED_CHILD) or hasattr(module.forward, "_torchdynamo_orig_callable")


def uncompiled() -> Any:
    """A block in which compiled code runs eagerly. It does not load the compiler."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def has_hooks(module: nn.Module) -> bool:
    return any(_GLOBAL_HOOKS) or any(getattr(module, name, True) for name in _HOOKS)


def forget_contents(module: nn.Module) -> None:
    """Leave it no parameters, children or hooks. Its buffers stay, and so do the containers that a copy shares."""
    vars(module).update({name: x for name, x in vars(nn.Module()).items() if name != "_buffers"})
    vars(module).pop("_compiled_call_impl", None)

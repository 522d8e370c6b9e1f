"""A model and its reference, module by module, on one set of parameters and with no change to either."""

import contextlib
import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel.core import private_modules
from accel.models.nests import are_identical, is_dense
from refimpl.core.errors import InvalidInput, listing

_MOST_NAMED = 6
_CONTAINERS = (list, dict, set, OrderedDict)


def plain_name(name: str) -> str:
    """As it is without `torch.compile`'s wrappers."""
    return ".".join(part for part in name.split(".") if part != private_modules.COMPILED_CHILD)


def some(names: Iterable[str]) -> str:
    listed = list(names)
    return listing(listed if len(listed) <= _MOST_NAMED else [*listed[:4], f"{len(listed) - 4:,} more"])


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers. One that is tied is there under each of its names."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {plain_name(name): x for name, x in named}


@dataclass(frozen=True, eq=False)
class Side:
    """One of the two models."""

    role: str
    modules: dict[str, nn.Module]  # a module in several places has the first of its names
    state: dict[str, Tensor]  # its own tensors, which are never run on

    @classmethod
    def of(cls, role: str, model: object) -> "Side":
        if not isinstance(model, nn.Module):
            advice = " For a function, use accel.check or accel.validate." if callable(model) else ""
            raise InvalidInput(f"the {role} is a {type(model).__name__}; it must be a torch.nn.Module.{advice}")
        modules: dict[str, nn.Module] = {}
        for name, module in model.named_modules():
            modules.setdefault(plain_name(name), module)
        state = state_of(model)
        for name in (name for name, x in state.items() if not is_dense(x)):
            raise InvalidInput(
                f"the {role}'s {name} must be a dense tensor with values: not lazy, meta, sharded or quantized."
            )
        return cls(role, modules, state)

    @property
    def root(self) -> nn.Module:
        return self.modules[""]


def shared_names(model: Side, reference: Side) -> list[str]:
    """The parameters, and the buffers that both would save. Others, such as tables, are each module's own affair."""
    ours, theirs = ({n for n, x in side.state.items() if isinstance(x, nn.Parameter)} for side in (model, reference))
    lacking = {"reference": theirs - model.state.keys(), "model": ours - reference.state.keys()}
    if sides := [f"only the {role} has {some(sorted(names))}" for role, names in lacking.items() if names]:
        raise InvalidInput(f"the two models' parameters are matched by name, but {', and '.join(sides)}.")
    saved = {plain_name(name) for name in reference.root.state_dict()}
    names = []
    for name in (name for name in reference.state if name in model.state):
        x, y = model.state[name], reference.state[name]
        unlike = next((word for word in ("shape", "dtype", "device") if getattr(x, word) != getattr(y, word)), None)
        if unlike and name in ours | theirs:
            seen = [tuple(each.shape) if unlike == "shape" else getattr(each, unlike) for each in (x, y)]
            advice = f" Give a copy of the reference the model's {unlike}: its truth is computed in float64 anyway."
            raise InvalidInput(
                f"{name} has {unlike} {seen[0]} in the model, and {seen[1]} in the reference."
                + (advice if unlike != "shape" else "")
            )
        if not unlike and name in ours | theirs | saved:
            names.append(name)
    return names


def differing(model: Side, reference: Side, names: Iterable[str]) -> list[str]:
    return [name for name in names if not are_identical(model.state[name].detach(), reference.state[name].detach())]


def copies_of(state: Mapping[str, Tensor], trained: Iterable[str] = ()) -> dict[str, Tensor]:
    """Tied tensors stay tied. Those that are `trained` require a gradient."""
    wanted = {id(state[name]) for name in trained}
    distinct = {id(x): x for x in state.values()}
    copies = {
        key: nn.Parameter(x.detach().clone(), key in wanted) if isinstance(x, nn.Parameter) else x.detach().clone()
        for key, x in distinct.items()
    }
    return {name: copies[id(x)] for name, x in state.items()}


@contextlib.contextmanager
def holding(root: nn.Module, state: Mapping[str, Tensor]) -> Iterator[None]:
    """A block in which a module has these tensors, by name. Whatever is assigned to it or its submodules is undone."""
    named = list(root.named_modules())
    kept: list[Any] = [vars(module) for _, module in named]
    kept += [x for _, module in named for x in vars(module).values() if type(x) in _CONTAINERS]  # its hooks among them
    before = [each.copy() for each in kept]
    try:
        for prefix, module in named:
            for held in (vars(module).get(kind) for kind in private_modules.MODULE_STATE):
                if not isinstance(held, dict):
                    raise InvalidInput(f"{prefix or 'a model'} is scripted or traced, and cannot be run part by part.")
                held |= {n: state.get(plain_name(f"{prefix}.{n}".lstrip(".")), x) for n, x in held.items()}
        yield
    finally:
        for container, contents in zip(kept, before):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


@contextlib.contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Every such block draws the numbers that the caller would draw next, and leaves them to be drawn again."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)

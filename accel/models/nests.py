"""Tensors inside whatever a module is given or returns: tuples, dicts, and objects such as a cache."""

import copy
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from accel.core.placement import write

_DEEPEST = 8


class Path(str):
    """Where a tensor lies, such as `past_key_values.layers.0.keys`."""

    is_in_object = False  # an object is state that a module may update, as it does a cache

    def to(self, key: object, *, is_attribute: bool = False) -> "Path":
        path = Path(f"{self}.{key}" if self else key)
        path.is_in_object = self.is_in_object or is_attribute
        return path


def is_object(x: Any) -> bool:
    """Whether it is data with attributes. Modules, functions and classes are code."""
    is_other = callable(x) or isinstance(x, Tensor | dict | list | tuple | str | enum.Enum | types.ModuleType)
    return isinstance(getattr(x, "__dict__", None), dict) and not is_other


def _parts(tree: Any, path: Path) -> Iterator[tuple[Any, Path, Any]]:
    if isinstance(tree, list | tuple | dict):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield key, path.to(key), part
    elif is_object(tree):
        for key, part in vars(tree).items():
            yield key, path.to(key, is_attribute=True), part


def tensors_in(tree: Any, root: str = "") -> dict[Path, Tensor]:
    """Each tensor by its path.

    >>> list(tensors_in({"x": torch.ones(1), "pair": (None, torch.ones(1))}))
    ['x', 'pair.1']
    """
    found: dict[Path, Tensor] = {}
    map_tensors(tree, found.setdefault, root)
    return found


def map_tensors(tree: Any, change: Callable[[Path, Tensor], Any], root: str = "", *, objects: bool = True) -> Any:
    """A copy with `change(path, tensor)` in the place of each tensor. A module may update the copy as it likes.

    Without `objects`, only tuples, lists and dicts are looked into.
    """
    copies: dict[int, Any] = {}

    def mapped(tree: Any, path: Path, depth: int) -> Any:
        if isinstance(tree, Tensor):
            return change(path, tree)
        if not (objects or isinstance(tree, list | tuple | dict)):
            return tree
        if isinstance(tree, torch.Generator):
            return tree.clone_state()
        if id(tree) in copies:
            return copies[id(tree)]
        if depth > _DEEPEST or isinstance(tree, torch.Size):
            return tree
        if isinstance(tree, tuple):
            return getattr(tree, "_make", type(tree))([mapped(x, at, depth + 1) for _, at, x in _parts(tree, path)])
        if not (isinstance(tree, list | dict) or is_object(tree)):
            return tree
        try:
            new = copy.copy(tree)
        except (TypeError, copy.Error):  # it holds a lock, a file or a process group
            return tree
        if new is tree:
            return tree
        if is_object(tree):
            copies[id(tree)] = new
        for key, at, part in _parts(tree, path):
            (vars(new) if is_object(tree) else new)[key] = mapped(part, at, depth + 1)
        return new

    return mapped(tree, Path(root), 0)


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_meta) and type(x) in (Tensor, torch.nn.Parameter)


def laid_out(values: Tensor, like: Tensor) -> Tensor:
    """A copy of the values with the other's strides, where it can have them."""
    if not is_dense(like) or (like.stride() == values.stride() and values.is_contiguous()):
        return values.clone()
    tensor = values.new_empty_strided(like.shape, like.stride())
    write(tensor, values)
    return tensor


def snapshot(x: Tensor) -> Tensor:
    """A copy outside autograd's graph, which keeps the strides and whether a gradient is required."""
    return laid_out(x.detach(), x).requires_grad_(x.requires_grad)


def are_identical(first: Tensor, second: Tensor) -> bool:
    """The same numbers, and NaN in the same places."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not (is_dense(first) and is_dense(second)):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def distance(x: Tensor, other: Tensor) -> float:
    """The norm of their difference ÷ the other's norm. Infinite if their shapes or their NaNs differ."""
    if x.shape != other.shape or not torch.equal(finite := other.isfinite(), x.isfinite()):
        return float("inf")
    wide = torch.promote_types(other.dtype, torch.float32)
    x, other = (each.to(wide).where(finite, 0.0) for each in (x, other))
    scale = float(other.abs().max()) if other.numel() else 0.0
    if not scale:
        return float("inf") if x.any() else 0.0
    return float(torch.linalg.vector_norm((x - other) / scale) / torch.linalg.vector_norm(other / scale))

"""Reading other libraries' arrays into numpy, exactly and without importing those libraries."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from refimpl.core.dtypes import AS_BITS, COMPLEX, FLOAT8, FORMATS, Array, name_of
from refimpl.core.errors import InvalidInput

_LONGEST_CHAIN = 4096  # the most roundings that a bound allows a sum, the oracle's too
_PIECE = 1 << 14


def as_numpy(value: Any, name: str = "the array") -> Array:
    """A numpy array of the same dtype. It may share memory with `value`, so never write to it."""
    try:
        array = _from_torch(value) if hasattr(value, "detach") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"{name} cannot be read as a dense array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and name_of(array.dtype) not in (*COMPLEX, *AS_BITS):
        seen = f"has dtype {array.dtype}" if hasattr(value, "dtype") else f"is a {type(value).__name__}"
        raise InvalidInput(f"{name} {seen}; pass an array of numbers (numpy, torch, JAX or a list).")
    return array


def _from_torch(tensor: Any) -> Array:
    if hasattr(tensor, "_materialize"):  # torch's CausalBias stands for a mask that its memory does not hold
        tensor = tensor._materialize()
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if (dtype := name_of(tensor.dtype)) in AS_BITS:
        return np.asarray(tensor.view(getattr(sys.modules["torch"], AS_BITS[dtype])).numpy()).view(dtype)
    return np.asarray(tensor.numpy())


def widen(value: Any) -> Array:
    """The same numbers in float64, or in complex128."""
    array = value if isinstance(value, np.ndarray) else as_numpy(value)
    return array.astype(np.complex128 if is_complex(array) else np.float64, copy=False)


def is_complex(array: Array) -> bool:
    return array.dtype.kind == "c"


def as_pairs(array: Array) -> Array:
    """A dense copy for a file. safetensors has no complex128, so complex numbers become a last dimension of 2."""
    return np.stack([array.real, array.imag], -1).copy("C") if is_complex(array) else np.array(array, order="C")


def from_pairs(pairs: Array) -> Array:
    """The complex array that `as_pairs` was given."""
    dtype = next((name for name, part in COMPLEX.items() if part == name_of(pairs.dtype)), None)
    if dtype is None or pairs.shape[-1:] != (2,):
        raise InvalidInput(
            f"complex numbers are stored as {pairs.dtype} of shape {pairs.shape}; "
            "they must be float32 or float64, with a last dimension of 2."
        )
    return np.ascontiguousarray(pairs).view(dtype)[..., 0]


def is_float(array: Array) -> bool:
    return name_of(array.dtype) in FORMATS or name_of(array.dtype) in FLOAT8


def sum_to_shape(array: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting in a gradient: add up along every axis that `shape` lacks or has as 1."""
    extra = array.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, size in enumerate(shape) if size == 1))
    return pairwise_sum(array, axes)[...].reshape(shape)  # type: ignore[no-any-return]


def pairwise_sum(array: Array, axis: int | tuple[int, ...] | None, *, keepdims: bool = False) -> Any:
    """`sum`, which does not drift. numpy adds pairwise only along a dense axis, and in one chain along any other."""
    if isinstance(array, np.ndarray) and array.size > _LONGEST_CHAIN and axis is not None:
        axes = normalize_axis_tuple(axis, array.ndim)
        if (terms := math.prod(array.shape[each] for each in axes)) > _LONGEST_CHAIN:
            moved = np.ascontiguousarray(np.moveaxis(array, axes, range(-len(axes), 0)))
            sums = moved.reshape(*moved.shape[: -len(axes)], terms).sum(-1)
            return np.expand_dims(sums, axes) if keepdims else sums
    return array.sum(axis, keepdims=keepdims)


def in_pieces(function: Callable[..., Array], first: Array, *others: Any) -> Array:
    """An elementwise function of arrays that broadcast to the first, so computed that its temporaries stay in cache."""
    if first.size <= _PIECE:
        return function(first, *others)
    flat = [np.broadcast_to(x, first.shape).reshape(-1) if np.ndim(x) else x for x in (first, *others)]
    out = np.empty(first.size)
    for start in range(0, first.size, _PIECE):
        out[start : start + _PIECE] = function(*(x[start : start + _PIECE] if np.ndim(x) else x for x in flat))
    return out.reshape(first.shape)


def slots(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every array among the values, with its slot: `query`, or `params[2]` for a member of a list."""
    for name, value in values.items():
        if isinstance(value, list):
            yield from ((f"{name}[{i}]", member) for i, member in enumerate(value) if member is not None)
        elif hasattr(value, "shape"):
            yield name, value


def owner(slot: str) -> str:
    """The argument that a slot belongs to."""
    return slot.partition("[")[0]


def map_slots(values: Mapping[str, Any], change: Any) -> dict[str, Any]:
    """The values, with `change(slot, array)` in the place of each array."""
    changed = dict(values)
    for name, value in values.items():
        if isinstance(value, list):
            changed[name] = [change(f"{name}[{i}]", member) for i, member in enumerate(value)]
        elif hasattr(value, "shape"):
            changed[name] = change(name, value)
    return changed

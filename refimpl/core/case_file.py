"""Cases on disk: a safetensors file, with everything but the values as JSON in its metadata."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import safetensors
import safetensors.numpy

from refimpl.core.arrays import as_pairs, from_pairs, is_complex, map_slots, slots
from refimpl.core.case import Case, Tiling
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.files import write_atomically
from refimpl.core.host_calls import read_call
from refimpl.core.layouts import View

FORMAT = 1
LARGEST_FILE = 4 << 30
LARGEST_SPAN = 1 << 34  # elements, gaps included, that one operand may cover
_KEY = "refimpl"
_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool"}
_DTYPES |= {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}


class SavedKernel(TypedDict, total=False):
    """Which kernel met a case, how it was called, and what was found. docs/formats.md describes the keys."""

    name: str
    target: str | None
    device: str
    allow: Sequence[str]
    clobbers: Sequence[str]
    forbid_torch: bool
    batch_invariant: bool
    definition: str | None
    reference: str | None
    form: str | None
    suite: str
    causes: Sequence[str] | None


def encode_case(case: Case, kernel: SavedKernel) -> bytes:
    tensors: dict[str, Array] = {}
    calls = [_encode_call(each, f"earlier.{i}.", tensors) for i, each in enumerate(case.earlier)]
    header = {"format": FORMAT, "call": _encode_call(case, "", tensors), "earlier": calls, "kernel": dict(kernel)}
    return bytes(safetensors.numpy.save(tensors, {_KEY: json.dumps(header)}))


def save_case(case: Case, path: Path, kernel: SavedKernel) -> None:
    write_atomically(path, encode_case(case, kernel))


def _encode_call(case: Case, prefix: str, tensors: dict[str, Array]) -> dict[str, Any]:
    tensors |= {prefix + slot: as_pairs(array) for slot, array in slots(case.values)}
    named = map_slots(case.values, lambda slot, _: prefix + slot)
    operands = {name: value for name, value in named.items() if name in case.operator.operands}
    return {
        "op": case.op,
        "operands": operands,
        "complex": [prefix + slot for slot, array in slots(case.values) if is_complex(array)],
        "options": {name: value for name, value in named.items() if name not in operands},
        "views": {slot: view._asdict() for slot, view in case.views.items()},
        "same_tensor": case.same,
        "requires_grad": case.requires_grad,
        "no_grad": case.no_grad,
        "seed": case.seed,
        "storage_offset": case.offset,
        "tiling": case.tiling and case.tiling._asdict(),
        "invalid": case.invalid,
        "lazy": case.lazy,
    }


def load_case(path: Path) -> tuple[Case, SavedKernel]:
    """A saved case, and what it says about its kernel. Nothing that it names is run."""
    with _explained(path):
        header, tensors = _read(path)
        earlier = tuple(_decode_call(each, tensors) for each in header["earlier"])
        return replace(_decode_call(header["call"], tensors), earlier=earlier), cast(
            SavedKernel, dict(header["kernel"])
        )


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidInput(f"{path}: cannot be read: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise InvalidInput(f"{path}: not a whole case file ({type(error).__name__}: {error}).") from None


def peek_arrays(path: Path) -> dict[str, Array]:
    """The arrays of a saved case's last call by slot, before its operator is known."""
    with _explained(path):
        header, tensors = _read(path)
        pairs = header["call"].get("complex", ())
        return {
            key: from_pairs(x) if key in pairs else x for key, x in tensors.items() if not key.startswith("earlier.")
        }


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    if path.exists() and not path.is_file():
        raise InvalidInput("cannot be read: it is not a file.")
    if path.stat().st_size > LARGEST_FILE:
        raise InvalidInput(f"the file is larger than the limit of {LARGEST_FILE >> 30} GiB.")
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() or {}
    if _KEY not in metadata:
        raise InvalidInput("a safetensors file, but not a case: `accel validate` writes those.")
    header = json.loads(metadata[_KEY])
    if header["format"] != FORMAT:
        raise InvalidInput(f"its format is {header['format']!r}; this version reads format {FORMAT}. Upgrade refimpl.")
    return header, read_arrays(path)


def read_arrays(path: Path) -> dict[str, Array]:
    """Of any safetensors file. Its own loader for numpy knows no 8-bit floats."""
    parts = safetensors.deserialize(path.read_bytes())
    return {name: np.frombuffer(t["data"], _DTYPES[t["dtype"]]).reshape(t["shape"]) for name, t in parts}


def _decode_call(call: Mapping[str, Any], tensors: Mapping[str, Array]) -> Case:
    tensors = {**tensors, **{key: from_pairs(tensors[key]) for key in call.get("complex", ())}}
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in call["options"].items()}
    for name, keys in call["operands"].items():
        values[name] = [tensors[key] for key in keys] if isinstance(keys, list) else keys and tensors[keys]
    tiling = call["tiling"] and Tiling(tuple(call["tiling"]["operands"]), int(call["tiling"]["times"]))
    case = Case(
        call["op"],
        values,
        {slot: View(tuple(map(int, view["strides"])), int(view["offset"])) for slot, view in call["views"].items()},
        tuple(call["same_tensor"]),
        tuple(call["requires_grad"]),
        bool(call["no_grad"]),
        int(call["seed"]),
        bool(call["storage_offset"]),
        tiling,
        call["invalid"],
        lazy=call.get("lazy"),
    )
    _check(case)
    return case


def _check(case: Case) -> None:
    arrays = dict(slots(case.values))
    if case.tiling and case.tiling.times < 1:
        raise InvalidInput(f"its operands are repeated {case.tiling.times} times; it must be at least once.")
    for name in {*case.views, *case.same, *case.requires_grad, *filter(None, [case.lazy])} - arrays.keys():
        raise InvalidInput(f"it speaks of a tensor {name!r} that it does not hold.")
    for slot, array in arrays.items():
        view = case.view(slot, array.shape)
        if len(view.strides) != array.ndim or min((*view.strides, view.offset)) < 0:
            raise InvalidInput(f"{slot} has shape {array.shape}, which its strides {view.strides} do not fit.")
        if (
            max(view.span(array.shape), math.prod(array.shape) * (case.tiling.times if case.tiling else 1))
            > LARGEST_SPAN
        ):
            raise InvalidInput(f"{slot} would cover more than the limit of {LARGEST_SPAN:,} elements.")
    arguments = case.arguments
    if case.invalid is None and not case.operator.function("probe"):
        read_call(case.operator, (), arguments)

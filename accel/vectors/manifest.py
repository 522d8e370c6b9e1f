"""A folder of vectors, and the manifest that lists them. docs/vectors.md describes both."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from refimpl.cases.plan import Planned
from refimpl.core.allowances import parse_allowances
from refimpl.core.arrays import slots
from refimpl.core.dtypes import name_of
from refimpl.core.errors import InvalidInput
from refimpl.core.files import write_atomically
from refimpl.verdict.answer_key import AnswerKey
from refimpl.verdict.expected import Truth

FORMAT = 1
NAME = "manifest.json"
_LARGEST_MANIFEST = 1 << 28


class Vector(NamedTuple):
    name: str
    suite: str


@dataclass(frozen=True)
class Manifest:
    allow: frozenset[str]
    vectors: tuple[Vector, ...]


def file_of(folder: Path, name: str) -> Path:
    """A vector's file has the same name among the inputs, the expected results and the outputs."""
    return folder / f"{name}.safetensors"


def describe(name: str, planned: Planned, key: AnswerKey, truths: Mapping[str, Truth]) -> dict[str, Any]:
    """A vector's entry: everything that a program needs to make the call, with no default left to know."""
    case = key.case
    inputs = {
        slot: {"dtype": name_of(x.dtype), "shape": x.shape, **case.view(slot, x.shape)._asdict()}
        for slot, x in slots(case.values)
    }
    return {
        "name": name,
        "op": case.op,
        "dtype": key.dtype,
        "suite": planned.suite,
        "purpose": planned.purpose,
        "inputs": inputs,
        "same_tensor": case.same,
        "options": {each: value for each, value in case.arguments.items() if each in case.operator.spec.options},
        "outputs": {slot: {"dtype": key.dtypes[slot], "shape": truth.value.shape} for slot, truth in truths.items()},
    }


def write_manifest(folder: Path, seed: int, allow: Iterable[str], entries: Sequence[Mapping[str, Any]]) -> None:
    try:
        vectors = ",\n".join(json.dumps(entry, allow_nan=False) for entry in entries)
    except ValueError:
        raise InvalidInput("an option is infinite, which JSON cannot hold; give it a finite value.") from None
    head = f'"format": {FORMAT}, "seed": {seed}, "allow": {json.dumps(sorted(allow))}'
    write_atomically(folder / NAME, f'{{{head}, "vectors": [\n{vectors}\n]}}\n'.encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        if path.stat().st_size > _LARGEST_MANIFEST:
            raise InvalidInput(f"the file is larger than the limit of {_LARGEST_MANIFEST >> 20} MiB.")
        return _parse(json.loads(path.read_bytes()))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidInput(f"{path}: cannot be read: {error.strerror}. `accel export` writes it last.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidInput(f"{path}: not a whole manifest ({type(error).__name__}: {error}).") from None


def _parse(content: Any) -> Manifest:
    if content["format"] != FORMAT:
        raise InvalidInput(f"its format is {content['format']!r}; this version reads format {FORMAT}. Upgrade refimpl.")
    vectors = tuple(Vector(each["name"], each["suite"]) for each in content["vectors"])
    for vector in vectors:
        if not re.fullmatch(r"[\w-]+", vector.name):
            raise InvalidInput(f"a vector is named {vector.name!r}; names hold only letters, digits, - and _.")
    return Manifest(parse_allowances(content["allow"]), vectors)

"""Lists of known failures, in TOML. docs/formats.md describes the keys."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from accel.validation.diagnosis.causes import IDENTITIES
from refimpl.cases.plan import SUITES
from refimpl.core.dtypes import parse_dtype
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.operators import find_operator
from refimpl.core.toml_file import load_table, naming, read

FORMAT = 1
_SYMPTOMS = (
    *("wrong", "no gradient", "bad result", "memory", "fallback", "unsteady", "accepted"),
    *("batch variance", "unrecorded write"),
    *("exception", "refusal", "crash", "timeout", "out of memory"),
)
_CAUSES = (*IDENTITIES, "gradients", "form", "unexplained")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """An accepted fault. What is None may be anything."""

    op: str
    kernel: str
    device: str | None = None
    dtypes: tuple[str, ...] | None = None
    suite: str | None = None
    symptom: str | None = None
    causes: tuple[str, ...] | None = None
    message: str | None = None
    reason: str

    def as_toml(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return "\n".join(["[[known]]", *(f"{key} = {_toml(value)}" for key, value in values if value is not None)])


@dataclass(frozen=True)
class KnownList:
    path: Path
    entries: tuple[Entry, ...]


def load_known(given: Any) -> KnownList:
    if not isinstance(given, str | os.PathLike):
        raise InvalidInput(f"known={given!r}; it must be the path of a TOML file.")
    if not (path := Path(given)).exists():
        raise InvalidInput(f"{path}: no such file. A list of known failures starts as the line `format = {FORMAT}`.")
    with naming(path):
        table = load_table(path, FORMAT)
        for key in table.keys() - {"known"}:
            raise unknown("key", key, ["format", "known"])
        if not isinstance(tables := table.get("known", []), list):
            raise InvalidInput("each entry begins with [[known]], in double brackets.")
        return KnownList(path, tuple(_entry(each, number) for number, each in enumerate(tables, 1)))


def _entry(table: Any, number: int) -> Entry:
    with naming(f"entry {number}"):
        entry: Entry = read(Entry, table)
        if not entry.reason.strip():
            raise InvalidInput("`reason` is empty; say why the failure is accepted.")
        if entry.dtypes == ():
            raise InvalidInput("`dtypes` is empty; leave it out to accept any.")
        words = [("suite", entry.suite, SUITES), ("symptom", entry.symptom, _SYMPTOMS)]
        for kind, word, accepted in (*words, *(("cause", c.partition(":")[0], _CAUSES) for c in entry.causes or ())):
            if word is not None and word not in accepted:
                raise unknown(kind, word, accepted)
        dtypes = entry.dtypes and tuple(map(parse_dtype, entry.dtypes))
        device = entry.device and entry.device.strip().lower()
        if device:
            from accel.core.devices import device_type  # it brings torch

            device_type(device)
        kernel = entry.kernel.strip().replace("\\", "/").removeprefix("./")
        message = entry.message and " ".join(entry.message.split())  # as a finding's is, whatever spaces were pasted
        op = find_operator(entry.op.strip().lower()).name
        return replace(entry, op=op, kernel=kernel, dtypes=dtypes, device=device, message=message)


def _toml(value: str | tuple[str, ...]) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    escaped = (c if c.isprintable() else f"\\U{ord(c):08x}" for c in value.replace("\\", "\\\\").replace('"', '\\"'))
    return f'"{"".join(escaped)}"'

"""Reading TOML into dataclasses. A key that is misspelt, missing or of the wrong type is an error that names it."""

import contextlib
import dataclasses
import functools
import re
import tomllib
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from refimpl.core.errors import InvalidInput, unknown

LARGEST_FILE = 16 << 20
DEEPEST = 32
SHORTHANDS: dict[Any, Callable[[Any, str], Any]] = {}  # how to read the types that have a notation of their own

_LONG_KEY = re.compile(r"""(?:\.[ \t]*+[\w"'-]++[ \t]*+){64}""")
_TOO_DEEP = f"lists or tables are nested more than {DEEPEST} deep."
_TOO_LARGE = "a whole number does not fit in 64 bits."
_hints = functools.cache(typing.get_type_hints)


@contextlib.contextmanager
def naming(place: object) -> Iterator[None]:
    """Whatever is wrong with the input is an InvalidInput that begins with its place."""
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{place}: cannot read {error.filename or 'it'}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InvalidInput(f"{place}: {error}. Save it as UTF-8.") from None
    except (InvalidInput, tomllib.TOMLDecodeError) as error:
        raise InvalidInput(f"{place}: {error}") from None


def load_table(path: Path, version: int) -> dict[str, Any]:
    """A file's keys, but for `format`, which must be `version`."""
    with path.open("rb") as file:
        raw = file.read(LARGEST_FILE + 1)
    if len(raw) > LARGEST_FILE:
        raise InvalidInput(f"the file is larger than the limit of {LARGEST_FILE >> 20} MiB.")
    table = parse(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    if "format" not in table:
        for name in (name for name, value in table.items() if type(value) is int):
            raise unknown("key", name, ["format"])
        raise InvalidInput(f"the key `format` is missing; begin the file with `format = {version}`.")
    if (found := table.pop("format")) != version:
        raise InvalidInput(f"format is {found!r}; this version of refimpl reads `format = {version}`.")
    return table


def parse(text: str) -> dict[str, Any]:
    """A table that is shallow enough to walk, with whole numbers of TOML's own range."""
    if _LONG_KEY.search(text):  # tomllib would take quadratic time over it
        raise InvalidInput(_TOO_DEEP)
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise InvalidInput(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python reads no number of thousands of digits
        raise InvalidInput(_TOO_LARGE) from None
    _check_extent(table, 0)
    return table


def _check_extent(value: Any, depth: int) -> None:
    if depth > DEEPEST:
        raise InvalidInput(_TOO_DEEP)
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise InvalidInput(_TOO_LARGE)
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_extent(member, depth + 1)


def read(kind: Any, value: Any, key: str = "") -> Any:
    """A TOML value as the annotated type."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return frozen(value)
    if origin is types.UnionType:
        return read(parts[0], value, key)
    if origin is Mapping:
        return {name: read(parts[1], item, f"{key}.{name}") for name, item in typed(value, dict, key).items()}
    if origin is tuple:
        if parts[-1] is not Ellipsis and len(typed(value, list, key)) != len(parts):
            raise InvalidInput(f"`{key}` must hold {len(parts)} values, not {len(value)}.")
        return tuple(read(parts[0], item, key) for item in typed(value, list, key))
    if kind in SHORTHANDS:
        return SHORTHANDS[kind](value, key)
    if dataclasses.is_dataclass(kind):
        return _record(kind, typed(value, dict, key), key)
    return typed(float(value) if kind is float and type(value) is int else value, kind, key)


def _record(kind: Any, table: dict[str, Any], key: str) -> Any:
    hints = _hints(kind)
    for name in table.keys() - hints.keys():
        raise unknown("key", name, hints, f"in [{key}]" if key else "")
    for field in dataclasses.fields(kind):
        if field.name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise InvalidInput(f"the key `{f'{key}.{field.name}'.lstrip('.')}` is missing.")
    return kind(**{name: read(hints[name], item, f"{key}.{name}".lstrip(".")) for name, item in table.items()})


def typed(value: Any, kind: type, key: str) -> Any:
    if type(value) is not kind:
        wanted = {dict: "table", str: "string", int: "whole number", float: "number"}.get(kind, kind.__name__)
        raise InvalidInput(f"`{key}` is {value!r}; it must be a {wanted}.")
    return value


def frozen(value: Any) -> Any:
    return tuple(frozen(item) for item in value) if isinstance(value, list) else value

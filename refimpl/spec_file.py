"""Reading a spec from TOML. A key that is misspelt, missing or of the wrong type is an error that names it."""

import dataclasses
import functools
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refimpl.dtypes import NAMES, parse_dtype
from refimpl.errors import InvalidInput, unknown
from refimpl.spec import Draw, Named, Shape, Spec, Term

FORMAT = 1
_OPTION_TYPES = ("bool", "int", "float", "string", "pair")
_FUNCTIONS = ("measure", "check", "settle", "shape", "fill", "advance", "probe")
_PACKAGED = Path(__file__).parent / "specs"
FOLDER = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parent.parent / "specs"


def load_spec(path: Path) -> Spec:
    try:
        spec: Spec = _read(Spec, _table(path), "")
        _cross_check(spec)
    except (InvalidInput, OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InvalidInput(f"{path}: {error}") from None
    return dataclasses.replace(spec, dtypes=tuple(parse_dtype(dtype) for dtype in spec.dtypes))


def _table(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A file's keys, laid over those of the file that it `extends`."""
    raw = path.read_bytes()
    table = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    version = table.pop("format", None)
    if version != FORMAT:
        raise InvalidInput(f"format is {version!r}; this version of refimpl reads `format = {FORMAT}`.")
    if "extends" not in table:
        return table
    parent = (path.parent / str(table.pop("extends"))).resolve()
    if parent in children:
        raise InvalidInput(f"`extends` goes in a circle through {parent.name}.")
    return _overlay(_table(parent, (*children, parent)), table)


def _overlay(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in top if isinstance(top[key], dict) and isinstance(base.get(key), dict)}
    return base | {key: _overlay(base[key], value) if key in both else value for key, value in top.items()}


_hints = functools.cache(typing.get_type_hints)


def _read(kind: Any, value: Any, key: str) -> Any:
    """A TOML value as the annotated type."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _frozen(value)
    if origin is types.UnionType:
        return _read(parts[0], value, key)
    if origin is Mapping:
        return {name: _read(parts[1], item, f"{key}.{name}") for name, item in _typed(value, dict, key).items()}
    if origin is tuple:
        if parts[-1] is not Ellipsis and len(_typed(value, list, key)) != len(parts):
            raise InvalidInput(f"`{key}` must hold {len(parts)} values, not {len(value)}.")
        return tuple(_read(parts[0], item, key) for item in _typed(value, list, key))
    if kind in _SHORTHANDS:
        return _SHORTHANDS[kind](value, key)
    if dataclasses.is_dataclass(kind):
        return _record(kind, _typed(value, dict, key), key)
    return _typed(float(value) if kind is float and type(value) is int else value, kind, key)


def _record(kind: Any, table: dict[str, Any], key: str) -> Any:
    hints = _hints(kind)
    for name in table.keys() - hints.keys():
        raise unknown("key", name, hints, f"in [{key}]" if key else "")
    for field in dataclasses.fields(kind):
        if field.name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise InvalidInput(f"the key `{f'{key}.{field.name}'.lstrip('.')}` is missing.")
    return kind(**{name: _read(hints[name], item, f"{key}.{name}".lstrip(".")) for name, item in table.items()})


def _typed(value: Any, kind: type, key: str) -> Any:
    if type(value) is not kind:
        wanted = {dict: "table", str: "string", int: "whole number", float: "number"}.get(kind, kind.__name__)
        raise InvalidInput(f"`{key}` is {value!r}; it must be a {wanted}.")
    return value


def _frozen(value: Any) -> Any:
    return tuple(_frozen(item) for item in value) if isinstance(value, list) else value


def _term(value: Any, key: str) -> Term:
    factor, axes = 1, []
    for part in (part.strip() for part in str(value).split("*")):
        if part.isdecimal():
            factor *= int(part)
        elif part.isidentifier():
            axes.append(part)
        else:
            raise InvalidInput(f"`{key}` holds {value!r}; a size is a product of axes and whole numbers, like '3*D'.")
    return Term(factor, tuple(axes))


def _shape(value: Any, key: str) -> Shape:
    dims = _typed(value, list, key)
    star = dims[0][1:] if dims and str(dims[0]).startswith("*") else None
    return Shape(tuple(_term(dim, key) for dim in dims[star is not None :]), star)


def _draw(value: Any, key: str) -> Draw:
    parameters = {name: _frozen(item) for name, item in _typed(value, dict, key).items()}
    return Draw(_typed(parameters.pop("name", "normal"), str, f"{key}.name"), parameters)


def _named(value: Any, key: str) -> Named:
    table = dict(_typed(value, dict, key))
    accelerators_only = _typed(table.pop("accelerators_only", False), bool, f"{key}.accelerators_only")
    settings = {name: _frozen(item) if isinstance(item, list) else (item,) for name, item in table.items()}
    return Named(settings, accelerators_only)


_SHORTHANDS = {Term: _term, Shape: _shape, Draw: _draw, Named: _named}


def _cross_check(spec: Spec) -> None:
    """Every name that one part of a spec uses must be defined by another."""
    shapes = [each.shape for each in (*spec.operands.values(), *spec.outputs.values())]  # type: ignore[attr-defined]
    terms = [
        *spec.work,
        *spec.elements,
        *(t for shape in shapes for t in shape.terms),
        *(a.product for a in spec.axes.values()),
    ]
    axes = [axis for term in terms if term for axis in term.axes] + [shape.star for shape in shapes]
    axes += [*spec.independent, *(a.usually for a in spec.axes.values()), *(o.axis for o in spec.options.values())]
    axes += [operand.count for operand in spec.operands.values()] + ["ndim"] * any(shape.star for shape in shapes)
    drawn = [name for values in spec.values.values() for name in values.draws]
    uses: list[tuple[str, list[Any], list[str]]] = [
        ("axis", axes, [*spec.axes]),
        ("dtype", [dtype for each in spec.operands.values() for dtype in each.dtypes], [*NAMES, *spec.operands]),
        ("dtype", [parse_dtype(dtype) for dtype in spec.dtypes], [*NAMES]),
        ("option type", [option.type for option in spec.options.values()], [*_OPTION_TYPES]),
        ("option", [output.when for output in spec.outputs.values()], [*spec.options]),
        ("operand", [name for group in spec.same_tensor for name in group] + drawn, [*spec.operands, "grad_output"]),
        ("function", [*spec.functions], [*_FUNCTIONS]),
    ]
    for kind, used, defined in uses:
        for name in used:
            if name is not None and name not in defined:
                raise unknown(kind, name, defined)
    if not (spec.operands and spec.outputs and spec.dtypes):
        raise InvalidInput("a spec needs at least one operand, one output and one dtype.")

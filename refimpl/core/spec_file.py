"""Reading a spec from TOML."""

import dataclasses
import pkgutil
import re
from pathlib import Path
from typing import Any

from refimpl.core.dtypes import NAMES, parse_dtype
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.spec import Draw, Named, Shape, Spec, Sum, Term
from refimpl.core.toml_file import SHORTHANDS, frozen, load_table, naming, read, typed

FORMAT = 1
_OPTION_TYPES = ("bool", "int", "float", "string", "pair", "shape", "dtype")
_FUNCTIONS = ("measure", "check", "complete", "settle", "shape", "fill", "advance", "probe", "alone")
_SIZES = (
    "a size is a product of axes and whole numbers, like '3*D', or a sum of those, like 'N - K + 1'. "
    "A shape may begin with a starred axis, like '*M'."
)
_PACKAGE = Path(__file__).parent.parent
FOLDER = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"  # a wheel, or a checkout


def load_spec(path: Path) -> Spec:
    with naming(path):
        spec = read_spec(spec_table(path))
        families = [each.name for each in pkgutil.iter_modules([str(_PACKAGE / "ops")]) if "_jit" not in each.name]
        if spec.family not in families:
            raise unknown("family", spec.family, families)
    return spec


def read_spec(table: dict[str, Any]) -> Spec:
    spec: Spec = read(Spec, table, "")
    _cross_check(spec)
    return dataclasses.replace(spec, dtypes=tuple(parse_dtype(dtype) for dtype in spec.dtypes))


def spec_table(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A file's keys, laid over those of the file that it `extends`."""
    return extended(load_table(path, FORMAT), path.parent, children)


def extended(table: dict[str, Any], folder: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """What `extends` names is looked for in the folder, and then among the built-in specs."""
    if "extends" not in table:
        return table
    name = str(table.pop("extends"))
    places = [(each / name).resolve() for each in (folder, FOLDER)]
    parent = next((each for each in places if each.is_file()), places[0])
    if parent in children:
        raise InvalidInput(f"`extends` goes in a circle through {parent.name}.")
    return _overlay(spec_table(parent, (*children, parent)), table)


def _overlay(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in top if isinstance(top[key], dict) and isinstance(base.get(key), dict)}
    return base | {key: _overlay(base[key], value) if key in both else value for key, value in top.items()}


def _term(value: Any, key: str) -> Term:
    first, *rest = re.split(r"([+-])", str(value))
    parts = [_product(text, sign, value, key) for sign, text in zip(["+", *rest[::2]], [first, *rest[1::2]])]
    return Sum(1, tuple(dict.fromkeys(a for part in parts for a in part.axes)), tuple(parts)) if rest else parts[0]


def _product(text: str, sign: str, value: Any, key: str) -> Term:
    factor, axes = -1 if sign == "-" else 1, []
    for part in (part.strip() for part in text.split("*")):
        if part.isdecimal():
            factor *= int(part)
        elif part.isidentifier():
            axes.append(part)
        else:
            raise InvalidInput(f"`{key}` holds {value!r}; {_SIZES}")
    return Term(factor, tuple(axes))


def _shape(value: Any, key: str) -> Shape:
    dims = typed(value, list, key)
    star = dims[0][1:] if dims and str(dims[0]).startswith("*") else None
    return Shape(tuple(_term(dim, key) for dim in dims[star is not None :]), star)


def _draw(value: Any, key: str) -> Draw:
    parameters = {name: frozen(item) for name, item in typed(value, dict, key).items()}
    return Draw(typed(parameters.pop("name", "normal"), str, f"{key}.name"), parameters)


def _named(value: Any, key: str) -> Named:
    table = dict(typed(value, dict, key))
    accelerators_only = typed(table.pop("accelerators_only", False), bool, f"{key}.accelerators_only")
    settings = {name: frozen(item) if isinstance(item, list) else (item,) for name, item in table.items()}
    return Named(settings, accelerators_only)


SHORTHANDS.update({Term: _term, Shape: _shape, Draw: _draw, Named: _named})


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
        ("dtype", [dtype for each in spec.outputs.values() for dtype in each.dtypes], [*NAMES]),
        ("option type", [option.type for option in spec.options.values()], [*_OPTION_TYPES]),
        ("option", [output.when for output in spec.outputs.values()], [*spec.options]),
        ("operand", [name for group in spec.same_tensor for name in group] + drawn, [*spec.operands, "grad_output"]),
        ("function", [*spec.functions], [*_FUNCTIONS]),
    ]
    for kind, used, defined in uses:
        for name in used:
            if name is not None and name not in defined:
                raise unknown(kind, name, defined)
    for name in (name for name, axis in spec.axes.items() if isinstance(axis.product, Sum)):
        raise InvalidInput(f"`axes.{name}.product` is a sum. Write that in the shapes that have it.")
    if not (spec.operands and spec.outputs and spec.dtypes):
        raise InvalidInput("a spec needs at least one operand, one output and one dtype.")

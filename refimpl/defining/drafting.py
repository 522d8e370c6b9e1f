"""Completing a short spec from the function's signature. `defaults` adds what decides the cases."""

import dataclasses
import inspect
import keyword
import math
import os
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.cases.space import RESTING
from refimpl.core.dtypes import COMPLEX, FLOAT8, FORMATS, parse_dtype
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.operators import BACKWARD, UPSTREAM, Function
from refimpl.core.spec import Spec
from refimpl.core.spec_file import FORMAT, extended, spec_table
from refimpl.core.toml_file import parse, typed
from refimpl.defining.formulas import name_of_function, read_parameters

Table = dict[str, Any]

# Words that recipes, `check` and the validator use beside an operator's own.
_RESERVED = {*RESTING, UPSTREAM, "values", "grad", "same", "members", "steps", "dtype", "allow", "result_dtype"}
_FOR_BUILT_INS = {
    "operands": ("count", "when", "nullable", "oracle_only", "learned_from"),
    "options": ("random",),
    "outputs": ("complex", "boolean", "typed_by"),
}
DIMENSIONS = ("dim", "axis")  # a whole number of this name is one of the first operand's dimensions
_TYPES = {bool: "bool", int: "int", float: "float", str: "string", tuple: "pair", list: "pair"}
_TINY, _VISIBLE = 0.01, 0.1  # an option as small as an epsilon hides its own misuse, so a larger one is tried


def is_path(spec: Any) -> bool:
    return isinstance(spec, os.PathLike) or (isinstance(spec, str) and bool(re.fullmatch(r"[^\n=]+", spec)))


def read_table(spec: Any) -> Table:
    """A spec's keys, whether it came as a path, as TOML text or as a dict."""
    if is_path(spec):
        return spec_table(Path(spec))
    if not isinstance(spec, str | Mapping):
        raise InvalidInput(f"the spec is a {type(spec).__name__}; it must be a path, TOML text or a dict.")
    table: Table = parse(spec) if isinstance(spec, str) else _as_toml(spec)
    if (found := table.pop("format", FORMAT)) != FORMAT:
        raise InvalidInput(f"format is {found!r}; this version of refimpl reads `format = {FORMAT}`.")
    return extended(table, Path.cwd())


def _as_toml(value: Any) -> Any:
    """A copy, with the types that TOML has."""
    if isinstance(value, Mapping):
        return {str(key): _as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_toml(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def section(table: Table, name: str, shorthand: str | None = None) -> dict[str, Table]:
    """A table of tables. A list in the place of one stands for its key `shorthand`."""
    entries = typed(table.setdefault(name, {}), dict, name)
    for key, entry in entries.items():
        if shorthand and not isinstance(entry, list | dict):
            raise InvalidInput(
                f"`{name}.{key}` is {entry!r}; it must be a list, which is its `{shorthand}`, or a table."
            )
        entries[key] = {shorthand: entry} if shorthand and isinstance(entry, list) else entry
        typed(entries[key], dict, f"{name}.{key}").setdefault("about", "")
    return entries  # type: ignore[no-any-return]


def complete_name(table: Table, name: str | None, function: Function) -> None:
    table["name"] = table.get("name", name_of_function(function)) if name is None else name
    for each in [table["name"], *typed(table.get("aliases", []), list, "aliases")]:
        if not (isinstance(each, str) and each.isascii() and each.isidentifier()) or each.endswith(BACKWARD):
            raise InvalidInput(f"{each!r} cannot name an operator. Set `name` to an identifier without {BACKWARD}.")
    table["name"] = str(table["name"])


def complete_arguments(table: Table, function: Function, has_backward: bool) -> None:
    """Fill in the dtypes, the operands and the options."""
    keys = [each.name for each in dataclasses.fields(Spec)]
    for key in (key for key in table if key not in keys):
        raise unknown("key", key, keys)
    _refuse_built_in_keys(table)
    table.setdefault("family", "defined")
    table.setdefault("infinity_may_be_nan", True)  # any sum of products may distribute an infinite factor
    table.setdefault("summary", (inspect.getdoc(function) or "").partition("\n")[0])
    table.setdefault("torch_operators", [table["name"]])
    table["dtypes"] = [parse_dtype(each) for each in typed(table.get("dtypes", [*FORMATS]), list, "dtypes")]
    for dtype in set(table["dtypes"]) - FORMATS.keys():
        raise unknown("dtype", dtype, FORMATS, "for the first operand")
    parameters = read_parameters(function)
    _complete_operands(table, parameters, has_backward)
    _complete_options(table, parameters)


def _refuse_built_in_keys(table: Table) -> None:
    for name, keys in _FOR_BUILT_INS.items():
        entries = typed(table.get(name, {}), dict, name).values()
        for key in (key for entry in entries if isinstance(entry, dict) for key in keys if key in entry):
            raise InvalidInput(f"the key `{key}` in [{name}] is for built-in operators only.")


def check_name(name: str, kind: str) -> None:
    if name in _RESERVED or not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise InvalidInput(f"{name!r} cannot name {kind}. Choose an identifier outside {', '.join(sorted(_RESERVED))}.")


def is_real(operand: Table, operands: Mapping[str, Table]) -> bool:
    return all(each in FORMATS or each in FLOAT8 or each in operands for each in operand.get("dtypes", ()))


def _complete_operands(table: Table, parameters: Mapping[str, inspect.Parameter], has_backward: bool) -> None:
    listed = section(table, "operands", "shape")
    for name in listed.keys() - parameters.keys():
        raise unknown("operand", name, parameters, "among the function's parameters")
    operands = table["operands"] = {name: listed[name] for name in parameters if name in listed}
    first = next(iter(parameters.values()), None)
    if first is None or first.name not in operands or first.default is not first.empty:
        raise InvalidInput('the first parameter must be a required operand, as with `operands.x = ["*M", "N"]`.')
    are_stated = any(each.get("gradient") for each in operands.values())
    for name, operand in operands.items():
        if "dtypes" in operand:
            words = typed(operand["dtypes"], list, f"operands.{name}.dtypes")
            operand["dtypes"] = [each if each in list(operands) else parse_dtype(each) for each in words]
        if set(operand.get("dtypes", ())) & COMPLEX.keys():
            raise InvalidInput(f"the operand {name} is complex. Give its parts a last dimension of 2.")
        if parameters[name].default is not None and parameters[name].default is not first.empty:
            raise InvalidInput(f"the operand {name} has a default other than None.")
        is_code = operand.get("control") or FLOAT8.keys() & {*operand.get("dtypes", ())}
        is_wanted = not are_stated and is_real(operand, operands) and not is_code
        if (gradient := operand.pop("gradient", is_wanted)) and has_backward:
            operand["gradient"] = f"d{name}" if gradient is True else gradient
    if all(each.get("broadcasts") for each in operands.values()):
        raise InvalidInput("every operand broadcasts, so none gives the axes their sizes.")
    if "dtypes" in operands[first.name]:
        if not is_real(operands[first.name], {}):
            raise InvalidInput(f"{first.name} is the first operand, so it must hold floats. Put one that does first.")
        table["dtypes"] = operands[first.name].pop("dtypes")
    if has_backward and (updated := [name for name, each in operands.items() if each.get("in_place")]):
        raise InvalidInput(f"{updated[0]} is updated in place, so the operator can have no backward.")
    if has_backward and not any("gradient" in each for each in operands.values()):
        raise InvalidInput("a backward was given, but no operand has a gradient.")


def _complete_options(table: Table, parameters: Mapping[str, inspect.Parameter]) -> None:
    options, names = section(table, "options", "tries"), [each for each in parameters if each not in table["operands"]]
    for name in options.keys() - names:
        raise unknown("option", name, names, "among the function's parameters")
    for name, each in parameters.items():
        check_name(name, "an argument")
        if each.default is each.empty and each.kind is each.KEYWORD_ONLY:
            raise InvalidInput(f"{name} is required, so kernels get it by position. It cannot be keyword-only.")
    for name in names:
        if name in DIMENSIONS and type(parameters[name].default) is int:
            options.setdefault(name, {"about": "", "tries": [0, 1, -1, -2]})
        _complete_option(name, options.setdefault(name, {"about": ""}), parameters[name])


def _complete_option(name: str, option: Table, parameter: inspect.Parameter) -> None:
    default, annotation = None if parameter.default is parameter.empty else parameter.default, parameter.annotation
    if typing.get_origin(annotation) is typing.Literal and isinstance(typing.get_args(annotation)[0], str):
        option.setdefault("choices", list(typing.get_args(annotation)))
    samples = [default, *(x for key in ("tries", "choices") for x in typed(option.get(key, []), list, key))]
    kinds = {_TYPES.get(type(each)) for each in samples if each is not None} or {"int" if "axis" in option else None}
    is_float = "float" in kinds or annotation in (float, "float")
    if option.setdefault("type", "float" if is_float else kinds.pop() if len(kinds) == 1 else None) is None:
        raise InvalidInput(
            f"the parameter {name} is not in the spec, or its type is unclear. Give a tensor's shape, as in "
            f'`operands.{name} = ["N"]`, or the values of an option to try, as in `options.{name} = [0.5, 2.0]`.'
        )
    if "tries" in option or "axis" in option:
        return
    if "choices" in option or option["type"] == "bool":
        option["tries"] = option.get("choices", [False, True])
    elif option["type"] == "float" and default is not None:
        low, high = typed(option.get("range", [-math.inf, math.inf]), list, f"options.{name}.range")
        others = [default / 2] * (default != 0) + [math.copysign(_VISIBLE, default)] * (abs(default) < _TINY)
        option["tries"] = [each for each in others if low <= each <= high] or [min((low + high) / 2, low + 1)]
    else:
        raise InvalidInput(f"say which values of {name} to try, as in `options.{name} = [...]`. The list may be empty.")


def complete_outputs(table: Table) -> None:
    updated = {name: {"shape": each["shape"]} for name, each in table["operands"].items() if each.get("in_place")}
    if updated and (table.get("outputs") or updated).keys() != updated.keys():
        raise InvalidInput("an operator that works in place has the updated operands as its outputs, and no others.")
    table["outputs"] = updated or table.get("outputs") or {"out": {}}
    gradients = [each["gradient"] for each in table["operands"].values() if "gradient" in each]
    for output in section(table, "outputs", "shape").values():
        output.setdefault("shape", next(iter(table["operands"].values())).get("shape"))
        if "dtypes" in output:
            output["dtypes"] = list(map(parse_dtype, typed(output["dtypes"], list, "dtypes")))
        output.setdefault("differentiable", "when" not in output and set(output.get("dtypes", ())) <= FORMATS.keys())
    names = [*table["outputs"], *gradients]
    for name in names:
        check_name(typed(name, str, "gradient"), "a result")
        if names.count(name) > 1:
            raise InvalidInput(f"two results are named {name}. Rename an output, or set an operand's `gradient`.")

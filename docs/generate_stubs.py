"""Write the packages' type stubs from the operator table, so that editors complete every name."""

import inspect
from pathlib import Path

import accel
import refimpl
from refimpl.core.operators import find_operator, is_known

HEAD = "# Written by `make docs`."
TYPES = {
    "bool": "bool",
    "int": "int",
    "float": "float | Tensor",
    "string": "str",
    "pair": "tuple[int, int]",
    "shape": "int | Sequence[int]",
    "dtype": "torch.dtype",
}


def exported(package, name):
    value = getattr(package, name)
    if inspect.ismodule(value):
        return f"from {package.__name__} import {name} as {name}"
    return (
        f"from {value.__module__} import {name} as {name}" if value.__name__ == name else f"{name} = {value.__name__}"
    )


def annotation(spec, parameter):
    operand, option = spec.operands.get(parameter.name), spec.options.get(parameter.name)
    if operand is None and option is None:
        return {"backend": "str | None", "dtype": "torch.dtype | None"}[parameter.name]
    kind = TYPES[option.type] if option else "Sequence[Tensor]" if operand.count else "Tensor"
    return f"{kind} | None" if parameter.default is None or (operand and operand.nullable) else kind


def declared(name):
    spec, words = find_operator(name).spec, []
    for each in inspect.signature(getattr(accel, name)).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if annotation(spec, each) == "torch.dtype" and default:
            default = f" = torch.{each.default}"
        words.append(f"{each.name}: {annotation(spec, each)}{default}")
    result = "None" if spec.in_place else "Tensor" if len(spec.outputs) == 1 else "Any"
    return f"def {name}({', '.join(words)}) -> {result}: ..."


def stubs():
    imports = [
        "from collections.abc import Sequence",
        "from typing import Any",
        "import torch",
        "from torch import Tensor",
    ]
    imports += sorted(exported(accel, name) for name in accel.__all__ if not is_known(name))
    lines = {
        "refimpl": sorted(exported(refimpl, name) for name in refimpl.__all__),
        "accel": [*imports, *(declared(name) for name in accel.__all__ if is_known(name))],
    }
    return {Path(package, "__init__.pyi"): "\n".join([HEAD, *each, ""]) for package, each in lines.items()}


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text)

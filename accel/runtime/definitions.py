"""Finding an operator that a user has defined, from a process that has not run its `refimpl.define`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors

from accel.dispatch.registry import backend_names
from accel.runtime.targets import import_place, place_of
from refimpl.core.case_file import SavedKernel
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, is_known


def origin(operator: Operator) -> SavedKernel:
    """For a saved case: the file or module that defines its operator, which a notebook has not."""
    return {"definition": place_of(operator.origin.module, operator.origin.file)} if operator.origin else {}


def load_definitions(target: object) -> None:
    """Import what a target names, and so whatever that defines."""
    if isinstance(target, str) and target not in backend_names():
        import_place(target if target.endswith(".py") or ":" not in target else target.rpartition(":")[0])


def define_for_case(path: Path, target: str | None, announce: Callable[[str], None]) -> None:
    """Make a saved case's operator known. The code that the user names is tried before any that the case names."""
    op, about = _peek(path)
    if "definition" not in about or is_known(op):
        return
    load_definitions(target)
    for place in (about["definition"], None if target else about.get("target")):
        if isinstance(place, str) and not is_known(op):
            announce(f"loading and running {place}, which the case names, for the definition of {op}")
            load_definitions(place)
    if not is_known(op):
        raise InvalidInput(
            f"{path} is a case of {op}, which was made by refimpl.define. Give a TARGET whose import defines it."
        )


def _peek(path: Path) -> tuple[Any, dict[str, Any]]:
    """A case's operator, and what it says about its kernel. `load_case` explains a file that is not a case."""
    try:
        if not path.is_file():
            return None, {}
        with safetensors.safe_open(path, "np") as file:
            header = json.loads(file.metadata()["refimpl"])
        return header["call"]["op"], dict(header["kernel"])
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError):
        return None, {}

"""Finding kernels, and the operators that users define, from a backend's name, `file.py` or `module`, and `:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors
import torch

from accel.backends import native
from accel.dispatch.registry import BUILT_IN, Kernel, backend_names, kernels_of, known_backends, registered
from accel.runtime.payload import loading_kernel, script_spec
from refimpl.core.case_file import SavedKernel
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.operators import Operator, is_known


def has_name(target: str) -> bool:
    """Whether it is `file.py:name` or `module:name`. The colon in `C:\\kernel.py` does not count."""
    return ":" in target and not target.endswith(".py")


def load_target(target: str) -> Callable[..., Any] | Sequence[Kernel]:
    """The function that a target names, or the kernels that it registers."""
    if is_native(target):
        return native.native_kernels()
    if target in backend_names():
        return [
            replace(kernel, target=target if target in BUILT_IN else target_of(kernel.function))
            for kernel in kernels_of(target)
        ]
    if has_name(target):
        function = load_function(target)
        return [replace(k, target=target) for k in registered() if k.function is function] or function
    before = registered()
    module = import_place(target)
    outside = [k for k in registered() if k.backend not in BUILT_IN]
    new = [k for k in outside if _is_in(k, module) or (k not in before and k.backend not in known_backends())]
    if not new:
        raise InvalidInput(
            f"{target} registers no kernel. Name a function, as in {target}:NAME, or use @accel.register."
        )
    return [replace(k, target=f"{target}:{name}" if (name := _name_in(module, k.function)) else target) for k in new]


def is_native(target: str) -> bool:
    """Whether a target means torch's own kernels. A user's backend or module of the same name goes first."""
    if target != native.NAME or target in backend_names():
        return target == native.FULL_NAME
    if any(str(getattr(each.function, "__module__", "")).partition(".")[0] == target for each in registered()):
        return False
    _search_working_folder()
    spec = None if target in sys.modules else importlib.util.find_spec(target)
    # A folder of that name without an `__init__.py`, as many projects have for their C++, has no file.
    return not (spec.has_location if spec else getattr(sys.modules.get(target), "__file__", None))


def _search_working_folder() -> None:
    if str(Path.cwd()) not in sys.path and "" not in sys.path:
        sys.path.append(str(Path.cwd()))


def load_function(target: str) -> Callable[..., Any]:
    return as_function(find_named(target), target)


def find_named(target: str) -> Any:
    """Whatever `place:name` names."""
    place, _, name = target.rpartition(":")
    found, parts = import_place(place), name.split(".")
    for depth, part in enumerate(parts):
        if not hasattr(found, part):
            where = f"in {place}:{'.'.join(parts[:depth])}" if depth else f"in {place}"
            if isinstance(found, torch.nn.Module):
                advice = " Write an index after a dot, as in layers.0." if "[" in part else ""
                raise InvalidInput(f"{unknown('submodule', part, dict(found.named_children()), where)}{advice}")
            members = getattr(found, "__dict__", {}).items()
            own = [key for key, value in members if callable(value) and not key.startswith("_")]
            raise unknown("function", part, own[:40], where)
        found = getattr(found, part)
    return found


def as_function(found: Any, label: str) -> Callable[..., Any]:
    """A module class is instantiated, and an autograd function is called through `apply`."""
    if inspect.isclass(found):
        try:
            found = found.apply if issubclass(found, torch.autograd.Function) else found()
        except Exception as error:
            raise InvalidInput(f"{label} is a class, and making one raised {error!r}. Give an instance.") from None
    if not callable(found):
        raise InvalidInput(f"{label} is a {type(found).__name__}; it must be a function or a module.")
    return found  # type: ignore[no-any-return]


def target_of(function: Any) -> str | None:
    """What to type to find a function again, if anything would."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    name = module and _name_in(module, function)
    if not (module and name):
        return None
    place = place_of(module.__name__, getattr(module, "__file__", None))
    return place and f"{place}:{name}"


def place_of(name: str | None, file: str | None) -> str | None:
    """What to type to import a module again, if anything would."""
    module = sys.modules.get(name or "")
    if module and name != "__main__" and (not file or _is_installed(module)):
        return name
    if not file or not Path(file).is_file():
        return None
    path = Path(file).resolve()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _is_installed(module: ModuleType) -> bool:
    top = sys.modules.get(module.__name__.partition(".")[0])
    return "site-packages" in str(module.__file__) or (top is not module and bool(getattr(top, "__file__", None)))


def _name_in(module: ModuleType, function: Any) -> str | None:
    return next((name for name, value in vars(module).items() if value is function), None)


def _is_in(kernel: Kernel, module: ModuleType) -> bool:
    return str(getattr(kernel.function, "__module__", "")).startswith(module.__name__)


def import_place(place: str) -> ModuleType:
    is_file = place.endswith(".py") or "/" in place
    if is_file and not os.path.isfile(place):
        raise InvalidInput(
            f"the target {place} is not a file. A target is a backend, file.py, a module, or either with :NAME."
        )
    _search_working_folder()
    try:
        with loading_kernel():
            return _import_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not is_file and f"{place}.".startswith(f"{error.name}."):
            advice = "A target may also be file.py, a module, or either with :NAME."
            names = dict.fromkeys([*backend_names(), native.NAME])
            raise InvalidInput(f"{unknown('backend or module', place, names)} {advice}") from None
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if Path(each.filename).stem == Path(place).stem
        ]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise InvalidInput(f"the target {place} does not import: {type(error).__name__}{line}: {error}") from None


def _import_file(path: Path) -> ModuleType:
    """Under its own name if that is free, and with its folder on the path, as when it is run."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem
    taken = name.isidentifier() and (getattr(sys.modules.get(name), "__spec__", None) or importlib.util.find_spec(name))
    if not taken or not taken.origin or Path(taken.origin).resolve() != path:
        name = f"accel_target_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = script_spec(name, str(path))
        if spec is None or spec.loader is None:
            raise ImportError("it is not a Python file")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def origin(operator: Operator) -> SavedKernel:
    """For a saved case: where its operator's definition or its reference is, which a notebook has no name for."""
    if operator.oracle:
        return {"reference": operator.oracle.target, "form": operator.oracle.form.as_text()}
    return {"definition": place_of(operator.origin.module, operator.origin.file)} if operator.origin else {}


def load_definitions(target: object) -> None:
    """Import what a target names, and so whatever that defines."""
    if isinstance(target, str) and target not in backend_names() and not is_native(target):
        import_place(target.rpartition(":")[0] if has_name(target) else target)


def define_for_case(path: Path, target: str | None, announce: Callable[[str], None]) -> None:
    """Make a saved case's operator known. The code that the user names is tried before any that the case names."""
    op, about = peek(path)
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


def peek(path: Path) -> tuple[Any, dict[str, Any]]:
    """A case's operator, and what it says about its kernel. `load_case` explains a file that is not a case."""
    try:
        if not path.is_file():
            return None, {}
        with safetensors.safe_open(path, "np") as file:
            header = json.loads(file.metadata()["refimpl"])
        return header["call"]["op"], dict(header["kernel"])
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError):
        return None, {}

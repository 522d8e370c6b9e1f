"""The kernels that are known, with what each says that it takes."""

import functools
import importlib
import importlib.metadata
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from accel.core.devices import device_type
from accel.core.errors import BackendUnavailable
from accel.dispatch.cache import CACHE
from accel.dispatch.conventions import Convention, bound_options, hold_unsent, read_convention
from refimpl.core.calls import Call
from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.core.limits import Limits, LimitWords, parse_limits
from refimpl.core.operators import Operator, built_in, built_in_names, find_operator

Function = TypeVar("Function", bound=Callable[..., Any])

BUILT_IN = ("torch", "triton", "numba")
GROUP = "accel.backends"


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Callable[..., Any]
    operator: Operator
    name: str
    declared: Limits
    convention: Convention
    backend: str | None = None  # None for a function that was never registered
    devices: tuple[str, ...] | None = None
    priority: float | None = None
    target: str | None = None  # how the command line finds it again
    only: str | None = None  # the one dtype to validate, which unlike a limit declares nothing
    is_native: bool = False  # torch's own, which declares no limits: what it refuses is unsupported, and no fault

    def __post_init__(self) -> None:
        limits = hold_unsent(self.declared, self.convention, self.operator, self.name)
        object.__setattr__(self, "_limits", replace(limits, takes_resolved=self.backend is not None))

    @property
    def limits(self) -> Limits:
        """What was declared, and what the signature implies."""
        return self._limits  # type: ignore[attr-defined,no-any-return]

    @property
    def dtypes(self) -> list[str]:
        return [self.only] if self.only else self.limits.dtypes_for(self.operator, self.operator.spec.first, {})

    def runs_on(self, device_type: str) -> bool:
        return self.devices is None or device_type in self.devices

    def gives_way(self, call: Call, needs_grad: bool) -> bool:
        return any(predicate(call, needs_grad) for predicate in getattr(self.function, "_gives_way", ()))

    def narrowed(self, limits: Limits) -> "Kernel":
        """A registered kernel may be tested within narrower limits, but never outside its own."""
        return replace(self, declared=(self.limits if self.backend else self.declared).narrowed(limits))


def make_kernel(function: Callable[..., Any], operator: Operator, limits: Limits, name: str) -> Kernel:
    if not callable(function):
        raise InvalidInput(f"{name} is a {type(function).__name__}; a kernel must be a function or a module.")
    bound = parse_limits(operator, options={key: [value] for key, value in bound_options(function, operator).items()})
    limits = replace(limits, options={**bound.options, **limits.options})
    return Kernel(function, operator, name, limits, read_convention(function, operator, name))


def name_of_function(function: object) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


_KERNELS: list[Kernel] = []
_WORDS: WeakKeyDictionary[Kernel, LimitWords] = WeakKeyDictionary()  # of the kernels of users' operators
_UNAVAILABLE: dict[str, str | None] = {}


def register(
    op: str,
    *,
    backend: str | None = None,
    devices: Iterable[str] | None = None,
    priority: float | None = None,
    dtypes: Any = None,
    axes: Mapping[str, Any] | None = None,
    layouts: Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
    allow: Iterable[str] = (),
    where: Callable[..., bool] | Iterable[Callable[..., bool]] | None = None,
    grad: bool = True,
    clobbers: Iterable[str] = (),
    batch_invariant: bool = False,
) -> Callable[[Function], Function]:
    """A decorator that makes a function a kernel of an operator. It returns the function unchanged.

    The arguments from `dtypes` on are the kernel's limits. See docs/validating.md#declare-its-limits.

    Args:
        op: The operator's name.
        backend: The name to call the kernel by. By default it is the function's own.
        devices: The types of device that it runs on. By default, any.
        priority: Dispatch takes the highest that accepts a call. Without one, the kernel runs only when it is named.
        dtypes: The dtypes that it takes.
        axes: The sizes that it takes.
        layouts: The memory layouts that it takes.
        options: The values that it takes for each option.
        allow: The names of further roundings that it makes.
        where: A condition on the call's axes and options, or several.
        grad: False if autograd does not work through it.
        clobbers: The inputs that it may overwrite.
        batch_invariant: A claim that a row's bits do not depend on its batch.
    """
    operator = built_in(op) if backend in BUILT_IN and op in built_in_names() else find_operator(op)
    words = LimitWords(dtypes=dtypes, axes=axes, layouts=layouts, options=options, allow=allow, where=where)
    words |= {"grad": grad, "clobbers": clobbers, "batch_invariant": batch_invariant}
    limits = parse_limits(operator, **words)
    types = None if devices is None else tuple(map(device_type, [devices] if isinstance(devices, str) else devices))
    if not isinstance(priority, int | float | None) or not isinstance(backend, str | None):
        raise InvalidInput(f"backend={backend!r}, priority={priority!r}; they must be a string and a number.")

    def add(function: Function) -> Function:
        name = backend or name_of_function(function)
        if name in BUILT_IN and not getattr(function, "__module__", "").startswith("accel.backends."):
            raise InvalidInput(f"backend={name!r} is built in; choose another name.")
        made = make_kernel(function, operator, limits, name)
        kernel = replace(made, backend=name, devices=types, priority=priority)
        if operator.origin:
            _WORDS[kernel] = words
        _KERNELS[:] = [*(each for each in _KERNELS if not _is_redefined(each, kernel)), kernel]
        CACHE.clear()
        return function

    return add


def gives_way(predicate: Callable[[Call, bool], bool]) -> Callable[[Function], Function]:
    """A decorator, above or below `register`, for a kernel that is not the fastest everywhere.

    Where `predicate(call, needs_grad)` holds and no backend is named, the kernel runs only if no other accepts it.
    The answer is remembered, so it may depend only on the call's form and on whether algorithms must be deterministic.
    """

    def mark(function: Function) -> Function:
        function._gives_way = (*getattr(function, "_gives_way", ()), predicate)  # type: ignore[attr-defined]
        CACHE.clear()
        return function

    return mark


def _is_redefined(old: Kernel, new: Kernel) -> bool:
    """Whether a notebook's cell, or a reloaded module, has defined the same kernel again."""

    def identity(kernel: Kernel) -> tuple[Any, ...]:
        names = (getattr(kernel.function, each, None) for each in ("__module__", "__qualname__"))
        return kernel.operator.name, kernel.backend, *names

    if identity(old) != identity(new):
        return False
    is_sibling = old.function is new.function or any(
        mark in str(identity(new)[-1]) for mark in ("<locals>", "<lambda>", "None")
    )
    return not is_sibling or (old.declared, old.devices) == (new.declared, new.devices)


def known_backends() -> list[str]:
    """The backends that can be loaded by name: those built in, then those installed as packages."""
    return [*BUILT_IN, *declared_modules(BUILT_IN)]


def why_unavailable(backend: str) -> str | None:
    """Load a built-in or installed backend, and say why it cannot run here if it cannot."""
    if backend not in _UNAVAILABLE and backend in known_backends():
        _UNAVAILABLE[backend] = _load(backend)
    if reason := _UNAVAILABLE.get(backend):
        return reason
    # Not remembered, since the package may be in the middle of its import.
    if backend not in BUILT_IN and backend in _UNAVAILABLE and all(each.backend != backend for each in _KERNELS):
        return f"{listing(declared_modules(BUILT_IN)[backend])} registers no kernel with backend={backend!r}"
    return None


def _load(backend: str) -> str | None:
    """Why a backend fails to load, if it does. Whatever it had registered by then is withdrawn."""
    before = registered()
    try:
        if backend in BUILT_IN:
            importlib.import_module(f"accel.backends.{backend}").load()
        else:
            for module in declared_modules(BUILT_IN)[backend]:
                importlib.import_module(module)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a package may well call sys.exit when it finds no driver
        _withdraw(backend, before)
        if isinstance(error, BackendUnavailable) and str(error):
            return str(error)
        return " ".join("".join(traceback.format_exception_only(error)).split())
    if all(each.backend != backend for each in _KERNELS):  # `why_unavailable` says so
        _withdraw(backend, before)
    return None


def _withdraw(backend: str, before: list[Kernel]) -> None:
    others = set(known_backends()) - {backend}
    _KERNELS[:] = [k for k in _KERNELS if k.backend in others or (k in before and k.backend != backend)]
    CACHE.clear()


def kernels_of(backend: str) -> list[Kernel]:
    if reason := why_unavailable(backend):
        raise BackendUnavailable(f'backend "{backend}" cannot run here: {reason}')
    found = [kernel for kernel in registered() if kernel.backend == backend]
    if not found:
        raise unknown("backend", backend, backend_names())
    return found


def backend_names() -> list[str]:
    return list(dict.fromkeys([*known_backends(), *(str(kernel.backend) for kernel in _KERNELS)]))


def load_all() -> dict[str, str]:
    """Load every backend, and return those that cannot run here, each with the reason."""
    return {name: reason for name in known_backends() if (reason := why_unavailable(name))}


def registered() -> list[Kernel]:
    """The kernels of the backends that are loaded."""
    if _WORDS:
        _KERNELS[:] = filter(None, map(_renewed, _KERNELS))
    return list(_KERNELS)


def _renewed(kernel: Kernel) -> Kernel | None:
    """A kernel follows its operator when that is defined again, if its signature and limits still fit."""
    if kernel not in _WORDS:
        return kernel
    try:
        if (operator := find_operator(kernel.operator.name)) is kernel.operator:
            return kernel
        made = make_kernel(kernel.function, operator, parse_limits(operator, **_WORDS[kernel]), kernel.name)
    except InvalidInput as error:
        warnings.warn(f"{kernel.name} is no longer registered, as its operator has changed: {error}", stacklevel=2)
        return None
    renewed = replace(made, backend=kernel.backend, devices=kernel.devices, priority=kernel.priority)
    _WORDS[renewed] = _WORDS[kernel]
    return renewed


@functools.cache
def declared_modules(taken: Collection[str]) -> dict[str, list[str]]:
    """The modules that register each backend's kernels, none of them imported. No package replaces a `taken` name."""
    modules: dict[str, list[str]] = {}
    for name, value in sorted((each.name, each.value) for each in importlib.metadata.entry_points(group=GROUP)):
        modules.setdefault(f"{name} (from {value})" if name in taken else name, []).append(value)
    return modules

"""The table of operators: each spec, joined to its family's functions."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.spec import Operand, Output, Shape, Spec
from refimpl.core.spec_file import FOLDER, load_spec

BACKWARD = "_backward"
UPSTREAM = "grad_output"


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator or its backward. Both share one spec."""

    spec: Spec
    is_backward: bool = False

    @property
    def name(self) -> str:
        return self.spec.name + BACKWARD * self.is_backward

    @property
    def forward(self) -> "Operator":
        return find_operator(self.spec.name)

    @property
    def backward(self) -> "Operator":
        return find_operator(self.spec.name + BACKWARD)

    def family(self, part: str) -> Any:
        """The family's `reference`, `jit`, `bounds`, `cases` or `mistakes`. None if it has no such file."""
        name = f"refimpl.ops.{self.spec.family}.{part}"
        return importlib.import_module(name) if name in sys.modules or importlib.util.find_spec(name) else None

    def function(self, role: str) -> Callable[..., Any] | None:
        """The family's function for one of the roles under a spec's [functions]."""
        name = self.spec.functions.get(role)
        return getattr(self.family("cases"), name) if name else None

    @functools.cached_property
    def formula(self) -> Callable[..., Any]:
        """The readable reference, without input checks. It takes every argument by keyword."""
        return inspect.unwrap(getattr(self.family("reference"), self.name))  # type: ignore[no-any-return]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        if not self.is_backward:
            return inspect.signature(self.formula)
        upstream = inspect.Parameter(UPSTREAM, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        return inspect.Signature([upstream, *self.forward.signature.parameters.values()])

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The options and optional tensors, with their default values."""
        return {
            name: each.default for name, each in self.signature.parameters.items() if each.default is not each.empty
        }

    @functools.cached_property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name in self.signature.parameters if name not in self.defaults)

    @functools.cached_property
    def kernel_options(self) -> tuple[str, ...]:
        """The options and optional tensors that a kernel may take."""
        hidden = {name for name, operand in self.spec.operands.items() if operand.oracle_only}
        return tuple(name for name in self.defaults if name not in hidden)

    @functools.cached_property
    def torch_options(self) -> tuple[str, ...]:
        """Those of them that PyTorch's own function has."""
        described: dict[str, Any] = {**self.spec.operands, **self.spec.options}
        return tuple(name for name in self.kernel_options if not described[name].extension)

    @functools.cached_property
    def random_options(self) -> tuple[str, ...]:
        """Those of them that bring in the kernel's own random numbers."""
        return tuple(name for name, option in self.spec.options.items() if option.random)

    @functools.cached_property
    def upstream(self) -> dict[str, Output]:
        """The outputs that have an upstream gradient."""
        outputs = self.spec.outputs.items() if self.spec.differentiable else {}.items()
        return {name: output for name, output in outputs if output.differentiable}

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        """The spec's operands, and the upstream gradient if there can be one."""
        shapes = [output.shape for output in self.upstream.values()] or [Shape()]
        gradient = {UPSTREAM: Operand("the upstream gradient", shapes[0])} if self.upstream else {}
        return {**self.spec.operands, **gradient}

    @functools.cached_property
    def outputs(self) -> dict[str, Output]:
        """What a call returns, in order. A backward returns one gradient for each differentiable operand."""
        if not self.is_backward:
            return dict(self.spec.outputs)
        operands = self.spec.operands.items()
        return {
            each.gradient: Output(f"the gradient of `{name}`", like=name) for name, each in operands if each.gradient
        }

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name, defaults filled in."""
        given = dict(zip(self._positional, args), **kwargs)
        bound = self._blank | given
        if (
            len(given) == len(args) + len(kwargs)
            and len(bound) == len(self._blank)
            and all(n in given for n in self.required)
        ):
            return bound
        for name in kwargs.keys() - self._blank.keys():
            raise unknown("option", name, self.defaults, f"for {self.name}")
        try:
            self.signature.bind(*args, **kwargs)  # slow, but it words the mistake as Python does
        except TypeError as error:
            raise InvalidInput(f"{self.name}({', '.join(self._blank)}): {error}.") from None
        return bound

    @functools.cached_property
    def _blank(self) -> dict[str, Any]:
        return {name: self.defaults.get(name) for name in self.signature.parameters}

    @functools.cached_property
    def _positional(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.signature.parameters.items() if each.kind is not each.KEYWORD_ONLY)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_operator, (self.name,)


_DEFINED: dict[str, Operator] = {}  # what `refimpl.define` has added


def _entries(forward: Operator, backward: Operator | None) -> dict[str, Operator]:
    names = (forward.name, *forward.spec.aliases)
    return dict.fromkeys(names, forward) | ({name + BACKWARD: backward for name in names} if backward else {})


@functools.cache
def _operators() -> dict[str, Operator]:
    table: dict[str, Operator] = {}
    for spec in map(load_spec, sorted(FOLDER.glob("*.toml"))):
        table |= _entries(Operator(spec), Operator(spec, is_backward=True) if spec.differentiable else None)
    return table


def all_operators() -> list[Operator]:
    """The built-in forward operators."""
    return [each for name, each in _operators().items() if name == each.spec.name]


def defined_operators() -> list[Operator]:
    """The forward operators that `refimpl.define` has added."""
    return [each for name, each in _DEFINED.items() if name == each.spec.name]


def check_free(names: Iterable[str]) -> None:
    """An operator's name and aliases may be those of an earlier definition of it, but of no other operator."""
    own, *aliases = names
    for name in (own, *aliases):
        if name in _operators():
            raise InvalidInput(f"{name} is a built-in operator. Give yours another `name`.")
        if name in _DEFINED and _DEFINED[name].name != own:
            raise InvalidInput(f"{name} already stands for {_DEFINED[name].name}.")


def add_operator(forward: Operator) -> None:
    for name in [name for name, each in _DEFINED.items() if each.spec.name == forward.name]:
        del _DEFINED[name]
    _DEFINED.update(_entries(forward, forward.backward if forward.spec.differentiable else None))


def is_known(name: object) -> bool:
    return isinstance(name, str) and (name in _operators() or name in _DEFINED)


def find_operator(name: str) -> Operator:
    if not is_known(name):
        if callable(name) and hasattr(name, "__name__"):
            raise InvalidInput(f"the operator is given as a function; give its name, such as {name.__name__!r}.")
        forwards = [each for each in (*_operators(), *_DEFINED) if not each.endswith(BACKWARD)]
        error = unknown("operator", name if isinstance(name, str) else type(name).__name__, forwards)
        raise InvalidInput(
            f"{error} Add {BACKWARD!r} for the backward of a differentiable one. "
            "One of your own is known once its refimpl.define has run."
        )
    return _operators().get(name) or _DEFINED[name]

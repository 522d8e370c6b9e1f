"""The operator record, and the table of them: the built-in ones, from `specs/`, and those that users define."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.spec import Operand, Output, Shape, Spec
from refimpl.core.spec_file import FOLDER, load_spec

Function = Callable[..., Any]

BACKWARD = "_backward"
UPSTREAM = "grad_output"
_PARTS = ("reference", "bounds", "stages", "cases", "mistakes")  # of a family that has a folder


class Origin(NamedTuple):
    """Where `refimpl.define` was called. The token tells one such call from another, in any process."""

    module: str | None
    file: str | None
    token: str


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """An operator or its backward, which share all their fields but the last.

    A formula takes every argument by keyword, and checks nothing. The first of a list gives the truth. Run on the
    error-carrying array, all of them give the bound, unless a built-in operator has one that was derived by hand.
    """

    spec: Spec
    forwards: tuple[Function, ...]
    backwards: tuple[Function, ...] = ()
    functions: Mapping[str, Function] = field(default_factory=dict)  # those that the spec may name
    origin: Origin | None = None  # None if it is built in
    oracle: Any = None  # for torch code, which has no formula to bound: its `expectation(call)` gives the truth
    backward_of: "Operator | None" = None

    @property
    def is_backward(self) -> bool:
        return self.backward_of is not None

    @property
    def name(self) -> str:
        return self.spec.name + BACKWARD if self.is_backward else self.spec.name

    @property
    def forward(self) -> "Operator":
        return self.backward_of or self

    @functools.cached_property
    def backward(self) -> "Operator":
        return self if self.is_backward else replace(self, backward_of=self)

    @property
    def directions(self) -> list["Operator"]:
        return [self.forward, self.backward] if self.spec.differentiable else [self.forward]

    @property
    def has_batch(self) -> bool:
        """Whether some of a call's rows make a call of their own, with the same results."""
        return not self.spec.in_place and ("along" in self.spec.huge or "alone" in self.spec.functions)

    @property
    def formulas(self) -> tuple[Function, ...]:
        return self.backwards if self.is_backward else self.forwards

    @property
    def formula(self) -> Function:
        return self.formulas[0]

    def function(self, role: str) -> Function | None:
        """The function for one of the roles under a spec's [functions]."""
        return self.functions[self.spec.functions[role]] if role in self.spec.functions else None

    def override(self, name: str) -> Function | None:
        """What a built-in operator's family gives in the place of something derived. `refimpl.ops` lists the names."""
        return None if self.origin else self.functions.get(name)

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
        return self.spec.gradients if self.is_backward else dict(self.spec.outputs)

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
        return find_operator if self.origin else built_in, (self.name,)

    def __repr__(self) -> str:
        return f"<Operator {self.name}>"


_DEFINED: dict[str, Operator] = {}  # what `refimpl.define` has added
# The first release's operators. Programs may have defined any other name, so a definition goes before a later built-in.
FIRST_RELEASE = frozenset(
    """addmm baddbmm binary_cross_entropy binary_cross_entropy_with_logits fft fused_adagrad fused_adam fused_adamw
    gelu int4_matmul leaky_relu log_softmax mish multi_head_attention rfft scaled_dot_product_attention softmax
    sparsify_2_4 stft transform_bias_rescale_qkv varlen_attention""".split()  # noqa: SIM905
)


def _entries(forward: Operator) -> dict[str, Operator]:
    names = (forward.name, *forward.spec.aliases)
    return {name + suffix: each for each, suffix in zip(forward.directions, ("", BACKWARD)) for name in names}


@functools.cache
def family_functions(family: str) -> dict[str, Function]:
    """The functions in a family's file, or in the files of its folder."""
    modules = [importlib.import_module(f"refimpl.ops.{family}")]
    if hasattr(modules[0], "__path__"):
        modules = [
            importlib.import_module(f"refimpl.ops.{family}.{part}")
            for part in _PARTS
            if find_spec(f"refimpl.ops.{family}.{part}")
        ]
    return {name: x for module in modules for name, x in vars(module).items() if inspect.isfunction(x)}


def _built_in(spec: Spec) -> Operator:
    functions = family_functions(spec.family)

    def formulas(name: str) -> tuple[Function, ...]:
        others = (each for key, each in functions.items() if key.startswith(f"{name}_by_"))
        return inspect.unwrap(functions[name]), *others

    return Operator(spec, formulas(spec.name), formulas(spec.name + BACKWARD) if spec.differentiable else (), functions)


@functools.cache
def _operators() -> dict[str, Operator]:
    forwards = (_built_in(load_spec(path)) for path in sorted(FOLDER.glob("*.toml")))
    return {name: each for forward in forwards for name, each in _entries(forward).items()}


def built_in_names() -> dict[str, Operator]:
    """Every name of every built-in operator and its backward."""
    return dict(_operators())


def built_in(name: str) -> Operator:
    """The built-in operator, even if a definition has taken its name."""
    return _operators()[name]


def is_hidden(operator: Operator) -> bool:
    """Whether it is built in and its name now means a definition, so that no case can be made of it."""
    return operator.origin is None and operator.spec.name in _DEFINED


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
        if name in _operators() and _operators()[name].spec.name in FIRST_RELEASE:
            raise InvalidInput(f"{name} is a built-in operator. Give yours another `name`.")
        if name in _DEFINED and _DEFINED[name].name != own:
            raise InvalidInput(f"{name} already stands for {_DEFINED[name].name}.")


def add_operator(forward: Operator) -> None:
    for name in [name for name, each in _DEFINED.items() if each.spec.name == forward.name]:
        del _DEFINED[name]
    _DEFINED.update(_entries(forward))


def is_known(name: object) -> bool:
    if not isinstance(name, str):
        return False
    return name in _DEFINED or (name in _operators() and not is_hidden(_operators()[name]))


def find_operator(name: str) -> Operator:
    if not is_known(name):
        if callable(name) and hasattr(name, "__name__"):
            raise InvalidInput(f"the operator is given as a function; give its name, such as {name.__name__!r}.")
        if not isinstance(name, str):
            raise InvalidInput(f"a {type(name).__name__} stands where the operator's name belongs, such as 'softmax'.")
        forwards = [each for each in (*_operators(), *_DEFINED) if not each.endswith(BACKWARD)]
        error = unknown("operator", name, forwards)
        raise InvalidInput(
            f"{error} Add {BACKWARD!r} for the backward of a differentiable one. "
            "One of your own is known once its refimpl.define has run."
        )
    return _DEFINED.get(name) or _operators()[name]

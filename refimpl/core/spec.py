"""What an operator's contract holds. `spec_file` reads one from TOML; docs/specs.md describes every key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Term:
    """The size of one dimension: a product of axes and a whole number, such as `3*D`."""

    factor: int
    axes: tuple[str, ...]

    def size(self, sizes: Mapping[str, Any]) -> int:
        return int(self.factor * math.prod(sizes[axis] for axis in self.axes))

    def __str__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1 or not self.axes) + list(self.axes))


@dataclass(frozen=True)
class Sum(Term):
    """A size such as `N - K + 1`. Its `axes` are all that its parts have."""

    parts: tuple[Term, ...] = ()  # one that is subtracted has a negative factor

    def size(self, sizes: Mapping[str, Any]) -> int:
        return sum(part.size(sizes) for part in self.parts)

    @property
    def least(self) -> int:
        """A window that is subtracted must fit at least once."""
        return int(any(part.factor < 0 and part.axes for part in self.parts))

    def is_valid(self, sizes: Mapping[str, Any]) -> bool:
        return self.size(sizes) >= self.least

    def __str__(self) -> str:
        signed = (f"{'-' if x.factor < 0 else '+'} {Term(abs(x.factor), x.axes)}" for x in self.parts)
        return " ".join(signed).removeprefix("+ ")


@dataclass(frozen=True)
class Shape:
    """Dimensions by name. `star` is the axis that stands for any number of leading dimensions."""

    terms: tuple[Term, ...] = ()
    star: str | None = None

    def sizes(self, axes: Mapping[str, Any], leading: tuple[int, ...]) -> tuple[int, ...]:
        named = tuple(term.size(axes) for term in self.terms)
        if self.star is None:
            return named
        return (*leading, *named[max(len(named) - axes["ndim"], 0) :])

    def __str__(self) -> str:
        return "(" + ", ".join([f"*{self.star}"] * bool(self.star) + [str(term) for term in self.terms]) + ")"


@dataclass(frozen=True)
class Axis:
    about: str
    sizes: tuple[int, ...] = ()  # ordinary sizes; an axis without any is derived from the others
    only: bool = False  # whether no other size may be tried
    plain: int = 1  # its size while something else is under test
    least: int = 0
    most: int | None = None
    tiles: int = 0  # the largest tile whose edges are tried
    long: tuple[int, ...] = ()
    extreme: tuple[int, ...] = ()  # sizes that only the extreme suite tries
    product: Term | None = None
    usually: str | None = None  # the axis that it most often equals


@dataclass(frozen=True)
class Draw:
    """A named distribution and its parameters."""

    name: str = "normal"
    parameters: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Operand:
    about: str
    shape: Shape
    dtypes: tuple[str, ...] = ()  # dtypes, or names of operands whose dtype it shares
    count: str | None = None  # the axis that counts its tensors, if it is a list
    when: str | None = None  # the option without which that list is empty
    broadcasts: bool = False
    gradient: str | None = None  # its gradient's name, if it has one
    in_place: bool = False
    domain: tuple[float, float] | None = None
    minus_infinity: bool = False  # whether −inf is an ordinary value of it
    control: bool = False  # it steers the call (lengths, steps), so NaN is never planted in it
    nullable: bool = False
    parameter: bool = False  # a module holds it: it is contiguous, and has a gradient when the other parameters do
    draw: Draw = Draw()
    layouts: tuple[str, ...] = ()  # further layouts, which the family's `shape` function builds
    extension: bool = False
    oracle_only: bool = False
    learned_from: str | None = None  # the output whose values, as the kernel gave them, the oracle is handed in it
    inferred_by: str | None = None  # the family's function that finds those values in a result without that output


@dataclass(frozen=True)
class Option:
    about: str
    type: str
    choices: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    tries: tuple[Any, ...] = ()
    axis: str | None = None  # the axis whose size it states
    random: bool = False  # away from its default, the result depends on the kernel's random numbers
    extension: bool = False
    may_be_zero: bool = False  # the extreme suite then tries 0.0 and −0.0


@dataclass(frozen=True)
class Output:
    about: str
    shape: Shape = Shape()
    like: str | None = None  # the operand whose dtype it has, if not the first
    dtypes: tuple[str, ...] = ()  # those that it may have whatever the operands' are, the usual one first
    typed_by: str | None = None  # the family's function that gives its dtype from the call's options
    when: str | None = None  # the option without which it is not returned
    scalar_when: str | None = None  # the family's function that says when it has no dimensions
    shaped_by: str | None = None  # the family's function that gives its shape, where products of axes cannot
    wide: bool = False  # float32 or wider
    complex: bool = False  # of the complex dtype that holds every operand
    boolean: bool = False
    exact: bool = False  # it is chosen or copied, so nothing is rounded
    differentiable: bool = True


@dataclass(frozen=True)
class Constraint:
    says: str
    broken_by: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Choice:
    """A decision that the family's own generating functions read."""

    about: str
    among: tuple[Any, ...]
    needs: str | None = None
    measured: bool = False  # `measure` reads it from a call's shapes, so a kernel may limit it as it would an option


@dataclass(frozen=True)
class Values:
    """A way to fill a case's tensors."""

    about: str
    draws: Mapping[str, Draw] = field(default_factory=dict)
    adjust: Draw | None = None
    suite: str = "core"


@dataclass(frozen=True)
class Named:
    """Cases given by name: every combination of the listed settings."""

    settings: Mapping[str, tuple[Any, ...]]
    accelerators_only: bool = False


@dataclass(frozen=True)
class Spec:
    name: str
    family: str
    summary: str
    dtypes: tuple[str, ...]
    axes: Mapping[str, Axis]
    operands: Mapping[str, Operand]
    outputs: Mapping[str, Output]
    options: Mapping[str, Option] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    functions: Mapping[str, str] = field(default_factory=dict)
    choices: Mapping[str, Choice] = field(default_factory=dict)
    values: Mapping[str, Values] = field(default_factory=dict)
    aims: Mapping[str, Named] = field(default_factory=dict)
    regressions: Mapping[str, Named] = field(default_factory=dict)
    workloads: Mapping[str, Named] = field(default_factory=dict)
    plain: Mapping[str, Any] = field(default_factory=dict)
    huge: Mapping[str, Any] = field(default_factory=dict)
    same_tensor: tuple[tuple[str, ...], ...] = ()
    independent: tuple[str, ...] = ()
    work: tuple[Term, ...] = ()
    elements: tuple[Term, ...] = ()
    autocast: Mapping[str, str] = field(default_factory=dict)
    torch_functions: tuple[str, ...] = ()
    torch_operators: tuple[str, ...] = ()
    infinity_may_be_nan: bool = False
    nan_may_spread: bool = False
    send_defaults: bool = False
    casts: bool = False
    audited_in_parts: bool = False

    @property
    def first(self) -> str:
        """The operand whose dtype is the call's dtype."""
        return next(iter(self.operands))

    @property
    def starred(self) -> Shape:
        """The shape whose dimensions `ndim` counts: the first that has a starred axis."""
        return next((each.shape for each in self.operands.values() if each.shape.star), Shape())

    @property
    def sums(self) -> list[Sum]:
        shapes = [*(each.shape for each in self.operands.values()), *(each.shape for each in self.outputs.values())]
        return list(dict.fromkeys(term for shape in shapes for term in shape.terms if isinstance(term, Sum)))

    @property
    def measured(self) -> list[str]:
        return [name for name, choice in self.choices.items() if choice.measured]

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(name for name, operand in self.operands.items() if operand.gradient)

    @property
    def gradients(self) -> dict[str, Output]:
        """What the backward returns."""
        named = ((each.gradient, name) for name, each in self.operands.items() if each.gradient)
        return {gradient: Output(f"the gradient of `{name}`", like=name) for gradient, name in named}

    @property
    def in_place(self) -> tuple[str, ...]:
        return tuple(name for name, operand in self.operands.items() if operand.in_place)

    @property
    def learned(self) -> dict[str, str]:
        """The operands that the oracle takes from a kernel's result, each with its output."""
        return {name: operand.learned_from for name, operand in self.operands.items() if operand.learned_from}

    def factors(self, axis: str) -> tuple[str, ...]:
        """The free axes that an axis is made of."""
        product = self.axes[axis].product
        return tuple(factor for part in product.axes for factor in self.factors(part)) if product else (axis,)

    def with_products(self, sizes: Mapping[str, Any]) -> dict[str, Any]:
        """The sizes, and those of the axes that are products of them."""
        known = dict(sizes)
        for name, axis in self.axes.items():
            if axis.product and all(part in known for part in axis.product.axes):
                known[name] = axis.product.size(known)
        return known

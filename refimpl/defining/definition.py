"""What a user has defined, and the operator that is made of it."""

import functools
import inspect
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from refimpl.bounds.model import Model
from refimpl.core.axes import Dims
from refimpl.core.dtypes import INTEGERS
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import Operator, add_operator, defined_operators
from refimpl.core.predicates import constraints
from refimpl.core.spec import Operand, Spec
from refimpl.defining.formulas import Formula, arranged, widest
from refimpl.defining.signatures import Function


@dataclass(frozen=True, eq=False)
class Definition:
    """All that another process needs to have the same operator."""

    spec: Spec
    forwards: tuple[Function, ...]  # the first gives the truth; all of them give bounds
    backwards: tuple[Function, ...]
    contracts: Mapping[str, Function]  # the functions that the spec names
    module: str | None = None  # where `define` was called
    file: str | None = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True, eq=False, kw_only=True)
class Defined(Operator):
    """Its definition stands in for a family's files."""

    SHAPE_OF: ClassVar[str] = "the shape of "  # with an output's name: the contract that asks the formula

    definition: Definition
    pair: list["Defined"]  # the forward, and the backward if there is one

    @classmethod
    def of(cls, definition: Definition) -> "Defined":
        pair: list[Defined] = []
        for is_backward in (False, True)[: 1 + bool(definition.backwards)]:
            pair.append(cls(definition.spec, is_backward, definition=definition, pair=pair))
        return pair[0]

    @property
    def forward(self) -> "Defined":
        return self.pair[0]

    @property
    def backward(self) -> "Defined":
        return self.pair[1]

    @functools.cached_property
    def formulas(self) -> list[Formula]:
        functions = self.definition.backwards if self.is_backward else self.definition.forwards
        return [Formula(self, each, self.forward.formulas[0] if self.is_backward else None) for each in functions]

    def family(self, part: str) -> Any:
        return self._family.get(part)

    @functools.cached_property
    def _family(self) -> dict[str, SimpleNamespace]:
        def truth(**arguments: Any) -> Any:
            return arranged(self, self.formulas[0].values(arguments))

        def bound(model: Model, /, **arguments: Any) -> Any:
            return arranged(self, widest(self.formulas, model, arguments))

        truth.__signature__ = inspect.signature(self.definition.forwards[0])  # type: ignore[attr-defined]
        shapes = {self.SHAPE_OF + slot: functools.partial(self.forward._shape, slot) for slot in self.spec.outputs}
        contracts = {**self.definition.contracts, **shapes}
        files: dict[str, Any] = {"reference": {self.name: truth}, "bounds": {self.name: bound}, "cases": contracts}
        return {part: SimpleNamespace(**functions) for part, functions in files.items()}

    def _shape(self, slot: str, facts: Mapping[str, Any], leading: Dims) -> Dims:
        operands = self.spec.operands.items()
        shapes = [x.shape.sizes(facts, leading) if n in self.required or facts[n] else None for n, x in operands]
        return _shapes(self, tuple(shapes), tuple(facts[name] for name in self.spec.options)).get(slot, ())

    def __repr__(self) -> str:
        return f"<Defined {self.name}>"


@functools.lru_cache(maxsize=256)
def _shapes(operator: Defined, shapes: tuple[Dims | None, ...], options: tuple[Any, ...]) -> dict[str, Dims]:
    """The outputs' shapes, from a run on zeros. A call that is invalid on purpose has no outputs."""
    operands = {name: _zeros(each, shape) for (name, each), shape in zip(operator.spec.operands.items(), shapes)}
    try:
        parts = operator.formulas[0].run(operands | dict(zip(operator.spec.options, options)))
    except InvalidInput:
        return {}
    return {name: np.shape(part) for name, part in parts.items()}


def _zeros(operand: Operand, shape: Dims | None) -> Any:
    kind = operand.dtypes[0] if operand.dtypes else "float64"
    return None if shape is None else np.zeros(shape, kind if kind == "bool" or kind in INTEGERS else "float64")


ADOPTED: set[str] = set()


def install(operator: Defined) -> None:
    """Make it known by name, in the place of any earlier definition."""
    add_operator(operator)
    constraints.cache_clear()


def adopt(definition: Definition) -> None:
    """Take a definition from the process that this one works for. No module that is imported later replaces it."""
    if all(each.definition.token != definition.token for each in defined_operators() if isinstance(each, Defined)):
        install(Defined.of(definition))
        ADOPTED.add(definition.spec.name)

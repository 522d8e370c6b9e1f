"""Entering a user's operator in the table, here and in the processes that work for this one."""

from typing import Any

from refimpl.core.operators import Operator, add_operator, defined_operators
from refimpl.core.predicates import constraints

ADOPTED: set[str] = set()


def install(operator: Operator) -> None:
    """Make it known by name, in the place of any earlier definition."""
    add_operator(operator)
    constraints.cache_clear()


def definition_of(operator: Operator) -> tuple[Any, ...]:
    """All that another process needs to have the same operator. The record itself is pickled as its name."""
    return operator.spec, operator.forwards, operator.backwards, operator.functions, operator.origin


def adopt(definition: tuple[Any, ...]) -> None:
    """Take a definition from the process that this one works for. No module that is imported later replaces it."""
    operator = Operator(*definition)
    if all(each.origin != operator.origin for each in defined_operators()):
        install(operator)
        ADOPTED.add(operator.name)

"""Conditions on a call: the specs' constraints and the users' `where`.

A condition is a plain function. Its parameters name the facts that it reads: axes, options, `dtype` and `grad`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.operators import Operator

Facts = Mapping[str, Any]


@dataclass(frozen=True)
class Condition:
    name: str
    reads: tuple[str, ...]
    holds: Callable[[Facts], bool]

    def seen(self, facts: Facts) -> str:
        return ", ".join(f"{name}={facts[name]!r}" for name in self.reads if name in facts)


class _Everything(dict[str, Any]):
    """All the facts, by key or by attribute, for a condition with a single parameter of its own naming."""

    def __getattr__(self, name: str) -> Any:
        return self if name in ("axes", "options") else self[name]


def condition(function: Callable[..., Any], name: str, known: Iterable[str]) -> Condition:
    """A function as a condition, given the names of the facts that exist."""
    known = tuple(known)
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    others = [each for each in named if each not in known]
    if others and len(named) > 1 and not set(others) <= {"axes", "options"}:
        raise unknown("axis or option", others[0], known, f"in the parameters of {name}")
    reads = known if any(each.kind is each.VAR_KEYWORD for each in parameters) else [n for n in named if n in known]

    def holds(facts: Facts) -> bool:
        arguments = {each: facts.get(each) for each in reads}
        if others:
            arguments |= dict.fromkeys(others, _Everything({each: facts.get(each) for each in known}))
        try:
            return bool(function(**arguments))
        except ZeroDivisionError:  # as in `L % S == 0` with no keys
            return False
        except Exception as error:
            raise InvalidInput(f"{name} raised {error!r}. Its parameters may be named {', '.join(known)}.") from error

    return Condition(name, known if others else tuple(reads), holds)


def fact_names(operator: Operator) -> tuple[str, ...]:
    required = [name for name in operator.required if name in operator.spec.options]
    return (*operator.spec.axes, *required, *operator.defaults, *operator.spec.measured, "dtype", "grad")


@functools.cache
def constraints(operator: Operator) -> tuple[Condition, ...]:
    """The spec's named constraints."""
    names = fact_names(operator)
    return tuple(condition(operator.functions[name], name, names) for name in operator.spec.constraints)

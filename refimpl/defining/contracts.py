"""The functions that a defined operator's spec names."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.cases.distributions import Dims, Draft, normal, uniform
from refimpl.cases.space import Space
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.operators import Function, all_operators, family_functions
from refimpl.core.predicates import Condition
from refimpl.core.toml_file import typed
from refimpl.defining.drafting import DIMENSIONS, Table
from refimpl.defining.formulas import name_of_function


def integers(draft: Draft, shape: Dims, dtype: str, below: int | str, low: int = 0, also: Sequence[int] = ()) -> Array:
    """Whole numbers, such as labels. `below` may name an axis. One in five is from `also`, such as an ignored label."""
    if isinstance(below, str) and below not in draft.facts:
        raise InvalidInput(f"a draw of integers is below {below!r}, which is not an axis.")
    drawn = draft.rng.integers(low, max(draft.facts[below] if isinstance(below, str) else below, low + 1), shape)
    return _sprinkled(draft, drawn, also) if also else drawn


def hidden(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Normal, but for one in five that is −inf."""
    return _sprinkled(draft, normal(draft, shape, dtype), [-math.inf])


def with_ends(draft: Draft, shape: Dims, dtype: str, low: float, high: float, ends: Sequence[float]) -> Array:
    """Uniform, but for one in five that is at an end."""
    return _sprinkled(draft, uniform(draft, shape, dtype, low, high), ends)


def zero_rows(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Normal, but for about half of the rows, as padding leaves them. A vector has no rows to lose."""
    kept = draft.rng.random((*shape[:-1], 1)) < 0.5 if len(shape) > 1 else True
    return np.where(kept, normal(draft, shape, dtype), 0.0)


def unit_gain(draft: Draft, shape: Dims, dtype: str) -> Array:
    """A layer's weights, so small that a product with them keeps about its input's size."""
    return normal(draft, shape, dtype, std=1 / math.sqrt(max(*shape, 1)))


def _sprinkled(draft: Draft, values: Array, points: Sequence[float]) -> Array:
    return np.where(draft.rng.random(values.shape) < 0.2, draft.rng.choice(points, values.shape), values)


def _is_among(settings: Mapping[str, Any], facts: Mapping[str, Any]) -> bool:
    return all(facts[name] in values for name, values in settings.items())


def dim_exists(dim: int | None, ndim: int) -> bool:
    """dim must be one of the first operand's dimensions."""
    return dim is None or -ndim <= dim < ndim


def axis_exists(axis: int | None, ndim: int) -> bool:
    """axis must be one of the first operand's dimensions."""
    return dim_exists(axis, ndim)


def _of_family(family: object) -> dict[str, Function]:
    """A spec that starts from a built-in one may name that one's functions."""
    return family_functions(str(family)) if any(each.spec.family == family for each in all_operators()) else {}


def _of_dimensions(table: Table) -> list[Function]:
    shape = next(iter(table["operands"].values())).get("shape")
    is_starred = isinstance(shape, list) and str(shape[:1]).startswith("['*")
    pairs = zip(DIMENSIONS, (dim_exists, axis_exists))
    return [rule for name, rule in pairs if is_starred and table["options"].get(name, {}).get("type") == "int"]


def gather_contracts(table: Table, constraints: Sequence[Function]) -> dict[str, Function]:
    """The functions by name. The table gets an entry for each constraint, and the name of each `scalar_when`."""
    found: dict[str, Function] = {each.__name__: each for each in (integers, hidden, with_ends, zero_rows, unit_gain)}
    found |= _of_family(table["family"])
    stated = typed(table.setdefault("constraints", {}), dict, "constraints")
    names = [name_of_function(each) for each in constraints]
    usual = [each for each in _of_dimensions(table) if each.__name__ not in (*names, *(stated.keys() & found.keys()))]
    for function in (*constraints, *usual):
        name = name_of_function(function)
        if not name.isidentifier() or names.count(name) > 1:
            raise InvalidInput(f"the constraint {name} must be a `def` with a name of its own, which errors will use.")
        found[name] = function
        says = (inspect.getdoc(function) or "").partition("\n")[0].rstrip(".") or f"{name} must hold"
        typed(stated.setdefault(name, {}), dict, f"constraints.{name}").setdefault("says", says)
    for name in stated.keys() - found.keys():
        raise InvalidInput(f"the spec has the constraint {name}; pass a function of that name in constraints=[...].")
    for name, output in table["outputs"].items():
        if "scalar_when" in output and str(output["scalar_when"]) not in found:
            settings = typed(output["scalar_when"], dict, f"outputs.{name}.scalar_when")
            for option in settings.keys() - table["options"].keys():
                raise unknown("option", option, table["options"], "in scalar_when")
            output["scalar_when"] = f"{name} is a scalar"
            listed = {option: each if isinstance(each, list) else [each] for option, each in settings.items()}
            found[output["scalar_when"]] = functools.partial(_is_among, listed)
    return found


def breaking(space: Space, rule: Condition) -> dict[str, Any]:
    """A setting that breaks a constraint, so that kernels can be asked to refuse it. Empty if no single one does."""
    for knob in (name for name in rule.reads if name in space.knobs and name != "grad"):
        for value in (space.plain[knob], *space.knobs[knob]):
            if value is not None and not rule.holds(space.facts(space.plain | {knob: value})):
                return {knob: value}
    return {}

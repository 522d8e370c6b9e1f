"""Checking a call against its operator's spec.

`inspect_call` reads only shapes, dtypes and options, so it serves numpy arrays and tensors on any device alike.
"""

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.core.arrays import slots
from refimpl.core.axes import Dims, Reading, solve
from refimpl.core.dtypes import name_of, parse_dtype
from refimpl.core.errors import InvalidCall, InvalidInput, listing
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.core.predicates import constraints
from refimpl.core.spec import Option, Output, Spec

_MOST_REMEMBERED = 4096
_READ: dict[Any, Reading] = {}  # a validated call is read for its forward, its backward and its slices


@dataclass(frozen=True)
class Call:
    """A valid call."""

    operator: Operator
    arguments: dict[str, Any]
    readings: tuple[Reading, ...]  # one, or one for each shape in the lists
    dtypes: dict[str, str]  # by operand
    facts: dict[str, Any]  # options, optional tensors' dtypes, and the first reading's axes

    @property
    def work(self) -> int:
        return work(self.operator.spec, self.facts) + sum(math.prod(each.shape) for _, each in slots(self.arguments))


def work(spec: Spec, sizes: Mapping[str, Any]) -> int:
    """Roughly how many numbers the oracle handles, beyond the operands themselves."""
    return sum(term.size(sizes) for term in spec.work)


def inspect_call(
    operator: Operator,
    arguments: Mapping[str, Any],
    untyped: Collection[str] = (),
    measured: tuple[dict[str, str], tuple[Reading, ...]] | None = None,
) -> Call:
    """Check everything but the tensors' values. The dtypes of `untyped` operands are not compared.

    `measured` holds the dtypes and readings of a call that differed from this one only in options that are floats.
    """
    spec = operator.spec
    try:
        options = {
            name: checked_option(name, option, arguments[name], operator) for name, option in spec.options.items()
        }
        arguments = {**arguments, **options}
        if measured is None:
            tensors = _tensors(operator, arguments)
            measured = _dtypes(operator, tensors, untyped), _readings(operator, arguments, tensors)
        dtypes, readings = measured
        optional = {name: dtypes.get(name) for name in spec.operands if name in operator.defaults}
        facts = {**options, **optional, **readings[0].axes, "dtype": dtypes.get(spec.first), "grad": False}
        for rule in constraints(operator):
            if not rule.holds(facts):
                raise InvalidInput(f"{spec.constraints[rule.name].says} ({rule.seen(facts)}).")
        for name, slot in spec.learned.items():
            wanted = output_shape(operator, spec.outputs[slot], facts, readings[0].leading or ())
            if name in dtypes and (seen := tuple(arguments[name].shape)) != wanted:
                raise InvalidInput(f"{name} has shape {seen}; it must have that of {slot}, {wanted}.")
        if operator.is_backward:
            _check_upstream(operator, arguments[UPSTREAM], facts, readings[0].leading or ())
    except InvalidInput as error:
        raise InvalidCall(operator.name, error) from None
    return Call(operator, arguments, readings, dtypes, facts)


def output_shape(operator: Operator, output: Output, facts: Mapping[str, Any], leading: Dims) -> Dims:
    if output.shaped_by:
        return tuple(operator.functions[output.shaped_by](facts, leading))
    is_scalar = output.scalar_when and operator.functions[output.scalar_when](facts)
    return () if is_scalar else output.shape.sizes(facts, leading)


def upstream_shapes(operator: Operator, facts: Mapping[str, Any], leading: Dims) -> list[Dims]:
    return [output_shape(operator, output, facts, leading) for output in operator.upstream.values()]


def _tensors(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The tensors of each operand that takes part in the call."""
    tensors = {}
    for name, operand in operator.spec.operands.items():
        value = arguments[name]
        if (value is None and (name in operator.defaults or operand.nullable)) or not arguments.get(
            operand.when or "", True
        ):
            continue
        tensors[name] = value if operand.count else [value]
        if not isinstance(tensors[name], list | tuple) or not all(hasattr(each, "shape") for each in tensors[name]):
            raise InvalidInput(
                f"{name} is {type(value).__name__}; it must be {'a list of tensors' if operand.count else 'a tensor'}."
            )
    return tensors


def _dtypes(operator: Operator, tensors: Mapping[str, list[Any]], untyped: Collection[str]) -> dict[str, str]:
    spec = operator.spec
    dtypes: dict[str, str] = {}
    for name, members in tensors.items():
        seen = list(dict.fromkeys(name_of(member.dtype) for member in members))
        if len(seen) > 1 and name not in untyped:
            raise InvalidInput(f"{name} mixes {listing(seen)}; its tensors must have one dtype.")
        if not seen:
            continue
        dtypes[name] = seen[0]
        accepted: dict[str, str] = {}
        for word in spec.operands[name].dtypes or (spec.dtypes if name == spec.first else (spec.first,)):
            if word not in spec.operands:
                accepted.setdefault(word, word)
            elif word in untyped or word not in dtypes:
                accepted |= {dtype: dtype for dtype in spec.dtypes}
            else:
                accepted[dtypes[word]] = f"{dtypes[word]} (as {word})"
        if seen[0] not in accepted and name not in untyped:
            raise InvalidInput(f"{name} has dtype {seen[0]}; it must be {listing(accepted.values(), 'or')}.")
    return dtypes


def _readings(
    operator: Operator, arguments: Mapping[str, Any], tensors: Mapping[str, list[Any]]
) -> tuple[Reading, ...]:
    spec, count = operator.spec, len(tensors[operator.spec.first])
    for name, members in tensors.items():
        if spec.operands[name].count and len(members) != count:
            raise InvalidInput(f"{name} has {len(members)} tensors; it must have {count}, as {spec.first} does.")
    # Shapes are read without regard to the options that are floats, which may be tensors.
    setting = (
        operator.forward,
        count,
        *(arguments[name] for name, each in spec.options.items() if each.type != "float"),
    )
    readings = {}
    for position in range(count):
        shapes = {
            name: tuple(each[position if spec.operands[name].count else 0].shape) for name, each in tensors.items()
        }
        key = (setting, *shapes.items())
        try:
            readings[key] = _READ.get(key) or _remembered(key, _reading(operator, arguments, shapes, count))
        except InvalidInput as error:
            where = f"at position {position} of the lists, " if spec.operands[spec.first].count else ""
            raise InvalidInput(f"{where}{error}") from None
    return tuple(readings.values()) or (Reading({}, dict.fromkeys(spec.axes, 0)),)


def _reading(operator: Operator, arguments: Mapping[str, Any], shapes: Mapping[str, Dims], count: int) -> Reading:
    spec, reading = operator.spec, Reading(dict(shapes))
    if counted := spec.operands[spec.first].count:
        reading.state(counted, count, spec.first)
    for name, option in spec.options.items():
        if option.axis:
            size = arguments[name]
            reading.state(option.axis, math.prod(size) if isinstance(size, tuple) else size, name)
    reading.shapes = {name: dims for name, dims in shapes.items() if name not in spec.learned}
    if measure := operator.function("measure"):
        measure(reading, arguments)
    solve(spec, reading, shapes)
    return reading


def _remembered(key: Any, reading: Reading) -> Reading:
    if len(_READ) >= _MOST_REMEMBERED:
        _READ.clear()
    return _READ.setdefault(key, reading)


def _check_upstream(operator: Operator, upstream: Any, facts: Mapping[str, Any], leading: Dims) -> None:
    wanted = upstream_shapes(operator, facts, leading)
    seen = [tuple(each.shape) for _, each in slots({UPSTREAM: upstream})]
    if seen != wanted:
        raise InvalidInput(
            f"{UPSTREAM} has shape {listing(seen) or None}; it must have the result's, {listing(wanted)}."
        )


def checked_option(name: str, option: Option, value: Any, operator: Operator) -> Any:
    """An option's value in its plain Python form."""
    if value is None and operator.defaults.get(name, ...) is None:
        return None
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if option.type == "float" and hasattr(value, "shape") and math.prod(value.shape) == 1:
        return value  # a learning rate kept on a device: reading it would stall that device
    fits, plain, wanted = _OPTION_TYPES[option.type]
    low, high = option.range or (-math.inf, math.inf)
    if option.choices:
        wanted = listing(map(repr, option.choices), "or")
    elif option.range:
        wanted += f" from {low:g} " + (f"to {high:g}" if high < math.inf else "up")
    value = parse_dtype(value) if option.type == "dtype" else value
    if not fits(value) or (option.choices and value not in option.choices):
        seen = f" is an array of shape {tuple(value.shape)}" if getattr(value, "ndim", 0) else f"={value!r}"
        raise InvalidInput(f"{name}{seen}; it must be {wanted}.")
    value = plain(value)
    parts = value if isinstance(value, tuple) else () if isinstance(value, str) else [value]
    if not all(low <= each <= high for each in parts):
        raise InvalidInput(f"{name}={value!r}; it must be {wanted}.")
    return value


def _pair(value: Any) -> tuple[int, int]:
    return int(value[0]), int(value[1])


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_whole, value))


def _is_shape(value: Any) -> bool:
    return _is_whole(value) or (isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_whole, value)))


def _shape(value: Any) -> int | tuple[int, ...]:
    return int(value) if _is_whole(value) else tuple(map(int, value))


# For each type of option: its test, its plain form, and its name in an error.
_OPTION_TYPES: dict[str, tuple[Any, Any, str]] = {
    "bool": (lambda value: isinstance(value, int) and value in (0, 1), bool, "True or False"),
    "int": (_is_whole, int, "a whole number"),
    "float": (lambda value: isinstance(value, numbers.Real) and not isinstance(value, bool), float, "a number"),
    "string": (lambda value: isinstance(value, str), str, "a string"),
    "pair": (_is_pair, _pair, "two whole numbers"),
    "shape": (_is_shape, _shape, "one or more whole numbers"),
    "dtype": (lambda value: isinstance(value, str), str, "a dtype"),
}

"""What a kernel says that it takes. Dispatch, case generation and the support table all read these."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from refimpl.core.allowances import parse_allowances
from refimpl.core.calls import Call, checked_option
from refimpl.core.dtypes import parse_dtype
from refimpl.core.errors import InvalidInput, listing, unknown
from refimpl.core.layouts import LAYOUTS
from refimpl.core.operators import Operator, all_operators
from refimpl.core.predicates import Condition, condition, fact_names

Sizes = Sequence[int]  # a tuple or a range
WORDS = ("dtypes", "axes", "layouts", "options", "allow", "where", "grad", "clobbers", "batch_invariant")
_MOST_DIMENSIONS = 32  # numpy's limit for broadcasting
_LARGEST_SIZE = 2**63 - 2


@dataclass(frozen=True)
class Limits:
    """What is not mentioned is not limited."""

    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by operand
    axes: Mapping[str, Sizes] = field(default_factory=dict)
    layouts: tuple[str, ...] | None = None
    options: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    allow: frozenset[str] = frozenset()
    where: tuple[Condition, ...] = ()
    grad: bool | None = None
    clobbers: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()  # the dtypes that the device lacks, which no operand may have
    batch_invariant: bool = False  # a claim: a row's bits do not depend on the rest of its batch
    takes_resolved: bool = False  # no lazily negated or conjugated tensor reaches it, as none gets past dispatch

    def narrowed(self, other: "Limits") -> "Limits":
        """What both take, with the allowances of either."""
        layouts = [each for each in (self.layouts, other.layouts) if each is not None]
        return Limits(
            _common("dtypes", self.dtypes, other.dtypes),
            _common("axes", self.axes, other.axes),
            tuple(name for name in layouts[0] if name in layouts[-1]) if layouts else None,
            _common("options", self.options, other.options),
            self.allow | other.allow,
            self.where + other.where,
            False if False in (self.grad, other.grad) else self.grad or other.grad,
            self.clobbers + other.clobbers,
            self.absent | other.absent,
            self.batch_invariant or other.batch_invariant,
            self.takes_resolved or other.takes_resolved,
        )

    def holding(self, operator: Operator, names: Iterable[str]) -> "Limits":
        """With these options at their defaults, unless they are limited already."""
        return replace(self, options={name: (operator.defaults[name],) for name in names} | dict(self.options))

    def dtypes_for(self, operator: Operator, name: str, chosen: Mapping[str, Any]) -> list[str]:
        """The dtypes that an operand may have, given those of the operands before it."""
        spec = operator.spec
        words = spec.dtypes if name == spec.first else operator.operands[name].dtypes or (spec.first,)
        valid = list(dict.fromkeys(chosen.get(word, word) for word in words if word not in self.absent))
        if name in self.dtypes:
            return [dtype for dtype in valid if dtype in self.dtypes[name]]
        # Mixed precision among the required operands has to be declared.
        return valid if name == spec.first or name in operator.defaults else valid[:1]

    def reasons(self, call: Call, layouts: Mapping[str, Collection[str]], grad: bool) -> list[str]:
        """Every reason why a call is outside these limits."""
        found = []
        for name, dtype in call.dtypes.items():
            taken = self.dtypes_for(call.operator, name, call.dtypes)
            if dtype not in taken and not (call.operator.operands[name].control and name not in self.dtypes):
                subject = "dtype" if name == call.operator.spec.first else f"{name}'s dtype"
                found.append(f"{subject} is {dtype}; it takes {', '.join(taken or self.dtypes[name])}")
        for name, values in self.options.items():
            if hasattr(call.facts[name], "shape") or call.facts[name] not in values:
                found.append(f"{name} is {call.facts[name]!r}; it takes {listing(map(repr, values), 'or')}")
        for reading in call.readings:
            facts = call.facts | reading.axes | {"grad": grad}
            sizes = self.axes.items()
            found += [
                f"{axis} is {facts[axis]}; it takes {describe(each)}" for axis, each in sizes if facts[axis] not in each
            ]
            found += [f"{rule.name} does not hold ({rule.seen(facts)})" for rule in self.where if not rule.holds(facts)]
        if self.layouts is not None:
            outside = {slot: sorted(set(kinds) - set(self.layouts)) for slot, kinds in layouts.items()}
            found += [
                f"{slot} is {listing(kinds)}; it takes {', '.join(self.layouts)}"
                for slot, kinds in outside.items()
                if kinds
            ]
        if grad and self.grad is False:
            found.append("the call needs gradients; it has none")
        return list(dict.fromkeys(found))


def describe(sizes: Sizes) -> str:
    if not isinstance(sizes, range):
        return ", ".join(map(str, sizes))
    if sizes.step == 1 and sizes[0] == 0:
        return f"at most {sizes[-1]}"
    return f"{sizes[0]} to {sizes[-1]}" + f" in steps of {sizes.step}" * (sizes.step > 1)


class LimitWords(TypedDict, total=False):
    """Limits as a user wrote them, before an operator is known to check them against."""

    dtypes: Any
    axes: Mapping[str, Any] | None
    layouts: Iterable[str] | None
    options: Mapping[str, Any] | None
    allow: Iterable[str] | None
    where: Any
    grad: bool | None
    clobbers: Iterable[str] | None
    batch_invariant: bool | None


def parse_limits(operator: Operator, **given: Any) -> Limits:
    """Limits from the words that `register`, `validate` and `cases` share."""
    for word in given.keys() - set(WORDS):
        raise unknown("limit", word, WORDS)
    given = {word: value for word, value in given.items() if value is not None}
    for word in ("grad", "batch_invariant"):
        if not isinstance(given.get(word, True), bool):
            raise InvalidInput(f"{word}={given[word]!r}; it must be True or False.")
    if given.get("batch_invariant") and not operator.has_batch:
        raise InvalidInput(f"batch_invariant=True, but {operator.name} has no batch whose rows can be computed alone.")
    for word in ("axes", "options"):
        if not isinstance(given.get(word, {}), Mapping):
            raise InvalidInput(f"{word}={given[word]!r}; it must be a dict from names to lists of values.")
    layouts = _names("layout", given["layouts"], LAYOUTS) if "layouts" in given else None
    layouts = (*layouts, "row_strided") if layouts and "sliced" in layouts else layouts
    return Limits(
        _dtypes(operator, given["dtypes"]) if "dtypes" in given else {},
        {name: _sizes(operator, name, sizes) for name, sizes in given.get("axes", {}).items()},
        None if layouts is None else tuple(dict.fromkeys(("contiguous", *layouts))),
        {name: _values(operator, name, values) for name, values in given.get("options", {}).items()},
        parse_allowances(given.get("allow", ())),
        tuple(_conditions(operator, given.get("where", ()))),
        given.get("grad"),
        _names("operand in clobbers", given.get("clobbers", ()), operator.operands),
        batch_invariant=given.get("batch_invariant", False),
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | type) else [value]


def _names(kind: str, value: Any, known: Collection[str]) -> tuple[str, ...]:
    for name in _listed(value):
        if not isinstance(name, str) or name not in known:
            raise unknown(kind, name, known)
    return tuple(_listed(value))


def _dtypes(operator: Operator, value: Any) -> dict[str, tuple[str, ...]]:
    spec = operator.spec
    by_operand = value if isinstance(value, Mapping) else {spec.first: value}
    parsed = {}
    for name in _names("operand in dtypes", list(by_operand), spec.operands):
        parsed[name] = tuple(dict.fromkeys(map(parse_dtype, _listed(by_operand[name]))))
        words = spec.operands[name].dtypes or (spec.first,)
        valid = [
            *(word for word in words if word not in spec.operands),
            *spec.dtypes * any(w in spec.operands for w in words),
        ]
        if not parsed[name] or not set(parsed[name]) <= set(valid):
            raise InvalidInput(
                f"dtypes={list(parsed[name])} for {name}; {operator.name} takes {listing(dict.fromkeys(valid), 'or')}."
            )
    return parsed


def _sizes(operator: Operator, name: str, value: Any) -> Sizes:
    limited = [axis for axis, each in operator.spec.axes.items() if each.sizes or each.product]
    if name not in limited:
        raise unknown("axis", name, limited, f"for {operator.name}")
    least, most = operator.spec.axes[name].least, _MOST_DIMENSIONS if name == "ndim" else _LARGEST_SIZE
    value = value if isinstance(value, range) else _listed(value)
    if isinstance(value, range):  # an open end, such as sys.maxsize, is cut short
        value = value if value.step > 0 else value[::-1]
        value = range(value.start, min(value.stop, most + 1), value.step) if value.start <= most else [value.start]
    if not isinstance(value, range) and any(hasattr(size, "__index__") and size > most for size in value):
        raise InvalidInput(f"axes[{name!r}] lists a size beyond the limit of {most:,}.")
    if isinstance(value, range) and value and min(value[0], value[-1]) >= 0 and max(value[0], value[-1]) >= least:
        return value[len(range(value[0], least, value.step)) :]
    sizes = [] if isinstance(value, range) else _listed(value)
    if not sizes or not all(hasattr(size, "__index__") and size >= least for size in sizes):
        raise InvalidInput(f"axes[{name!r}]={value!r}; it must be a list or range of whole numbers from {least} up.")
    return tuple(sorted({int(size) for size in sizes}))


def _varied(operator: Operator) -> list[str]:
    """The required options that no axis decides."""
    return [name for name, option in operator.spec.options.items() if name in operator.required and not option.axis]


def _values(operator: Operator, name: str, value: Any) -> tuple[Any, ...]:
    if name not in (known := (*operator.kernel_options, *_varied(operator), *operator.spec.measured)):
        raise unknown("option", name, known, f"for {operator.name}")
    values = _listed(value)
    if not values:
        raise InvalidInput(f"options[{name!r}] is empty; list the values that the kernel takes.")
    if name in operator.spec.measured:
        among = {str(each): each for each in operator.spec.choices[name].among}
        return tuple(among[each] for each in _names(name, list(map(str, values)), among))
    if name in operator.spec.operands:
        return tuple(None if each is None else parse_dtype(each) for each in values)
    option = operator.spec.options[name]
    if option.type == "pair" and not isinstance(values[0], Iterable):
        values = [values]
    if "none" in (option.choices or ()) and operator.defaults.get(name, ...) is not None:
        values = ["none" if each is None else each for each in values]  # the command line reads that word as None
    checked = tuple(dict.fromkeys(checked_option(name, option, each, operator) for each in values))
    for each in checked:
        if type(each) is int and abs(each) > _LARGEST_SIZE:
            raise InvalidInput(f"options[{name!r}] holds a whole number that does not fit in 64 bits.")
        if (
            each in (math.inf, -math.inf) and operator.forward in all_operators()
        ):  # a formula of a user's may well take it
            raise InvalidInput(f"options[{name!r}] holds {each}; it must be finite.")
    return checked


def _conditions(operator: Operator, value: Any) -> Iterable[Condition]:
    for name, function in value.items() if isinstance(value, Mapping) else [(None, each) for each in _listed(value)]:
        if not callable(function):
            raise InvalidInput(
                f"where={function!r}; it must be a function of axes and options, like `lambda L, S: L == S`."
            )
        yield condition(function, name or _title(function), fact_names(operator))


def _title(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "<lambda>")
    return f"where({', '.join(inspect.signature(function).parameters)})" if name == "<lambda>" else name


def _common(word: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**first, **second}
    for name in first.keys() & second.keys():
        a, b = first[name], second[name]
        if isinstance(a, range) and isinstance(b, range):
            merged[name] = _common_range(a, b)
        else:
            merged[name] = tuple(each for each in (a if isinstance(b, range) else b) if each in a and each in b)
        if not merged[name]:
            raise InvalidInput(f"{word} asks for {name} in {b!r}, but the kernel is registered for {a!r}.")
    return merged


def _common_range(a: range, b: range) -> range:
    later = a[len(range(a.start, b.start, a.step)) :]
    shared = [size for size in later[: 2 * b.step + 1] if size in b]
    step = shared[1] - shared[0] if len(shared) > 1 else a.step * b.step
    return range(shared[0], min(a[-1], b[-1]) + 1, step) if shared else range(0)

"""The knobs of one operator and dtype, and the values that a kernel's limits leave them."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from refimpl.core.dtypes import COMPLEX
from refimpl.core.errors import InvalidInput
from refimpl.core.layouts import LAYOUTS, VARIANTS, needs
from refimpl.core.limits import Limits
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.core.spec import Draw, Operand, Spec

Recipe = dict[str, Any]

NO_GRAD = "no_grad"
# How an operand that broadcasts is shaped: how many of the last dimensions it has, and which of those are 1.
BROADCAST_FORMS: dict[str, tuple[int | None, tuple[int, ...]]] = {
    "full": (None, ()),
    "last 2 axes": (2, ()),
    "last axis": (1, ()),
    "last 3 axes": (3, ()),
    "1 at -3": (None, (-3,)),
    "1 at -2": (None, (-2,)),
    "1 at -2 and -3": (None, (-2, -3)),
    "1 at -1": (None, (-1,)),
    "1 at -4": (None, (-4,)),
    "0-d": (0, ()),
}
_LONGEST = 70_000
_MOST_GRADIENTS = 5  # of a torch reference with more, only each alone and all but each are tried
_MEMBERS = ("same", "mixed", "empty first", "empty middle", "empty last", "empty inside")
# Knobs that only constructed cases turn, at rest.
RESTING: Recipe = {"special": None, "earlier": (), "invalid": None, "huge": None, "offset": True, "seed": 0}
LAZY = "lazy operand"  # the one that torch negates, or conjugates, only as it is read
TIED = "tied operands"  # two that are equal in some places
RESTING |= {LAZY: None, TIED: None}


def _listed_sizes(spec: Spec, limits: Limits) -> dict[str, Sequence[int]]:
    """The axes whose sizes are restricted, by the kernel or the spec. A list that the kernel gives is taken whole."""
    listed = dict(limits.axes)
    for name, axis in spec.axes.items():
        if axis.only and not isinstance(listed.get(name), tuple):
            named = (
                n for each in (*spec.aims.values(), *spec.regressions.values()) for n in each.settings.get(name, ())
            )
            sizes = tuple(n for n in sorted({*axis.sizes, *named}) if n in listed.get(name, (n,)))
            listed[name] = sizes or listed[name]
    return listed


class Space:
    def __init__(self, operator: Operator, limits: Limits, dtype: str) -> None:
        self.operator, self.spec, self.limits, self.dtype = operator, operator.spec, limits, dtype
        self.has_gradients = bool(self.spec.differentiable) and not operator.is_backward and limits.grad is not False
        self.free_axes = tuple(name for name, axis in self.spec.axes.items() if axis.sizes)
        self.listed = _listed_sizes(self.spec, limits)
        self.knobs: dict[str, tuple[Any, ...]] = {name: self._sizes(name) for name in self.free_axes}
        self.knobs |= self._options() | self._dtypes()
        self.knobs |= self._memory()
        self.knobs |= {name: limits.options.get(name, choice.among) for name, choice in self.spec.choices.items()}
        self.knobs["values"] = tuple(name for name, each in self.spec.values.items() if each.suite == "core") or (None,)
        self.knobs["grad"] = self._gradient_sets()
        self.knobs["members"] = _MEMBERS if self.spec.operands[self.spec.first].count else _MEMBERS[:1]
        self.knobs["steps"] = (1, 3) if operator.function("advance") else (1,)

    @property
    def is_fixed(self) -> bool:
        """Whether it is a torch reference's at given sizes, where little but the values can vary."""
        return bool(self.operator.oracle) and not self.free_axes

    @functools.cached_property
    def simplest(self) -> Recipe:
        """What shrinking moves each knob towards. For an axis, that is 1 rather than 0."""
        sizes = {name: self.nearest(name, 1) for name in self.free_axes}
        return RESTING | {name: values[0] for name, values in self.knobs.items()} | sizes | {"offset": False}

    @functools.cached_property
    def plain(self) -> Recipe:
        """The background against which one thing at a time is tested: several of everything, with gradients."""
        sizes = {name: self.nearest(name, self.spec.axes[name].plain) for name in self.free_axes}
        aimed = {name: value for name, value in self.spec.plain.items() if self.allows(name, value)}
        # An optional tensor that needs a gradient sends many kernels down a slow path, where there is less to find.
        gradients = tuple(name for name in self.knobs["grad"][-1] if name in self.operator.required)
        return self.simplest | sizes | aimed | {"offset": True, "grad": gradients}

    def allows(self, knob: str, value: Any) -> bool:
        if knob in self.spec.axes:
            axis = self.spec.axes[knob]
            if knob not in self.listed:
                return bool(axis.least <= value <= (axis.most or value))
            return bool(value >= axis.least and value in self.listed[knob])
        if knob in self.spec.options:
            return value in self.limits.options.get(knob, (value,))
        return knob in RESTING or knob == "values" or value in self.knobs.get(knob, ())

    def nearest(self, axis: str, size: int) -> int:
        """The size within the limits that is closest to this one, and is not 0 unless that was asked for."""
        allowed, each = self.listed.get(axis), self.spec.axes[axis]
        if allowed is None:
            return max(min(size, each.most or size), each.least)
        at = bisect.bisect_left(allowed, size)
        return min(allowed[max(at - 1, 0) : at + 1], key=lambda each: (each == 0 != size, abs(each - size)))

    def partners(self, axis: str) -> list[str]:
        """The axes that this one usually equals, or that usually equal it."""
        axes = self.spec.axes
        return [name for name in self.free_axes if name == axes[axis].usually or axes[name].usually == axis]

    def edges(self, axis: str) -> list[int]:
        """The sizes around every tile, the long ones, and whatever the limits list."""
        each, allowed = self.spec.axes[axis], self.listed.get(axis, ())
        tiles = [8 << i for i in range(8) if 8 << i <= each.tiles]
        wanted = [*each.sizes, *(size for t in tiles for size in (t - 1, t, t + 1, t + t // 2)), *each.long]
        if isinstance(allowed, range):  # a range is tried to its end, unless that is far beyond any other case
            allowed = (allowed[0], *allowed[-1:][: allowed[-1] <= (each.most or _LONGEST)])
        return sorted({*(self.nearest(axis, size) for size in wanted), *allowed})

    def facts(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        """A recipe as constraints and `where` see it."""
        facts = self.spec.with_products(recipe) | {"dtype": self.dtype, "grad": recipe["grad"] not in ((), NO_GRAD)}
        stated = {
            name: (facts[option.axis],) if option.type == "shape" else facts[option.axis]
            for name, option in self.spec.options.items()
            if option.axis
        }
        return self.operator.defaults | facts | stated

    @functools.cached_property
    def spoilable_operands(self) -> list[str]:
        """Those in which a NaN or an infinity may be planted."""
        operands = self.operator.operands.items()
        return [name for name, x in operands if f"layout:{name}" in self.knobs and not (x.control or x.domain)]

    @functools.cached_property
    def lazy_operands(self) -> list[str]:
        """Complex ones may be conjugated lazily. Real ones may be negated, unless the kernel lists its layouts."""
        spec, limits = self.spec, self.limits
        if limits.takes_resolved or (self.dtype not in COMPLEX and limits.layouts is not None):
            return []
        kept = {*spec.in_place, *limits.clobbers}
        return [
            n for n, x in self.operator.operands.items() if f"layout:{n}" in self.knobs and not (x.control or n in kept)
        ]

    @functools.cached_property
    def tie_pairs(self) -> list[tuple[str, str]]:
        """Operands of one shape, of which the second may take the first one's values."""
        operands = [(name, x) for name, x in self.spec.operands.items() if not (x.control or x.count or x.dtypes)]
        operands = [(name, x) for name, x in operands if not x.parameter]
        return [
            (a, b)
            for (a, first), (b, second) in itertools.combinations(operands, 2)
            if first.shape == second.shape and (second.domain or second.draw in (first.draw, Draw()))
        ]

    def thin_axes(self, recipe: Mapping[str, Any]) -> int:
        """Along how many of its axes a recipe's call has fewer than two elements."""
        spec, facts = self.spec, self.spec.with_products(recipe)
        shapes = [x.shape for name, x in spec.operands.items() if name in self.operator.required and not x.control]
        terms = {
            term for shape in shapes for term in shape.terms if all(axis in facts for axis in term.axes) and term.axes
        }
        # A factor such as the heads in a group may well be 1, and a starred axis is not there at a low rank.
        starred, count = spec.starred, spec.operands[spec.first].count
        skipped = {"ndim", count, *(axis for term in terms for name in term.axes for axis in spec.factors(name))}
        skipped |= {axis for each in spec.axes.values() if each.product for axis in each.product.axes}
        sizes = [term.size(facts) for term in terms] + [
            facts[a] for a in self.free_axes if a not in {*skipped, starred.star}
        ]
        # Where the limits hold it at 1, a rank that has it is as good as one that lacks it.
        if starred.star and facts["ndim"] > len(starred.terms) and self.nearest(starred.star, 2) > 1:
            sizes.append(facts[starred.star])
        return sum(size < 2 for size in sizes)

    def is_present(self, name: str, recipe: Mapping[str, Any]) -> bool:
        """Whether an operand takes part in a recipe's call."""
        operand = self.operator.operands[name]
        if name == UPSTREAM:
            return self.operator.is_backward or recipe["grad"] not in ((), NO_GRAD)
        if operand.when:
            return bool(recipe[operand.when])
        return name not in self.operator.defaults or recipe.get(name) is not None

    def operand_of(self, knob: str, value: Any) -> str | None:
        """The operand without which a setting has no effect."""
        if knob in ("special", LAZY):
            return value if knob == LAZY or not value else value[0]  # type: ignore[no-any-return]
        return self.spec.choices[knob].needs if knob in self.spec.choices else knob.partition(":")[2] or None

    def is_active(self, knob: str, recipe: Mapping[str, Any]) -> bool:
        """Whether a knob has any effect on a recipe's case."""
        needed = self.operand_of(knob, recipe[knob])
        return needed is None or self.is_present(needed, recipe)

    def _sizes(self, axis: str) -> tuple[int, ...]:
        listed = self.listed.get(axis)
        if isinstance(listed, tuple):
            return tuple(sorted(listed, key=lambda size: (size == 0, size)))
        sizes = [self.nearest(axis, size) for size in self.spec.axes[axis].sizes]
        return tuple(sorted(sizes if listed is None else set(sizes), key=lambda size: (size == 0, size)))

    def _options(self) -> dict[str, tuple[Any, ...]]:
        knobs = {}
        for name, option in self.spec.options.items():
            if not option.axis:
                default = self.operator.defaults.get(name, ...)
                values = self.limits.options.get(name) or dict.fromkeys((default, *option.tries))
                knobs[name] = tuple(sorted((v for v in values if v is not ...), key=lambda v: v != default))
        return knobs

    def _dtypes(self) -> dict[str, tuple[Any, ...]]:
        knobs, chosen = {}, {self.spec.first: self.dtype}
        for name, operand in list(self.spec.operands.items())[1:]:
            dtypes: list[Any] = self.limits.dtypes_for(self.operator, name, chosen)
            if name in self.operator.defaults:
                dtypes = [each for each in [None, *dtypes] if each in self.limits.options.get(name, (each,))]
            if not dtypes:
                raise InvalidInput(
                    f"the limits leave {name} no dtype that is valid when {self.spec.first} is {self.dtype}."
                )
            if not operand.oracle_only and (name in self.operator.defaults or len(dtypes) > 1):
                knobs[name] = tuple(dtypes)
            chosen[name] = dtypes[0]
        return knobs

    def _memory(self) -> dict[str, tuple[Any, ...]]:
        groups = (group for group in self.spec.same_tensor if not set(group) & set(self.limits.clobbers))
        knobs: dict[str, tuple[Any, ...]] = {"same": ((), *groups)}
        for name, operand in self.operator.operands.items():
            takes_part = (
                self.operator.is_backward or self.has_gradients if name == UPSTREAM else not operand.oracle_only
            )
            takes_part &= not operand.parameter
            if takes_part and self.knobs.get(name) != (None,) and (operand.shape.terms or operand.shape.star):
                knobs[f"layout:{name}"] = self._layouts(name, operand)
                knobs |= {f"shape:{name}": tuple(BROADCAST_FORMS)} if operand.broadcasts else {}
        return knobs

    def _layouts(self, name: str, operand: Operand) -> tuple[str, ...]:
        # What is written to cannot have a stride of 0, and neither can a list of distinct positions.
        distinct = operand.in_place or name in self.limits.clobbers or "int32" in operand.dtypes
        taken = set(self.limits.layouts or LAYOUTS)
        taken -= {"broadcast"} if distinct else set()
        rank = len(operand.shape.terms) if operand.shape.star is None and not operand.count else 4
        useless = {
            1: ("transposed", "permuted", "sliced:outer", "unaligned:rows", "row_strided"),
            2: ("permuted", "transposed:", "row_strided:"),
        }
        variants = (each for each in (*VARIANTS, *operand.layouts) if not each.startswith(useless.get(rank, ())))
        return tuple(variant for variant in variants if needs(variant) <= taken)

    def _gradient_sets(self) -> tuple[Any, ...]:
        """No gradient, `no_grad`, then every subset of the differentiable operands, with all of them last."""
        names = [name for name in self.spec.differentiable if set(self.knobs.get(name, [""])) - {None, "bool"}]
        held = [name for name in names if self.spec.operands[name].parameter]
        groups = [*([name] for name in names if name not in held), *filter(None, [held])]
        sizes = range(1, len(groups) + 1) if self.has_gradients else []
        if len(sizes) > _MOST_GRADIENTS and self.operator.oracle:
            sizes = [1, len(groups) - 1, len(groups)]
        chosen = ({*itertools.chain(*each)} for size in sizes for each in itertools.combinations(groups, size))
        subsets = [tuple(name for name in names if name in each) for each in chosen]
        return ((), NO_GRAD, *subsets) if subsets else ((), NO_GRAD, ())

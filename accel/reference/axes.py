"""Finding which of an example's dimensions the reference lets vary, and which must then vary together."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.reference.examples import Example, Trial
from accel.reference.values import resized
from refimpl.core.spec import Shape, Term

Dim = tuple[str, int]  # an operand, and a position in its shape

_STEPS = (1, 2, 3, 4, 8, 16, 32, 64, 128)  # a reference that splits a dimension takes only multiples of one of these
_MOST_TRIALS = 400
_LARGEST_GROUP = 6


class Grouping(NamedTuple):
    """With a switch on, one dimension may be a multiple of its axis, as the query's heads are of the key's."""

    dim: Dim
    switch: str


@dataclass
class Axes:
    factors: dict[Dim, tuple[int, str]] = field(default_factory=dict)  # each varying dimension is a multiple of an axis
    sizes: dict[str, int] = field(default_factory=dict)  # in the example
    least: dict[str, int] = field(default_factory=dict)
    looped: list[str] = field(default_factory=list)  # along these, Python runs operators for each step
    elements: list[Term] = field(default_factory=list)  # how many numbers the reference takes and makes
    indexed: dict[str, list[Term]] = field(default_factory=dict)  # the sizes that each operand's indices stay below
    groupings: dict[str, Grouping] = field(default_factory=dict)  # by the axis that is the multiple

    def shape_of(self, name: str, x: Tensor) -> Shape:
        return Shape(tuple(self._term((name, i), size) for i, size in enumerate(x.shape)))

    def _term(self, dim: Dim, size: int) -> Term:
        if dim not in self.factors:
            return Term(size, ())
        factor, axis = self.factors[dim]
        return Term(factor, (axis, *(name for name, each in self.groupings.items() if each.dim == dim)))


def find_axes(example: Example, fixed: Sequence[Dim]) -> Axes:
    return _Finder(example, fixed).found()


class _Finder:
    def __init__(self, example: Example, fixed: Sequence[Dim]) -> None:
        self.example, self.axes, self.trials = example, Axes(), 0
        self.on_meta = example.tried({}, on_meta=True) is not None  # shapes alone cost nothing, however large
        every = ((name, i) for name in example.inputs for i in range(example.tensors[name].ndim))
        self.open = [dim for dim in every if dim not in fixed and self._size(dim)]

    def _size(self, dim: Dim) -> int:
        return self.example.tensors[dim[0]].shape[dim[1]]

    def _tried(self, sizes: Mapping[Dim, int], **options: Any) -> Trial | None:
        self.trials += 1
        changes = {}
        for name in {name for name, _ in sizes}:
            x = self.example.tensors[name]
            shape = [sizes.get((name, i), size) for i, size in enumerate(x.shape)]
            if self.on_meta:
                changes[name] = x.new_empty(shape, device="meta")
            else:
                changes[name] = resized(x, shape)
        if not self.on_meta:  # indices that fit any size
            whole = (name for name in self.example.inputs if self.example.tensors[name].dtype in _INDICES)
            kept = {name for name, _ in self.open} | {name for name, _ in self.axes.factors}
            changes |= {n: torch.zeros_like(changes.get(n, self.example.tensors[n])) for n in whole if n in kept}
        form = self.example.form
        form = replace(form, options={**form.options, **{name: (value,) for name, value in options.items()}})
        return replace(self.example, form=form).tried(changes, on_meta=self.on_meta)

    def _at(self, sizes: Mapping[str, int]) -> dict[Dim, int]:
        return {dim: factor * sizes[axis] for dim, (factor, axis) in self.axes.factors.items() if axis in sizes}

    def found(self) -> Axes:
        # A dimension of 1 mostly broadcasts. It joins others only where the reference needs that, or leads an operand.
        for group in self._groups():
            if set(group) <= set(self.open) and self.trials < _MOST_TRIALS and (step := self._step(group)):
                self._add(group, step)
        self._join_broadcast_ones()
        for axis in self.axes.sizes:
            self.axes.least[axis] = self._least(axis)
        self._count_elements()
        self._find_indexed()
        self._find_groupings()
        return self.axes

    def _groups(self) -> Iterator[tuple[Dim, ...]]:
        """The smallest first. Dimensions of equal size come before those that are in some ratio."""
        by_size = defaultdict(list)
        for dim in self.open:
            by_size[self._size(dim)].append(dim)
        for size, dims in by_size.items():
            dims = [dim for dim in dims if size > 1 or dim[1] == 0]
            for count in range(1, min(len(dims), _LARGEST_GROUP) + 1):
                yield from itertools.combinations(dims, count) if len(dims) <= 8 or count <= 2 else ()
            if rest := tuple(dim for dim in dims if dim in self.open):
                yield rest
        for count in (2, 3, 4):
            rest = tuple(dim for dim in self.open if self._size(dim) > 1)
            yield from (each for each in itertools.combinations(rest, count) if len({*map(self._size, each)}) > 1)

    def _step(self, group: Sequence[Dim]) -> int | None:
        """The least amount by which the group's common factor can grow, if it can."""
        common = math.gcd(*map(self._size, group))

        def takes(size: int) -> bool:
            return self._tried({dim: self._size(dim) // common * size for dim in group}) is not None

        if not (takes(2 * common) and takes(3 * common)):  # one alone may match another dimension by chance
            return None
        steps = (step for step in _STEPS if common % step == 0 and step < common)
        return next((step for step in steps if takes(common + step) and takes(common + 2 * step)), common)

    def _add(self, group: Sequence[Dim], step: int) -> None:
        axis, size = f"{group[0][0]}_{group[0][1]}", math.gcd(*map(self._size, group)) // step
        self.axes.sizes[axis] = size
        self.axes.factors |= {dim: (self._size(dim) // size, axis) for dim in group}
        self.open = [dim for dim in self.open if dim not in group]

    def _join_broadcast_ones(self) -> None:
        """Axes of size 1 each vary alone, as the other broadcasts. Two that cannot differ beyond that are one."""
        ones = [axis for axis, size in self.axes.sizes.items() if size == 1]
        for first, second in itertools.combinations(ones, 2):
            if {first, second} <= self.axes.sizes.keys() and not self._tried(self._at({first: 2, second: 3})):
                del self.axes.sizes[second]
                moved = (dim for dim, (_, axis) in self.axes.factors.items() if axis == second)
                self.axes.factors |= {dim: (self.axes.factors[dim][0], first) for dim in moved}

    def _least(self, axis: str) -> int:
        low, high = -1, self.axes.sizes[axis]
        for size in (0, 1):
            if size >= high or self._tried(self._at({axis: size})):
                return size
            low = size
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._tried(self._at({axis: middle})) else (middle, high)
        return high

    def _count_elements(self) -> None:
        """Doubling an axis doubles the results that have it once, and so on."""
        base = self._tried({})
        sizes = base.sizes if base else []
        powers: list[list[str]] = [[] for _ in sizes]
        for axis, size in self.axes.sizes.items():
            doubled = self._tried(self._at({axis: 2 * size}))
            if doubled is None or len(doubled.sizes) != len(sizes):
                self.axes.looped.append(axis)
            for i, own in enumerate(powers):
                ratio = 2 if axis in self.axes.looped or not doubled else doubled.sizes[i] / max(sizes[i], 1)
                own += [axis] * round(math.log2(max(ratio, 1)))
        factors: Counter[tuple[str, ...]] = Counter()
        for own, size in zip(powers, sizes):
            factors[tuple(own)] += -(-size // math.prod(self.axes.sizes[axis] for axis in own))
        for name in self.example.inputs:  # one that is read a slice at a time is larger than any result
            terms = self.axes.shape_of(name, self.example.tensors[name]).terms
            factors[tuple(axis for term in terms for axis in term.axes)] += math.prod(term.factor for term in terms)
        self.axes.elements = [Term(factor, axes) for axes, factor in factors.items() if axes]

    def _find_groupings(self) -> None:
        axes, form = self.axes, self.example.form
        switches = [name for name, values in form.options.items() if any(value is True for value in values[1:])]
        leading = [(dim, axis) for dim, (_, axis) in axes.factors.items() if dim[0] == form.operands[0]]
        for (dim, axis), switch in itertools.product(leading, switches):
            sizes, name = self._at({axis: max(axes.sizes[axis], 2)}), f"{axis}_group"
            grown = [sizes | {dim: times * sizes[dim]} for times in (2, 3)]
            if name in axes.sizes or self._tried(grown[0]):
                continue
            if all(self._tried(each, **{switch: True}) for each in grown):
                axes.groupings[name], axes.sizes[name], axes.least[name] = Grouping(dim, switch), 1, 1
                axes.elements = [Term(x.factor, x.axes + (name,) * (axis in x.axes)) for x in axes.elements]

    def _find_indexed(self) -> None:
        """An operand indexes a dimension if the reference takes an index just below its size, but not its size."""
        example = self.example
        for name in (name for name in example.inputs if example.tensors[name].dtype in _INDICES):

            @functools.cache
            def takes(index: int, name: str = name) -> bool:
                return example.tried({name: torch.full_like(example.tensors[name], index)}) is not None

            self.axes.indexed[name] = [
                term
                for other, x in example.tensors.items()
                for term, size in zip(self.axes.shape_of(other, x).terms, x.shape)
                if size and takes(size - 1) and not takes(size)
            ]


_INDICES = (torch.int32, torch.int64)

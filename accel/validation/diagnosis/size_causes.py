"""How a failure depends on the sizes: tile residues, thresholds, empty axes and unequal ones."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from accel.validation.diagnosis.causes import Cause
from accel.validation.diagnosis.experiments import Experiments
from refimpl.cases.space import Recipe, Space

_TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_STRIKING = 8  # smaller thresholds are rarely the cause: most faults need two or three of something to show


def size_causes(lab: Experiments, recipe: Recipe, *, only_striking: bool) -> Iterator[Cause]:
    unequal = list(_unequal(lab, recipe))
    yield from unequal
    paired = {name for cause in unequal for name in _pair(lab.space, cause.tag.partition(":")[2])}
    axes = (_Axis(lab, recipe, name) for name in lab.space.free_axes if name not in paired)
    found = [cause for axis in axes if (cause := axis.cause(is_explained=only_striking))]
    limited = [cause.tag[5:] for cause in found if cause.tag.startswith("size:")]
    products = (_product(lab, recipe, *pair) for pair in _pairs(lab.space, recipe, limited))
    if product := next(filter(None, products), None):
        found = [product, *(cause for cause in found if cause.tag not in product.extra_tags)]
    strong = [cause for cause in found if cause.identity]
    yield from strong
    for cause in (cause for cause in found if not cause.identity):
        if not (only_striking or strong or unequal) or recipe[cause.tag.partition(":")[2]] > _STRIKING:
            yield cause


def _pairs(space: Space, recipe: Recipe, limited: list[str]) -> list[list[str]]:
    """Two axes that both seem to have a threshold, or the only one that does with each of the others."""
    limited = [axis for axis in limited if recipe[axis] > _STRIKING] or limited[:1]
    if len(limited) != 1:
        return [limited] if len(limited) == 2 else []
    others = (axis for axis in space.free_axes if axis not in (*limited, "ndim") and recipe[axis] > 1)
    large = (axis for axis in others if recipe[axis] * recipe[limited[0]] > _STRIKING**2)
    return [sorted([*limited, axis], key=list(space.free_axes).index) for axis in large]


def _product(lab: Experiments, recipe: Recipe, a: str, b: str) -> Cause | None:
    """What seems a threshold of one axis may be a count of elements, which it makes with another."""
    count = recipe[a] * recipe[b]
    for more, fewer in ((a, b), (b, a)):
        traded, halved = {more: 2 * recipe[more], fewer: -(-recipe[fewer] // 2)}, {fewer: recipe[fewer] // 2}
        if not (lab.fails(lab.vary(recipe, traded)) and lab.passes(lab.vary(recipe, halved))):
            return None
    text = f"fails at {a} × {b} = {count:,}, also with one doubled and the other halved; passes at half of that"
    return Cause(
        text,
        f"size:{a}",
        f"beyond:{2 ** round(math.log2(count))}",
        lambda _, each: 2 * each[a] * each[b] > count,
        lambda _, each: {a: max(count // (2 * max(each[b], 1)), 1)},
        "where",
        f"where=lambda {a}, {b}: {a} * {b} <= {count // 2}",
        (f"size:{a}", f"size:{b}"),
        reworded=lambda each: text * (each[a] * each[b] == count),
    )


def _pair(space: Space, axis: str) -> tuple[str, str]:
    return axis, str(space.spec.axes[axis].usually)


def _unequal(lab: Experiments, recipe: Recipe) -> Iterator[Cause]:
    space = lab.space
    for a, b in (_pair(space, name) for name in space.free_axes if space.spec.axes[name].usually):
        low, high = sorted((recipe[a], recipe[b]))
        sizes = dict.fromkeys([low, high, space.nearest(a, high + 1), max(space.plain[a], high)])
        if 0 < low < high and all(lab.passes(lab.vary(recipe, {a: size, b: size})) for size in sizes):
            yield Cause(
                f"passes once {a} equals {b}",
                f"unequal:{a}",
                f"unequal:{a}",
                lambda _, each, a=a, b=b: each[a] != each[b],  # type: ignore[misc]
                lambda _, each, a=a, b=b: dict.fromkeys((a, b), max(min(each[a], each[b]), 1)),  # type: ignore[misc]
                "where",
                f"where=lambda {b}, {a}: {b} == {a}",
            )


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Axis:
    def __init__(self, lab: Experiments, recipe: Recipe, name: str) -> None:
        self.lab, self.recipe, self.name, self.size = lab, recipe, name, recipe[name]
        self.axis, self.plain = lab.space.spec.axes[name], lab.space.plain[name]

    def _at(self, size: int) -> Recipe | None:
        return self.lab.vary(self.recipe, {self.name: size})

    def passes(self, *sizes: int) -> bool:
        """Also with the axis that it equals moved along: making two axes differ may itself avoid a fast path."""
        equals = [name for name in self.lab.space.partners(self.name) if self.recipe[name] == self.size]
        together = (
            self.lab.vary(self.recipe, dict.fromkeys([self.name, *equals], size)) for size in sizes[:1] if equals
        )
        return all(self.lab.passes(self._at(size)) for size in sizes) and not any(map(self.lab.fails, together))

    def fails(self, size: int) -> bool:
        return self.lab.fails(self._at(size))

    def cause(self, *, is_explained: bool) -> Cause | None:
        if self.name == "ndim":
            return self._rank()
        if self.size == 0:
            return self._empty()
        tail = self._residue() or (None if is_explained else self._padding())
        return tail or self._one() or self._threshold() or self._some()

    def _cause(
        self, text: str, word: str, is_bad: Callable[[int], Any], good: Callable[[int], int], advice: str
    ) -> Cause:
        name, tag = self.name, f"{word}:{self.name}"
        return Cause(
            text,
            tag,
            word if word in ("empty", "residue") else tag,  # one unmasked tail, or one missing check, hits several axes
            lambda _, each: is_bad(each[name]),
            lambda _, each: {name: good(each[name])},
            f"axes:{name}",
            f"axes={{{name!r}: {advice}}}",
        )

    def _empty(self) -> Cause | None:
        if not self.passes(self.lab.space.nearest(self.name, 1)) and not self.passes(self.plain):
            return None
        return self._cause(
            f"fails only when {self.name} is 0", "empty", lambda n: n == 0, lambda _: self.plain, "range(1, 2**31)"
        )

    def _rank(self) -> Cause | None:
        ranks = dict.fromkeys(self.lab.space.knobs["ndim"])
        if self.size == self.plain or not self.passes(self.plain):
            return None
        good = sorted(rank for rank in ranks if self.passes(rank))
        text = f"fails with {self.size} dimensions, and passes with {', '.join(map(str, good))}"
        cause = self._cause(text, "rank", lambda n: n not in good, lambda _: self.plain, str(good))
        return replace(cause, tag="ndim", identity="ndim")

    def _residue(self) -> Cause | None:
        """Passes at three multiples of a tile, and fails between them."""
        tiles = [tile for tile in _TILES if tile <= max(4 * self.axis.tiles, 8) and self.size % tile]
        tile = next((tile for tile in tiles if 2 * tile > self.size and self.passes(tile)), None)
        while tile and tile > 2 and self.size % (tile // 2) and self.passes(tile // 2):
            tile //= 2
        tile = next((t for t in tiles if tile and t >= tile and self.passes(t, 2 * t, 3 * t)), None) if tile else None
        if not tile:
            return None
        odd = {tile + 1, 2 * tile - 1, 2 * tile + 1} if self._at(tile + 1) else {2 * tile + tile // 2}  # if it may be
        if sum(map(self.fails, {tile + tile // 2, *odd})) < 2:
            return None
        text, advice = f"fails only when {self.name} is not a multiple of {tile}", f"range({tile}, 2**31, {tile})"
        return self._cause(text, "residue", lambda n: n % tile, lambda n: -(-n // tile) * tile, advice)

    def _padding(self) -> Cause | None:
        """Passes only at powers of two, as when one block that is rounded up to such a size holds a whole row."""
        block = _next_power_of_two(self.size)
        if block == self.size or not self.passes(block, 2 * block, 4 * block):
            return None
        if not (self.fails(block + 1) and self.fails(3 * block)):
            return None
        text = f"fails only when {self.name} is not a power of two"
        advice = f"[2**k for k in range({max(self.axis.tiles, 4 * block).bit_length()})]"
        return self._cause(text, "residue", lambda n: n & (n - 1), _next_power_of_two, advice)

    def _one(self) -> Cause | None:
        if self.size != 1 or not self.passes(*dict.fromkeys((2, 3, max(self.plain, 4)))):
            return None
        return self._cause(f"fails only when {self.name} is 1", "one", lambda n: n == 1, lambda _: 2, "range(2, 2**31)")

    def _threshold(self) -> Cause | None:
        least = self.lab.space.nearest(self.name, 1)
        below = next(
            (
                n
                for n in (self.lab.space.nearest(self.name, self.size - 1), self.size // 2, least)
                if 0 < n < self.size and self.passes(n)
            ),
            None,
        )
        if below is None:
            return None

        def words(recipe: Recipe) -> str:
            return f"passes at {self.name} = {below:,}, and fails at {recipe[self.name]:,}"

        is_sharp = self.size > _STRIKING and below == self.size - 1 and below & (below - 1) in (0, below - 1)
        cause = self._cause(words(self.recipe), "size", lambda n: n > below, lambda _: below, f"range({below + 1})")
        return replace(cause, identity=f"beyond:{below}" if is_sharp else None, reworded=words)

    def _some(self) -> Cause | None:
        """Sizes that follow no rule, as with a kernel that is written for a few head sizes."""
        if self.lab.failure.outcome.symptom == "wrong" and not self.axis.tiles:
            return None
        tried = sorted(
            {*self.lab.space.knobs[self.name], *(tile for tile in _TILES if tile <= min(self.axis.tiles, 256))} - {0}
        )
        good = [size for size in tried if size > self.size and self.passes(size)]
        if not good or (self.lab.failure.outcome.symptom == "wrong" and len(good) > 4):
            return None
        text = f"of the sizes tried, passes only at {self.name} = {', '.join(map(str, good))}"
        return self._cause(text, "size", lambda n: n not in good, lambda _: good[0], str(good))

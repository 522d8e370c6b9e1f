"""The limits that a kernel seems to have. They exclude the calls at which it raised, and none that it took."""

import functools
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from accel.validation.outcome import DECLINING
from refimpl.cases.space import Recipe, Space
from refimpl.core.layouts import LAYOUTS, needs
from refimpl.core.limits import Limits, Sizes
from refimpl.verdict.answer_key import NO_GRADIENT

_OPEN_END = 2**31
_MOST_LISTED, _FEWEST_MULTIPLES = 8, 4
# The share of a rule's calls at which the kernel must have raised. An empty call often gets past any check, and a small
# tensor has several layouts at once.
_PURE, _PURE_LAYOUT = 0.8, 0.5

Facts = Mapping[str, Any]


class Attempt(NamedTuple):
    space: Space
    recipe: Recipe
    symptom: str


@dataclass(frozen=True)
class _Rule:
    limits: Limits
    excludes: Callable[[Facts], bool]
    about: Callable[[Facts], bool] | None = None  # the calls that are evidence for it, if fewer than it excludes
    equal: tuple[str, str] | None = None  # two axes
    is_narrow: bool = False  # so it is the first to go if the others suffice


@dataclass(frozen=True)
class Declaration:
    rules: Sequence[_Rule]
    declared: Space  # for the limits that the kernel has already

    def excludes(self, space: Space, recipe: Recipe) -> bool:
        return any(rule.excludes(_facts(space, recipe)) for rule in self.rules)

    @functools.cached_property
    def words(self) -> dict[str, Any]:
        """As arguments of `accel.validate`, but for `where`."""
        new = functools.reduce(Limits.narrowed, (rule.limits for rule in self.rules))
        whole = self.declared.limits.narrowed(new)
        words = {
            "dtypes": new.dtypes and list(whole.dtypes[self.declared.spec.first]),
            "axes": new.axes and {name: x if isinstance(x, range) else list(x) for name, x in whole.axes.items()},
            "layouts": new.layouts and list(whole.layouts or ()),
            "options": {name: list(whole.options[name]) for name in new.options},
        }
        return {word: value for word, value in words.items() if value} | ({"grad": False} if new.grad is False else {})

    def as_python(self) -> str:
        parts = [f"{word}={value!r}".replace(str(_OPEN_END), "2**31") for word, value in self.words.items()]
        if pairs := [rule.equal for rule in self.rules if rule.equal]:
            names = ", ".join(dict.fromkeys(axis for pair in pairs for axis in pair))
            parts.append(f"where=lambda {names}: {' and '.join(map(' == '.join, pairs))}")
        return ", ".join(parts)

    def as_flags(self) -> str | None:
        """None if it has a `where`, for which there is no flag."""
        flags, words = [], self.words
        for word in ("dtypes", "layouts"):
            flags += [f"--{word[:-1]}", ",".join(words[word])] if word in words else []
        for name, x in words.get("axes", {}).items():
            sizes = f"{x.start}:{x.stop}:{x.step}" if isinstance(x, range) else ",".join(map(str, x))
            flags += ["--axis", f"{name}={sizes}"]
        for name, values in words.get("options", {}).items():
            flags += ["--option", f"{name}={','.join(map(str, values))}"]
        return None if any(rule.equal for rule in self.rules) else shlex.join(flags + ["--no-grad"] * ("grad" in words))


def suggest(attempts: Sequence[Attempt]) -> Declaration | None:
    """Each step takes the rule that excludes the most calls at which the kernel raised."""
    left = list(_calls(attempts))
    if len({each["is taken"] for each in left}) < 2:
        return None
    space = attempts[0].space
    declined = [each for each in left if not each["is taken"]]
    candidates = list(_rules(attempts, [each for each in left if each["is taken"]]))
    chosen: list[_Rule] = []
    while True:
        gain, best = max(
            ((_gain(rule, left), rule) for rule in candidates), key=lambda pair: pair[0], default=(0, None)
        )
        if not (gain and best):
            break
        chosen.insert(0, best)
        left = [each for each in left if not best.excludes(each)]
    for rule in sorted(chosen, key=lambda each: not each.is_narrow):
        others = [each for each in chosen if each is not rule]
        if all(any(other.excludes(call) for other in others) for call in declined if rule.excludes(call)):
            chosen = others
    return Declaration(chosen, space) if chosen else None


def _calls(attempts: Sequence[Attempt]) -> Iterator[Facts]:
    """A kernel that merely has no backward took the forward, and did not raise elsewhere for the gradients' sake."""
    has_no_backward = any(each.symptom == NO_GRADIENT for each in attempts)
    for space, recipe, symptom in attempts:
        facts, forward = _facts(space, recipe), _facts(space, recipe | {"grad": ()})
        if symptom == NO_GRADIENT:
            yield from (facts | {"is taken": False}, forward | {"is taken": True})
        else:
            yield (forward if has_no_backward and symptom in DECLINING else facts) | {
                "is taken": symptom not in DECLINING
            }


def _facts(space: Space, recipe: Recipe) -> dict[str, Any]:
    layouts = {knob: needs(recipe[knob]) for knob in space.knobs if knob.startswith("layout:")}
    return space.facts(recipe) | {"layouts": {k: x for k, x in layouts.items() if space.is_active(k, recipe)}}


def _gain(rule: _Rule, calls: Sequence[Facts]) -> int:
    taken = [each["is taken"] for each in calls if (rule.about or rule.excludes)(each)]
    return taken.count(False) if taken.count(False) >= (_PURE_LAYOUT if rule.about else _PURE) * len(taken) else 0


def _rules(attempts: Sequence[Attempt], taken: Sequence[Facts]) -> Iterator[_Rule]:
    space = attempts[0].space
    axes = [axis for axis in space.free_axes if axis != "ndim"]
    whole = [each for each in taken if all(each[axis] for axis in axes)]
    if not whole:
        return
    dtypes = tuple(dict.fromkeys(each["dtype"] for each in whole))
    yield _Rule(Limits(dtypes={space.spec.first: dtypes}), lambda call: call["dtype"] not in dtypes)
    if not space.limits.grad:
        yield _Rule(Limits(grad=False), lambda call: call["grad"])
    for name in (name for name in space.operator.kernel_options if name in space.knobs):
        if name not in space.limits.options or len(space.limits.options[name]) > 1:
            known = (value for each in {each.space: None for each in attempts} for value in each.knobs[name])
            values = tuple(x for x in dict.fromkeys(known) if any(call[name] == x for call in whole))
            yield from [_Rule(Limits(options={name: values}), functools.partial(_is_outside, name, values))] * bool(
                values
            )
    for name in space.free_axes:
        sizes = {each[name] for each in taken if all(each[axis] for axis in axes if axis != name)}
        for allowed in _size_rules(sorted(sizes), is_rank=name == "ndim"):
            rule = _Rule(Limits(axes={name: allowed}), functools.partial(_is_outside, name, allowed))
            yield replace(rule, is_narrow=not isinstance(allowed, range) or allowed.stop < _OPEN_END)
        if (other := space.spec.axes[name].usually) and all(each[name] == each[other] for each in whole):
            yield _Rule(Limits(), functools.partial(_differ, name, other), equal=(other, name))
    yield from _layout_rules(space)


def _size_rules(sizes: Sequence[int], *, is_rank: bool) -> Iterator[Sizes]:
    step, least = math.gcd(*sizes), min(filter(None, sizes), default=1)
    if not is_rank:
        yield from (range(start, _OPEN_END) for start in dict.fromkeys((1, least)))
        yield from [range(step, _OPEN_END, step)] if step > 1 and len(sizes) >= _FEWEST_MULTIPLES else []
        yield range(sizes[-1] + 1)
    if len(sizes) <= _MOST_LISTED or all(size & (size - 1) == 0 for size in sizes):
        yield tuple(sizes)


def _layout_rules(space: Space) -> Iterator[_Rule]:
    """A layout is declared for all operands at once, so it goes if the kernel raises at it in any one."""
    for kind in (kind for kind in space.limits.layouts or LAYOUTS if kind != "contiguous"):
        gone = {kind, "sliced"} if kind == "row_strided" else {kind}
        limits = Limits(layouts=tuple(each for each in LAYOUTS if each not in gone))
        for knob in (knob for knob in space.knobs if knob.startswith("layout:")):
            yield _Rule(
                limits, functools.partial(_has_layout, gone, None), functools.partial(_has_layout, {kind}, knob)
            )


def _is_outside(name: str, allowed: Sequence[Any], call: Facts) -> bool:
    return call[name] not in allowed


def _differ(first: str, second: str, call: Facts) -> bool:
    return bool(call[first] != call[second])


def _has_layout(kinds: set[str], knob: str | None, call: Facts) -> bool:
    return any(kinds & own for name, own in call["layouts"].items() if knob in (None, name))

"""Making a failing recipe as small and as ordinary as it can be while it still fails."""

from collections.abc import Callable, Iterator
from typing import Any

from accel.validation.diagnosis.experiments import Experiments, Failure
from accel.validation.outcome import Outcome
from refimpl.cases.constraints import cost
from refimpl.cases.space import LAZY, NO_GRAD, TIED, Recipe, Space
from refimpl.verdict.sampling import Cut, cut_case, independent_dimensions

_SMALL_SIZES = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129)
_LUCKY_SEEDS = 4
_CROP = (50, 5.0)  # runs and seconds, since the descent may have spent all of its own

Test = Callable[[Recipe], Recipe | None]
_LIKELIEST = 3


def shrink(lab: Experiments, recipe: Recipe, avoid: Callable[[Recipe], bool]) -> Recipe:
    """The simplest recipe that fails whatever its values. It keeps away from recipes that a known fault would fail."""

    def is_clear(each: Recipe) -> bool:
        return all(lab.is_as_clear(lab.run(one)) for one in lab.reseeded(each))

    if not is_clear(recipe):
        lab.is_steady = lab.fails(recipe)
        lab.seeds = 1
    return _descend(lab, recipe, lambda each: each if not avoid(each) and is_clear(each) else None)


def towards(lab: Experiments, recipe: Recipe, passing: Recipe) -> Recipe:
    """The failing recipe nearest to one that passes.

    The smallest recipe can fail for several reasons at once, and then no single change cures it. This one has only one.
    """
    for knob in (*(knob for group in _groups(lab.space) for knob in group), *lab.space.free_axes):
        varied = lab.vary(recipe, {knob: passing[knob] if knob in lab.space.free_axes else lab.space.simplest[knob]})
        recipe = varied if varied and varied != recipe and lab.fails(varied) else recipe
    return recipe


def smallest_case(lab: Experiments, recipe: Recipe, avoid: Callable[[Recipe], bool]) -> tuple[Recipe, Outcome] | None:
    """The smallest failure to show, for which lucky values will do, and the recipe that it is made from."""

    def lucky(each: Recipe) -> Recipe | None:
        seeds = [] if avoid(each) else lab.reseeded(each, _LUCKY_SEEDS if lab.depends_on_values else 1)
        return next((one for one in seeds if lab.is_as_clear(lab.run(one))), None)

    recipe = _descend(lab, recipe, lucky)
    lab.allot(*_CROP)
    outcome = lab.run(recipe)
    return (recipe, _cropped(lab, outcome)) if outcome and lab.is_same_failure(outcome) else None


def _descend(lab: Experiments, recipe: Recipe, test: Test) -> Recipe:
    space = lab.space

    def attempt(changes: Recipe) -> bool:
        nonlocal recipe
        varied = lab.vary(recipe, changes)
        accepted = test(varied) if varied and _weight(space, varied) < _weight(space, recipe) else None
        recipe = accepted or recipe
        return accepted is not None

    while True:
        before = recipe
        for group in _groups(space):
            attempt({knob: space.simplest[knob] for knob in group})
        for axis in sorted(space.free_axes, key=lambda name: -recipe[name]):
            _shrink_axis(space, lambda: recipe, axis, attempt)
        for knob in (knob for group in _groups(space) for knob in group):
            any(attempt({knob: value}) for value in _simpler(space, knob, recipe[knob]))
        if recipe is before or lab.is_spent:
            return recipe


def _groups(space: Space) -> list[list[str]]:
    """Every knob but the sizes, in groups that are first tried all at once."""
    memory = [knob for knob in space.knobs if knob.startswith("layout:")]
    others = [knob for knob in space.knobs if knob not in (*memory, *space.free_axes, "grad")]
    return [["earlier"], ["huge"], ["grad"], memory, others, ["special"], [LAZY], [TIED], ["offset"]]


def _simpler(space: Space, knob: str, value: Any) -> Iterator[Any]:
    if value == space.simplest[knob]:
        return
    yield space.simplest[knob]
    values = space.knobs.get(knob, ())
    if knob == "grad" and value != NO_GRAD:
        yield from (tuple(name for name in value if name != dropped) for dropped in reversed(value))
    elif knob == "earlier" and len(value) == 1:
        yield from (({name: x for name, x in value[0].items() if name != dropped},) for dropped in value[0])
    elif knob.startswith("layout:") or (knob in space.spec.operands and value in values):
        yield from values[1 : min(values.index(value), 4)]


def _shrink_axis(space: Space, current: Callable[[], Recipe], axis: str, attempt: Callable[[Recipe], bool]) -> None:
    def resize(size: int) -> bool:
        equals = [name for name in space.partners(axis) if current()[name] == current()[axis]]
        return (bool(equals) and attempt(dict.fromkeys([axis, *equals], size))) or attempt({axis: size})

    start, passed = current()[axis], 0
    sizes = (0, *_SMALL_SIZES) if axis == "ndim" else _SMALL_SIZES
    for size in dict.fromkeys(space.nearest(axis, size) for size in sizes):
        if (size < start or start == 0) and resize(size):
            break
        passed = size if size < start else passed
        if start == 0:
            return
    while (middle := space.nearest(axis, (passed + current()[axis]) // 2)) < current()[axis] and middle > passed:
        passed = passed if resize(middle) else middle


def _weight(space: Space, recipe: Recipe) -> tuple[Any, ...]:
    """Every step of shrinking lowers this, so it ends."""
    sizes = [recipe[axis] or 1.5 * (axis != "ndim") for axis in space.free_axes]
    odd = [knob for group in _groups(space) for knob in group if recipe[knob] != space.simplest[knob]]
    ranks = [space.knobs[knob].index(recipe[knob]) for knob in odd if recipe[knob] in space.knobs.get(knob, ())]
    return cost(space, recipe), len(odd), sum(sizes), sum(ranks), sum(map(len, recipe["earlier"]))


def _cropped(lab: Experiments, outcome: Outcome) -> Outcome:
    """Cut the case down around its worst element. Unlike a smaller recipe, that keeps the values that fail."""
    if outcome.case.earlier or lab.space.listed or lab.space.limits.where or outcome.case.views:
        return outcome
    while outcome.wrong and (worst := outcome.wrong[0].worst) and not lab.is_spent:
        cuts = []
        for dimension, units in independent_dimensions(outcome.case):
            shape = outcome.results[outcome.wrong[0].slot].shape
            at = worst[dimension] * units // shape[dimension] if dimension < len(shape) else 0
            cuts += [Cut(dimension, units, at, at + 1)]
        smaller = (lab.examiner.examine(cut_case(outcome.case, cut)) for cut in cuts)
        better = next((each for each in smaller if lab.is_as_clear(each)), None)
        if better is None:
            break
        outcome = better
    return outcome


def with_history(lab: Experiments, failure: Failure) -> Recipe | None:
    """The failure's recipe with as few earlier calls as still fail it in a new process. None if no calls do."""
    recipe = failure.recipe
    if lab.is_same_failure(lab.run(recipe)):
        return recipe

    def fails_after(calls: list[Recipe]) -> bool:
        return lab.is_same_failure(lab.run(recipe | {"earlier": (*calls, *recipe["earlier"])}))

    unchanged: Recipe = {}
    usable = (
        each | {"dtype": space.dtype} | change
        for space, each in failure.history
        if not (each["invalid"] or each["huge"])
        for change in (*each["earlier"], unchanged)
    )
    base = recipe | {"dtype": failure.space.dtype}
    calls = [
        {knob: value for knob, value in each.items() if value != base.get(knob) and knob != "earlier"}
        for each in usable
    ]
    for call in sorted(calls, key=len)[:_LIKELIEST]:  # a cache is most often spoiled by the call that is most alike
        if fails_after([call]):
            return recipe | {"earlier": (call, *recipe["earlier"])}
    if not calls or not fails_after(calls):
        return None
    step = (len(calls) + 1) // 2
    while len(calls) > 1 and not lab.is_spent:  # drop ever smaller runs of calls
        runs = (calls[:start] + calls[start + step :] for start in range(0, len(calls), step))
        fewer = next((each for each in runs if each and fails_after(each)), None)
        if fewer is None and step <= max(len(calls) // 8, 1):
            break
        calls, step = (fewer, min(step, (len(fewer) + 1) // 2)) if fewer else (calls, (step + 1) // 2)
    return recipe | {"earlier": (*calls, *recipe["earlier"])}

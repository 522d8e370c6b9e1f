"""Why a shrunk recipe fails. One thing is varied at a time, and only what was seen is said."""

from collections.abc import Iterator
from dataclasses import replace

from accel.validation.diagnosis.causes import Cause
from accel.validation.diagnosis.experiments import Experiments
from accel.validation.diagnosis.knob_causes import all_gradients, knob_causes
from accel.validation.diagnosis.size_causes import size_causes
from accel.validation.diagnosis.value_causes import allowance_cause, fits_its_values, memory_cause, variant_cause
from accel.validation.outcome import Outcome
from refimpl.cases.constraints import settle
from refimpl.cases.space import NO_GRAD, Recipe, Space
from refimpl.core.errors import listing

# With one of these causes, small sizes are not worth naming.
_SUFFICIENT = ("layout", "alignment", "history", "allowance")
_RESEEDINGS = 3
_SCATTERED = 1e-3  # of an output's elements
# These say what the kernel does wrong, where sizes and options say only when. An allowance comes after all of them.
_TELLING = ("history", "layout", "alignment", "lazy", "alias", "variant", "multiple", "unwritten", "overread")


def diagnose(lab: Experiments, recipe: Recipe, shown: Outcome) -> list[Cause]:
    """`shown` is the failure that the finding prints. It is smaller, and has other values."""
    outcome = lab.run(recipe)
    if outcome is None:
        return []
    causes = [*_history(lab, recipe), *knob_causes(lab, recipe)]
    if outcome.tag:
        advice = f"clobbers={[outcome.operand]}" if outcome.tag == "clobber" else None
        causes.append(Cause("", outcome.tag, outcome.tag, advice=advice))
    roomy = _roomy(lab, recipe)
    if outcome.symptom == "wrong":
        is_misplaced = any(cause.identity in ("layout", "alignment", "history") for cause in causes)
        match = variant_cause([outcome, *_with_other_values(lab, recipe), *roomy])
        match = match or (None if is_misplaced else allowance_cause(lab, [outcome, *roomy]))
        causes += filter(None, [match, memory_cause(lab, recipe, is_misplaced)])
    explained = any(cause.identity in _SUFFICIENT or cause.tag == "variant" for cause in causes)
    # Where a failure hangs on the luck of the values, or on where a NaN falls, sizes would seem to matter that do not.
    if lab.is_steady and not recipe["special"] and not _is_lucky(lab, recipe, outcome):
        causes += size_causes(lab, recipe, only_striking=explained)
    causes += _only(lab.space, [outcome, *roomy, shown])
    return sorted(causes, key=_rank)


def _is_lucky(lab: Experiments, recipe: Recipe, outcome: Outcome) -> bool:
    """Whether a large case fails only because one of its many values happens to be a rare one."""
    wrong = outcome.wrong[0].wrong if outcome.wrong else None
    if wrong is None or wrong.mean() > _SCATTERED:
        return False
    others = [lab.run(each) for each in lab.reseeded(recipe, 3)[1:]]
    places = (each.wrong[0].wrong if each and each.wrong else None for each in others)
    return not all(each is not None and each.shape == wrong.shape and (each & wrong).any() for each in places)


def _rank(cause: Cause) -> tuple[bool, int]:
    kind = (cause.identity or "").partition(":")[0]
    return cause.identity is None, _TELLING.index(kind) if kind in _TELLING else len(_TELLING) + (kind == "allowance")


def retested(
    lab: Experiments, causes: list[Cause], diagnosed: Recipe, smallest: Recipe, shown: Outcome
) -> tuple[list[Cause], Outcome]:
    """The causes, and a failure of which all that they say is true. `shown` is the `smallest` recipe's, or part of it.

    A circumstance that it refutes goes unsaid. If it refutes more than that, the diagnosed failure takes its place.
    """
    facts = shown.key.expectations[0].call.facts if shown.key and shown.key.case is shown.case else {}
    whole = lab.run(smallest)
    is_cropped = whole is not None and whole.case is not shown.case
    seen = smallest | {axis: facts[axis] for axis in lab.space.free_axes if is_cropped and axis in facts}
    refuted = [each for each in causes if each.text and seen != diagnosed and not _is_true(lab, each, smallest, seen)]
    if any(each.identity for each in refuted) and (outcome := lab.run(diagnosed)):
        shown, seen, refuted = outcome, diagnosed, []

    def words(cause: Cause) -> str:
        if cause in refuted or not fits_its_values(lab, cause, shown):
            return ""
        return cause.reworded(seen) if cause.reworded else cause.text

    return [replace(each, text=words(each)) for each in causes], shown


def _is_true(lab: Experiments, cause: Cause, recipe: Recipe, seen: Recipe) -> bool:
    has_it = cause.holds or cause.observed
    if has_it and not has_it(lab.space, seen):
        return False
    changes = [*([cause.cure(lab.space, recipe)] if cause.cure else []), *cause.passing]
    outcomes = (lab.run(lab.vary(recipe, each)) for each in changes)
    return all(each is not None and each.status != "fail" for each in outcomes)


def _roomy(lab: Experiments, recipe: Recipe) -> list[Outcome]:
    """The same failure with several of everything and every gradient, where a match is no coincidence."""
    space = lab.space
    larger = {axis: space.plain[axis] for axis in space.free_axes if 0 < recipe[axis] < space.plain[axis]}
    larger |= {"ndim": space.plain["ndim"]} if recipe.get("ndim") == 0 else {}
    gradients = {"grad": all_gradients(space, recipe)} if recipe["grad"] != NO_GRAD else {}
    for changes in (larger | gradients, larger, gradients):
        outcome = lab.run(settle(space, recipe | changes, {a: recipe[a] for a in space.free_axes if a not in changes}))
        if outcome and lab.is_same_failure(outcome):
            return [outcome]
    return []


def _with_other_values(lab: Experiments, recipe: Recipe) -> list[Outcome]:
    """A few numbers may match a wrong formula by chance, but not again and again."""
    outcomes = (lab.run(each) for each in lab.reseeded(recipe, _RESEEDINGS + 1)[1:])
    return [each for each in outcomes if each and lab.is_as_clear(each)]


def _history(lab: Experiments, recipe: Recipe) -> Iterator[Cause]:
    earlier = recipe["earlier"]
    if earlier and lab.passes(lab.vary(recipe, {"earlier": ()})):
        names = [
            "its values" if knob == "seed" else f"`{knob}`".replace("`layout:", "the layout of `")
            for knob in earlier[0]
        ]
        after = f"{len(earlier)} earlier cases" if len(earlier) > 1 else "an earlier call"
        differing = f" that differs only in {listing(names)}" if len(earlier) == 1 and names else ""
        text = f"passes in a new process, and fails after {after}{differing}, so the kernel keeps state between calls"
        yield Cause(text, "history", "history")


def _only(space: Space, outcomes: list[Outcome]) -> Iterator[Cause]:
    """Which outputs are wrong, if others are right."""
    wrong = frozenset().union(*(each.wrong_names for each in outcomes))
    order = [each.slot.partition("[")[0] for outcome in outcomes for each in outcome.verdict.outputs]
    names = [name for name in dict.fromkeys(order) if name in wrong]
    operator = space.operator
    gradients = {name: output.like for name, output in operator.backward.outputs.items()} if operator.upstream else {}
    is_downstream = (
        not operator.is_backward and set(order) - wrong <= gradients.keys() and not wrong <= gradients.keys()
    )
    if names and set(order) - wrong and not is_downstream:
        words = [
            f"{name} (the gradient of `{gradients[name]}`)" if name in gradients and len(names) == 1 else name
            for name in names
        ]
        text = f"only {listing(words)} {'is' if len(names) == 1 else 'are'} wrong"
        tags = [f"only:{gradients.get(name, name)}" for name in names] if len(names) == 1 else ["only:several"]
        tags += ["only:gradients"] if wrong <= gradients.keys() else []
        yield Cause(text, tags[0], extra_tags=tuple(tags[1:]))

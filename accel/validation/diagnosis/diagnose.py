"""Why a shrunk recipe fails. One thing is varied at a time, and only what was seen is said."""

from collections.abc import Iterator
from dataclasses import replace

from accel.validation.diagnosis.causes import Cause
from accel.validation.diagnosis.experiments import Experiments
from accel.validation.diagnosis.knob_causes import all_gradients, knob_causes
from accel.validation.diagnosis.size_causes import size_causes
from accel.validation.diagnosis.value_causes import allowance_cause, memory_cause, variant_cause
from accel.validation.trial import Outcome
from refimpl.cases.constraints import settle
from refimpl.cases.space import NO_GRAD, Recipe, Space
from refimpl.core.errors import listing

# With one of these causes, small sizes are not worth naming.
_SUFFICIENT = ("layout", "alignment", "history", "allowance")


def diagnose(lab: Experiments, recipe: Recipe, shown: Outcome) -> list[Cause]:
    """`shown` is the failure that the finding prints. It has other values, and no cause may contradict it."""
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
        match = variant_cause([outcome, *roomy]) or (None if is_misplaced else allowance_cause(lab, [outcome, *roomy]))
        causes += filter(None, [match, memory_cause(lab, recipe, is_misplaced)])
    explained = any(cause.identity in _SUFFICIENT or cause.tag == "variant" for cause in causes)
    # Where a failure hangs on the luck of the values, or on where a NaN falls, sizes would seem to matter that do not.
    if lab.is_steady and not recipe["special"]:
        causes += size_causes(lab, recipe, only_striking=explained)
    causes += _only(lab.space, [outcome, *roomy, shown])
    causes = [_true_of(shown, each, recipe) for each in causes]
    return sorted(causes, key=lambda cause: cause.identity is None)


def _true_of(shown: Outcome, cause: Cause, recipe: Recipe) -> Cause:
    """A size at which some values happened to pass goes unsaid if the case that is shown fails at a smaller one."""
    kind, _, axis = cause.tag.partition(":")
    is_outdone = kind == "size" and shown.key and shown.key.expectations[0].call.facts[axis] < recipe[axis]
    return replace(cause, text="") if is_outdone and not cause.identity else cause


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

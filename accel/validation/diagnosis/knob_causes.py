"""How a failure depends on layouts, options, values and gradients: each is put at rest in turn."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from accel.validation.diagnosis.causes import Cause, at_rest, turned
from accel.validation.diagnosis.experiments import Experiments
from refimpl.cases.space import LAZY, NO_GRAD, TIED, Recipe, Space
from refimpl.core.arrays import owner
from refimpl.core.errors import listing
from refimpl.core.layouts import LAYOUTS, needs


def knob_causes(lab: Experiments, recipe: Recipe) -> Iterator[Cause]:
    space = lab.space
    for knob in (*space.knobs, "special", "offset", LAZY, TIED):
        if knob in space.free_axes or recipe[knob] == space.simplest[knob] or not space.is_active(knob, recipe):
            continue
        rested = lab.vary(recipe, {knob: space.simplest[knob]})
        if rested and lab.passes(rested) and not _owes_it_to_sizes(lab, recipe, rested):
            yield from _explain(lab, recipe, knob)
    for knob in (knob for knob in space.spec.options if knob in space.knobs and recipe[knob] == space.simplest[knob]):
        others = space.knobs[knob][1:]
        if (
            space.spec.options[knob].type in ("bool", "string")
            and others
            and lab.is_steady
            and _acts_alone(lab, recipe, knob, others)
        ):
            text, passing = f"fails only with {knob}={recipe[knob]!r}", tuple({knob: each} for each in others)
            yield Cause(text, f"option:{knob}", observed=functools.partial(_is_at_rest, knob), passing=passing)


def _is_at_rest(knob: str, space: Space, recipe: Recipe) -> bool:
    return not turned(knob)(space, recipe)


def _owes_it_to_sizes(lab: Experiments, recipe: Recipe, passing: Recipe) -> bool:
    """Turning a knob may force other sizes, which may be the whole cure."""
    forced = {axis: passing[axis] for axis in lab.space.free_axes if passing[axis] != recipe[axis]}
    resized = lab.vary(recipe, forced) if forced else None
    return resized == recipe | forced and lab.passes(resized)


def _acts_alone(lab: Experiments, recipe: Recipe, knob: str, others: tuple[Any, ...]) -> bool:
    """At the smallest sizes another value may pass only because it leaves nothing to compute, so this tries larger."""
    roomy = lab.vary(
        recipe, {axis: max(recipe[axis], lab.space.plain[axis]) for axis in lab.space.free_axes if recipe[axis]}
    )
    if roomy is None or not lab.fails(roomy):
        return False
    varied = [lab.vary(roomy, {knob: value}) for value in others]
    return all(each == roomy | {knob: value} and lab.passes(each) for each, value in zip(varied, others))


def _explain(lab: Experiments, recipe: Recipe, knob: str) -> Iterator[Cause]:
    """The cause, given that the recipe passes with this knob at rest."""
    space, value, (kind, _, operand) = lab.space, recipe[knob], knob.partition(":")
    plain: dict[str, Any] = {"holds": turned(knob), "cure": at_rest(knob)}
    if kind == "layout" and value.startswith("broadcast") and _fails_when_copied(lab, recipe, operand):
        yield Cause(f"fails when `{operand}` repeats its values, even if it is contiguous", "values", **plain)
    elif kind == "layout":
        yield _layout(lab, recipe, operand)
    elif kind == "shape":
        yield Cause(
            f"passes once `{operand}` has the full shape, and fails when it is broadcast",
            f"option:{operand}",
            knob,
            **plain,
        )
    elif knob in space.spec.options or knob in space.spec.operands:
        yield _option(lab, recipe, knob)
    elif knob in space.spec.choices:
        choice = space.spec.choices[knob]
        text = f"depends on {choice.about}: fails with {value!r}, passes with {space.simplest[knob]!r}"
        advice = f"options={{{knob!r}: {[space.simplest[knob]]}}}" if choice.measured else None
        tag = f"option:{choice.needs}" if choice.needs else "values"
        yield Cause(text, tag, advice=advice, extra_tags=("values",), **plain)
    elif knob == "grad":
        yield from _gradients(lab, recipe)
    elif knob == "values":
        yield Cause(f"fails with {space.spec.values[value].about}, and passes with ordinary values", "values", **plain)
    elif knob == "special":
        yield Cause(f"fails only with {value[1]} in `{value[0]}`", "nonfinite", "nonfinite", **plain)
    elif knob == LAZY:
        text = f"passes once `{value}` is resolved, so the kernel ignores torch's lazy bit"
        yield Cause(f"{text}. Call resolve_conj().resolve_neg() before reading its memory", "lazy", "lazy", **plain)
    elif knob == TIED:
        yield Cause(f"fails only where `{value[0]}` and `{value[1]}` are exactly equal", "values", "tie", **plain)
    elif knob == "same":
        yield Cause(
            f"passes once {listing(f'`{name}`' for name in value)} are separate tensors", "alias", "alias", **plain
        )
    elif knob == "offset":
        yield Cause(
            "passes once every operand's storage offset is 0", "offset", "layout", turned(knob), _without_offsets
        )
    elif knob == "members":
        how = {
            "mixed": "the tensors' sizes differ",
            "empty first": "the lists have an empty tensor first",
            "empty middle": "the lists have an empty tensor in the middle",
            "empty last": "the lists have an empty tensor last",
            "empty inside": "the lists have empty tensors between their ends",
        }[value]
        yield Cause(f"fails only when {how}", "members" if value == "mixed" else "empty:N", "members", **plain)
    elif knob == "steps":
        yield Cause("the first step is right; a later one, from the kernel's own state, is wrong", "values", **plain)


def _fails_when_copied(lab: Experiments, recipe: Recipe, operand: str) -> bool:
    """A stride of 0 also makes values equal, which may be all that the fault needs."""
    outcome = lab.run(recipe)
    if outcome is None or outcome.symptom != "wrong" or lab.afresh:
        return False
    views = {slot: view for slot, view in outcome.case.views.items() if owner(slot) != operand}
    copied = replace(outcome.case, views=views)
    return views != outcome.case.views and lab.is_same_failure(lab.examiner.examine(copied))


def _layout(lab: Experiments, recipe: Recipe, operand: str) -> Cause:
    variant = recipe[f"layout:{operand}"]
    text = f"passes once `{operand}` is contiguous"
    if variant == "unaligned":
        text += " and aligned to 16 bytes"
    elif variant in lab.space.operator.operands[operand].layouts:
        text = f"passes once `{operand}` has every axis in full, and fails when one of size 1 has to broadcast"
    elif lab.failure.outcome.symptom == "wrong":
        text += ", so the kernel mishandles its strides"

    def culprits(each: Recipe) -> list[str]:
        """Bad alignment and bad strides are different faults."""
        layouts = {knob: value for knob, value in each.items() if knob.startswith("layout:") and value != "contiguous"}
        alike = (lambda value: "unaligned" in value) if variant == "unaligned" else (lambda value: value != "unaligned")
        return [knob for knob, value in layouts.items() if alike(value)]

    return Cause(
        text,
        f"layout:{operand}",
        "alignment" if variant == "unaligned" else "layout",
        lambda space, each: turned(*culprits(each))(space, each),
        lambda _, each: dict.fromkeys(culprits(each), "contiguous"),
        "layouts",
        None if lab.failure.outcome.symptom == "wrong" else f"layouts={_usable_layouts(lab, recipe, operand)}",
    )


def _usable_layouts(lab: Experiments, recipe: Recipe, operand: str) -> list[str]:
    space, knob = lab.space, f"layout:{operand}"
    roomy = {axis: max(recipe[axis], space.plain[axis]) for axis in space.free_axes}
    usable = ["contiguous"]
    for name in (name for name in LAYOUTS if name not in ("contiguous", *needs(recipe[knob]))):
        variants = [each for each in space.knobs[knob] if needs(each) == {name}]
        usable += (
            [name] if variants and all(lab.passes(lab.vary(recipe, roomy | {knob: each})) for each in variants) else []
        )
    return usable


def _without_offsets(space: Space, recipe: Recipe) -> Recipe:
    return {knob: "contiguous" for knob, value in recipe.items() if value == "unaligned"} | {"offset": False}


def _option(lab: Experiments, recipe: Recipe, knob: str) -> Cause:
    space, value = lab.space, recipe[knob]
    others = [each for each in space.knobs[knob] if each != value]
    good = [each for each in others if lab.passes(lab.vary(recipe, {knob: each}))]
    if knob in space.spec.operands and knob in space.operator.defaults:
        text = f"passes without `{knob}`" + f", and with a {listing(good[1:], 'or')} one" * (len(good) > 1)
    elif len(good) == len(others):
        text = f"fails only with {knob}={value!r}"
    else:
        text = f"fails with {knob}={value!r}, and passes with {listing(map(repr, good), 'or')}"

    def is_bad(_: Space, each: Recipe) -> bool:
        return each[knob] not in good

    # Settings that merely make a fault large enough to see do not tell one fault from another.
    identity = None if knob in space.spec.plain else f"option:{knob}"
    advice = f"options={{{knob!r}: {good}}}" if knob in space.operator.defaults else f"dtypes={{{knob!r}: {good}}}"
    passing = tuple({knob: each} for each in good)
    return Cause(text, f"option:{knob}", identity, is_bad, at_rest(knob), f"options:{knob}", advice, passing=passing)


def _gradients(lab: Experiments, recipe: Recipe) -> Iterator[Cause]:
    def wants_gradients(space: Space, each: Recipe) -> bool:
        return each["grad"] not in ((), NO_GRAD)

    value, outcome, cure = recipe["grad"], lab.run(recipe), at_rest("grad")
    if value == NO_GRAD:
        yield Cause(
            "fails only under no_grad", "requires_grad", "no_grad", lambda _, each: each["grad"] == NO_GRAD, cure
        )
        return
    names, everything = listing(f"`{name}`" for name in value), all_gradients(lab.space, recipe)
    if value != everything and lab.passes(lab.vary(recipe, {"grad": everything})):
        text = f"fails when only {names} requires a gradient, and passes when all do"
        yield Cause(text, "requires_grad", "requires_grad", wants_gradients, cure, "grad", "grad=False")
    elif outcome and outcome.wrong and not outcome.wrong_names & set(lab.space.operator.outputs):
        yield Cause("", "gradients", None, wants_gradients, cure, "grad", "grad=False")  # `_only` puts it in words
    else:
        yield Cause(
            "passes when no gradient is asked for", "requires_grad", "grad", wants_gradients, cure, "grad", "grad=False"
        )


def all_gradients(space: Space, recipe: Recipe) -> Any:
    usual = space.plain["grad"]
    return usual if set(recipe["grad"]) <= set(usual) else space.knobs["grad"][-1]

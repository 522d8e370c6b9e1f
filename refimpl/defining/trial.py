"""Trying a definition's spec, formulas and gradients, so that its mistakes are found before a kernel is blamed."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import DISTRIBUTIONS
from refimpl.cases.plan import SUITES
from refimpl.cases.space import RESTING, Space
from refimpl.core.calls import Call, checked_option, output_shape
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.layouts import VARIANTS
from refimpl.core.limits import Limits
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.core.spec import Spec
from refimpl.core.toml_file import naming, typed
from refimpl.defining.small_calls import SmallCall, SmallCalls, carried_values_of, values_of

_AGREEMENT = 1e-7  # of the largest result: far above float64's noise at these sizes, and below float32's
_FAR = ("negative", "thresholds", "wide_")  # how the names of the default values of large magnitude begin
_STEPS = (1e-5, 1e-7)  # the second is for a function that is steep, or has a kink within the first
_GRADIENT_AGREEMENT = 1e-6  # a central difference is good to about the square of its step
_NOISE = 64 * np.finfo(np.float64).eps  # the forward's own rounding, which is divided by the step
_NUDGE = 1e-3
_DIRECTIONS = 2


def check_spec(operator: Operator) -> None:
    spec = operator.spec
    _check_options(operator)
    _check_functions(spec, operator.functions)
    _check_among("suite", (each.suite for each in spec.values.values()), SUITES[:2], "in [values]")
    _check_among("operand", (each.like for each in spec.outputs.values()), spec.operands, "in an output's `like`")
    _check_among("axis", [spec.huge.get("along")], spec.axes, "in `huge.along`")
    if "shape" not in spec.functions:
        _check_among("layout", (layout for each in spec.operands.values() for layout in each.layouts), VARIANTS)
    cases = {name: each.settings for name, each in {**spec.aims, **spec.regressions, **spec.workloads}.items()}
    for name, pins in {"plain": spec.plain, "huge": spec.huge}.items():
        cases[name] = {knob: [value] for knob, value in pins.items() if knob != "along"}  # type: ignore[misc]
    knobs = dict.fromkeys([*Space(operator, Limits(), spec.dtypes[0]).knobs, *spec.axes, *RESTING, "dtype"])
    for name, settings in cases.items():
        with naming(f"the cases {name}"):
            _check_among("setting", (knob for knob in settings if knob != "layout:grad_output"), knobs)
            _check_among("values", settings.get("values", ()), spec.values)
            for axis in settings.keys() & spec.axes.keys():
                for size in settings[axis]:
                    typed(size, int, axis)


def _check_among(kind: str, names: Iterable[Any], known: Iterable[str], where: str = "") -> None:
    for name in names:
        if name is not None and name not in list(known):
            raise unknown(kind, name, known, where)


def _check_options(operator: Operator) -> None:
    for name, option in operator.spec.options.items():
        for value in (*option.tries, *([operator.defaults[name]] if name in operator.defaults else [])):
            checked_option(name, option, value, operator)
        if not (option.tries or option.axis or name in operator.defaults):
            raise InvalidInput(f"{name} has no default, so it needs at least one value to try.")


def _check_functions(spec: Spec, contracts: Mapping[str, Any]) -> None:
    adjusts = [each.adjust.name for each in spec.values.values() if each.adjust]
    for name in (*spec.functions.values(), *adjusts, *(each.shaped_by for each in spec.outputs.values())):
        if name and name not in contracts:
            raise InvalidInput(f"the spec names the function {name}, and no built-in `family` that has it.")
    draws = DISTRIBUTIONS | {name: x for name, x in contracts.items() if "dtype" in inspect.signature(x).parameters}
    drawn = [each.draw for each in spec.operands.values()] + [d for v in spec.values.values() for d in v.draws.values()]
    _check_among("draw", (each.name for each in drawn), draws)
    for draw in drawn:
        try:
            inspect.signature(draws[draw.name]).bind(None, (), "", **draw.parameters)
        except TypeError as error:
            raise InvalidInput(f"the draw {draw.name!r}: {error}.") from None


def try_out(calls: SmallCalls) -> None:
    # Drawing each kind of values tests the spec. Wider ones reach further branches of a backward, such as a clamp's.
    kinds = {name: calls.at(calls.present | {"values": name}) for name in calls.spec.values}
    far = [small for name, small in kinds.items() if name.startswith(_FAR) and calls.spec.differentiable]
    for check, smalls in ((_try_call, [*calls.all, kinds.get("tails")]), (_try_far_gradients, far)):
        for small in filter(None, smalls):
            with small.blamed():
                check(calls.operator, small)


def _try_far_gradients(operator: Operator, small: SmallCall) -> None:
    check_gradients(operator, small.arguments, may_overflow=True)


def _try_call(operator: Operator, small: SmallCall) -> None:
    for half in operator.directions:
        truth = values_of(half, small.arguments)
        if not half.is_backward:
            _check_outputs(operator, small.call, truth)
        for formula in half.formulas:
            plain, name = values_of(half, small.arguments, formula), formula.__name__
            is_first = formula is half.formula
            different = f"{name} and {half.formula.__name__} are not the same function"
            _compare(truth, plain, f"two calls of {name} give different results" if is_first else different)
            carried = carried_values_of(half, small.arguments, formula)
            _compare(plain, carried, f"{name} gives other values on the error-carrying array")
    if operator.spec.differentiable:
        check_gradients(operator, small.arguments)


def _check_outputs(operator: Operator, call: Call, truth: Mapping[str, Any]) -> None:
    name, facts, leading = operator.formula.__name__, call.facts, call.readings[0].leading or ()
    for slot, value in truth.items():
        output = operator.spec.outputs[slot]
        try:
            shape = output_shape(operator, output, facts, leading)
        except KeyError:
            if missing := {axis for term in output.shape.terms for axis in term.axes} - facts.keys():
                raise InvalidInput(f"no operand or option gives the size of {slot}'s axis {missing.pop()}.") from None
            raise
        if value.shape != shape:
            source = "at operands of zeros it has" if output.shaped_by else f"`outputs.{slot}` is {output.shape} ="
            raise InvalidInput(f"{name} gives {slot} the shape {value.shape}, but {source} {shape}.")
        if np.isnan(value).any() and all(facts.get(axis, 2) > 1 for axis in operator.spec.axes):
            raise InvalidInput(f"{name} gives NaN at ordinary values. Give its operands a `domain` or a `draw`.")


def _compare(first: Mapping[str, Any], second: Mapping[str, Any], complaint: str) -> None:
    for name, a in first.items():
        scale = max(np.abs(a[np.isfinite(a)]).max(initial=0.0), 1e-3)
        if a.shape != second[name].shape or not np.allclose(a, second[name], 0, _AGREEMENT * scale, equal_nan=True):
            raise InvalidInput(f"{complaint}: they differ in {name}.")


def check_gradients(operator: Operator, arguments: Mapping[str, Any], *, may_overflow: bool = False) -> None:
    """Each gradient, along random directions: any element that is wrong shows in them."""
    rng, backward = np.random.default_rng(0), operator.backward
    names = [name for name in operator.spec.differentiable if arguments[name] is not None]
    point = {**arguments, **{name: _nudged(arguments[name], operator, name, rng) for name in names}}
    gradients = values_of(backward, point)
    for name in names * _DIRECTIONS:
        slot, direction = operator.spec.operands[name].gradient or "", rng.standard_normal(point[name].shape)
        terms = gradients[slot] * direction
        claimed, slack = terms.sum(), _GRADIENT_AGREEMENT * np.abs(terms).sum()
        if may_overflow and not np.isfinite(claimed):
            continue
        slopes = [_slope(operator, point, name, direction, step) for step in _STEPS]
        if not any(np.isnan(slope) or abs(claimed - slope) <= slack + noise for slope, noise in slopes):
            raise InvalidInput(
                f"{backward.formula.__name__} gives a wrong {slot}, the gradient of `{name}`: along a random "
                f"direction it says {claimed:.7g}, and finite differences of {operator.formula.__name__} say "
                f"{slopes[0][0]:.7g}."
            )


def _nudged(values: Array, operator: Operator, name: str, rng: np.random.Generator) -> Array:
    """Off the round numbers, where kinks are, and inside the domain."""
    low, high = operator.spec.operands[name].domain or (-np.inf, np.inf)
    margin = min(_NUDGE, (high - low) / 4)
    return np.asarray(np.clip(values, low + 2 * margin, high - 2 * margin) + rng.uniform(-margin, margin, values.shape))


def _slope(
    operator: Operator, point: Mapping[str, Any], name: str, direction: Array, step: float
) -> tuple[float, float]:
    """The slope of the outputs, weighted by the upstream gradients, and how much of that may be rounding."""
    moved = ({**point, name: np.asarray(point[name] + side * step * direction)} for side in (1, -1))
    above, below = (values_of(operator, each) for each in moved)
    upstream = point[UPSTREAM] if isinstance(point[UPSTREAM], list) else [point[UPSTREAM]]
    rise = size = 0.0
    for slot, weight in zip(operator.upstream, upstream):
        if slot in above:
            changes = above[slot] != below[slot]  # an infinity that stays has no slope
            rise += (weight[changes] * (above[slot][changes] - below[slot][changes])).sum()
            size += (np.abs(weight[changes]) * (np.abs(above[slot][changes]) + 1)).sum()
    return rise / (2 * step), _NOISE * size / step

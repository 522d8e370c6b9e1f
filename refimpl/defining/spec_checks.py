"""What is wrong with a user's spec that would otherwise show in the middle of a run, or leave cases out in silence."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from refimpl.cases.distributions import DISTRIBUTIONS
from refimpl.cases.plan import SUITES
from refimpl.cases.space import RESTING, Space
from refimpl.core.errors import InvalidInput, unknown
from refimpl.core.layouts import VARIANTS
from refimpl.core.limits import Limits
from refimpl.core.operators import Operator
from refimpl.core.option_values import checked_option
from refimpl.core.spec import Spec
from refimpl.core.toml_file import naming, typed


def check_spec(operator: Operator) -> None:
    spec = operator.spec
    _check_options(operator)
    _check_functions(spec, operator.functions)
    _check_among("suite", (each.suite for each in spec.values.values()), SUITES[:2], "in [values]")
    _check_among("operand", (each.like for each in spec.outputs.values()), spec.operands, "in an output's `like`")
    _check_among("axis", [spec.huge.get("along")], spec.axes, "in `huge.along`")
    if "shape" not in spec.functions:
        _check_among("layout", (layout for each in spec.operands.values() for layout in each.layouts), VARIANTS)
    cases = {name: each.settings for name, each in {**spec.aims, **spec.regressions}.items()}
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

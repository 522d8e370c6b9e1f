"""Workloads made from an operator's spec: for shapes that the user gives, and operators that have none written."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

from accel.benchmarks.running import Arguments
from accel.benchmarks.workload import Inputs, Method, Workload
from accel.core.placement import from_numpy, tensors
from accel.dispatch.registry import Kernel
from refimpl.cases.build import build
from refimpl.cases.constraints import cost, settle, tie
from refimpl.cases.space import Recipe, Space
from refimpl.core.errors import InvalidInput
from refimpl.verdict.answer_key import saved_outputs

_MOST_SHAPES = 64
_ENOUGH = {True: 1 << 24, False: 1 << 18}  # the cost that is worth timing, on an accelerator and not
_LARGEST_COST = 1 << 36
_HEAD_SIZE = 64  # where an axis that has a largest size starts, and stays


def spec_workloads(
    kernel: Kernel, dtype: str, listed: Mapping[str, Any], method: Method, large: bool
) -> list[Workload]:
    """One for each combination of the listed sizes and options that makes a valid call."""
    space = Space(kernel.operator, kernel.limits, dtype)
    choices = {name: kernel.limits.axes.get(name) or kernel.limits.options[name] for name in listed}
    combinations = list(itertools.islice(itertools.product(*choices.values()), _MOST_SHAPES + 1))
    if len(combinations) > _MOST_SHAPES:
        raise InvalidInput(f"--axis and --option make more than {_MOST_SHAPES} combinations; list fewer.")
    recipes = [recipe for each in combinations if (recipe := _recipe(space, dict(zip(choices, each)), large))]
    if not recipes:
        raise InvalidInput(f"no call of {kernel.operator.name} meets the limits: check --axis and --option.")
    return [_workload(kernel, space, recipe, list(choices), method) for recipe in recipes]


def _recipe(space: Space, pins: Recipe, large: bool) -> Recipe | None:
    """The pins, with the other axes doubled in turn until the call is large enough to time."""
    axes = {name: space.spec.axes[name] for name in space.free_axes if name != "ndim"}
    fixed = {factor for name in pins if name in space.spec.axes for factor in space.spec.factors(name)}
    fixed |= {partner for name in fixed & axes.keys() for partner in space.partners(name)}
    free = {name: axis for name, axis in axes.items() if name not in fixed}
    growing = [name for name, axis in free.items() if (axis.tiles or axis.long) and not axis.most]
    if not any(axis.tiles or axis.long for axis in axes.values()):
        growing = [name for name, axis in free.items() if not axis.most]
    start = {name: 1 << (max(space.plain[name], 1) - 1).bit_length() for name in growing}
    start |= {name: min(_HEAD_SIZE, axis.most) for name, axis in free.items() if axis.most}
    usual = {name: space.knobs[name][0] for name in space.spec.options if name in space.knobs}

    def settled(sizes: Mapping[str, int]) -> Recipe | None:
        draft = space.plain | usual | {name: space.nearest(name, size) for name, size in sizes.items()}
        return settle(space, tie(space, draft, pins) | {k: x for k, x in pins.items() if k in draft}, pins, fit=False)

    recipe = settled(start)
    for name in growing * 24:
        if recipe and cost(space, recipe) >= _ENOUGH[large]:
            break
        start[name] *= 2
        recipe = settled(start) or recipe
    if recipe and cost(space, recipe) > _LARGEST_COST:
        raise InvalidInput(f"--axis asks for a call of {space.operator.name} with over {_LARGEST_COST:,} numbers.")
    return recipe


def _workload(kernel: Kernel, space: Space, recipe: Recipe, listed: list[str], method: Method) -> Workload:
    named = [name for name in dict.fromkeys([*space.free_axes, *listed]) if name in recipe and name != "ndim"]
    label = f"{kernel.operator.name}-" + "-".join(f"{name}={recipe[name]}" for name in named).replace(" ", "")
    make = functools.partial(_arguments, kernel, space, recipe | {"grad": ()})
    return Workload("spec", label, kernel.operator.name, make, method, (space.dtype,), recipe["grad"])


def _arguments(kernel: Kernel, space: Space, recipe: Recipe, inputs: Inputs) -> Arguments:
    case = build(space, recipe | {"seed": inputs.seed})
    assert case is not None
    args, kwargs = tensors(case, inputs.device)
    saved = {name: from_numpy(x).to(inputs.device) for name, x in saved_outputs(case, kernel.convention.saved).items()}
    return dict(zip(kernel.operator.required, args)) | kwargs | saved

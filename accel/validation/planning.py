"""The units of work that a run consists of."""

from collections.abc import Sequence

from accel.dispatch.registry import Kernel
from accel.validation.capacity import BYTES, LARGEST_COST, check_memory, footprint
from accel.validation.kernel_run import KernelRun
from accel.validation.settings import Settings
from accel.validation.units import Unit
from refimpl.cases.build import largest_output
from refimpl.cases.constraints import cost
from refimpl.cases.plan import Planned, plan
from refimpl.cases.random_cases import draw_recipes
from refimpl.cases.space import Recipe, Space
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import all_operators


def plan_runs(kernels: Sequence[tuple[Kernel, str]], settings: Settings) -> list[KernelRun]:
    spaces = [[Space(kernel.operator, kernel.limits, dtype) for dtype in kernel.dtypes] for kernel, _ in kernels]
    examples = settings.examples * ("core" in settings.suites)
    drawn = iter(draw_recipes([space for own in spaces for space in own], examples, settings.seed))
    runs = []
    for (kernel, device), own in zip(kernels, spaces):
        units = [_unit(kernel, space, device, settings, next(drawn)) for space in own]
        if "core" in settings.suites and not any(unit.cases for unit in units):
            named = ", ".join([*(f"axes[{a!r}]" for a in kernel.limits.axes), *(c.name for c in kernel.limits.where)])
            raise InvalidInput(
                f"no call of {kernel.operator.name} was found that meets the limits: check {named or 'options'}."
            )
        runs.append(KernelRun(kernel, device, units, settings))
    return runs


def _unit(kernel: Kernel, space: Space, device: str, settings: Settings, drawn: Sequence[Recipe]) -> Unit:
    cases = plan(space, settings.suites, settings.seed, on_accelerator=not device.startswith("cpu"))
    if cases:
        _check_size(space, max((each.recipe for each in cases), key=lambda each: cost(space, each)), settings)
    if (
        any(type(x) is int for values in space.limits.options.values() for x in values)
        and kernel.operator.forward in all_operators()
    ):
        _check_outputs(space, [each.recipe for each in cases if not each.recipe["invalid"]])
    cases += [Planned(recipe, "core", "random") for recipe in drawn]
    return Unit.of(space, cases, may_refuse=kernel.backend is None)


def _check_size(space: Space, largest: Recipe, settings: Settings) -> None:
    sizes = ", ".join(f"{axis}={largest[axis]}" for axis in space.free_axes)
    if cost(space, largest) > LARGEST_COST:
        raise InvalidInput(
            f"the limits on axes ask for a case with {sizes}: more than the {LARGEST_COST:,} numbers that the "
            "oracle takes on. Give a range, whose far end need not be tried."
        )
    if not settings.scheduler:
        check_memory(footprint(space.operator, space.spec.with_products(largest)), f"the case with {sizes}")


def _check_outputs(space: Space, recipes: Sequence[Recipe]) -> None:
    size = max((largest_output(space, recipe) for recipe in recipes), default=0)
    check_memory(size * BYTES, f"a result of {size:,} numbers, which the options ask for,")

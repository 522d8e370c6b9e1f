"""Hypothesis strategies for your own tests."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hypothesis import strategies as st

from refimpl.cases.build import build
from refimpl.cases.constraints import settle
from refimpl.cases.drawing import positions
from refimpl.cases.random_cases import pools, recipe_from
from refimpl.cases.space import Space
from refimpl.core.case import Case
from refimpl.core.errors import InvalidInput
from refimpl.core.limits import parse_limits
from refimpl.core.operators import find_operator

__all__ = ["cases"]


def cases(
    op: str,
    *,
    dtypes: Any = None,
    axes: Mapping[str, Any] | None = None,
    layouts: Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
    where: Callable[..., bool] | None = None,
) -> st.SearchStrategy[Case]:
    """A Hypothesis strategy for valid calls of an operator, with finite values.

    Hypothesis draws the structure, and shrinks it: sizes, layouts, options, the kind of values and a seed. The tensors
    are filled densely from that seed.

    Args:
        op: An operator's name.
        dtypes: The dtypes to draw. This and the rest are limits, as in docs/validating.md#declare-its-limits.
        axes: The sizes to draw for each axis.
        layouts: The layouts to draw.
        options: The values to draw. Dropout, and options that PyTorch lacks, keep their defaults unless listed here.
        where: A condition on the call's axes and options.
    """
    operator = find_operator(op)
    limits = parse_limits(operator, dtypes=dtypes, axes=axes, layouts=layouts, options=options, where=where, grad=False)
    held = [
        name
        for name in operator.kernel_options
        if name not in operator.torch_options or name in operator.random_options
    ]
    limits = limits.holding(operator, held)
    spaces = [Space(operator, limits, dtype) for dtype in limits.dtypes_for(operator, operator.spec.first, {})]
    spaces = [space for space in spaces if settle(space, space.plain, {})]
    if not spaces:
        raise InvalidInput(f"no call of {operator.name} was found that meets these limits.")
    return st.one_of(*map(_cases_in, spaces))


def _cases_in(space: Space) -> st.SearchStrategy[Case]:
    def make(draw: dict[str, int]) -> Case:
        recipe = recipe_from(space, draw) or settle(space, space.plain | {"seed": draw["seed"]}, {})
        case = recipe and build(space, recipe | {"grad": ()})
        assert case
        return case

    return positions(pools(space)).map(make)

"""Holding a backward to the finite differences of its forward."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import UPSTREAM, Operator
from refimpl.defining.small_calls import values_of

_STEPS = (1e-5, 1e-7)  # the second is for a function that is steep, or has a kink within the first
_AGREEMENT = 1e-6  # a central difference is good to about the square of its step
_NOISE = 64 * np.finfo(np.float64).eps  # the forward's own rounding, which is divided by the step
_NUDGE = 1e-3
_DIRECTIONS = 2


def check_gradients(operator: Operator, arguments: Mapping[str, Any], *, may_overflow: bool = False) -> None:
    """Each gradient, along random directions: any element that is wrong shows in them."""
    rng, backward = np.random.default_rng(0), operator.backward
    names = [name for name in operator.spec.differentiable if arguments[name] is not None]
    point = {**arguments, **{name: _nudged(arguments[name], operator, name, rng) for name in names}}
    gradients = values_of(backward, point)
    for name in names * _DIRECTIONS:
        slot, direction = operator.spec.operands[name].gradient or "", rng.standard_normal(point[name].shape)
        terms = gradients[slot] * direction
        claimed, slack = terms.sum(), _AGREEMENT * np.abs(terms).sum()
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

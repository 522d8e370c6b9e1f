"""The distributions that a spec may name for any operand. A family's file may add its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refimpl.cases.space import Recipe
from refimpl.core.dtypes import FORMATS, Array, format_of


@dataclass
class Draft:
    """A case while it is being built. A family's functions read it and change it."""

    recipe: Recipe
    facts: dict[str, Any]
    rng: np.random.Generator
    shapes: dict[str, Any] = field(default_factory=dict)  # by operand: a shape, or a list of them
    dtypes: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # by operand, before rounding to its dtype


Dims = tuple[int, ...]


def normal(draft: Draft, shape: Dims, dtype: str, mean: float = 0.0, std: float = 1.0) -> Array:
    return np.asarray(mean + std * draft.rng.standard_normal(shape, np.float64 if dtype == "float64" else np.float32))


def uniform(draft: Draft, shape: Dims, dtype: str, low: float = 0.0, high: float = 1.0) -> Array:
    return draft.rng.uniform(low, high, shape)


def magnitudes(draft: Draft, shape: Dims, dtype: str, low: float, high: float, signed: bool = True) -> Array:
    """Evenly spread on a logarithmic scale."""
    size = np.exp(draft.rng.uniform(np.log(low), np.log(high), shape))
    return np.asarray(size * _signs(draft, shape) if signed else size)


def among(draft: Draft, shape: Dims, dtype: str, points: Sequence[float]) -> Array:
    return np.asarray(draft.rng.choice(np.array(points, np.float64), shape))


def around(draft: Draft, shape: Dims, dtype: str, points: Sequence[float]) -> Array:
    """Within a tenth of one of the points, of either sign."""
    return np.asarray(among(draft, shape, dtype, points) * draft.rng.uniform(0.9, 1.1, shape) * _signs(draft, shape))


def outliers(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Normal, with one value in fifty ten times as large."""
    return np.asarray(normal(draft, shape, dtype) * np.where(draft.rng.random(shape) < 0.02, 10, 1))


def confident(draft: Draft, shape: Dims, dtype: str, low: float) -> Array:
    """Probabilities as close to 0, and to 1, as the dtype can hold."""
    near_zero = magnitudes(draft, shape, dtype, max(low, FORMATS[dtype].smallest_normal), 0.1, signed=False)
    near_one = 1 - magnitudes(draft, shape, dtype, FORMATS[dtype].unit, 0.1, signed=False)
    return np.where(draft.rng.random(shape) < 0.5, near_zero, near_one)


def enormous(draft: Draft, shape: Dims, dtype: str, share: float = 1.0) -> Array:
    """Near the cube root and the square root of the dtype's largest number, and near this power of it."""
    largest = format_of(dtype).largest
    points = [2 * largest ** (1 / 3), 2 * largest**0.5, 0.9 * largest**share]
    return around(draft, shape, dtype, points)


def _signs(draft: Draft, shape: Dims) -> Array:
    return np.where(draft.rng.random(shape) < 0.5, -1.0, 1.0)


DISTRIBUTIONS: dict[str, Callable[..., Array]] = {
    each.__name__: each for each in (normal, uniform, magnitudes, among, around, outliers, confident, enormous)
}

"""What the spec of int4_matmul names."""

import numpy as np

from refimpl.cases.distributions import Dims, Draft, magnitudes
from refimpl.core.dtypes import FORMATS, Array
from refimpl.ops.quantized.reference import GROUP_SIZES, LARGEST_CODE


def group_size_is_known(G: int) -> bool:
    return G in GROUP_SIZES


def any_codes(draft: Draft, shape: Dims, dtype: str) -> Array:
    return draft.rng.integers(LARGEST_CODE + 1, size=shape, dtype=np.uint8)


def group_parameters(
    draft: Draft,
    shape: Dims,
    dtype: str,
    low: float = 0.02,
    high: float = 0.5,
    signed: bool = False,
    centre: float = 0.0,
    zeros: float = 1.0,
) -> Array:
    """Scales from `low` to `high`. In units of its scale, a zero has the mean `centre` and the deviation `zeros`."""
    scales = magnitudes(draft, shape[:-1], dtype, low, high, signed)
    return np.stack([scales, scales * (centre + zeros * draft.rng.standard_normal(shape[:-1]))], -1)


def exact_parameters(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Every type holds the weights that these give, so that a result's error comes from its sum alone."""
    scales = 2.0 ** draft.rng.integers(-4, -1, shape[:-1])
    return np.stack([scales, scales * draft.rng.integers(-3, 4, shape[:-1])], -1)


def few_in_each_row(draft: Draft, shape: Dims, dtype: str, count: int) -> Array:
    """Normal values in so many places, and zeros elsewhere. Such a sum has few roundings, however long it is."""
    places = draft.rng.permuted(np.broadcast_to(np.arange(shape[1]), shape), axis=1)
    return np.where(places < count, draft.rng.standard_normal(shape), 0.0)


def one_in_each_row(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Each result is then a single weight, which no other term's rounding can hide."""
    rows, terms = shape
    picked = np.resize(draft.rng.permutation(max(terms, 1)), (rows, 1))
    return np.where(np.arange(terms) == picked, draft.rng.uniform(1, 2, (rows, 1)), 0.0)


def unbalance_operands(draft: Draft) -> None:
    """The product stays ordinary, but a detour through a type of less range loses both x and W."""
    shift = FORMATS[draft.dtypes["x"]].largest ** 0.25
    draft.values["x"] *= shift
    draft.values["scales_and_zeros"] /= shift

"""What the specs of multi-head attention and the QKV transform name."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Dims, Draft
from refimpl.core.axes import Reading
from refimpl.core.dtypes import Array
from refimpl.core.errors import InvalidInput
from refimpl.core.operators import UPSTREAM
from refimpl.ops.multi_head.reference import padding


def mask_has_a_type(mask_type: int | None, mask: str | None) -> bool:
    return mask is None or mask_type is not None


def mask_or_lengths(lengths: str | None, mask: str | None) -> bool:
    return mask is None or lengths is None


def _mask_shape(mask_type: int, batch: int, heads: int, tokens: int) -> Dims:
    return [(tokens, tokens), (batch, tokens), (batch, heads, tokens, tokens)][mask_type]


def measure_mask(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """The mask's shape depends on its type, so it is checked here."""
    seen, tokens, mask_type = reading.shapes.pop("mask", None), reading.shapes["query"], arguments["mask_type"]
    if seen is not None and mask_type is not None and len(tokens) == 3:
        wanted = _mask_shape(mask_type, tokens[0], arguments["num_head"], tokens[1])
        if seen != wanted:
            raise InvalidInput(f"mask has shape {seen}; with mask_type={mask_type} it must be {wanted}.")


def check_lengths(arguments: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    lengths = arguments["lengths"]
    if lengths is not None and ((lengths < 0) | (lengths > facts["T"])).any():
        raise InvalidInput(f"lengths is {lengths.tolist()}; each must lie between 0 and T = {facts['T']}.")


def shape_mask(draft: Draft) -> None:
    facts = draft.facts
    if "mask" in draft.shapes:
        draft.shapes["mask"] = _mask_shape(facts["mask_type"] or 0, facts["B"], facts["H"], facts["T"])


def layer_weights(draft: Draft, shape: Dims, dtype: str) -> Array:
    """Scaled so that a projection keeps its input's size."""
    return draft.rng.standard_normal(shape) / math.sqrt(max(shape[-1], 1))


def blocking_mask(draft: Draft, shape: Dims, dtype: str, whole_row: bool = False) -> Array:
    """Every row keeps a key, in whatever layout, unless `whole_row` blocks the first."""
    blocked = draft.rng.random(shape) < 0.4
    if blocked.size:
        spared = (
            0
            if draft.recipe["layout:mask"].startswith("broadcast")
            else draft.rng.integers(shape[-1], size=(*shape[:-1], 1))
        )
        blocked &= np.arange(shape[-1]) != spared
        blocked.reshape(-1, shape[-1])[0] |= whole_row
    return blocked if dtype == "bool" else np.where(blocked, draft.rng.choice([-np.inf, 1.0, -0.5]), 0.0)


def sequence_lengths(draft: Draft, shape: Dims, dtype: str) -> Array:
    tokens, pattern = draft.facts["T"], draft.recipe["padded"]
    short = draft.rng.integers(1, max(tokens, 2), shape)
    position = np.arange(shape[0])
    padded = {"some": position % 2 == 0, "the last": position == shape[0] - 1, "all": True, "none": False}[pattern]
    return np.asarray(np.minimum(np.where(padded, short, tokens), tokens))


def clear_padded_gradients(draft: Draft) -> None:
    """A kernel may put anything in the padding, so no gradient may come back from there."""
    if "lengths" in draft.values and UPSTREAM in draft.values:
        pad, upstream = padding(draft.values["lengths"], draft.facts["T"]), draft.values[UPSTREAM]
        for tokens in [each.swapaxes(1, 2) for each in upstream] if isinstance(upstream, list) else [upstream]:
            tokens[pad] = 0.0
        if draft.recipe[f"layout:{UPSTREAM}"].startswith("broadcast"):  # which would copy values into it again
            draft.recipe[f"layout:{UPSTREAM}"] = "contiguous"

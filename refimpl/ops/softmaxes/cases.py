"""What the softmaxes' specs name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Draft
from refimpl.core.axes import Reading
from refimpl.core.dtypes import FORMATS, Array


def dim_exists(dim: int, ndim: int) -> bool:
    return -max(ndim, 1) <= dim < max(ndim, 1)


def measure_rows(reading: Reading, arguments: Mapping[str, Any]) -> None:
    reading.mixed.add(arguments["dim"] % max(len(reading.shapes["input"]), 1))


def shift_rows(draft: Draft, std: float) -> None:
    rows = _rows(draft)
    rows += std * draft.rng.standard_normal((*rows.shape[:-1], 1))


def tilt_rows(draft: Draft, entries: str, by: float) -> None:
    rows = _rows(draft)
    length, position = rows.shape[-1], np.arange(rows.shape[-1])
    rows += by * {"last": position == length - 1, "first": position == 0, "rising": position / max(length, 1)}[entries]


def hide_entries(draft: Draft, entries: str, finitely: bool = False) -> None:
    """Every row keeps an entry, in whatever layout, unless whole rows are asked for."""
    rows, rng = _rows(draft), draft.rng
    if not rows.size:
        return
    length, position, each_row = rows.shape[-1], np.arange(rows.shape[-1]), (*rows.shape[:-1], 1)
    if entries == "whole rows":
        hidden = np.arange(rows.size // length).reshape(each_row) % 3 == 0
    elif entries == "leading":
        kept = rng.integers(1, length // 8 + 2, each_row)
        kept.flat[0] = 1  # so that a fault shows from the first length that has a whole tile hidden
        hidden = position < length - kept
    elif entries == "trailing":
        hidden = position >= rng.integers(1, length // 2 + 2, each_row)
    else:
        hidden = (rng.random(rows.shape) < 0.4) & (position != rng.integers(length, size=each_row))
    if entries != "whole rows" and draft.recipe["layout:input"].startswith("broadcast"):
        hidden &= position != 0  # a stride of 0 repeats the first entry
    np.copyto(rows, -FORMATS[draft.dtypes["input"]].largest if finitely else -np.inf, where=hidden)


def _rows(draft: Draft) -> Array:
    """A view of the input with `dim` last."""
    return np.atleast_1d(draft.values["input"]).swapaxes(draft.facts["dim"], -1)

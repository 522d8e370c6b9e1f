"""What the specs of the Fourier transforms name."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from refimpl.cases.distributions import Dims, Draft
from refimpl.cases.space import Recipe, Space
from refimpl.core.axes import Reading
from refimpl.core.dtypes import COMPLEX, Array
from refimpl.core.errors import InvalidInput
from refimpl.ops.fourier.reference import Framing

_IMPULSES = 3  # in a row, on average


def dim_exists(dim: int, ndim: int) -> bool:
    return -ndim <= dim < ndim


def has_points(n: int | None, N: int) -> bool:
    return n is not None or N > 0


def at_most_a_batch(ndim: int) -> bool:
    return ndim <= 2


def frames_advance(hop_length: int | None, F: int) -> bool:
    return hop_length is not None or F >= 4


def window_fits(win_length: int | None, F: int) -> bool:
    return win_length is None or win_length <= F


def frame_fits(T: int, F: int, center: bool) -> bool:
    return center or F <= T


def padding_fits(T: int, F: int, center: bool, pad_mode: str) -> bool:
    return not center or {"reflect": T - 1, "circular": T}.get(pad_mode, F) >= F // 2


def one_side_needs_reals(onesided: bool | None, window: str | None, dtype: str) -> bool:
    return not onesided or _is_real(dtype, window)


def center_or_align(align_to_window: bool | None, center: bool) -> bool:
    return align_to_window is None or not center


def _is_real(*dtypes: str | None) -> bool:
    return not any(dtype in COMPLEX for dtype in dtypes)


def measure_along_dim(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """Put the transformed dimension last, as the spec writes it."""
    shape = list(reading.shapes["input"])
    if dim_exists(arguments["dim"], len(shape)):
        shape.append(shape.pop(arguments["dim"]))
    reading.shapes["input"] = tuple(shape)


def _placed(size: int, others: Dims, dim: int) -> Dims:
    at = dim % (len(others) + 1)
    return (*others[:at], size, *others[at:])


def shape_along_dim(draft: Draft) -> None:
    *others, length = draft.shapes["input"]
    draft.shapes["input"] = _placed(length, tuple(others), draft.facts["dim"])


def two_sided_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    return _placed(facts["n"] or facts["N"], leading, facts["dim"])


def one_sided_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    return _placed((facts["n"] or facts["N"]) // 2 + 1, leading, facts["dim"])


def spectrogram_shape(facts: Mapping[str, Any], leading: Dims) -> Dims:
    framing = Framing(**{field.name: facts[field.name] for field in dataclasses.fields(Framing)})
    return (*leading, framing.frequencies(_is_real(facts["dtype"], facts["window"])), framing.count(facts["T"]))


def measure_window(reading: Reading, arguments: Mapping[str, Any]) -> None:
    """The window's length is given by the options, so it is checked here."""
    if arguments["return_complex"] is False:
        raise InvalidInput("return_complex=False is deprecated in PyTorch; pass True, and view the result as real.")
    source = "n_fft" if arguments["win_length"] is None else "win_length"
    reading.state("W", arguments[source], source)


def shape_window(draft: Draft) -> None:
    if "window" in draft.dtypes:
        draft.shapes["window"] = (draft.facts["win_length"] or draft.facts["F"],)


def settle_return_complex(space: Space, recipe: Recipe, pinned: Collection[str]) -> None:
    """PyTorch refuses real input without return_complex=True, so a kernel that takes the option is sent that."""
    if _is_real(space.dtype, recipe["window"]) and space.allows("return_complex", True):
        recipe["return_complex"] = True


def impulses(draft: Draft, shape: Dims, dtype: str) -> Array:
    """About three numbers that are not zero in each transform."""
    length = draft.facts.get("F") or draft.facts["N"]
    return np.where(draft.rng.random(shape) * length < _IMPULSES, draft.rng.standard_normal(shape), 0.0)


def tone(draft: Draft, shape: Dims, dtype: str) -> Array:
    """A cosine along the transformed dimension, with a frequency and a phase of its own in each signal."""
    dim = draft.facts.get("dim", -1)
    signals = list(shape)
    signals[dim] = 1
    frequency, phase = draft.rng.uniform(0, np.pi, (2, *signals))
    return np.asarray(np.cos(frequency * np.indices(shape, sparse=True)[dim] + phase))

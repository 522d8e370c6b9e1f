"""Values for a reference's operands: unlike the example's in sign, scale and structure, but within what it takes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.core.placement import is_inexact, to_numpy
from accel.reference.examples import Example
from accel.reference.folding import POOLS
from accel.reference.structures import STRUCTURES, structure_of
from accel.reference.tape import as_numbers, is_fp8
from refimpl.cases import distributions as draws
from refimpl.cases.distributions import Dims, Draft
from refimpl.core.arrays import widen
from refimpl.core.dtypes import Array
from refimpl.core.spec import Term

_FEW = 3  # distinct values, of which labels and masks are made
_NO_ACCIDENT = 6  # so many distinct labels are in order once in 720 times
_MASKING = -1e4  # and below
_KEPT = 1 << 22  # of an example's values

Draw = Callable[[Draft, Dims, str], Array]


def _normal(mean: float = 0.0, std: float = 1.0) -> Draw:
    return lambda draft, shape, dtype: draws.normal(draft, shape, dtype, mean, std)


def _magnitudes(low: float, high: float) -> Draw:
    return lambda draft, shape, dtype: draws.magnitudes(draft, shape, dtype, low, high)


def _by_row(factors: Sequence[float]) -> Draw:
    def draw(draft: Draft, shape: Dims, dtype: str) -> Array:
        scales = draft.rng.choice(factors, (*shape[:-1], 1)) if len(shape) > 1 else 1.0
        return np.asarray(draws.normal(draft, shape, dtype) * scales)

    return draw


def _hidden(draft: Draft, shape: Dims, dtype: str) -> Array:
    """As a mask leaves logits. The last of each row stays."""
    drawn = draws.normal(draft, shape, dtype)
    return (
        np.where(np.arange(shape[-1]) < draft.rng.integers(shape[-1], size=(*shape[:-1], 1)), -np.inf, drawn)
        if drawn.ndim and drawn.size
        else drawn
    )


@dataclass(frozen=True)
class Aim:
    """A way to fill a case. Draws are in units of the example's own size, unless they are `absolute`."""

    about: str
    first: Draw | None = None  # None for the example's values
    others: Draw | None = None
    is_absolute: bool = False
    weights: float = 1.0  # what a module's matrices and filters are multiplied by
    vectors: float = 1.0  # and its biases and gains
    stirring: float = 1.0  # how far they are from the module's own
    suite: str = "core"


def _all(about: str, draw: Draw, **more: Any) -> Aim:
    return Aim(about, draw, draw, **more)


# A small variance shows a norm's epsilon, and a small product its bias. Tails show an approximate activation.
AIMS = {
    "normal": _all("ordinary values of both signs", _normal()),
    "example": Aim("the example's values", stirring=0.0),
    "small": _all("small inputs", _normal(std=0.003)),
    "all_small": _all("small values in every operand", _normal(std=0.05), weights=0.05, vectors=0.003),
    "small_weights": _all("small weights", _normal(), weights=0.02),
    "large": _all("large values", _normal(std=4), vectors=3.0),
    "one_sign": _all("values of one sign, so that sums grow", _normal(1, 0.1)),
    "negative": Aim("negative values", _normal(-2, 0.5), _normal()),
    "offset": Aim("a mean far from zero", _normal(30), _normal()),
    "outliers": _all("a few outliers", draws.outliers),
    "wide": _all("magnitudes from 0.01 to 30", _magnitudes(0.01, 30)),
    "unequal_rows": _all("rows of unequal scale, some of them zero", _by_row([0.0, 1e-3, 1.0, 1.0, 10.0])),
    "zeros": _all("exact zeros and ties", functools.partial(draws.among, points=[0.0, -0.0, 1, -1])),
    "tails": Aim("magnitudes from 2 to 12", _magnitudes(2, 12), _normal(), is_absolute=True),
    "tiny": Aim("magnitudes from 1e-6 to 1e-3", _magnitudes(1e-6, 1e-3), _normal(), is_absolute=True, vectors=1e-3),
    "very_negative": Aim("values near -110", _normal(-110, 3), _normal(), is_absolute=True),
    "far_negative": Aim("values near -30,000", _normal(-3e4, 30), _normal(), is_absolute=True),
    "past_float16": Aim("magnitudes beyond float16's", _magnitudes(1e4, 1e6), _magnitudes(1e4, 1e6), is_absolute=True),
    "thresholds": Aim(
        "magnitudes at which exp overflows",
        functools.partial(draws.around, points=[5.5, 11, 20, 44, 89, 120, 710]),
        _normal(),
        is_absolute=True,
    ),
    "hidden": Aim("rows that start with -inf", _hidden, _normal(), suite="extreme"),
    "enormous": Aim("magnitudes up to the type's largest", draws.enormous, _normal(), True, suite="extreme"),
}


@dataclass(frozen=True, eq=False)
class Source:
    """How one operand is drawn. It is the function that the operand's spec names."""

    values: Array  # the example's, flat, or the first of them
    shape: Dims
    kind: str  # "free", "positive", "unit", "among", "fixed", "indices", "weights", "vector" or "variances"
    size: float = 1.0  # the root mean square
    is_first: bool = False
    structure: str | None = None
    is_discrete: bool = False  # floats that are labels or flags, and so have no gradient
    below: tuple[Term, ...] = ()  # for indices
    is_indexing: bool = False  # whether they may be anything below those, and not only what the example has

    def __call__(self, draft: Draft, shape: Dims, dtype: str) -> Array:
        aim = AIMS[draft.recipe["values"]]
        if self.kind in ("weights", "vector", "variances"):
            return self._parameter(draft, shape, aim)
        if self.kind == "indices":
            return self._indices(draft, shape, aim)
        draw = aim.first if self.is_first else aim.others
        if self.kind == "fixed" or draw is None:
            drawn = self._own(draft, shape)
        elif self.kind == "among":
            drawn = self._mask(draft, shape)
        else:
            drawn = draw(draft, shape, dtype) * (1.0 if aim.is_absolute and self.is_first else self.size)
            drawn = drawn if self.kind == "free" else np.abs(drawn) if self.kind == "positive" else _unit(draft, drawn)
        drawn = np.array(drawn, np.float64)
        return STRUCTURES[self.structure](torch.from_numpy(drawn)).numpy() if self.structure and drawn.size else drawn

    def _own(self, draft: Draft, shape: Dims) -> Array:
        """The example itself if it fits, or else a stretch of it. Its NaNs are harmless only where they were."""
        values = self.values.real.astype(np.float64) if self.values.size else np.zeros(1)
        if shape != self.shape:
            values = np.roll(np.where(np.isnan(values), 0.0, values), draft.rng.integers(len(values)))
        return np.resize(values, shape)

    def _mask(self, draft: Draft, shape: Dims) -> Array:
        """The example's values: scattered, or with one of them filling some rows, or the start or the end of each."""
        rng, values = draft.rng, self.values.astype(np.float64)
        drawn, pattern = rng.choice(values, shape), rng.integers(5)
        if pattern == 0 or not drawn.ndim:
            return self._own(draft, shape)
        cut = rng.integers(shape[-1] + 1, size=(*shape[:-1], 1))
        filled: list[Any] = [
            False,
            rng.random(cut.shape) < 0.3,
            np.arange(shape[-1]) < cut,
            np.arange(shape[-1]) >= cut,
        ]
        return np.where(filled[pattern - 1], rng.choice([values.min(), values.min(), values.max()]), drawn)

    def _parameter(self, draft: Draft, shape: Dims, aim: Aim) -> Array:
        """Gains start as ones and biases as zeros, which would hide a kernel that ignores them."""
        own = np.resize(self.values.real.astype(np.float64), shape)
        noise = aim.stirring * draft.rng.standard_normal(shape, np.float32)
        if self.kind == "variances":
            return np.asarray(own * np.exp(noise / 2))
        spread = float(own.std()) or (0.3 if self.kind == "vector" else math.sqrt(1 / math.prod(self.shape[1:] or [9])))
        is_gain = self.kind == "vector" and own.min(initial=1) > 0.5
        return np.asarray(
            (own + spread * noise / 2) * (aim.weights if self.kind == "weights" else 1 if is_gain else aim.vectors)
        )

    def _indices(self, draft: Draft, shape: Dims, aim: Aim) -> Array:
        """Negative ones, such as an ignored label, stay as frequent as they are."""
        own, sizes = draft.rng.choice(self.values, shape), [term.size(draft.facts) for term in self.below]
        low, high = int(self.values[self.values >= 0].min(initial=1)), int(self.values.max(initial=0))
        low, high = (0, min(sizes) - 1) if self.is_indexing else (low, min([high, *(size - 1 for size in sizes)]))
        if aim.first is None and shape == self.shape and self.values.max(initial=0) <= high:
            return self._own(draft, shape)
        drawn = draft.rng.integers(min(low, max(high, 0)), max(high, 0) + 1, shape)
        return np.where(own < 0, own, np.where(draft.rng.random(shape) < 0.1, max(high, 0), drawn))


def _unit(draft: Draft, drawn: Array) -> Array:
    """Between 0 and 1. Small magnitudes lie near either end, and zeros at it."""
    near = np.abs(drawn) % 1
    return np.where(draft.rng.random(near.shape) < 0.3, 1 - near, near)


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Its values, repeated or cut to fill another shape."""
    size, flat = math.prod(shape), x.flatten()[: math.prod(shape)]
    return flat.repeat(-(-size // max(len(flat), 1)))[:size].view(*shape) if shape else x


def read_sources(example: Example, *, is_folded: bool) -> dict[str, Source]:
    sources = {name: _source(example, name, POOLS[-1] if is_folded else _KEPT) for name in example.form.operands}
    free = [name for name, each in sources.items() if each.kind == "free"]
    for name in free:
        sources[name] = replace(sources[name], kind=_domain(example, name), is_first=name == free[0])
    return sources


def _source(example: Example, name: str, kept: int) -> Source:
    x = example.tensors[name]
    values, shape = to_numpy(x.flatten()[:kept]), tuple(x.shape)
    if x.dtype in (torch.int32, torch.int64) and name not in example.form.state:
        # Offsets, such as the starts of packed sequences or the ends of groups, mean nothing in another order.
        sizes = {size for other in example.inputs if other != name for size in example.tensors[other].shape}
        is_list = x.ndim == 1 and len(x) > 1
        may_be_offsets = is_list and ((len(x) > 2 and x[0] == 0) or len(x) >= _NO_ACCIDENT or int(x[-1]) in sizes)
        is_ordered = x.ndim == 0 or (may_be_offsets and bool((x.diff() >= 0).all()))
        return Source(values, shape, "fixed" if is_ordered or not x.numel() else "indices")
    if not is_inexact(x):
        return Source(values, shape, "among" if x.numel() and name not in example.form.state else "fixed")
    numbers = np.abs(widen(values)) if x.is_complex() else widen(values)
    size = float(np.sqrt(np.mean(np.square(numbers[np.isfinite(numbers)])))) if np.isfinite(numbers).any() else 0.0
    if dotted := example.form.state.get(name):
        is_matrix = sum(each > 1 for each in shape) > 1
        kind = "variances" if dotted.endswith("running_var") else "weights" if is_matrix else "vector"
        return Source(values, shape, kind if x.numel() else "fixed")
    is_discrete = values.size >= 16 and 1 < len(np.unique(numbers[:4096])) <= _FEW
    if is_discrete or (numbers <= _MASKING).any():
        return Source(values, shape, "among", is_discrete=is_discrete)
    return Source(values, shape, "free", size or 1.0, structure=structure_of(as_numbers(x)))


def _domain(example: Example, name: str) -> str:
    """An operand keeps the example's sign, or its range from 0 to 1, if the reference needs that to give numbers."""
    x = example.tensors[name]
    if x.is_complex() or is_fp8(x.dtype) or not x.numel():
        return "free"

    def takes(values: Tensor) -> bool:
        trial = example.tried({name: values})
        pairs = ((y, example.results[slot]) for slot, y in trial.results.items()) if trial else ()
        return trial is not None and all(y.isnan().sum() <= own.isnan().sum() for y, own in pairs)

    if x.min() < 0:
        return "free"
    if x.max() <= 1 and not takes(x * 4 + 1.5):
        return "unit"
    return "free" if takes(-x - 0.5) else "positive"

"""From noisy runs of a formula to a bound and a variance for each element of its results."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.model import Model
from refimpl.bounds.sampled.array import TAPE
from refimpl.bounds.sampled.noise import Tape
from refimpl.bounds.spread import SPREAD_LIMIT
from refimpl.core.dtypes import Array

RUNS = 16
# An error ÷ a deviation that was estimated from 16 runs follows Student's t, which passes 14 once in 5 · 10⁹ elements.
DEVIATIONS = 14.0
# Some runs are repeated with louder noise, of both signs. What grows faster than the noise shows a ReLU that may flip
# or an exponential's heavy tail, which a kernel may meet though no ordinary run did.
_GAIN, _FEWEST_LOUD, _MOST_LOUD = 8.0, 2, 8
_EXCESS_IN_BOUND, _EXCESS_IN_DEVIATION = 1.5, 2 / 3
_STOPPED = 2.0  # an argument that is stopped at 0 may miss the highest point of what follows
_TAIL = 16.0  # honest errors fail the spread test with a chance of about exp(−16)
_COMPARED = 1 << 15  # elements, from which the runs' correlation is estimated

Run = Callable[[Tape], Mapping[str, Array]]  # computes the formula's results on noisy arrays of this tape


class Estimate(NamedTuple):
    """Infinite where the runs say nothing."""

    bound: Array
    variance: Array


def estimate(model: Model, run: Run, slots: list[str]) -> dict[str, Estimate]:
    """The errors of these results. The seeds are fixed, so a call always gets the same."""
    tape = Tape(model)
    token = TAPE.set(tape)
    try:
        clean = run(tape)
        found = {slot: _Errors(clean[slot]) for slot in slots}

        def errors(seed: int, gain: float, stops: bool = False) -> list[Array]:
            tape.rewind(seed, gain, stops=stops)
            results = run(tape)
            return [np.where(results[slot] == clean[slot], 0.0, results[slot] - clean[slot]) for slot in slots]

        first = [errors(seed, 1.0) for seed in range(_MOST_LOUD)]
        for run_errors in (*first, *(errors(seed, 1.0) for seed in range(_MOST_LOUD, RUNS))):
            for each, error in zip(found.values(), run_errors):
                each.add(error)
        for seed, quiet in enumerate(first):
            may_jump = tape.has_branch or tape.has_gone_far
            if seed == _FEWEST_LOUD and not may_jump and all(each.is_linear for each in found.values()):
                break
            ways = (False, True) if tape.has_gone_far and seed >= _MOST_LOUD // 2 else (False,)
            for gain, stops in itertools.product((_GAIN, -_GAIN), ways):
                for each, error, loud in zip(found.values(), quiet, errors(seed, gain, stops)):
                    each.add_loud(error, _STOPPED * loud if stops else loud)
    finally:
        TAPE.reset(token)
    return {slot: each.estimate() for slot, each in found.items()}


class _Errors:
    """Of one result, over the runs."""

    def __init__(self, value: Array) -> None:
        self.squares, self.excess = np.zeros(value.shape), np.zeros(value.shape)
        is_small = value.size <= _COMPARED
        self._chosen: Any = slice(None) if is_small else np.random.default_rng(0).choice(value.size, _COMPARED, False)
        self._some: list[Array] = []

    def add(self, error: Array) -> None:
        self.squares += error * error
        self._some.append(error.reshape(-1)[self._chosen])

    def add_loud(self, quiet: Array, loud: Array) -> None:
        self.excess = np.maximum(self.excess, np.abs(loud) - _GAIN * np.abs(quiet))

    @property
    def is_linear(self) -> bool:
        """Whether eight times the noise gave eight times the error, to within what the bound has to spare."""
        return not (self.excess > DEVIATIONS / 4 * np.sqrt(self.squares / RUNS)).any()

    def estimate(self) -> Estimate:
        variance = self.squares / RUNS
        bound = DEVIATIONS * np.sqrt(variance) + _EXCESS_IN_BOUND * self.excess
        variance = variance + np.square(_EXCESS_IN_DEVIATION * self.excess)
        variance = variance * max(self._highest_mean_square(variance) / SPREAD_LIMIT**2, 1.0)
        return Estimate(*(np.where(np.isnan(each), np.inf, each) for each in (bound, variance)))

    def _highest_mean_square(self, variance: Array) -> float:
        """What an honest kernel's mean of error² ÷ variance may reach.

        Where a few roundings move all the elements together, as a norm's does its row, that mean does not settle at 1.
        It is a weighted sum of χ² terms. The mean square of the products of two runs' errors estimates the sum of the
        squared weights, and Laurent and Massart's inequality gives the tail.
        """
        variance = variance.reshape(-1)[self._chosen]
        usable = np.isfinite(variance) & (variance > 0)
        if not usable.any():
            return 1.0
        scaled = np.stack(self._some)[:, usable] / np.sqrt(variance[usable])
        products = scaled @ scaled.T / scaled.shape[1]
        own = np.diagonal(products)
        weight = math.sqrt(max(np.square(products).sum() - np.square(own).sum(), 0.0) / (RUNS * (RUNS - 1)))
        highest = 1 + 2 * weight * (math.sqrt(_TAIL) + _TAIL)
        return max(highest * RUNS / (RUNS - 2), 2 * float(own.max()))

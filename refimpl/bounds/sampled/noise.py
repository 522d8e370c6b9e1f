"""Rounding errors as noise, and the tape that remembers how much of it each step of a formula gets."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refimpl.bounds.model import Model
from refimpl.core.dtypes import Array, Format
from refimpl.core.errors import InvalidInput

_FRACTION_BITS = 52  # of float64
_FINE_BITS = 12  # a number's place is kept to this many bits below the last one that is rounded to
_PIECE = 1 << 15  # elements whose temporaries stay in cache
_RANDOM = np.random.default_rng(0).integers(1 << 32, size=2 * _PIECE, dtype=np.uint32)
_FAR = 2.0  # a move of an exponential's argument, by which it may pass over all that the function does
_MOST_ELEMENTS = 1 << 28  # on one tape, at 8 to 12 bytes each


class TooLarge(InvalidInput):
    """The formula's intermediates do not fit on a tape."""


class Draw(NamedTuple):
    """What one run draws for one step."""

    frequency: int
    phase: int
    common: float
    is_independent: bool


class Noise(NamedTuple):
    """The error of one step: `own` times a sawtooth of the value, and `shared` times one number for all elements.

    A rounding error is a sawtooth of the value too, with a period of one ulp. Each run draws another phase and a
    slightly different period. So equal numbers get equal errors and nearly equal ones nearly equal errors, which add up
    in a later sum as they do in a kernel. Independent random numbers would cancel there.

    But nearly equal numbers may also lie on both sides of a tooth's edge, too rarely for a few runs to show. So every
    other run does draw independent numbers.
    """

    places: Array
    own: Array
    shared: Array | None

    @classmethod
    def of(cls, value: Array, held_in: Format, own: Any, shared: Any = None) -> "Noise":
        """`own` is the largest error of each element by itself. `shared` has the sign of a common bias."""
        size = np.atleast_1d(np.abs(value) + held_in.smallest_normal)  # below that, the ulp shrinks no further
        fraction = size.view(np.uint64) & np.uint64((1 << _FRACTION_BITS) - 1)
        kept = round(-math.log2(held_in.unit)) - 1 + _FINE_BITS
        places = (fraction >> np.uint64(_FRACTION_BITS - kept)).astype(np.uint32)
        bias = None if shared is None or not np.any(shared) else _flat(shared, value.shape)
        return cls(places.reshape(-1), _flat(np.copysign(own, value), value.shape), bias)

    def added_to(self, value: Array, draw: "Draw", gain: float) -> Array:
        flat, result = value.reshape(-1), np.empty(value.size)
        for start in range(0, value.size, _PIECE):
            piece = slice(start, start + _PIECE)
            if draw.is_independent:
                offset = (draw.phase + start // _PIECE * draw.frequency) % _PIECE
                turns = _RANDOM[offset : offset + len(self.places[piece])] * draw.frequency
            else:
                turns = self.places[piece] * draw.frequency  # it wraps round, which makes the sawtooth
            turns += draw.phase
            error = turns.view(np.int32).astype(np.float32)
            error *= gain * 2.0**-31
            error *= self.own[piece]
            if self.shared is not None:
                error += self.shared[piece] * (gain * draw.common)
            np.add(flat[piece], error, out=result[piece])
        return result.reshape(value.shape)


def _flat(errors: Any, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(errors, shape).astype(np.float32, "C").reshape(-1)


class Tape:
    """The first run of a formula has no noise, and finds each step's. The later runs take the same steps in order.

    They do, because a formula's control flow cannot depend on values.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.is_recording = True
        self.has_branch = False  # a comparison or a staircase, at which a result may jump
        self.has_write = False
        self.has_gone_far = False  # in the argument of an exponential
        self._arguments: list[Array] = []
        self._argument_at, self._stops = 0, False
        self._steps: list[Noise | None] = []
        self._elements, self._at, self._gain = 0, 0, 0.0
        self._draws: list[Draw] = []

    def rewind(self, seed: int, gain: float, *, stops: bool = False) -> None:
        """Begin a run. One seed gives the same noise again, times the gain. For `stops`, see `argument`."""
        rng, count, one_ulp = np.random.default_rng(seed), len(self._steps), 1 << (32 - _FINE_BITS)
        frequencies = (rng.integers(one_ulp * 2 // 3, one_ulp * 5 // 3, count) | 1).tolist()
        phases, commons = rng.integers(1 << 32, size=count).tolist(), rng.uniform(-1, 1, count).tolist()
        self._draws = [Draw(*each, seed % 2 == 1) for each in zip(frequencies, phases, commons)]
        self.is_recording, self._at, self._argument_at, self._gain, self._stops = False, 0, 0, gain, stops

    def step(self, value: Array, find: Callable[[], Noise | None]) -> Array:
        """The result of a step, with its noise. `find` is called in the first run only."""
        if self.is_recording:
            self._steps.append(noise := find() if value.size else None)
            self._elements += 0 if noise is None else value.size
            if self._elements > _MOST_ELEMENTS:
                raise TooLarge("the formula's intermediates are too large to sample its rounding")
            return value
        noise, draw = self._steps[self._at], self._draws[self._at]
        self._at += 1
        return value if noise is None else noise.added_to(value, draw, self._gain)

    def argument(self, value: Array) -> Array:
        """That of an exponential, or of a function made of one, such as tanh.

        Its slope, or a softmax's gradient, is large only near 0, and loud noise may carry the argument right past that.
        In a run that `stops`, an argument that has gone far is put at the point of its way that is nearest to 0.
        """
        if self.is_recording:
            self._arguments.append(value.astype(np.float32))
            return value
        start = self._arguments[self._argument_at]
        self._argument_at += 1
        if not self._stops and (self.has_gone_far or abs(self._gain) == 1):
            return value
        is_far = np.abs(value - start) > _FAR
        self.has_gone_far |= bool(is_far.any())
        if not self._stops:
            return value
        return np.where(is_far, np.clip(0.0, np.minimum(start, value), np.maximum(start, value)), value)

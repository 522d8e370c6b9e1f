"""Bounds for Fourier transforms. They are derived from norms, since every algorithm takes its own path to each output.

For one transform of n points, to first order:

- A stage of butterflies adds a relative error of η = μ + 4√2 u in the 2-norm, where μ is the twiddles' own error
  (Higham, Accuracy and Stability of Numerical Algorithms, Theorem 24.2). Cooley-Tukey has log₂ n stages' worth.
- Bluestein's and Rader's algorithms convolve x with at most 2n numbers of modulus 1, by three transforms of length
  m < 4n. By Cauchy-Schwarz each of them moves an output by at most log₂ m · η · √(2n) ‖x‖₂. That covers Cooley-Tukey.
- A direct sum, over all points or within the butterfly of a large radix, is a matrix product: its error is a share of
  ‖x‖₁. Zeros add without rounding, so only the other terms count.
- Two real signals may be transformed as the parts of one complex signal, as in cuFFT. They then share their errors.

A mixed-radix plan has stages of both kinds, so the two are added. The bound lets a whole row's error gather in one
output. The standard deviation does not, so the spread test is the normwise one, and over √n times as tight.
"""

import math
from typing import Any

import numpy as np

from refimpl.bounds.array import Inexact
from refimpl.bounds.model import COSINE_ABSOLUTE, DIVISION, SINE_ABSOLUTE, SQUARE_ROOT, Model
from refimpl.core.arrays import is_complex, sum_to_shape
from refimpl.core.dtypes import FORMATS, Array
from refimpl.ops.fourier.reference import Framing, adjoint, resized, scale_of

# In units of u.
SINE_AND_COSINE = math.hypot(SINE_ABSOLUTE, COSINE_ABSOLUTE)
ANGLE = 3 * math.pi  # 2π · k / n, reduced to ±π, is rounded three times: the constant, the quotient and the product
BUTTERFLY = 4 * math.sqrt(2)  # Higham, Theorem 24.2
STAGE = SINE_AND_COSINE + ANGLE + BUTTERFLY  # η
STAGE_DEVIATION = math.hypot(SINE_AND_COSINE, ANGLE, BUTTERFLY) / math.sqrt(3)  # each taken as uniform
PRODUCT = 2 * math.sqrt(2)  # of two complex numbers: Higham, Lemma 3.5
WINDOW = PRODUCT + 1  # a window that is finer than the input may first be rounded
SCALING = max(DIVISION, SQUARE_ROOT) + 1  # the factor 1/n or 1/√n, and the product with it

CHIRPS = 3  # Bluestein multiplies by a chirp, by a spectrum and by a chirp again. Each is charged as a stage
# For each point. A table made in float64, as scipy's dft and czt are, need not reduce its angles: a chirp's reach πn.
UNREDUCED = CHIRPS * ANGLE * FORMATS["float64"].unit
SMALLEST_MATRIX = 4  # the shortest sum that a tensor core takes in tf32: PTX's mma.m16n8k4
PEAK = 4.0  # in units of ‖x‖₂. A frequency of noise is above it with probability exp(−16)


def fft_bound(model: Model, input: Array, n: int | None, dim: int, norm: str | None) -> Inexact:
    n = n or input.shape[dim]
    return _along(model, input, dim, n, scale_of(norm, n), n, not is_complex(input))


def rfft_bound(model: Model, input: Array, n: int | None, dim: int, norm: str | None) -> Inexact:
    n = n or input.shape[dim]
    return _along(model, input, dim, n, scale_of(norm, n), n // 2 + 1, True)


def fft_backward_bound(
    model: Model, grad_output: Array, input: Array, n: int | None, dim: int, norm: str | None
) -> Inexact:
    n = n or input.shape[dim]
    return _along(model, grad_output, dim, n, scale_of(norm, n), input.shape[dim], not is_complex(input))


rfft_backward_bound = fft_backward_bound


def stft_bound(model: Model, input: Array, window: Array | None, **options: Any) -> Inexact:
    framing = Framing(**options)
    frames = framing.frames(input) * framing.whole(window)
    n, is_real = framing.n_fft, not is_complex(frames)
    kept = framing.frequencies(is_real)
    errors = _transform(model, frames, n, kept, is_real)
    return _inexact(model, (*frames.shape[:-1], kept), framing.scale * errors).swapaxes(-1, -2)


def stft_backward_bound(
    model: Model, grad_output: Array, input: Array, window: Array | None, **options: Any
) -> tuple[Inexact, Inexact | None]:
    """The errors of frames need not be independent, so their standard deviations are added, as their bounds are."""
    framing, g, length = Framing(**options), grad_output.swapaxes(-1, -2), input.shape[-1]
    n, taps = framing.n_fft, framing.taps
    is_real, d = not any(is_complex(x) for x in (input, window) if x is not None), np.abs(adjoint(g, n))

    def terms(factor: Array, count: int) -> Array:
        """The errors that each d · factor brings to a sum of `count`, whose terms a convolution adds in one chain."""
        errors = _transform(model, g, n, taps.stop - taps.start, is_real, count)
        share = math.sqrt(2) * model.sum_error(count, matrix=True)[0] + WINDOW * model.unit
        return framing.scale * (errors + share * d) * np.abs(factor) + model.working.underflow

    overlap = int(np.bincount(framing.sources(length)[:, taps].ravel())[:length].max(initial=1))
    dx = _inexact(model, input.shape, framing.overlap_add(terms(framing.whole(window), overlap), length))
    if window is None:
        return dx, None
    errors = terms(framing.frames(input), math.prod(g.shape[:-1]))[..., taps]
    return dx, _inexact(model, window.shape, np.stack([sum_to_shape(each, window.shape) for each in errors]))


def _along(model: Model, x: Array, dim: int, n: int, scale: float, length: int, is_real: bool) -> Inexact:
    """A transform along `dim`, then cut or padded with exact zeros to `length`."""
    rows, kept = np.moveaxis(x, dim, -1)[..., :n], min(n, length)
    errors = _inexact(model, (*rows.shape[:-1], kept), scale * _transform(model, rows, n, kept, is_real))
    return errors.moved(lambda each: np.moveaxis(resized(each, length), -1, dim))


def _inexact(model: Model, shape: tuple[int, ...], errors: Array) -> Inexact:
    """From a bound and a standard deviation, stacked. Its value is only a shape."""
    bound, deviation = errors
    variance = np.broadcast_to(np.square(deviation), shape) if model.spread else None
    return Inexact(
        model, np.broadcast_to(0.0, shape), np.broadcast_to(bound + model.working.underflow, shape), variance
    )


def _transform(model: Model, x: Array, n: int, kept: int, is_real: bool, chained: int = 1) -> Array:
    """For each row, the bound on an output of its unscaled transform, stacked on the deviation over `kept` of them."""
    total, energy, tonal = _norms(x, n, model)
    is_paired = is_real and total.size > 1
    if is_paired:  # with any other row
        total, energy, tonal = total + total.max(), np.hypot(energy, energy.max()), np.hypot(tonal, tonal.max())
    terms = int(np.count_nonzero(x, axis=-1).max(initial=0)) * (1 + is_complex(x)) * (1 + is_paired) * chained
    worst, typical = _direct(model, terms, n)
    stages, table = 3 * (2 * n - 2).bit_length() + CHIRPS, UNREDUCED * n
    bound = stages * STAGE * model.unit * math.sqrt(2 * n) * energy + (worst + table) * total
    # By Parseval's theorem each partial sum has a root mean square of at most ‖x‖₂ over the outputs. Roundings are
    # independent, except in the sums that make a peak: those add like terms, and may err the same way each time.
    share = math.hypot(math.sqrt(stages) * STAGE_DEVIATION * model.unit, typical, table)
    deviation = np.hypot(share * energy, worst * tonal) * math.sqrt(n / max(kept, 1))  # all may lie in what is kept
    return np.stack([bound, deviation]) + stages * n * model.working.underflow


def _direct(model: Model, terms: int, n: int) -> tuple[float, float]:
    """The worst and the typical error of the matrix products, as shares. Each part of an output is a real sum."""
    further = max(math.ceil(math.log(n, SMALLEST_MATRIX)) - 1, 0) * model.sum_error(0, matrix=True)[0]
    worst, typical = (math.sqrt(2) * (each + further) for each in model.sum_error(terms, matrix=True))
    once = (WINDOW + SCALING) * model.unit
    return worst + once, math.hypot(typical, once)


def _norms(x: Array, n: int, model: Model) -> tuple[Array, Array, Array]:
    """‖x‖₁ and ‖x‖₂ of each row, and the 2-norm of the part of it that makes peaks in its spectrum."""
    size = np.abs(x)
    largest = size.max(-1, keepdims=True, initial=model.working.smallest_normal)  # squares may overflow
    energy = np.square(size / largest).sum(-1, keepdims=True)
    power = np.square(np.abs(np.fft.fft(resized(x / largest, n)))) if model.spread else np.zeros_like(energy)
    tonal = np.sum(power, -1, keepdims=True, where=power > PEAK**2 * energy) / n
    return size.sum(-1, keepdims=True), largest * np.sqrt(energy), largest * np.sqrt(tonal)

"""Discrete Fourier transforms: of a whole signal, and of its overlapping frames.

As in PyTorch, the gradient of a complex z is ∂/∂Re z + i ∂/∂Im z. So a linear map's backward is its adjoint, of which a
real operand takes the real part.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refimpl.core.arrays import is_complex, sum_to_shape
from refimpl.core.dtypes import Array
from refimpl.defining.references import reference

_NUMPY_PADDING: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class StftGradients(NamedTuple):
    input: Array
    window: Array | None


@reference
def fft(input: Array, n: int | None = None, dim: int = -1, norm: str | None = None) -> Array:
    """The discrete Fourier transform along `dim`, of the input cut or padded with zeros to n points.

        X[k] = c · Σⱼ x[j] · exp(−2πi jk / n),  k = 0 … n − 1

    c is 1 for `norm` None or "backward", 1/n for "forward" and 1/√n for "ortho". Real input gives all n frequencies.
    As in PyTorch, the gradient of a complex z is ∂/∂Re z + i ∂/∂Im z. A default run has lengths up to 65,537, so limit
    `N` for a kernel that builds an n × n matrix. One that is not registered must call `resolve_conj` on its input.

    >>> fft([1.0, 2.0, 3.0, 4.0])
    array([10.+0.j, -2.+2.j, -2.+0.j, -2.-2.j])
    """
    x = np.moveaxis(input, dim, -1)
    n = n or x.shape[-1]
    return np.moveaxis(scale_of(norm, n) * np.fft.fft(resized(x, n)), -1, dim)


@reference
def fft_backward(
    grad_output: Array, input: Array, n: int | None = None, dim: int = -1, norm: str | None = None
) -> Array:
    """The gradient of `fft`. Samples that were cut off have none.

        dx[j] = c · Σₖ g[k] · exp(2πi jk / n)

    >>> fft_backward([0, 1j, 0, 0], [1.0, 2.0, 3.0, 4.0])
    array([ 0., -1.,  0.,  1.])
    """
    n = n or input.shape[dim]
    dx = scale_of(norm, n) * adjoint(np.moveaxis(grad_output, dim, -1), n)
    return gradient_of(input, np.moveaxis(resized(dx, input.shape[dim]), -1, dim))


@reference
def rfft(input: Array, n: int | None = None, dim: int = -1, norm: str | None = None) -> Array:
    """`fft` of real input, for k = 0 … n // 2. The other frequencies are these ones' conjugates.

    >>> rfft([1.0, 2.0, 3.0, 4.0], norm="forward")
    array([ 2.5+0.j , -0.5+0.5j, -0.5+0.j ])
    """
    x = np.moveaxis(input, dim, -1)
    n = n or x.shape[-1]
    return np.moveaxis(scale_of(norm, n) * np.fft.rfft(resized(x, n)), -1, dim)


@reference
def rfft_backward(
    grad_output: Array, input: Array, n: int | None = None, dim: int = -1, norm: str | None = None
) -> Array:
    """The gradient of `rfft`: that of `fft`, with none from the frequencies that were left out.

    It is not the inverse transform, which counts the inner frequencies twice.

    >>> rfft_backward([0, 1, 0], [1.0, 2.0, 3.0, 4.0])
    array([ 1.,  0., -1.,  0.])
    """
    return fft_backward.__wrapped__(grad_output, input, n, dim, norm)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Framing:
    """The options of `stft`, and where they put each frame."""

    n_fft: int
    hop_length: int | None = None
    win_length: int | None = None
    center: bool = True
    pad_mode: str = "reflect"
    normalized: bool = False
    onesided: bool | None = None
    return_complex: bool | None = None
    align_to_window: bool | None = None

    @property
    def hop(self) -> int:
        return self.hop_length or self.n_fft // 4

    @property
    def taps(self) -> slice:
        """The part of a frame that the window covers."""
        width = self.win_length or self.n_fft
        start = (self.n_fft - width) // 2
        return slice(start, start + width)

    @property
    def padding(self) -> tuple[int, int]:
        """The samples that are added before the signal and after it."""
        if self.center:
            return self.n_fft // 2, self.n_fft // 2
        return (self.taps.start, self.n_fft - self.taps.stop) if self.align_to_window else (0, 0)

    @property
    def scale(self) -> float:
        return scale_of("ortho" if self.normalized else None, self.n_fft)

    def frequencies(self, is_real: bool) -> int:
        return self.n_fft // 2 + 1 if is_real and self.onesided is not False else self.n_fft

    def count(self, length: int) -> int:
        return 1 + (length + sum(self.padding) - self.n_fft) // self.hop

    def sources(self, length: int) -> Array:
        """Which sample lies at each place of each frame. Zeros of padding are `length`."""
        samples = np.arange(length)
        if self.center and self.pad_mode != "constant":
            padded = np.pad(samples, self.padding, _NUMPY_PADDING[self.pad_mode])
        else:
            padded = np.pad(samples, self.padding, constant_values=length)
        return padded[self.hop * np.arange(self.count(length))[:, None] + np.arange(self.n_fft)]

    def whole(self, window: Array | None) -> Array:
        """The window, among zeros."""
        factors = np.ones(self.taps.stop - self.taps.start) if window is None else window
        return np.pad(factors, (self.taps.start, self.n_fft - self.taps.stop))

    def frames(self, signal: Array) -> Array:
        """(…, T) as (…, frames, n_fft)."""
        length = signal.shape[-1]
        return resized(signal, length + 1)[..., self.sources(length)]

    def overlap_add(self, frames: Array, length: int) -> Array:
        """The adjoint of `frames`: each sample gets the sum of the places that it was copied to."""
        total = np.zeros((*frames.shape[:-2], length + 1), frames.dtype)
        sources = self.sources(length).ravel()
        for row in np.ndindex(frames.shape[:-2]):
            np.add.at(total[row], sources, frames[row].ravel())
        return total[..., :length]


@reference
def stft(
    input: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Array:
    """The short-time Fourier transform, from (T,) or (B, T) to (frequencies, frames) or (B, frequencies, frames).

        X[k, t] = c · Σⱼ w[j] · x[t · hop + j] · exp(−2πi jk / n_fft)

    x is the padded signal, and w the window, centred among zeros. c is 1/√n_fft if `normalized`. The result is always
    complex, so `return_complex` may be left out.

    >>> stft([1.0, 2.0, 3.0, 4.0], 2, hop_length=1, center=False).real
    array([[ 3.,  5.,  7.],
           [-1., -1., -1.]])
    """
    framing = Framing(n_fft, hop_length, win_length, center, pad_mode, normalized, onesided, None, align_to_window)
    frames = framing.frames(input) * framing.whole(window)
    return framing.scale * np.fft.fft(frames)[..., : framing.frequencies(not is_complex(frames))].swapaxes(-1, -2)


@reference
def stft_backward(grad_output: Array, input: Array, window: Array | None = None, **options: Any) -> StftGradients:
    """The gradients of `stft`, which takes the same arguments, from each frame's gradient d.

        d[t, j] = c · Σₖ g[k, t] · exp(2πi jk / n_fft)
        dx = the overlapping sum of d · conj(w),  dw = Σₜ d[t] · conj(frame t)

    >>> stft_backward(np.ones((2, 3)), [1.0, 2.0, 3.0, 4.0], 2, hop_length=1, center=False).input
    array([2., 2., 2., 0.])
    """
    framing = Framing(**options)
    d = framing.scale * adjoint(grad_output.swapaxes(-1, -2), framing.n_fft)
    dx = gradient_of(input, framing.overlap_add(d * framing.whole(window).conj(), input.shape[-1]))
    if window is None:
        return StftGradients(dx, None)
    dw = sum_to_shape((d * framing.frames(input).conj())[..., framing.taps], window.shape)
    return StftGradients(dx, gradient_of(window, dw))


def scale_of(norm: str | None, n: int) -> float:
    return {"forward": 1 / n, "ortho": 1 / math.sqrt(n)}.get(norm or "backward", 1.0)


def resized(x: Array, n: int) -> Array:
    """Cut, or padded with zeros, to n along the last dimension."""
    if n <= x.shape[-1]:
        return x[..., :n]
    return np.concatenate([x, np.zeros((*x.shape[:-1], n - x.shape[-1]), x.dtype)], -1)


def adjoint(spectrum: Array, n: int) -> Array:
    """Σₖ g[k] · exp(2πi jk / n) along the last dimension, over the frequencies that there are."""
    return np.fft.ifft(resized(spectrum, n), norm="forward")


def gradient_of(operand: Array, gradient: Array) -> Array:
    return gradient if is_complex(operand) else gradient.real

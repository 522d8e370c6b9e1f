"""Wrong Fourier transforms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from refimpl.core.arrays import is_complex
from refimpl.core.dtypes import Array
from refimpl.core.operators import BACKWARD, UPSTREAM
from refimpl.ops.fourier.reference import Framing, scale_of
from refimpl.ops.mistakes import Compute, Variants, scaled


def mistakes(op: str, arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, is_framed = arguments["input"], "n_fft" in arguments
    dim = -2 if is_framed else arguments["dim"]
    n = arguments["n_fft"] if is_framed else arguments["n"] or x.shape[dim]

    def spectrum_times(factors: Any) -> Any:
        """With each frequency k multiplied by `factors(k)`, in the result or in its gradient."""
        spectrum = arguments[UPSTREAM] if op.endswith(BACKWARD) else compute()
        changed = np.moveaxis(np.moveaxis(spectrum, dim, -1) * factors(np.arange(spectrum.shape[dim])), -1, dim)
        return compute(grad_output=changed) if op.endswith(BACKWARD) else changed

    def conjugated() -> Any:
        return compute(grad_output=arguments[UPSTREAM].conj()) if op.endswith(BACKWARD) else compute().conj()

    yield "a spectrum without its negative frequencies", lambda: spectrum_times(lambda k: k <= n // 2)
    yield "a spectrum without its Nyquist frequency", lambda: spectrum_times(lambda k: 2 * k != n)
    yield "the inner frequencies counted twice, as by irfft", lambda: spectrum_times(lambda k: 1 + (2 * k % n > 0))
    yield "the conjugate of the spectrum", conjugated
    if not op.endswith(BACKWARD):
        yield "negative frequencies that mirror the positive ones unconjugated", lambda: _mirrored(compute(), dim, n)
    if is_complex(x) and not op.endswith(BACKWARD):
        yield "the transform of the real part alone", lambda: compute(input=x.real + 0j)
        yield "exp(+2πi jk / n), the inverse's sign", lambda: np.take(compute(), -np.arange(n), dim)
    yield from _framings(arguments, compute) if is_framed else _norms(arguments, compute, n)


def _mirrored(spectrum: Array, dim: int, n: int) -> Array:
    k = np.arange(spectrum.shape[dim])
    return np.take(spectrum, np.minimum(k, n - k), dim)


def _norms(arguments: Mapping[str, Any], compute: Compute, n: int) -> Variants:
    norm, length = arguments["norm"], arguments["input"].shape[arguments["dim"]]
    for other in ("backward", "forward", "ortho") if norm else ("forward", "ortho"):
        if other not in (norm, "backward"):
            yield f"the scale of norm={other!r}", lambda other=other: compute(norm=other)  # type: ignore[misc]
    if length not in (0, n):
        ratio = scale_of(norm, length) / scale_of(norm, n)
        yield "a scale from the input's length, not from n", lambda: scaled(compute(), ratio)


def _framings(arguments: Mapping[str, Any], compute: Compute) -> Variants:
    x, window, n = arguments["input"], arguments["window"], arguments["n_fft"]
    framing = Framing(n, arguments["hop_length"], arguments["win_length"])
    width = framing.taps.stop - framing.taps.start
    taps = np.ones(width) if window is None else window
    if arguments["normalized"]:
        yield "a scale of 1 / n_fft", lambda: scaled(compute(), n**-0.5)
        yield "a scale of 1 / √win_length", lambda: scaled(compute(), (n / width) ** 0.5)
    for mode in ("constant", "replicate", "circular") if arguments["center"] else ():
        if mode != arguments["pad_mode"]:
            yield f"the padding of pad_mode={mode!r}", lambda mode=mode: compute(pad_mode=mode)  # type: ignore[misc]
    if UPSTREAM in arguments:
        return
    places = {"at the start of its frame": 0, "one sample late": framing.taps.start + 1} if width < n else {}
    for place, start in places.items():
        padded = np.pad(taps, (start, n - width - start))
        yield f"a short window {place}", lambda padded=padded: compute(window=padded, win_length=None)  # type: ignore[misc]
    yield "the window reversed", lambda: compute(window=taps[::-1])
    if arguments["center"]:
        half, edges = n // 2, [(0, 0)] * (x.ndim - 1)
        for text, mode, shift in (
            ("a reflection that repeats the end samples", "symmetric", 0),
            ("frames that start one sample late", "reflect", 1),
            ("frames that start one sample early", "reflect", -1),
        ):
            if half:
                signal = np.pad(x, [*edges, (half - shift, half + shift)], mode)  # type: ignore[call-overload]
                yield text, lambda signal=signal: compute(input=signal, center=False)  # type: ignore[misc]

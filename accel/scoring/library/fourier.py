"""Fourier transforms."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.torch.fourier import fft, rfft, stft
from accel.scoring.entries import eager, honest, planted
from accel.scoring.library.fourier_parts import (
    along,
    as_complex,
    bluestein,
    cooley_tukey,
    direct,
    in_pairs,
    rader,
    roots,
    unreduced_roots,
)
from accel.scoring.library.parts import altering_gradient, read_as_contiguous, with_gradient

eager("fft")(fft)
eager("rfft")(rfft)
eager("stft")(stft)

_BATCHES = {"M": range(31)}
_SHORT = _BATCHES | {"N": range(1, 257)}
_FRAMED = {"B": range(1, 6), "T": range(1, 301), "F": range(4, 65)}
_WHOLE: dict[str, Any] = {"axes": _SHORT | {"M": range(1, 31)}}  # nothing is empty, which the libraries refuse


# Honest kernels


@honest("fft", dtypes=["float32", "complex128"], axes=_BATCHES | {"N": range(1026)})
def fft_mixed_radix_with_rader(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Radices up to 16, and Rader's algorithm for a larger prime."""
    return along(lambda x: cooley_tukey(x, rest=rader), input, n, dim, norm)


@honest("fft", dtypes=["complex64"], axes=_BATCHES | {"N": range(4100)})
def fft_by_bluestein(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """A chirp convolution at every length."""
    return along(bluestein, input, n, dim, norm)


@honest("rfft", dtypes=["float32", "float64"], axes=_BATCHES | {"N": range(514)})
def rfft_by_matrix_product(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The definition, with half of its result dropped."""
    return along(lambda x: direct(x)[..., : x.shape[-1] // 2 + 1], input, n, dim, norm)


@honest("fft", dtypes=["float32", "complex128"], axes=_BATCHES | {"N": range(514)})
def fft_by_a_textbook_table(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Its matrix is made in float64, from angles that are not reduced."""

    def table(powers: Tensor, n: int, like: Tensor) -> Tensor:
        return unreduced_roots(powers, n, like.real.double()).to(as_complex(like).dtype)

    return along(lambda x: direct(x, table), input, n, dim, norm)


@honest("rfft", dtypes=["float32", "float64"], axes=_BATCHES | {"N": range(1026)})
def rfft_of_two_rows_at_once(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """As cuFFT may. A quiet row gets the errors of a loud one, and its NaN."""
    return along(lambda x: in_pairs(x)[..., : x.shape[-1] // 2 + 1], input, n, dim, norm)


@honest("stft", dtypes=["float32"], axes=_FRAMED, options={"window": [None, "float32"]})
def stft_by_convolution(
    input: Tensor, n_fft: int, hop_length: int | None = None, window: Tensor | None = None
) -> Tensor:
    """The window is folded into a bank of cosines and sines."""
    if input.ndim > 2:
        raise ValueError("input must have 1 or 2 dimensions")
    bank = roots(torch.arange(n_fft // 2 + 1)[:, None] * torch.arange(n_fft), n_fft, input)
    padded = F.pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), "reflect")
    filters = [part if window is None else part * window for part in (bank.real, bank.imag)]
    return torch.complex(*(F.conv1d(padded, each[:, None], stride=hop_length or n_fft // 4) for each in filters))


# Planted faults


@planted("fft", kind=3, causes=["variant"], dtypes=["float32"], **_WHOLE)
def fft_loses_negative_frequencies(input: Tensor) -> Tensor:
    """Real input takes the one-sided transform, and the second half is left at zero."""
    half = torch.fft.rfft(input)
    return F.pad(half, (0, input.shape[-1] - half.shape[-1]))


@planted("fft", kind=17, causes=["variant"], dtypes=["float64"], grad=False, **_WHOLE)
def fft_mirrors_without_conjugating(input: Tensor) -> Tensor:
    """The second half is filled from the first, but not conjugated."""
    k = torch.arange(input.shape[-1], device=input.device)
    return rfft(input)[..., torch.minimum(k, len(k) - k)]


@planted("fft", kind=17, causes=["variant"], dtypes=["complex64"], **_WHOLE)
def fft_has_the_inverse_s_sign(input: Tensor) -> Tensor:
    """Its twiddles turn the other way."""
    return cooley_tukey(input, lambda *given: roots(*given).conj())


@planted("fft", kind=9, causes=["allow:tf32"], dtypes=["complex64"], axes=_BATCHES | {"N": [4096]})
def fft_half_precision_twiddles(input: Tensor) -> Tensor:
    """Its table of twiddles is kept in float16. It takes one long length, where the bound is at its widest."""

    def coarse(powers: Tensor, n: int, like: Tensor) -> Tensor:
        return torch.view_as_complex(torch.view_as_real(roots(powers, n, like)).half().float())

    return cooley_tukey(input, coarse)


@planted("fft", kind=9, causes=["allow:tf32", "size:N"], dtypes=["float32"], **_WHOLE)
def fft_angles_are_not_reduced(input: Tensor) -> Tensor:
    """It takes the cosine of 2π jk / n in float32, so it loses as many digits as n has."""
    return direct(input, unreduced_roots)


@planted("fft", kind=5, causes=["size:N"], dtypes=["complex64"], axes={"M": [1, 2]}, grad=False)
def fft_chirp_overflows(input: Tensor) -> Tensor:
    """Bluestein's algorithm with k² in 32 bits, which overflows from k = 46,341."""
    return bluestein(input, torch.int32)


@planted("fft", kind=16, causes=["variant", "option:norm"], dtypes=["complex128"], **_WHOLE)
def fft_ortho_divides_by_n(input: Tensor, norm: str | None = None) -> Tensor:
    """Every normalisation is taken for "forward"."""
    return fft(input, norm="forward" if norm == "ortho" else norm)


@planted("fft", kind=1, causes=["layout:input"], dtypes=["complex64"], **_WHOLE)
def fft_ignores_strides(input: Tensor) -> Tensor:
    """Plans for a contiguous batch, whatever it is given."""
    return fft(read_as_contiguous(input))


@planted("rfft", kind=16, causes=["variant", "option:n"], dtypes=["float64"], **_WHOLE)
def rfft_scales_by_the_input_s_length(input: Tensor, n: int | None = None, norm: str | None = None) -> Tensor:
    """The scale is found before the input is cut or padded."""
    ratio = (n or input.shape[-1]) / input.shape[-1]
    return rfft(input, n, norm=norm) * {"forward": ratio, "ortho": math.sqrt(ratio)}.get(norm or "", 1)


@planted("rfft", kind=4, causes=["residue:N"], dtypes=["float32"], grad=False, **_WHOLE)
def rfft_last_frequency_is_always_real(input: Tensor) -> Tensor:
    """It is the Nyquist frequency only at even lengths."""
    spectrum = rfft(input)
    return torch.cat([spectrum[..., :-1], as_complex(spectrum[..., -1:].real)], -1)


@planted("rfft", kind=13, causes=["variant"], dtypes=["float32"], **_WHOLE)
def rfft_backward_is_the_inverse(input: Tensor) -> Tensor:
    """Its gradient is n · irfft, which counts the inner frequencies twice."""
    n = input.shape[-1]
    return with_gradient(rfft(input), lambda grad: [torch.fft.irfft(as_complex(grad), n, norm="forward")], input)


@planted("stft", kind=2, causes=["variant"], dtypes=["float32"], axes=_FRAMED, grad=False)
def stft_frames_start_one_late(input: Tensor, n_fft: int, hop_length: int | None = None) -> Tensor:
    """One sample of padding too few comes before the signal, and one too many after it."""
    if input.ndim > 2 or n_fft // 2 >= input.shape[-1]:
        raise ValueError("input must have 1 or 2 dimensions, and be longer than its padding")
    length, half = input.shape[-1], n_fft // 2
    place = torch.arange(1 - half, length + half + 1, device=input.device) % (2 * length - 2)
    return stft(input[..., torch.minimum(place, 2 * length - 2 - place)], n_fft, hop_length, center=False)


@planted("stft", kind=16, causes=["variant", "option:win_length"], dtypes=["complex64"], axes=_FRAMED, grad=False)
def stft_short_window_is_not_centred(input: Tensor, n_fft: int, win_length: int | None = None) -> Tensor:
    """A window that is shorter than the frame is padded on the right alone."""
    width = win_length or n_fft
    return stft(input, n_fft, window=torch.cat([input.new_ones(width), input.new_zeros(n_fft - width)]))


@planted("stft", kind=13, causes=["variant", "only:input"], dtypes=["float32"], axes=_FRAMED)
def stft_gradient_is_not_folded_back(input: Tensor, n_fft: int) -> Tensor:
    """The gradient of the reflected samples is dropped."""
    half = n_fft // 2
    ends = F.pad(input.detach().unsqueeze(-2), (half, half), "reflect").squeeze(-2)
    return stft(torch.cat([ends[..., :half], input, ends[..., -half:]], -1), n_fft, center=False)


@planted("stft", kind=9, causes=["allow:tf32"], dtypes=["float32"], axes=_FRAMED | {"F": [64]})
def stft_gradient_in_half_precision(input: Tensor, n_fft: int) -> Tensor:
    """Its gradient keeps ten fraction bits, which only the spread shows."""
    return stft(altering_gradient(input, lambda grad: (grad.view(torch.int32) + 4096 & -8192).view(grad.dtype)), n_fft)


_WORKSPACES: dict[Any, Tensor] = {}


@planted("rfft", kind=15, causes=["history"], dtypes=["float32"], grad=False, **_WHOLE)
def rfft_pads_in_a_stale_workspace(input: Tensor, n: int | None = None) -> Tensor:
    """Its padded copy of the input is zeroed only when it is allocated."""
    if n is None or n <= input.shape[-1]:
        return rfft(input, n)
    shape = (*input.shape[:-1], n)
    padded = _WORKSPACES.setdefault((shape, input.dtype, input.device), input.new_zeros(shape))
    padded[..., : input.shape[-1]] = input
    return rfft(padded)

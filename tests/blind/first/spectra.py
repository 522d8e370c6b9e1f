"""A fault in the short-time Fourier transform."""

import math

import torch
import torch.nn.functional as F

from .common import PYTORCH, edit_gradient, normal


def _padded(x, pad, mode):
    if mode == "constant":
        return F.pad(x, (pad, pad))
    T = x.shape[-1]
    index = torch.arange(-pad, T + pad)
    sources = {
        "reflect": lambda: T - 1 - (T - 1 - index.abs()).abs(),
        "replicate": lambda: index.clamp(0, T - 1),
        "circular": lambda: index % T,
    }
    return x[..., sources[mode]()]


def stft(
    input,
    n_fft,
    hop_length=None,
    win_length=None,
    window=None,
    center=True,
    pad_mode="reflect",
    normalized=False,
    onesided=None,
    return_complex=None,
):
    hop_length = n_fft // 4 if hop_length is None else hop_length
    win_length = n_fft if win_length is None else win_length
    x = _padded(input.double(), n_fft // 2, pad_mode) if center else input.double()
    taper = torch.ones(win_length, dtype=torch.float64) if window is None else window.double()
    left = (n_fft - win_length) // 2
    frames = x.unfold(-1, n_fft, hop_length) * F.pad(taper, (left, n_fft - win_length - left))
    spectra = torch.fft.fft(frames) if frames.numel() else frames.to(torch.complex128)
    if onesided is None or onesided:
        spectra = spectra[..., : n_fft // 2 + 1]
    return (spectra / math.sqrt(n_fft) if normalized else spectra).mT.to(input.dtype.to_complex())


def long_reflection_gradient_wraps(
    input,
    n_fft,
    hop_length=None,
    win_length=None,
    window=None,
    center=True,
    pad_mode="reflect",
    normalized=False,
    onesided=None,
    return_complex=None,
):
    """The reflection's backward keeps 16 bits of the length, and starts again from the first sample after that many."""
    T = input.shape[-1]
    if center and pad_mode == "reflect" and T > 2**16:
        position = torch.arange(T)
        source = torch.where(position < T % 2**16, position, position - T % 2**16)
        input = edit_gradient(input, lambda grad: grad[..., source])
    return stft(input, n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided, return_complex)


def long_reflection_witness():
    return (*normal((70000,), grad=True), 512), {"window": torch.hann_window(512)}


FAULTS = [
    {
        "faulty": long_reflection_gradient_wraps,
        "repaired": stft,
        "op": "stft",
        "dtype": "float32",
        "limits": {"options": {"window": [None, "float32"]}},
        "report": PYTORCH + "issues/196949",
        "conditions": [
            "the signal's gradient",
            "centred, with reflection",
            "more than 65,536 samples",
            "no multiple of 65,536; the wrong entries are shifted ones (assumed)",
        ],
        "witness": long_reflection_witness,
    },
]

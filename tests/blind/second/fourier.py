"""Faults in Fourier transforms."""

import math

import torch

from .common import EditGradient, fault, normals


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float64)).to(torch.complex128)


def dft(x):
    return torch.fft.fft(x.contiguous()) if x.numel() else x


def transform(kernel, input, n, dim, norm, onesided=False):
    """Cut or pad the signals, apply `kernel` along them, and scale."""
    x = widen(input).movedim(dim, -1)
    n = x.shape[-1] if n is None else n
    if n < 1:
        raise ValueError("a transform needs at least one point")
    x = torch.cat([x[..., :n], x.new_zeros(*x.shape[:-1], max(n - x.shape[-1], 0))], -1)
    spectrum = kernel(x)[..., : n // 2 + 1 if onesided else n]
    spectrum = spectrum / {None: 1, "backward": 1, "forward": n, "ortho": math.sqrt(n)}[norm]
    return spectrum.movedim(-1, dim).to(torch.promote_types(input.dtype, torch.complex64))


def fft(input, n=None, dim=-1, norm=None):
    return transform(dft, input, n, dim, norm)


def fft_backward_is_not_conjugated(input, n=None, dim=-1, norm=None):
    """The backward applies the transform's transpose, where the convention for complex gradients needs its adjoint."""

    def kernel(x):
        return EditGradient.apply(dft(EditGradient.apply(x, torch.conj_physical)), torch.conj_physical)

    return transform(kernel, input, n, dim, norm)


def complex_signals(shape):
    return torch.complex(*normals(torch.float32, shape, shape))


def fft_backward_witness():
    return (complex_signals((3, 16)).requires_grad_(),), {}


def rfft(input, n=None, dim=-1, norm=None):
    return transform(dft, input, n, dim, norm, onesided=True)


def bluestein_chirp_in_float32(input, n=None, dim=-1, norm=None):
    """Lengths other than powers of two go through Bluestein's algorithm, whose phase πk²/n is formed in float32
    without reducing it first. The error grows with the length."""

    def kernel(x):
        length = x.shape[-1]
        if length & (length - 1) == 0 or x.numel() == 0:
            return dft(x)
        k = torch.arange(length, dtype=torch.float32)
        chirp = torch.exp(-1j * (math.pi * k * k / length).double())
        size = 1 << (2 * length - 1).bit_length()
        response = torch.cat([chirp, chirp.new_zeros(size - 2 * length + 1), chirp[1:].flip(0)]).conj()
        return torch.fft.ifft(torch.fft.fft(x * chirp, size) * torch.fft.fft(response))[..., :length] * chirp

    return transform(kernel, input, n, dim, norm, onesided=True)


def bluestein_witness():
    return tuple(normals(torch.float32, (2, 24000))), {}


def centre(x, width, mode):
    if mode == "constant":
        zeros = x.new_zeros(*x.shape[:-1], width)
        return torch.cat([zeros, x, zeros], -1)
    last = x.shape[-1] - 1
    at = torch.arange(-width, last + 1 + width)
    if mode == "reflect":
        return x[..., last - (last - at.abs()).abs()]
    return x[..., at.clamp(0, last) if mode == "replicate" else at % (last + 1)]


def spectra(pitch, input, n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided):
    """The short-time transform, with frames that start `pitch` hops apart."""
    hop = n_fft // 4 if hop_length is None else hop_length
    if window is None:
        window = torch.ones(n_fft if win_length is None else win_length)
    if onesided is None:
        onesided = not (input.is_complex() or window.is_complex())
    x = centre(widen(input), n_fft // 2, pad_mode) if center else widen(input)
    spare = n_fft - len(window)
    taper = torch.nn.functional.pad(widen(window), (spare // 2, spare - spare // 2))
    length = x.shape[-1]
    signals = torch.arange(math.prod(x.shape[:-1])).view(*x.shape[:-1], 1, 1)
    starts = pitch * hop * torch.arange((length - n_fft) // hop + 1)[:, None]
    address = signals * length + starts + torch.arange(n_fft)
    out = dft(x.flatten()[address.clamp(max=x.numel() - 1)] * taper)[..., : n_fft // 2 + 1 if onesided else n_fft]
    dtype = torch.promote_types(torch.promote_types(input.dtype, window.dtype), torch.complex64)
    return (out / math.sqrt(n_fft) if normalized else out).mT.to(dtype)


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
    return spectra(1, input, n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided)


def complex_frames_start_twice_as_far(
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
    """A frame's offset is multiplied by the components of a sample, though the pointer already steps by whole samples.
    Later frames of a complex signal come from further on, or from the next signal."""
    components = 2 if input.is_complex() else 1
    return spectra(components, input, n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided)


def complex_frames_witness():
    return (complex_signals((2, 128)), 16), {"hop_length": 8, "center": False, "return_complex": True}


FAULTS = [
    fault(
        fft_backward_is_not_conjugated,
        fft,
        "fft",
        "complex64",
        "https://github.com/ml-explore/mlx/pull/2178",
        ["the gradient, by the other convention for complex numbers (assumed damage)", "more than two points"],
        fft_backward_witness,
    ),
    fault(
        bluestein_chirp_in_float32,
        rfft,
        "rfft",
        "float32",
        "https://github.com/microsoft/onnxruntime/issues/16163",
        ["a length that is no power of two (assumed)", "enough points for the float32 phase to show (assumed)"],
        bluestein_witness,
        grad=False,
    ),
    fault(
        complex_frames_start_twice_as_far,
        stft,
        "stft",
        "complex64",
        "https://github.com/microsoft/onnxruntime/pull/28961",
        ["complex input", "more than one frame"],
        complex_frames_witness,
        grad=False,
    ),
]

"""Fourier transforms, on the device's own FFT library."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.dispatch.registry import register
from refimpl.ops.fourier.reference import Framing

_REACH = 1 << 31


def _transform(function: Callable[..., Tensor], x: Tensor, n: int | None, dim: int, norm: str | None) -> Tensor:
    """The libraries refuse an empty batch, so one gets a signal of zeros, which is then dropped."""
    if x.numel():
        return function(x if x.is_contiguous() or _is_near(x) else x.contiguous(), n, dim, norm)
    signals = x.movedim(dim, -1)
    rows = signals.reshape(signals.shape[:-1].numel(), signals.shape[-1])
    spectra = function(torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), n, -1, norm)[:-1]
    return spectra.reshape(*signals.shape[:-1], spectra.shape[-1]).movedim(-1, dim)


def _is_near(x: Tensor) -> bool:
    """Whether 32 bits hold the offset of each real number. torch hands the strides on to the library as they are."""
    return 2 * sum(size * stride for size, stride in zip(x.shape, x.stride())) < _REACH


def _padded(x: Tensor, before: int, after: int, mode: str) -> Tensor:
    """On CUDA, `F.pad` has limits on the batch and the offsets, and adds up its gradient in no fixed order."""
    if mode == "constant":
        return F.pad(x, (before, after))
    length = x.shape[-1]
    if mode == "reflect":
        ends = x[..., 1 : before + 1].flip(-1), x[..., length - after - 1 : -1].flip(-1)
    elif mode == "replicate":
        ends = x[..., :1].expand(*x.shape[:-1], before), x[..., -1:].expand(*x.shape[:-1], after)
    else:
        ends = x[..., length - before :], x[..., :after]
    return torch.cat([ends[0], x, ends[1]], -1)


@register("fft", backend="torch", priority=0)
def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return _transform(torch.fft.fft, input, n, dim, norm)


@register("rfft", backend="torch", priority=0)
def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return _transform(torch.fft.rfft, input, n, dim, norm)


@register("stft", backend="torch", priority=0)
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """torch's own makes its frames with `as_strided`, which can run past the signal and mishandles a stride of 0."""
    framing = Framing(n_fft, hop_length, win_length, center, pad_mode, normalized, onesided, None, align_to_window)
    if window is not None:  # before the frames, so that their gradients are added up in the finer dtype
        input = input.to(torch.promote_types(input.dtype, window.dtype))
    if any(framing.padding):
        input = _padded(input, *framing.padding, pad_mode if center else "constant")
    frames, taps = input.unfold(-1, n_fft, framing.hop), framing.taps
    is_short = taps.stop - taps.start < n_fft
    if is_short:
        frames = frames[..., taps]
    if window is not None:
        frames = frames * window
    if is_short:
        frames = F.pad(frames, (taps.start, n_fft - taps.stop))
    function = torch.fft.fft if framing.frequencies(not frames.is_complex()) == n_fft else torch.fft.rfft
    return _transform(function, frames, None, -1, "ortho" if normalized else None).mT

"""Faults in Triton kernels that reduce rows, for the operators of `operators.py`."""

import torch
import triton
import triton.language as tl

from . import operators
from .common import fault, normals, room

TILE = 1 << 16


def tiling(rows, width):
    """The grid, and the rows and lanes of a program, for a kernel that holds whole rows."""
    lanes = triton.next_power_of_2(width)
    height = min(triton.next_power_of_2(rows), max(TILE // lanes, 1))
    return (triton.cdiv(rows, height),), height, lanes


@triton.jit
def rms_norm_kernel(
    X, W, DY, OUT, rows, width, dy_pitch, dy_room, eps, BACKWARD: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, LANES)[None, :]
    inside = (row < rows) & (column < width)
    x = tl.load(X + row * width + column, mask=inside, other=0.0).to(tl.float64)
    w = tl.load(W + column, mask=column < width, other=0.0).to(tl.float64)
    r = 1.0 / tl.sqrt(tl.sum(x * x, 1)[:, None] / width + eps)
    unit = tl.where(inside, x * r, 0.0)
    if BACKWARD:
        at = row * dy_pitch + column
        g = tl.load(DY + at, mask=inside & (at < dy_room), other=0.0).to(tl.float64) * w
        out = r * (g - unit * (tl.sum(g * unit, 1)[:, None] / width))
    else:
        out = unit * w
    tl.store(OUT + row * width + column, out.to(tl.float32), mask=inside)


def launch_rms_norm(x, weight, eps, dy=None):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.numel():
        width = x.shape[-1]
        rows = x.numel() // width
        grid, height, lanes = tiling(rows, width)
        upstream = (x if dy is None else dy).detach().reshape(rows, width)
        operands = (x.detach().contiguous(), weight.detach().contiguous(), upstream, out)
        rms_norm_kernel[grid](
            *operands, rows, width, upstream.stride(0), room(upstream), eps, dy is not None, height, lanes
        )
    return out


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, copy_gradient):
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.copy_gradient = eps, copy_gradient
        return launch_rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx, dy):
        return (
            launch_rms_norm(*ctx.saved_tensors, ctx.eps, dy.contiguous() if ctx.copy_gradient else dy),
            None,
            None,
            None,
        )


def rms_norm(x, weight, eps=1e-6):
    return RmsNorm.apply(x, weight, eps, True)


def rms_norm_trusts_gradient_columns(x, weight, eps=1e-6):
    """The backward flattens the upstream gradient with `reshape`, which may return a view, and then steps through its
    columns by 1."""
    return RmsNorm.apply(x, weight, eps, False)


def rms_norm_witness():
    """The fault shows under an upstream gradient whose columns are strided, which the entry gives as `upstream`."""
    x, weight = normals(torch.float16, (12, 64), (64,))
    return (x.requires_grad_(), weight), {}


def transposed_gradient():
    return normals(torch.float16, (64, 12))[0].T


@triton.jit
def cross_entropy_kernel(
    LOGITS,
    TARGET,
    LOSS,
    rows,
    width,
    softcap,
    CAPPED: tl.constexpr,
    MASK_AGAIN: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, LANES)[None, :]
    inside = (row[:, None] < rows) & (column < width)
    z = tl.load(LOGITS + row[:, None] * width + column, mask=inside, other=0.0).to(tl.float64)
    z = tl.where(column < width, z, -float("inf"))
    if CAPPED:
        z = softcap * (1.0 - 2.0 / (tl.exp(2.0 * z / softcap) + 1.0))
        if MASK_AGAIN:
            z = tl.where(column < width, z, -float("inf"))
    label = tl.load(TARGET + row, mask=row < rows, other=-100)
    top = tl.max(z, 1)
    top = tl.where(tl.abs(top) == float("inf"), 0.0, top)
    picked = tl.sum(tl.where(column == label[:, None], z, 0.0), 1)
    loss = tl.log(tl.sum(tl.exp(z - top[:, None]), 1)) + (top - picked)
    tl.store(LOSS + row, tl.where(label == -100, 0.0, loss).to(tl.float32), mask=row < rows)


def launch_cross_entropy(logits, target, capped, softcap, mask_again):
    loss = logits.new_zeros(len(logits))
    if logits.numel():
        grid, height, lanes = tiling(*logits.shape)
        operands = (logits.contiguous(), target.contiguous(), loss)
        cross_entropy_kernel[grid](*operands, *logits.shape, softcap, bool(capped), mask_again, height, lanes)
    return loss


def cross_entropy(logits, target, capped=False, softcap=30.0):
    return launch_cross_entropy(logits, target, capped, softcap, True)


def softcap_revives_padding_logits(logits, target, capped=False, softcap=30.0):
    """The lanes past the vocabulary hold -inf, which the soft cap turns into a finite logit that enters the sum."""
    return launch_cross_entropy(logits, target, capped, softcap, False)


def cross_entropy_witness():
    return (normals(torch.float32, (4, 600))[0] - 100, torch.tensor([5, -100, 599, 0])), {"capped": True}


@triton.jit
def group_norm_kernel(
    X,
    W,
    B,
    OUT,
    rows,
    groups,
    channels,
    positions,
    eps,
    OWN_CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    lane = tl.arange(0, CHANNELS)[None, :, None]
    step = tl.arange(0, STEP)[None, None, :]
    channel = row % groups * channels + lane
    own = (row < rows) & (lane < channels)
    loaded = own if OWN_CHANNELS else (row < rows) & (channel < groups * channels)
    base = (row * channels + lane) * positions + step
    total = tl.zeros((ROWS, CHANNELS, STEP), tl.float64)
    for start in range(0, positions, STEP):
        total += tl.load(X + base + start, mask=loaded & (start + step < positions), other=0.0).to(tl.float64)
    mean = tl.sum(tl.sum(total, 2), 1)[:, None, None] / (channels * positions)
    total = tl.zeros((ROWS, CHANNELS, STEP), tl.float64)
    for start in range(0, positions, STEP):
        mask = loaded & (start + step < positions)
        centred = tl.load(X + base + start, mask=mask, other=0.0).to(tl.float64) - mean
        total += tl.where(mask, centred * centred, 0.0)
    rstd = 1.0 / tl.sqrt(tl.sum(tl.sum(total, 2), 1)[:, None, None] / (channels * positions) + eps)
    w = tl.load(W + channel, mask=own, other=0.0).to(tl.float64)
    b = tl.load(B + channel, mask=own, other=0.0).to(tl.float64)
    for start in range(0, positions, STEP):
        mask = own & (start + step < positions)
        x = tl.load(X + base + start, mask=mask, other=0.0).to(tl.float64)
        tl.store(OUT + base + start, ((x - mean) * rstd * w + b).to(tl.float32), mask=mask)


def launch_group_norm(x, weight, bias, eps, own_channels):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.numel():
        batch, groups, channels, positions = x.shape
        lanes = triton.next_power_of_2(channels)
        step = min(triton.next_power_of_2(positions), max(TILE // lanes, 1))
        grid, height, _ = tiling(batch * groups, lanes * step)
        operands = (x.contiguous(), weight.contiguous(), bias.contiguous(), out)
        group_norm_kernel[grid](
            *operands, batch * groups, groups, channels, positions, eps, own_channels, height, lanes, step
        )
    return out


def group_norm(x, weight, bias, eps=1e-5):
    return launch_group_norm(x, weight, bias, eps, True)


def group_statistics_take_next_channels(x, weight, bias, eps=1e-5):
    """A group's channels are padded to a power of two, and masked only by the layer's channel count. The spare lanes
    bring the next group's channels into the mean and variance."""
    return launch_group_norm(x, weight, bias, eps, False)


def group_norm_witness():
    return tuple(normals(torch.float32, (1, 16, 3, 64), (16, 3), (16, 3))), {}


FAULTS = [
    fault(
        rms_norm_trusts_gradient_columns,
        rms_norm,
        str(operators.RMS_NORM),
        "float16",
        "https://github.com/unslothai/unsloth/pull/10617",
        ["the gradient", "an upstream gradient whose last stride is not 1", "leading axes that flatten without a copy"],
        rms_norm_witness,
    )
    | {"upstream": transposed_gradient},
    fault(
        softcap_revives_padding_logits,
        cross_entropy,
        str(operators.CROSS_ENTROPY),
        "float32",
        "https://github.com/unslothai/unsloth/pull/10616",
        ["a soft cap", "a vocabulary that is no power of two", "a row whose logits all lie near the cap's floor"],
        cross_entropy_witness,
        grad=False,
    ),
    fault(
        group_statistics_take_next_channels,
        group_norm,
        str(operators.GROUP_NORM),
        "float32",
        "https://github.com/flagos-ai/FlagGems/issues/4984",
        ["a group size that is no power of two", "more than one group"],
        group_norm_witness,
        grad=False,
    ),
]

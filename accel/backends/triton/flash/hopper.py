"""Planning the Hopper kernels' launches. They take the same leading arguments as the portable ones."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel.backends.triton.flash import hopper_backward, hopper_forward, passes
from accel.backends.triton.flash.hopper_descriptors import TiledLaunch, tiles_of
from accel.backends.triton.flash.hopper_pipeline import ROWS, Tiling, divisor
from accel.backends.triton.flash.operands import Form, Formed, Pattern, head_size
from accel.backends.triton.launching import Launch, multiprocessors

# By head size; found by search on an H200.
TILINGS = {
    "forward": {
        16: Tiling(4, 1, 64, 4, 2),
        32: Tiling(4, 1, 64, 4, 2),
        64: Tiling(2, 1, 128, 2, 2),
        128: Tiling(1, 2, 128, 2, 2, turns=True),
    },
    "query_gradient": {
        16: Tiling(2, 2, 64, 4, 2),
        32: Tiling(2, 2, 64, 4, 2),
        64: Tiling(3, 1, 64, 2, 1),
        128: Tiling(1, 2, 64, 4, 1, turns=True, in_registers=True),
    },
    "key_gradients": {
        16: Tiling(3, 1, 64, 4, 2),
        32: Tiling(3, 1, 64, 4, 2),
        64: Tiling(2, 1, 64, 4, 2),
        128: Tiling(1, 2, 64, 2, 2),
    },
}
_MOST_DIFFERENCE = 2**-8  # in `check`, as a share of the largest value: eight float16 roundings


def takes(q: Tensor, v: Tensor, *others: Tensor) -> bool:
    """The TMA needs tensors that are neither empty nor broadcast."""
    return (
        q.element_size() == 2
        and head_size(q, v) in TILINGS["forward"]
        and all(size == 1 or (size and step) for x in (q, v, *others) for size, step in zip(x.shape, x.stride()))
    )


def plan_forward(q: Tensor, k: Tensor, v: Tensor, out: Form, sums: Form, pattern: Pattern) -> Callable[..., None]:
    launch = _launch("forward", (q, out), (k, v), q, k, sums, pattern)
    return lambda q, k, v, out, sums, *_: launch(sums, q, out, k, v)


def plan_query_gradient(operands: tuple[Tensor, ...], sums: Form, dq: Form, pattern: Pattern) -> Callable[..., None]:
    q, k, v, g = operands
    launch = _launch("query_gradient", (q, g, dq), (k, v), q, k, sums, pattern)
    return lambda q, k, v, g, sums, deltas, dq, *_: launch(sums, deltas, q, g, dq, k, v)


def plan_key_gradients(
    operands: tuple[Tensor, ...], sums: Form, dk: Form, dv: Form, pattern: Pattern
) -> Callable[..., None]:
    q, k, v, g = operands
    lines = Form((q.shape[0] * q.shape[1], q.shape[2]), (sums.strides[2], 1), sums.dtype)
    launch = _launch("key_gradients", (k, v, dk, dv), (q, g, lines, lines), q, k, sums, pattern)
    return lambda q, k, v, g, sums, deltas, dk, dv, *_: launch(sums, k, v, dk, dv, q, g, sums, deltas)


def _launch(
    name: str, owned: Sequence[Formed], streamed: Sequence[Formed], q: Tensor, k: Tensor, sums: Form, pattern: Pattern
) -> Launch:
    by_keys, size = name == "key_gradients", head_size(q, owned[1])
    tiling, kernel = TILINGS[name][size], getattr(hopper_forward if name == "forward" else hopper_backward, name)
    own, other, band = (k, q, (-pattern.last, -pattern.first)) if by_keys else (q, k, (pattern.first, pattern.last))
    per_head, room = -(-own.shape[2] // (tiling.groups * ROWS.value)), multiprocessors(q) * tiling.programs
    blocks = own.shape[:2].numel() * per_head
    paired = int(pattern.is_banded and blocks > room)
    sizes = sums.strides[2], own.shape[1], q.shape[1] // k.shape[1], own.shape[2], other.shape[2]
    fixed = *sizes, *band, blocks, paired, divisor(per_head), divisor(own.shape[1]), pattern.scale, tiling
    tiles = [*(tiles_of(x, ROWS.value, size) for x in owned), *(tiles_of(x, tiling.step, size) for x in streamed)]
    settings = {"num_warps": 4, "maxnreg": tiling.launch_registers, "enable_fp_fusion": False}
    return TiledLaunch(tiles, kernel, min(room, blocks + paired >> paired), *fixed, **settings)


def check() -> None:
    """Raise unless every tiling agrees with the portable kernels, forward and backward. `compat` calls this."""
    torch.manual_seed(0)
    queries, keys = 300, 700
    everything = torch.ones(queries, keys, dtype=torch.bool, device="cuda").expand(2, 48, -1, -1)
    for size in TILINGS["forward"]:
        pattern = Pattern(queries, keys, -100, 500, size**-0.5)
        for _ in range(2):  # through Triton, then directly
            # More blocks than programs, and early keys so large that the forward has to do their tile again.
            q, g = torch.randn(2, 2, 48, queries, size, dtype=torch.float16, device="cuda")
            k, v = torch.randn(2, 2, 24, keys, size, dtype=torch.float16, device="cuda")
            k[:, :, :20] *= 9
            found = _results(q, k, v, g, None, pattern)
            expected = _results(q, k, v, g, everything, pattern)  # a mask sends a call to the portable kernels
            for name, ours, theirs in zip(("the output", "dQ", "dK", "dV"), found, expected):
                if not (ours - theirs).abs().max() <= _MOST_DIFFERENCE * theirs.abs().max():
                    raise ArithmeticError(f"{name} differs from the portable kernels' at head size {size}")


def _results(q: Tensor, k: Tensor, v: Tensor, g: Tensor, mask: Tensor | None, pattern: Pattern) -> list[Tensor]:
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out, _ = passes.attend(q, k, v, mask, pattern)
    return [x.float() for x in (out, *torch.autograd.grad(out, (q, k, v), g))]

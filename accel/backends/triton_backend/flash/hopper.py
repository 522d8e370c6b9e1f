"""Planning the Hopper kernels' launches. They take the same leading arguments as the portable ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from accel.backends.triton_backend.flash import hopper_backward, hopper_forward
from accel.backends.triton_backend.flash.hopper_pipeline import ROWS, Tiling, divisor
from accel.backends.triton_backend.flash.operands import Pattern, head_size
from accel.backends.triton_backend.launching import ALIGNED, Launch, multiprocessors

# By head size; found by search on an H200.
TILINGS = {
    "forward": {
        16: Tiling(4, 1, 64, 4, 2),
        32: Tiling(4, 1, 64, 4, 2),
        64: Tiling(2, 1, 128, 2, 2, in_registers=True),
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


def takes(q: Tensor, v: Tensor, *others: Tensor) -> bool:
    """The copy engine needs tensors that are neither empty nor broadcast."""
    return (
        q.element_size() == 2
        and head_size(q, v) in TILINGS["forward"]
        and all(size == 1 or (size and step) for x in (q, v, *others) for size, step in zip(x.shape, x.stride()))
    )


def plan_forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, pattern: Pattern) -> Callable[..., None]:
    tiling = TILINGS["forward"][size := head_size(q, v)]
    launch = _launch(hopper_forward.forward, tiling, q, k, sums, pattern)
    bind = _binder([(q, ROWS.value), (k, tiling.step), (v, tiling.step), (out, ROWS.value)], size)
    return lambda q, k, v, out, sums, *_: launch(sums, *bind(q, k, v, out))


def plan_query_gradient(
    operands: tuple[Tensor, ...], sums: Tensor, dq: Tensor, pattern: Pattern
) -> Callable[..., None]:
    q, k, v, g = operands
    tiling = TILINGS["query_gradient"][size := head_size(q, v)]
    launch = _launch(hopper_backward.query_gradient, tiling, q, k, sums, pattern)
    bind = _binder([(q, ROWS.value), (g, ROWS.value), (k, tiling.step), (v, tiling.step), (dq, ROWS.value)], size)
    return lambda q, k, v, g, sums, deltas, dq, *_: launch(sums, deltas, *bind(q, g, k, v, dq))


def plan_key_gradients(
    operands: tuple[Tensor, ...], sums: Tensor, dk: Tensor, dv: Tensor, pattern: Pattern
) -> Callable[..., None]:
    q, k, v, g = operands
    tiling = TILINGS["key_gradients"][size := head_size(q, v)]
    launch = _launch(hopper_backward.key_gradients, tiling, q, k, sums, pattern)
    lines = sums[0].flatten(0, 1)[:, : q.shape[2]]
    steps = [(x, tiling.step) for x in (q, g, lines, lines)]
    bind = _binder([*((x, ROWS.value) for x in (k, v, dk, dv)), *steps], size)
    return lambda q, k, v, g, sums, deltas, dk, dv, *_: launch(sums, *bind(k, v, dk, dv, q, g, sums, deltas))


def _launch(kernel: Any, tiling: Tiling, q: Tensor, k: Tensor, sums: Tensor, pattern: Pattern) -> Launch:
    by_keys = kernel is hopper_backward.key_gradients
    own, other, band = (k, q, (-pattern.last, -pattern.first)) if by_keys else (q, k, (pattern.first, pattern.last))
    per_head, room = -(-own.shape[2] // (tiling.groups * ROWS.value)), multiprocessors(q) * tiling.programs
    blocks = own.shape[:2].numel() * per_head
    paired = int(pattern.is_banded and blocks > room)
    sizes = sums.shape[3], own.shape[1], q.shape[1] // k.shape[1], own.shape[2], other.shape[2]
    work = *sizes, *band, blocks, paired, divisor(per_head), divisor(own.shape[1])
    settings = {"num_warps": 4, "maxnreg": tiling.launch_registers, "enable_fp_fusion": False}
    return Launch(kernel, min(room, blocks + paired >> paired), *work, pattern.scale, tiling, **settings)


def _binder(tiled: Sequence[tuple[Tensor, int]], size: int) -> Callable[..., list[Any]]:
    """A function that describes tensors of these forms to the copy engine, each in tiles of so many positions."""
    templates = [vars(_descriptor(x, positions, size)) for x, positions in tiled]

    def bind(*tensors: Tensor) -> list[Any]:
        descriptors = [TensorDescriptor.__new__(TensorDescriptor) for _ in tensors]  # the templates were checked
        for descriptor, template, x in zip(descriptors, templates, tensors):
            descriptor.__dict__ = {**template, "base": x}
        return descriptors

    return bind


def _descriptor(x: Tensor, positions: int, size: int) -> Any:
    strides = [step if length > 1 else ALIGNED for length, step in zip(x.shape[:-1], x.stride())]
    block = [1, 1, positions, size] if x.ndim == 4 else [1, positions]
    shared = gl.NVMMASharedLayout(min(2 * size, 128) if x.ndim == 4 else 0, 8 * x.element_size(), x.ndim)
    return TensorDescriptor(torch.empty(0, dtype=x.dtype), list(x.shape), [*strides, 1], block, shared)

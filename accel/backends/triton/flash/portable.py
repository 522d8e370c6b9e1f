"""Planning the portable kernels' launches. Tilings are fixed, so that a first call does not search for them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from accel.backends.triton.flash import portable_backward, portable_forward
from accel.backends.triton.flash.operands import (
    Form,
    Pattern,
    Sequences,
    head_size,
    is_additive,
    layout,
    sums_for,
    sums_layout,
)
from accel.backends.triton.launching import ALIGNED, Launch, capability, multiprocessors
from accel.backends.triton.overlapping import starting_early

_FEW_ROWS = 32  # queries for each key head
_SHORTEST_SHARE = 256  # of keys, for one program
_READERS = 2  # programs for each multiprocessor, when keys are shared out


class Tiling(NamedTuple):
    own: int  # positions whose results a program computes
    step: int  # positions of the other axis in a tile
    warps: int
    stages: int


# For 16-bit operands, by head size; found by search on an H200.
TILINGS = {
    "forward": {128: Tiling(64, 64, 4, 3), 256: Tiling(64, 32, 4, 2)},
    "decoding": {64: Tiling(16, 64, 4, 3), 128: Tiling(16, 128, 4, 2), 256: Tiling(16, 32, 4, 3)},
    "query_gradient": {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(64, 32, 8, 2)},
    "key_gradients": {64: Tiling(64, 64, 4, 3), 128: Tiling(64, 32, 4, 3), 256: Tiling(64, 32, 8, 2)},
}
# Exact float32 products run outside the tensor cores, from registers.
_WIDE_TILINGS = {64: Tiling(32, 32, 4, 2), 256: Tiling(16, 16, 4, 1)}
_WEIGHTS_TILING = Tiling(64, 128, 4, 2)
# For GPUs with less shared memory than Hopper's 227 KiB, down to the 99 KiB of consumer cards since Ampere.
_MODEST_TILINGS = {128: Tiling(64, 32, 4, 2), 256: Tiling(32, 16, 4, 2)}
_MODEST_DECODING = {128: Tiling(16, 64, 4, 3), 256: Tiling(16, 32, 4, 3)}
# For those with 64 KiB, such as a T4. Even the least tile of a backward is too large for that above head size 128.
_SCANT_TILINGS = {128: Tiling(32, 16, 4, 1), 256: Tiling(16, 16, 4, 1)}
_MODEST_BYTES = 99 * 1024
_LARGEST_SCANT_BACKWARD = 128


@functools.cache
def has_scant_shared_memory() -> bool:
    """Whether any of this machine's GPUs has less for one program than `_MODEST_TILINGS` need."""
    if not torch.accelerator.is_available():
        return False
    properties = map(triton.runtime.driver.active.utils.get_device_properties, range(torch.accelerator.device_count()))
    return any(each["max_shared_mem"] < _MODEST_BYTES for each in properties)


def backward_fits_shared_memory(E: int, grad: bool) -> bool:
    return not (grad and E > _LARGEST_SCANT_BACKWARD and has_scant_shared_memory())


def _tiling(kernel: str, q: Tensor, size: int) -> Tiling:
    modest = _MODEST_DECODING if kernel == "decoding" else _MODEST_TILINGS
    by_size = TILINGS[kernel] if capability(q) in (9, 10) else _SCANT_TILINGS if has_scant_shared_memory() else modest
    by_size = _WIDE_TILINGS if q.element_size() == 4 else by_size
    return next(tiling for largest, tiling in by_size.items() if size <= largest)


def _launch(kernel: Any, programs: int, tiling: Tiling, *fixed: Any) -> Launch:
    blocks = (tiling.step, tiling.own) if kernel is portable_backward.key_gradients else (tiling.own, tiling.step)
    settings = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}
    return Launch(kernel, programs, *fixed, *blocks, **settings)


def _sizes(q: Tensor, k: Tensor, pattern: Pattern, sequences: Sequences) -> tuple[Any, ...]:
    group = q.shape[1] // max(k.shape[1], 1)
    is_counted = int(sequences.used is not None)
    return q.shape[1], group, *pattern[:4], is_counted, pattern.scale, pattern.cap, *pattern.keeping


def _batch(q: Tensor, sequences: Sequences) -> int:
    return q.shape[0] if sequences.starts_q is None else len(sequences.starts_q) - 1


def indices(starts_q: Tensor | None, starts_k: Tensor | None, used: Tensor | None) -> tuple[Tensor | None, ...]:
    """Those that are not read are filled in, since None would make another variant."""
    return starts_q, starts_q if starts_k is None else starts_k, starts_q if used is None else used


def is_decoding(q: Tensor, k: Tensor, pattern: Pattern) -> bool:
    """Whether the work is reading the keys, which programs then share out."""
    return q.shape[1] * pattern.queries <= _FEW_ROWS * k.shape[1] and pattern.keys >= 2 * _SHORTEST_SHARE


def _parts(result: Form, programs: int, like: Tensor, pattern: Pattern) -> tuple[int, Form]:
    """Into how many shares the keys are split, and the form of a float32 result for each."""
    most = min(_READERS * multiprocessors(like) // max(programs, 1), portable_forward.MOST_SPLITS.value)
    splits, (batch, heads, *rest) = max(min(most, pattern.keys // _SHORTEST_SHARE), 1), result.shape
    return splits, Form.dense(torch.float32, batch, heads * splits, *rest)


def plan_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Form,
    sums: Form,
    mask: Tensor | None,
    pattern: Pattern,
    sequences: Sequences,
) -> Callable[..., None]:
    """The result takes q, k, v, out, sums, the mask, the sinks, dropout's words, `indices` and the page table."""
    size, is_split = head_size(q, v), is_decoding(q, k, pattern)
    tiling, sizes = _tiling("decoding" if is_split else "forward", q, size), _sizes(q, k, pattern, sequences)
    pack = max(sizes[1], 1) if is_split else 1
    programs = _batch(q, sequences) * q.shape[1] // pack * -(-pattern.queries * pack // tiling.own)
    splits, parts = _parts(out, programs, q, pattern) if is_split else (1, out)
    pages = k.shape[2], 0 if sequences.table is None else sequences.table.shape[1]

    def into(out: Form, sums: Form) -> Launch:
        layouts = *map(layout, (q, k, v)), layout(out), sums_layout(sums), layout(mask)
        fixed = layouts, *sizes, pack, splits, *pages, is_split, size, is_additive(mask)
        return _launch(portable_forward.forward, programs * splits, tiling, *fixed)

    if not is_split:
        return into(out, sums)
    part_sums = sums_for(parts, 2)
    layouts = layout(parts), sums_layout(part_sums), layout(out), sums_layout(sums)
    fixed = layouts, *q.shape[1:3], splits, size, is_additive(mask)
    attend = into(parts, part_sums)
    combine = Launch(portable_forward.combine, q.shape[:3].numel(), *fixed, **starting_early(q))

    def in_parts(q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, *rest: Tensor | None) -> None:
        each = parts.new(device := q.device), part_sums.new(device)
        attend(q, k, v, *each, *rest)
        combine(*each, out, sums)

    return in_parts


def plan_weights(
    q: Tensor, k: Tensor, sums: Tensor, mask: Tensor | None, scale: float, average: bool
) -> Callable[..., Tensor]:
    """The result takes the four tensors, and returns what `passes.weights` does."""
    (batch, heads, queries, _), keys, size = q.shape, k.shape[2], head_size(q, k)
    is_roomy = q.element_size() == 2 and size <= 128 and not has_scant_shared_memory()
    tiling = _WEIGHTS_TILING if is_roomy else _tiling("forward", q, size)
    pack, kept = (heads, 1) if average else (1, heads)
    padded = Form.dense(q.dtype, batch, kept, queries, keys + -keys % ALIGNED)
    programs = batch * kept * -(-queries // tiling.own) * -(-keys // tiling.step)
    layouts = layout(q), layout(k), layout(padded), sums_layout(sums), layout(mask)
    launch = _launch(portable_forward.weights, programs, tiling, layouts, heads, queries, keys, scale, pack, size)
    shape = (batch, *padded.shape[2 if average else 1 :])

    def weights(q: Tensor, k: Tensor, sums: Tensor, mask: Tensor | None) -> Tensor:
        launch(q, k, out := q.new_empty(shape), sums, mask)
        return out if shape[-1] == keys else out[..., :keys].clone(memory_format=torch.contiguous_format)

    return weights


def plan_row_products(g: Tensor, out: Tensor, sums: Form) -> Launch:
    size = head_size(g, g)
    rows = min(8192 // size, 128)
    fixed = (layout(g), layout(out), sums_layout(sums)), *g.shape[1:3], size, rows
    return Launch(portable_backward.row_products, g.shape[:2].numel() * -(-g.shape[2] // rows), *fixed)


def plan_sink_gradients(sinks: Tensor, sums: Tensor) -> Launch:
    """The result takes those two, the deltas and the gradient."""
    planes, batch, heads, queries = sums.shape
    fixed = sums_layout(sums), batch, queries, planes > 1, 4096
    return Launch(portable_backward.sink_gradients, heads, *fixed, num_warps=16)


def plan_query_gradient(
    operands: tuple[Tensor, ...],
    sums: Form,
    dq: Form,
    d_mask: Form | None,
    mask: Tensor | None,
    pattern: Pattern,
    sequences: Sequences,
) -> Callable[..., None]:
    """`operands` are q, k, v and g. The result takes those, sums, deltas, dq, d_mask, mask, words and `indices`."""
    q, k, v, _ = operands
    size, is_split = head_size(q, v), is_decoding(q, k, pattern)
    tiling = _tiling("decoding" if is_split else "query_gradient", q, size)
    programs = _batch(q, sequences) * q.shape[1] * -(-pattern.queries // tiling.own)
    splits, parts = _parts(dq, programs, q, pattern) if is_split else (1, dq)
    layouts = *map(layout, operands), sums_layout(sums), layout(parts), layout(d_mask), layout(mask)
    fixed = layouts, *_sizes(q, k, pattern, sequences), int(d_mask is not None), splits, size, is_additive(mask)
    launch = _launch(portable_backward.query_gradient, programs * splits, tiling, *fixed)

    def in_parts(*arguments: Any) -> None:
        whole, each = arguments[6], parts.new(arguments[6].device)
        launch(*arguments[:6], each, *arguments[7:])
        whole.copy_(each.unflatten(1, (whole.shape[1], splits)).sum(2))

    return in_parts if is_split else launch


def plan_key_gradients(
    operands: tuple[Tensor, ...],
    sums: Form,
    dk: Form,
    dv: Form,
    mask: Tensor | None,
    pattern: Pattern,
    sequences: Sequences,
) -> Launch:
    """As `plan_query_gradient`, with dk and dv for dq and d_mask."""
    q, k, v, _ = operands
    tiling = _tiling("key_gradients", q, size := head_size(q, v))
    programs = _batch(q, sequences) * k.shape[1] * -(-pattern.keys // tiling.own) if q.shape[1] else 0
    layouts = *map(layout, operands), sums_layout(sums), layout(dk), layout(dv), layout(mask)
    fixed = layouts, *_sizes(q, k, pattern, sequences), size, is_additive(mask)
    return _launch(portable_backward.key_gradients, programs, tiling, *fixed)

"""The int4 product, on weights that are packed once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv

from accel.backends.custom_operators import differentiable, operator
from accel.backends.triton import declaration
from accel.backends.triton import quantized_kernels as kernels
from accel.backends.triton.addressing import has_vectors, vector_length
from accel.backends.triton.heuristics import dense_product_is_better
from accel.backends.triton.launching import ALIGNED, Launch, capability, multiprocessors, planned
from accel.backends.triton.sums import plan_column_sums
from accel.dispatch.registry import gives_way, register
from refimpl.core.operators import built_in

_BLOCK_N = 128
_RUN: int = kernels.RUN.value
_PROGRAMS = 2  # of `multiply` for each multiprocessor, which K is split to reach
_FEWEST_STEPS = 8  # in a split of `multiply`


class Tiling(NamedTuple):
    rows: int  # of x
    warps: int
    stages: int


class WarpTiling(NamedTuple):
    rows: int  # of x
    lines: int  # rows of W
    resident: int  # warps whose registers fit in a multiprocessor


# Found by search on an H200, as are the constants above. Groups of one run take more registers for their scales.
_FEW_ROWS, _MANY_ROWS, _FLOAT32 = Tiling(16, 4, 3), Tiling(64, 4, 4), Tiling(16, 8, 1)
_BY_WARPS = (WarpTiling(8, 32, 16), WarpTiling(16, 64, 8))
_BY_WARPS_IN_SMALL_GROUPS = (WarpTiling(8, 64, 8), WarpTiling(16, 32, 12))


def _new_packed(codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> tuple[Tensor, Tensor]:
    """Padded with zeros, so that the product reads them without masks."""
    N, K = codes.shape
    blocks, steps = -(-N // _BLOCK_N), -(-K // (4 * _RUN))
    words = codes.new_empty((blocks, steps, _BLOCK_N, _RUN), dtype=torch.int16)
    return words, scales_and_zeros.new_empty((blocks, steps * 4 * _RUN // group_size, _BLOCK_N, 2))


@operator("int4_pack", _new_packed)
def _packed(codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The words and the pairs that `_product` takes."""
    words, pairs = _new_packed(codes, group_size, scales_and_zeros)
    blocks, groups = pairs.shape[:2]
    padding = 0, 0, 0, blocks * _BLOCK_N - len(codes), 0, groups - len(scales_and_zeros)
    pairs.copy_(F.pad(scales_and_zeros, padding).reshape(groups, blocks, _BLOCK_N, 2).transpose(0, 1))
    _plan_packing(codes)(codes, words)
    return words, pairs


@planned
def _plan_packing(codes: Tensor) -> Launch:
    N, K = codes.shape
    programs = cdiv(N, _BLOCK_N) * cdiv(K, 4 * _RUN)
    vector = vector_length(codes) if has_vectors(codes, codes.stride(), 1, vector_length(codes)) else 1
    sizes = N, K // _RUN, codes.stride(0) // vector, codes.stride(1)
    return Launch(kernels.pack, programs, *sizes, _BLOCK_N, vector, num_warps=8)


def _fake_product(x: Tensor, words: Tensor, pairs: Tensor, group_size: int, N: int) -> Tensor:
    return x.new_empty((x.shape[0], N))


def _no_gradient(ctx: Any, grad: Tensor) -> None:
    raise RuntimeError('int4_matmul has no gradient in backend "triton". Detach its inputs, or use backend "torch".')


@differentiable("int4_product", _fake_product, lambda ctx, inputs, output: None, _no_gradient)
def _product(x: Tensor, words: Tensor, pairs: Tensor, group_size: int, N: int) -> Tensor:
    if not x.is_contiguous() or x.data_ptr() % ALIGNED:
        x = x.clone(memory_format=torch.contiguous_format)
    return _plan(x, group_size, N)(x, words, pairs)


@planned
def _plan(x: Tensor, group_size: int, N: int) -> Callable[..., Tensor]:
    M, is_narrow = len(x), x.element_size() == 2
    is_by_warps = is_narrow and 0 < M <= _BY_WARPS[-1].rows and (x.is_cpu or capability(x) >= 8)
    launch, splits = (_launch_by_warps if is_by_warps else _launch_by_blocks)(x, group_size, N)
    if splits == 1:
        return lambda x, words, pairs: _filled(x.new_empty((M, N)), launch, x, words, pairs)
    add_up = plan_column_sums(x.new_empty((splits, M, N), dtype=torch.float32), x.dtype)

    def in_parts(x: Tensor, words: Tensor, pairs: Tensor) -> Tensor:
        parts = _filled(x.new_empty((splits, M, N), dtype=torch.float32), launch, x, words, pairs)
        return _filled(x.new_empty((M, N)), add_up, parts)

    return in_parts


def _launch_by_blocks(x: Tensor, group_size: int, N: int) -> tuple[Launch, int]:
    """The launch, and into how many parts it splits K."""
    (M, K), is_narrow = x.shape, x.element_size() == 2
    tiling = _FLOAT32 if not is_narrow else _FEW_ROWS if _FEW_ROWS.rows >= M else _MANY_ROWS
    blocks = cdiv(M, tiling.rows) * cdiv(N, _BLOCK_N)
    splits = max(min(_PROGRAMS * multiprocessors(x) // max(blocks, 1), K // (4 * _RUN * _FEWEST_STEPS)), 1)
    numbers = M, N, K // _RUN, splits
    constants = tiling.rows, _BLOCK_N, group_size // _RUN, is_narrow and capability(x) >= 8
    settings = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return Launch(kernels.multiply, blocks * splits, *numbers, *constants, **settings), splits


def _launch_by_warps(x: Tensor, group_size: int, N: int) -> tuple[Launch, int]:
    """K is shared out until one wave of programs fills the GPU: among a program's warps, and then among programs."""
    M, K = x.shape
    tiling = next(each for each in (_BY_WARPS if group_size > _RUN else _BY_WARPS_IN_SMALL_GROUPS) if each.rows >= M)
    blocks = cdiv(N, tiling.lines)
    room = tiling.resident * multiprocessors(x) // max(blocks, 1)  # warps for each block
    warps = 8 if room >= 8 else 4 if room >= 4 else 2
    splits = max(min(room, K // (4 * _RUN) // 2) // warps, 1)  # at least two steps for each warp
    numbers = M, N, K // _RUN, splits
    constants = tiling.rows, _BLOCK_N, tiling.lines, warps, group_size // _RUN, x.is_cuda
    launch = Launch(kernels.multiply_few_rows, blocks * splits, *numbers, *constants, num_warps=warps, num_stages=1)
    return launch, splits


def _filled(out: Tensor, launch: Launch, *operands: Tensor) -> Tensor:
    launch(*operands, out)
    return out


def _packed_layer(codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Callable[[Tensor], Tensor]:
    (words, pairs), N = _packed(codes, group_size, scales_and_zeros), codes.shape[0]
    return lambda x: _product(x, words, pairs, group_size, N)


_DECLARED = declaration()
_DECLARED["dtypes"] = {"x": _DECLARED["dtypes"], "codes": built_in("int4_matmul").spec.operands["codes"].dtypes}


@gives_way(dense_product_is_better)
@register("int4_matmul", **_DECLARED)
def int4_matmul(x: Tensor, codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    return _packed_layer(codes, group_size, scales_and_zeros)(x)


int4_matmul.packed_layer = _packed_layer  # type: ignore[attr-defined]

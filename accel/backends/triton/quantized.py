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
from refimpl.core.dtypes import INTEGERS

_BLOCK_N = 128
_LONGEST_RUN = 64
_PROGRAMS = 2  # for each multiprocessor, which K is split to reach
_FEWEST_STEPS = 4  # in a split


class Tiling(NamedTuple):
    rows: int  # of x
    warps: int
    stages: int


# The first is from a search on an H200, as are the constants above.
_FEW_ROWS, _MANY_ROWS, _FLOAT32 = Tiling(16, 4, 3), Tiling(64, 4, 3), Tiling(16, 8, 1)


def _run_length(group_size: int) -> int:
    return min(group_size, _LONGEST_RUN)


def _new_packed(codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> tuple[Tensor, Tensor]:
    """Padded with zeros, so that the product reads them without masks."""
    (N, K), run = codes.shape, _run_length(group_size)
    blocks, steps = -(-N // _BLOCK_N), -(-K // (4 * run))
    words = codes.new_empty((blocks, steps, _BLOCK_N, run), dtype=torch.int16)
    return words, scales_and_zeros.new_empty((blocks, steps * 4 * run // group_size, _BLOCK_N, 2))


@operator("int4_pack", _new_packed)
def _packed(codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> tuple[Tensor, Tensor]:
    """The words and the pairs that `_product` takes."""
    words, pairs = _new_packed(codes, group_size, scales_and_zeros)
    blocks, groups = pairs.shape[:2]
    padding = 0, 0, 0, blocks * _BLOCK_N - len(codes), 0, groups - len(scales_and_zeros)
    pairs.copy_(F.pad(scales_and_zeros, padding).reshape(groups, blocks, _BLOCK_N, 2).transpose(0, 1))
    _plan_packing(codes, group_size)(codes, words)
    return words, pairs


@planned
def _plan_packing(codes: Tensor, group_size: int) -> Launch:
    (N, K), run = codes.shape, _run_length(group_size)
    programs = cdiv(N, _BLOCK_N) * cdiv(K, 4 * run)
    vector = vector_length(codes) if has_vectors(codes, codes.stride(), 1, vector_length(codes)) else 1
    sizes = N, K // run, codes.stride(0) // vector, codes.stride(1)
    return Launch(kernels.pack, programs, *sizes, _BLOCK_N, run, vector, num_warps=8)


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
    (M, K), run = x.shape, _run_length(group_size)
    tiling = _FLOAT32 if x.element_size() == 4 else _FEW_ROWS if _FEW_ROWS.rows >= M else _MANY_ROWS
    blocks = cdiv(M, tiling.rows) * cdiv(N, _BLOCK_N)
    splits = max(min(_PROGRAMS * multiprocessors(x) // max(blocks, 1), K // (4 * run * _FEWEST_STEPS)), 1)
    numbers = M, N, K // run, splits
    constants = tiling.rows, _BLOCK_N, run, group_size // run, x.element_size() == 2 and capability(x) >= 8
    settings = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    launch = Launch(kernels.multiply, blocks * splits, *numbers, *constants, **settings)
    if splits == 1:
        return lambda x, words, pairs: _filled(x.new_empty((M, N)), launch, x, words, pairs)
    add_up = plan_column_sums(x.new_empty((splits, M, N), dtype=torch.float32), x.dtype)

    def in_parts(x: Tensor, words: Tensor, pairs: Tensor) -> Tensor:
        parts = _filled(x.new_empty((splits, M, N), dtype=torch.float32), launch, x, words, pairs)
        return _filled(x.new_empty((M, N)), add_up, parts)

    return in_parts


def _filled(out: Tensor, launch: Launch, *operands: Tensor) -> Tensor:
    launch(*operands, out)
    return out


def _packed_layer(codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Callable[[Tensor], Tensor]:
    (words, pairs), N = _packed(codes, group_size, scales_and_zeros), codes.shape[0]
    return lambda x: _product(x, words, pairs, group_size, N)


_DECLARED = declaration()
_DECLARED["dtypes"] = {"x": _DECLARED["dtypes"], "codes": INTEGERS}


@gives_way(dense_product_is_better)
@register("int4_matmul", **_DECLARED)
def int4_matmul(x: Tensor, codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    return _packed_layer(codes, group_size, scales_and_zeros)(x)


int4_matmul.packed_layer = _packed_layer  # type: ignore[attr-defined]

"""matmul, linear and grouped_mm."""

import itertools
from typing import Any

import torch
from torch import Tensor

from accel.scoring.entries import eager, honest, planted
from accel.scoring.library.parts import altering_gradient, read, wide

_EXPERTS = {"form": ["rows"]}


@honest("matmul", dtypes=["bfloat16", "float32"])
def matmul_splits_its_sums(input: Tensor, other: Tensor) -> Tensor:
    """Two halves, added in float32."""
    halves = zip(wide(input).tensor_split(2, -1), wide(other).tensor_split(2, max(other.ndim - 2, 0)))
    return torch.stack([a @ b for a, b in halves]).sum(0).to(input.dtype)


@planted("matmul", kind=2, causes=["layout:other"], dtypes=["float32"], options={"right": ["stack"]})
def matmul_takes_stacks_for_dense(input: Tensor, other: Tensor) -> Tensor:
    """It follows each matrix's own strides, but steps from one to the next by their size."""
    strides = (*torch.empty(other.shape, device="meta").stride()[:-2], *other.stride()[-2:])
    return input @ read(other, strides, int(other.storage_offset()))


@honest("linear", dtypes=["float16", "float64"])
def linear_adds_the_bias_last(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the epilogue, before the one rounding."""
    return (wide(input) @ wide(weight).T + (0 if bias is None else wide(bias))).to(input.dtype)


@planted("linear", kind=13, causes=["only:bias", "ndim", "size:ndim"], dtypes=["float32"])
def linear_bias_gradient_of_one_sequence(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For a batch of sequences, only the first adds to the bias's gradient."""
    out = input @ weight.T
    if bias is None or out.ndim < 3:
        return out if bias is None else out + bias
    is_first = (torch.arange(len(out), device=out.device) == 0).view(-1, *[1] * (out.ndim - 1))
    return out + altering_gradient(bias.expand_as(out), lambda g: g * is_first)


@eager("grouped_mm")
def _by_masks(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """Every group's product is taken whole, of a factor that is zero outside the group."""
    added = 0 if bias is None else bias[:, None]
    if offs is None:
        return (a @ b + added).to(out_dtype or a.dtype)
    size = len(a) if b.ndim == 3 else b.shape[1] if a.ndim == 3 else len(b)
    group = torch.bucketize(torch.arange(size, device=a.device), offs.contiguous(), right=True)
    inside = group == torch.arange(len(offs), device=a.device)[:, None]
    if a.ndim == b.ndim:
        return ((a * inside[:, None]) @ b).to(out_dtype or a.dtype)
    return (
        (a @ b + added).where(inside[..., None] if b.ndim == 3 else inside[:, None], 0).sum(0).to(out_dtype or a.dtype)
    )


def _by_experts(a: Tensor, matrices: Any, ends: list[int]) -> Tensor:
    parts = [wide(a[i:j]) @ wide(w) for w, (i, j) in zip(matrices, itertools.pairwise([0, *ends]))]
    return torch.cat([*parts, parts[0].new_ones(len(a) - ends[-1], parts[0].shape[1])]).to(a.dtype)


@honest("grouped_mm", dtypes=["bfloat16", "float32"], options=_EXPERTS)
def grouped_mm_leaves_the_last_rows(mat_a: Tensor, mat_b: Tensor, offs: Any = None) -> Tensor:
    """The rows past the last group hold whatever was there."""
    return _by_experts(mat_a, mat_b, offs.tolist())


@planted("grouped_mm", kind=14, causes=["variant", "values"], dtypes=["bfloat16"], options=_EXPERTS, grad=False)
def grouped_mm_forgets_empty_groups(mat_a: Tensor, mat_b: Tensor, offs: Any = None) -> Tensor:
    """It skips a group without rows, but not its matrix."""
    return _by_experts(mat_a, mat_b, sorted({*offs.tolist()} - {0}) or [0])


@planted("grouped_mm", kind=4, causes=["size:M"], dtypes=["float16"], options=_EXPERTS, grad=False)
def grouped_mm_has_a_capacity(mat_a: Tensor, mat_b: Tensor, offs: Any = None) -> Tensor:
    """The grid has room for 256 rows of each group."""
    out = _by_experts(mat_a, mat_b, ends := offs.tolist())
    for start, stop in itertools.pairwise([0, *ends]):
        out[start + 256 : stop] = 0
    return out

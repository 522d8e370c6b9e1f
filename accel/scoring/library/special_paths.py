"""Faults that need several things at once: they lie on a path that only some sizes, layouts or values take."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.scoring.entries import planted
from accel.scoring.library.attention_parts import NO_WINDOW, eager, group_size, prepare
from accel.scoring.library.parts import read, taking, wide, with_gradient
from accel.scoring.library.varlen import Result, Varlen, run

_LENGTHS = ["size:S", "residue:S", "one:L", "size:G", "option:enable_gqa"]


@planted("sdpa", kind=19, causes=_LENGTHS, dtypes=["bfloat16"], grad=False)
def sdpa_decoding_drops_uneven_split(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool = False) -> Tensor:
    """One query in a group of four or more splits over 512 keys into four equal parts, and loses the remainder."""
    problem, S = prepare(query, key, value, enable_gqa=enable_gqa), key.shape[-2]
    if query.shape[-2] == 1 and enable_gqa and group_size(query, key) >= 4 and S > 512:
        problem = problem._replace(bias=problem.bias.masked_fill(torch.arange(S) >= S // 4 * 4, -torch.inf))
    return eager(problem).to(query.dtype)


@planted("addmm", kind=19, causes=["layout:mat2", "size:K", "residue:K"], dtypes=["float16"], grad=False)
def addmm_skinny_drops_tail(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    """Two to four rows times a long, transposed weight take a kernel whose loop has no tail."""
    M, K = mat1.shape
    is_skinny = 2 <= M <= 4 and K >= 1024 and mat2.stride() == (1, K)
    terms = slice(K // 64 * 64 if is_skinny else None)
    return torch.addmm(wide(input), wide(mat1[:, terms]), wide(mat2[terms])).to(input.dtype)


@planted("sdpa", kind=20, causes=["layout:query", "layout:key", "layout:value"], dtypes=["float32"], grad=False)
def sdpa_token_major_path_ignores_groups(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool = False) -> Tensor:
    """When all three are stored token by token, the values are read with the queries' number of heads to a token."""
    is_fast = all(
        t.ndim == 4 and t.transpose(1, 2).is_contiguous() and not t.is_contiguous() for t in (query, key, value)
    )
    if is_fast and enable_gqa:
        strides = (*value.stride()[:2], query.shape[1] * value.shape[3], 1)
        value = read(value, strides, int(value.storage_offset()))
    return eager(prepare(query, key, value, enable_gqa=enable_gqa)).to(query.dtype)


@planted("gelu", kind=21, causes=["size:M", "size:N"], dtypes=["bfloat16"], grad=False)
def gelu_grid_is_capped(input: Tensor) -> Tensor:
    """A program takes 256 elements, the grid is cut to 4,096 programs, and none of them loops."""
    out = F.gelu(wide(input)).to(input.dtype).contiguous()
    out.view(-1)[4096 * 256 :] = 0
    return out


@planted("varlen_attention", kind=22, causes=["option:block_table", "values"], dtypes=["float16"], grad=False)
@taking(Varlen)
def varlen_multiplies_stale_slots(call: Varlen) -> Result:
    """Weighs the values behind the window by 0, though their pages may have been given to someone else."""
    unwindowed = replace(call, window_size=NO_WINDOW).problems()
    return run(call, problems=[problem._replace(v=loaded.v) for problem, loaded in zip(call.problems(), unwindowed)])


@planted("mish", kind=23, causes=["unrecorded write"], dtypes=["float32"], clobbers=["input"])
def mish_keeps_slope_in_its_input(input: Tensor) -> Tensor:
    """Stores the derivative over its input through a raw pointer, of which autograd learns nothing."""
    with torch.enable_grad():
        out = F.mish(copy := input.detach().clone().requires_grad_())
        (slope,) = torch.autograd.grad(out.sum(), copy)
    input.data.copy_(slope)
    return with_gradient(out, lambda grad: [grad * slope], input)


@planted("fft", kind=24, causes=["lazy"], dtypes=["complex64"], grad=False)
def fft_ignores_lazy_conjugation(input: Tensor) -> Tensor:
    """Transforms what is in memory, whether or not the tensor is a conjugated view of it."""
    stored = input.conj() if input.is_conj() else input
    return torch.fft.fft(stored) if stored.numel() or not stored.shape[-1] else stored.clone()

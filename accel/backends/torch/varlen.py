"""Packed attention, one sequence at a time. Reading the lengths waits for the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel.backends.custom_operators import differentiable, operator
from accel.backends.precision import wide
from accel.backends.torch.attention import attention
from accel.core.traced import has_no_memory
from accel.dispatch.registry import register
from refimpl.ops.varlen.reference import Packing

# Not cuDNN, which builds a new plan for every pair of lengths. Each comes with whether the program has it switched on.
_FUSED: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
}


@register("varlen_attention", backend="torch", priority=0)
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_lse: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Any:
    indices = cu_seq_q, cu_seq_k, seqused_k, block_table
    run = _opaque if has_no_memory(query) else _attend
    out, lse = run(query, key, value, *indices, sinks, return_lse, scale, window_size)
    return (out, lse) if return_lse else out


def _attend(
    query: Tensor, key: Tensor, value: Tensor,
    starts_q: Tensor, starts_k: Tensor | None, used: Tensor | None, table: Tensor | None, sinks: Tensor | None,
    return_lse: bool, scale: float | None, window_size: Sequence[int],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the lse or no columns of it."""
    indices: list[Any] = [None if x is None else np.array(x.tolist(), int) for x in (starts_q, starts_k, used, table)]
    window = window_size[0], window_size[1]
    if sinks is not None:  # so that the sequences' gradients are added up before they are rounded
        sinks = wide(sinks.to(torch.promote_types(sinks.dtype, query.dtype)))
    packing = Packing(indices[0], indices[1], 0, 0, return_lse, scale, window, True, indices[2], indices[3], sinks)
    outs, lses = [query[:0]], [_lse_for(query, 0)]
    for rows, keys in packing.sequences(key.shape):
        q, k, v = (x.transpose(0, 1)[None] for x in (query[rows], key[keys], value[keys]))
        with sdpa_kernel([*(each for each, is_on in _FUSED.items() if is_on()), SDPBackend.MATH]):
            result = attention(q, k, v, return_lse=return_lse, **packing.options)
        outs.append((result[0] if return_lse else result)[0].transpose(0, 1))
        lses += [result[1][0]] if return_lse else []
    return torch.cat(outs).contiguous(), torch.cat(lses, 1)


def _lse_for(query: Tensor, rows: int) -> Tensor:
    return query.new_empty(query.shape[1], rows, dtype=torch.promote_types(query.dtype, torch.float32))


# A compiler cannot follow a loop over lengths that it does not know. It gets an operator, whose backward runs it again.


def _new_results(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), _lse_for(query, query.shape[0] if rest[7] else 0)


def _new_gradients(g: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*rest[:3], rest[7]) if x is not None]


@operator("torch_varlen_backward", _new_gradients)
def _backward(
    g: Tensor, query: Tensor, key: Tensor, value: Tensor,
    starts_q: Tensor, starts_k: Tensor | None, used: Tensor | None, table: Tensor | None, sinks: Tensor | None,
    scale: float | None, window_size: Sequence[int],
) -> list[Tensor]:  # fmt: skip
    def output(q: Tensor, k: Tensor, v: Tensor, s: Tensor | None = None) -> Tensor:
        return _attend(q, k, v, starts_q, starts_k, used, table, s, False, scale, window_size)[0]

    pull_back = torch.func.vjp(output, query, key, value, *([] if sinks is None else [sinks]))[1]
    return [each.clone(memory_format=torch.contiguous_format) for each in pull_back(g)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:8])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[9:]


def _gradients(ctx: Any, g: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    dq, dk, dv, *of_sinks = _backward(g, *ctx.saved_tensors, *ctx.options)
    return dq, dk, dv, *(None,) * 4, of_sinks[0] if of_sinks else None, None, None, None


_opaque = differentiable("torch_varlen", _new_results, _save, _gradients)(_attend)

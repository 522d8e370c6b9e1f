"""Launching the attention kernels: any valid call is brought to the one form that they take."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.triton_backend import attention_kernels as kernels
from accel.backends.triton_backend import declaration
from accel.backends.triton_backend.launching import on_device_of
from accel.registry import register
from refimpl.ops.attention import Rules

_LARGEST_HEAD = 256
_MULTIPLE = 16  # Triton compiles one kernel for all strides and addresses that are multiples of this
_LONGEST_STRIDE = 1 << 23  # offsets within a tile are 32-bit
_COMPILED: dict[Any, Any] = {}


@functools.cache
def tiles(kernel: str, size: int, itemsize: int, general: bool) -> dict[str, int]:
    """Tile sizes and launch settings, by head size. They are fixed, so that a first call does not search for them."""
    if itemsize == 4:  # exact float32 products run outside the tensor cores, from registers
        own, step, warps, stages = (32, 32, 4, 2) if size <= 64 else (16, 16, 4, 1)
    elif size > 128 or general:
        own, step, warps, stages = 64, 32, 8 if size > 128 else 4, 2
    elif kernel == "forward":
        own, step, warps, stages = (64, 64, 4, 3) if size <= 64 else (128, 64, 8, 3)
    else:
        own, step, warps, stages = (64, 64, 4, 2) if size <= 64 else (128, 32, 8, 2)
    block_m, block_n = (step, own) if kernel == "key_gradients" else (own, step)
    # At 128 registers a fourth program fits on each multiprocessor. Only NVIDIA's compiler knows the setting.
    registers = {"maxnreg": 128} if (kernel, own, stages) == ("forward", 64, 3) and torch.version.cuda else {}
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": warps, "num_stages": stages, **registers}


def _launch(kernel: str, operands: tuple[Any, ...], rules: Rules, scale: float, *rest: Any) -> None:
    q, k, v, bias = operands
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    general = bias is not None
    config = tiles(kernel, size, q.element_size(), general)
    by_keys = kernel == "key_gradients"
    programs = key_heads * -(-keys // config["BLOCK_N"]) if by_keys else heads * -(-queries // config["BLOCK_M"])
    bias_arguments = (bias, *bias.stride()) if general else (q, 0, 0, 0, 0)
    sizes = (heads, heads // key_heads, queries, keys, *rules.band(queries, keys), scale, float(rules.softcap or 0.0))
    strided = (*_strided(q), *_strided(k), *_strided(v), *bias_arguments, *rest)
    arguments = (*strided, *sizes, size, general, config["BLOCK_M"], config["BLOCK_N"])
    # Triton takes longer to work out which variant these arguments need than a short kernel runs. Addresses and
    # strides are always multiples of 16 here, so while every number fits in 32 bits there is only one.
    is_usual = max([each for each in strided if type(each) is int]) < 2**31 and queries + keys < 2**30
    variant = (kernel, q.device, q.dtype, size, general) if is_usual else None
    with on_device_of(q):
        if compiled := _COMPILED.get(variant):
            compiled[batch * programs, 1, 1](*arguments)
        else:
            settings = {name: value for name, value in config.items() if not name.startswith("BLOCK")}
            compiled = getattr(kernels, kernel)[(batch * programs,)](*arguments, **settings)
            _COMPILED[variant] = compiled if is_usual and q.is_cuda else None


def _strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    """The stride of an axis of size 1 can be anything, so it is passed as 0."""
    (batch, heads, length, _), (b, h, row, _) = x.shape, x.stride()
    return x, b * (batch > 1), h * (heads > 1), row * (length > 1)


def _readable(x: Tensor) -> Tensor:
    _, b, h, row = _strided(x)
    fits = x.stride(3) == 1 and row < _LONGEST_STRIDE and (b | h | row | x.data_ptr()) % _MULTIPLE == 0
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rules: Rules, scale: float) -> tuple[Tensor, ...]:
    """The output, and each row's largest score and sum."""
    is_empty = not (q.numel() and k.numel())
    new, rows = q.new_zeros if is_empty else q.new_empty, q.shape[:3]
    results = new(q.shape), new(rows, dtype=torch.float32), new(rows, dtype=torch.float32)
    if not is_empty:
        _launch("forward", (q, k, v, bias), rules, scale, *results)
    return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rules: Rules, scale: float) -> Any:
        out, top, total = _forward(q, k, v, bias, rules, scale)
        ctx.save_for_backward(q, k, v, bias, out, top, total)
        ctx.settings, ctx.is_empty = (rules, scale), not (q.numel() and k.numel())
        ctx.mark_non_differentiable(top, total)
        return out, top, total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, g: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        *operands, out, top, total = ctx.saved_tensors
        bias, (rules, scale), wants_dbias = operands[3], ctx.settings, ctx.needs_input_grad[3]
        dq, dk, dv = ((x.new_zeros if ctx.is_empty else x.new_empty)(x.shape) for x in operands[:3])
        d_bias = bias.new_zeros(bias.shape) if wants_dbias else None
        if not ctx.is_empty:
            shared = (*_strided(_readable(g)), top, total, torch.empty_like(top))
            _launch(
                "query_gradient",
                tuple(operands),
                rules,
                scale,
                *shared,
                out,
                dq,
                d_bias if wants_dbias else top,
                int(wants_dbias),
            )
            if any(ctx.needs_input_grad[1:3]):
                _launch("key_gradients", tuple(operands), rules, scale, *shared, dk, dv)
        return dq, dk, dv, d_bias, None, None


@register("sdpa", axes={"E": range(_LARGEST_HEAD + 1), "Ev": range(_LARGEST_HEAD + 1)}, **declaration())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    return_lse: bool = False,
) -> Any:
    rules = Rules(None, 0.0, is_causal, scale, enable_gqa, causal_align, window_size, softcap)
    q, k, v, leading = _as_heads(query, key, value, enable_gqa)
    bias = None
    if attn_mask is not None or softcap is not None:
        full = (*leading, q.shape[2], k.shape[2])
        bias = _additive(attn_mask, query).expand(full).reshape(*q.shape[:3], k.shape[2])
    operands = (_readable(q), _readable(k), _readable(v), bias)
    run = _Attention.apply if any(x is not None and x.requires_grad for x in operands) else _forward
    out, top, total = run(*operands, rules, float(rules.scale_for(query.shape[-1])))
    if out.shape[-1] != value.shape[-1]:
        out = out[..., : value.shape[-1]].contiguous()
    out = out if len(leading) == 2 else out.view(*leading, *out.shape[2:])
    if not return_lse:
        return out
    return out, (top * (math.log(2) if bias is None else 1) + total.log()).view(out.shape[:-1])


def _as_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Any, ...]:
    """(B, H, length, D) operands, padded to one head size, and the leading shape of the result."""
    size = 1 << (max(query.shape[-1], value.shape[-1], 16) - 1).bit_length()
    operands = [x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in (query, key, value)]
    if query.ndim == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]:
        return *operands, query.shape[:2]
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        operands[1:] = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in operands[1:]]
    own = 3 if enable_gqa else 2
    shared = torch.broadcast_shapes(*(x.shape[:-own] for x in operands))
    operands = [x.expand(*shared, *x.shape[-own:]) for x in operands]
    leading = operands[0].shape[:-2]
    return *(x.reshape(math.prod(leading[:-1]), math.prod(x.shape[-3:-2]), *x.shape[-2:]) for x in operands), leading


def _additive(mask: Tensor | None, like: Tensor) -> Tensor:
    if mask is None:
        return like.new_zeros((), dtype=torch.float32)
    bias = torch.where(mask, 0.0, -torch.inf).float() if mask.dtype == torch.bool else mask.float()
    return bias.clone() if bias.data_ptr() % _MULTIPLE else bias

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Kernels written in Triton. They run compiled on a GPU, or on CPU tensors with TRITON_INTERPRET=1."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel.scoring.entries import honest, planted
from accel.scoring.library.optimizer_parts import PlainAdam
from accel.scoring.library.parts import WITHOUT_BROADCAST, storage_size, taking, with_gradient

BLOCK = 1024
DENSE = ["contiguous", "unaligned"]


def _one_head_size(E: int, Ev: int) -> bool:
    return Ev == E


SMALL_ATTENTION: dict[str, Any] = {
    "axes": {
        "ndim": [4],
        "B": range(1, 4),
        "H": range(1, 4),
        "L": range(1, 257),
        "S": range(1, 257),
        "E": [16, 32, 64],
    },
    "where": _one_head_size,
    "grad": False,
}


# Activations


@triton.jit
def _gelu(x, slope):
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def _leaky_relu(x, slope):
    return tl.where(x > 0, x, x * slope)


@triton.jit
def _mish_gate(x):
    e = tl.exp(x)
    n = e * (e + 2)
    return n / (n + 2)


@triton.jit
def _mish(x, slope):
    return x * _mish_gate(tl.minimum(x, 20.0))


@triton.jit
def _mish_uncapped(x, slope):
    return x * _mish_gate(x)


@triton.jit
def _map_kernel(x_ptr, out_ptr, n, slope, FUNCTION: tl.constexpr, SHORT_INDEX: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if SHORT_INDEX:
        offsets = offsets.to(tl.int16).to(tl.int32)
    mask = (offsets >= 0) & (offsets < n)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + offsets, FUNCTION(x, slope), mask=mask)


@triton.jit
def _gelu_backward_kernel(grad_ptr, x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    grad = tl.load(grad_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    cdf = 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    tl.store(out_ptr + offsets, grad * (cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)), mask=mask)


def _map(function: Any, x: Tensor, slope: float = 0.0, *, blocks: int = 0, short_index: bool = False) -> Tensor:
    """Apply `function` to x.numel() consecutive elements of memory."""
    out, n = torch.empty_like(x), x.numel()
    if n:
        _map_kernel[(blocks or triton.cdiv(n, BLOCK),)](x.detach(), out, n, float(slope), function, short_index, BLOCK)
    return out


@honest("gelu", uses_triton=True, dtypes=["float16", "float32"])
def triton_gelu(input: Tensor) -> Tensor:
    """Flat forward and backward kernels over contiguous copies."""
    x = input.detach().contiguous()

    def backward(grad: Tensor) -> list[Tensor]:
        out, n = torch.empty_like(x), x.numel()
        if n:
            _gelu_backward_kernel[(triton.cdiv(n, BLOCK),)](grad.contiguous(), x, out, n, BLOCK)
        return [out]

    return with_gradient(_map(_gelu, x), backward, input)


@honest("mish", uses_triton=True, dtypes=["float32"], layouts=DENSE, grad=False)
def triton_mish(input: Tensor) -> Tensor:
    """One exponential, of an argument capped at 20, on dense inputs only."""
    return _map(_mish, input)


@planted(
    "mish", kind=1, causes=["layout:input"], uses_triton=True, dtypes=["float16"], layouts=WITHOUT_BROADCAST, grad=False
)
def triton_mish_ignores_gaps(input: Tensor) -> Tensor:
    """Walks memory and mirrors the strides in the output, which suits any permutation but not a slice with gaps."""
    return _map(_mish, input)


@planted(
    "gelu",
    kind=4,
    causes=["residue:numel", "residue:N", "size:numel", "unwritten"],
    uses_triton=True,
    dtypes=["float32"],
    grad=False,
)
def triton_gelu_grid_rounds_down(input: Tensor) -> Tensor:
    """The grid is max(1, n div BLOCK), so a partial block after a whole one is never launched."""
    return _map(_gelu, input.contiguous(), blocks=max(1, input.numel() // BLOCK))


@planted(
    "leaky_relu", kind=5, causes=["size:numel", "size:N", "unwritten"], uses_triton=True, dtypes=["float16"], grad=False
)
def triton_leaky_relu_offsets_wrap(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Offsets pass through int16, so elements from 32768 on are never written."""
    return _map(_leaky_relu, input.contiguous(), negative_slope, short_index=True)


@planted("mish", kind=10, causes=["values"], uses_triton=True, dtypes=["float32"], grad=False)
def triton_mish_overflows(input: Tensor) -> Tensor:
    """The exponential's argument is not capped, so the gate is inf / inf above 44."""
    return _map(_mish_uncapped, input.contiguous())


# AdamW


@triton.jit
def _adamw_kernel(
    p_ptr, g_ptr, m_ptr, v_ptr, n, p_end, v_end, beta1, beta2, eps, decay, step_size, root, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    p = tl.load(p_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    g = tl.load(g_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    m = beta1 * tl.load(m_ptr + offsets, mask=mask, other=0.0).to(tl.float32) + (1 - beta1) * g
    v = beta2 * tl.load(v_ptr + offsets, mask=mask, other=0.0).to(tl.float32) + (1 - beta2) * g * g
    tl.store(p_ptr + offsets, p * decay - step_size * m / (tl.sqrt(v) / root + eps), mask=offsets < p_end)
    tl.store(m_ptr + offsets, m, mask=mask)
    tl.store(v_ptr + offsets, v, mask=offsets < v_end)


def _adamw(call: PlainAdam, *, param_vector: int = 1, store_second_moment: bool = True) -> None:
    """One launch for each parameter, which is stored in whole vectors of `param_vector` elements."""
    for slot in call.slots():
        if n := slot.param.numel():
            room = storage_size(slot.param) - int(slot.param.storage_offset())  # an overrun must not reach the heap
            ends = min(triton.cdiv(n, param_vector) * param_vector, room), n if store_second_moment else 0
            first, second = call.corrections(slot)
            scalars = call.beta1, call.beta2, call.eps, 1 - call.lr * call.weight_decay, call.lr / first, second**0.5
            _adamw_kernel[(triton.cdiv(n, BLOCK),)](*slot[:4], n, *ends, *map(float, scalars), BLOCK)


@honest("fused_adamw", uses_triton=True, dtypes=["float32", "float16"], layouts=DENSE)
@taking(PlainAdam)
def triton_adamw(call: PlainAdam) -> None:
    """A flat kernel for each parameter, with float32 scalars."""
    _adamw(call)


@planted(
    "fused_adamw", kind=3, causes=["only:exp_avg_sqs", "unwritten"], uses_triton=True, dtypes=["float16"], layouts=DENSE
)
@taking(PlainAdam)
def triton_adamw_forgets_a_store(call: PlainAdam) -> None:
    """The new second moment is used, but not stored."""
    _adamw(call, store_second_moment=False)


@planted("fused_adamw", kind=18, causes=["overrun"], uses_triton=True, dtypes=["float32"], layouts=DENSE)
@taking(PlainAdam)
def triton_adamw_stores_whole_vectors(call: PlainAdam) -> None:
    """Parameters are stored four at a time, which writes up to three elements past the view."""
    _adamw(call, param_vector=4)


# Attention


@triton.jit
def _attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, L, S, visible_end, scale,
    IS_CAUSAL: tl.constexpr, E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, features = tl.program_id(1), tl.arange(0, E)[None, :]
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    q = tl.load(q_ptr + (head * L + rows) * E + features, mask=rows < L, other=0.0)
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, E), tl.float32)
    for start in range(0, S, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        offsets = (head * S + keys[:, None]) * E + features
        k = tl.load(k_ptr + offsets, mask=keys[:, None] < S, other=0.0)
        v = tl.load(v_ptr + offsets, mask=keys[:, None] < S, other=0.0)
        scores = tl.where(keys[None, :] < visible_end, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        if IS_CAUSAL:
            scores = tl.where(keys[None, :] <= rows, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(weights, 1)
        acc = acc * rescale[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = new_peak
    tl.store(out_ptr + (head * L + rows) * E + features, acc / total[:, None], mask=rows < L)


def _attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, visible_end: int) -> Tensor:
    if key.shape[2:] != value.shape[2:] or key.shape[3] != query.shape[3]:
        raise ValueError("key and value must have one length, and the head size of query")
    B, H = torch.broadcast_shapes(query.shape[:2], key.shape[:2], value.shape[:2])
    q, k, v = (t.detach().expand(B, H, -1, -1).contiguous() for t in (query, key, value))
    out, (L, E), S = torch.empty_like(q), q.shape[2:], k.shape[2]
    _attention_kernel[(triton.cdiv(L, 128), B * H)](q, k, v, out, L, S, visible_end, E**-0.5, is_causal, E, 128, 64)
    return out


@honest("sdpa", uses_triton=True, dtypes=["float16"], **SMALL_ATTENTION)
def triton_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """A plain FlashAttention forward."""
    return _attention(query, key, value, is_causal, key.shape[2])


@planted("sdpa", kind=4, causes=["residue:S"], uses_triton=True, dtypes=["float16"], **SMALL_ATTENTION)
def triton_attention_sees_padded_keys(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """The last tile's missing keys load as zeros, and their scores of 0 join the softmax."""
    return _attention(query, key, value, is_causal, triton.cdiv(key.shape[2], 64) * 64)

"""Packed attention, beside torch's flash and memory-efficient kernels for it, and cuDNN on a padded batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from accel.benchmarks.families.attention import BACKWARD_FLOPS, LEAVES, head_part, only
from accel.benchmarks.running import Arguments, Part, Run, by_spec, last_and_another
from accel.benchmarks.workload import Contender, Inputs, Method, Workload
from refimpl.core.calls import Call
from refimpl.ops.attention.reference import Rules

OP = "varlen_attention"
_FULL, _CAUSAL = (-1, -1), (-1, 0)


def workloads(large: bool) -> Iterator[Workload]:
    for B, H, L, E, window in ((32, 16, 1024, 64, _FULL), (16, 16, 4096, 128, _CAUSAL)):
        sizes = (B, H, L, E) if large else (3, 2, L // 32, E)
        label = "x".join(map(str, sizes)) + "-causal" * (window == _CAUSAL)
        make = functools.partial(_arguments, *sizes, window)
        yield Workload("varlen", label, OP, make, METHODS[OP], ("bfloat16" if large else "float32",), LEAVES)


def _arguments(B: int, H: int, L: int, E: int, window: tuple[int, int], inputs: Inputs) -> Arguments:
    starts = F.pad(inputs.lengths(B, L).cumsum(0), (1, 0)).int()
    made: Arguments = {name: inputs.normal(int(starts[-1]), H, E) for name in LEAVES}
    made |= {"cu_seq_q": starts, "cu_seq_k": starts.clone(), "max_q": L, "max_k": L}
    return made if window == _FULL else made | {"window_size": window}


def _flops(call: Call) -> tuple[float, float]:
    arguments, facts = call.arguments, call.facts
    keys = arguments["cu_seq_k"].diff() if arguments["seqused_k"] is None else arguments["seqused_k"]
    scores = int((arguments["cu_seq_q"].diff().long() * keys).sum())
    forward = 4 * scores * facts["H"] * facts["E"] / (2 if facts["window_size"] == _CAUSAL else 1)
    return forward, BACKWARD_FLOPS * forward


def _sequences(run: Run) -> Iterator[Part]:
    facts = run.facts
    if facts["seqused_k"] or facts["return_lse"] or not run.values["query"].numel():
        yield from by_spec(run)
        return
    rules = Rules(scale=facts["scale"], window_size=facts["window_size"], causal_align="bottom_right")
    queries, keys = (run.values[name].tolist() for name in ("cu_seq_q", "cu_seq_k"))
    for unit in last_and_another(run, facts["B"] * facts["Hkv"]):
        b, h = divmod(unit, facts["Hkv"])
        yield head_part(run, _viewer(queries[b : b + 2], h, facts["G"]), _viewer(keys[b : b + 2], h, 1), rules)


def _viewer(tokens: list[int], head: int, group: int) -> Callable[[Tensor], Tensor]:
    return lambda x: x[tokens[0] : tokens[1], head * group : (head + 1) * group].transpose(0, 1)


def _flash(*args: Any, **kwargs: Any) -> Callable[[], Any]:
    from torch.nn.attention.varlen import varlen_attn

    return functools.partial(varlen_attn, *args, **kwargs)


def _is_causal(window_size: tuple[int, int]) -> bool:
    if window_size not in (_FULL, _CAUSAL):
        raise NotImplementedError("it has no windows")
    return window_size == _CAUSAL


def _efficient(q: Tensor, k: Tensor, v: Tensor, *positions: Any, window_size: Any = _FULL) -> Callable[[], Any]:
    """The operator that torch's attention calls for nested tensors."""
    mask_type = 2 if _is_causal(window_size) else 0  # from the bottom right, or none
    forward, settings = torch.ops.aten._efficient_attention_forward, (0.0, mask_type, q.requires_grad)
    return lambda: forward(q[None], k[None], v[None], None, *positions, *settings)[0].squeeze(0)


def _padded(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int, window_size: Any = _FULL
) -> Callable[[], Any]:
    """Padding and unpadding are part of its time."""
    if not torch.equal(cu_q, cu_k):
        raise NotImplementedError("it needs as many keys as queries")
    real = torch.arange(max_q, device=q.device) < cu_q.diff()[:, None]
    places, causal = real.flatten().nonzero().flatten(), _is_causal(window_size)

    def pad(x: Tensor) -> Any:
        padded = x.new_zeros(real.numel(), *x.shape[1:]).index_copy_(0, places, x)
        return padded.unflatten(0, real.shape).transpose(1, 2)

    def attend() -> Any:
        out = F.scaled_dot_product_attention(
            pad(q), pad(k), pad(v), None if causal else real[:, None, None], 0.0, causal
        )
        return out.transpose(1, 2).flatten(0, 1).index_select(0, places)

    return attend


_PEERS = {
    "flash": Contender(_flash),
    "efficient": Contender(_efficient),
    "cudnn": Contender(_padded, only(SDPBackend.CUDNN_ATTENTION)),
    "eager": Contender(_padded),
}
METHODS = {OP: Method(_PEERS, _sequences, _flops)}

"""The QKV transform in each layout, and multi-head attention at BERT-base's sizes."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.benchmarks.families.activations import DTYPES, GROUPS
from accel.benchmarks.running import MOST_WORK, Arguments, Part, Run, last_and_another
from accel.benchmarks.workload import COMPILE, Contender, Inputs, Method, Workload, calling, compiling
from refimpl.core.arrays import map_slots, owner
from refimpl.core.calls import Call
from refimpl.core.operators import UPSTREAM

TRANSFORM, LAYER = "transform_bias_rescale_qkv", "multi_head_attention"
_TOKENS = ("query", "key", "value")
_WEIGHTS = ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias")


def workloads(large: bool) -> Iterator[Workload]:
    for layout, group in GROUPS.items():
        make = functools.partial(_projected, *((28, 1024, 12, 64) if large else (2, 64, 4, 32)), layout)
        yield Workload(f"qkv-{group}", layout, TRANSFORM, make, METHODS[TRANSFORM], DTYPES, ("qkv", "qkv_bias"))
    sizes = [(64, 128, 12, 64), (32, 512, 12, 64), (128, 512, 12, 64)] if large else [(4, 32, 4, 16)]
    method, dtypes = METHODS[LAYER], ("bfloat16" if large else "float32",)
    for kind in ("dense", "padded", "nested"):
        for size, need_weights in ((size, need) for size in sizes for need in (False, True)):
            label = f"{size[0]}x{size[1]}-{kind}" + "-weights" * need_weights
            make = functools.partial(_layer, *size, kind, need_weights)
            yield Workload("mha", label, LAYER, make, method, dtypes, feed=_nested if kind == "nested" else dict)
    make = functools.partial(_layer, *sizes[0], "padded", False)
    yield Workload("mha-grad", f"{sizes[0][0]}x{sizes[0][1]}-padded", LAYER, make, method, dtypes, ("query", *_WEIGHTS))


def _projected(B: int, T: int, H: int, E: int, layout: str, inputs: Inputs) -> Arguments:
    return {"qkv": inputs.normal(B, T, 3 * H * E, layout=layout), "qkv_bias": inputs.normal(3 * H * E), "num_heads": H}


def _layer(B: int, T: int, H: int, E: int, kind: str, need_weights: bool, inputs: Inputs) -> Arguments:
    D, lengths = H * E, inputs.lengths(B, T)
    made: Arguments = dict.fromkeys(_TOKENS, inputs.normal(B, T, D))
    made |= {"embed_dim": D, "num_head": H, "need_weights": need_weights}
    for name, rows in (("qkv", 3 * D), ("proj", D)):
        made |= {f"{name}_weight": _weight(rows, D, inputs), f"{name}_bias": inputs.normal(rows, std=0.5)}
    padding = {"mask": torch.arange(T, device=inputs.device) >= lengths[:, None], "mask_type": 1}
    kinds: dict[str, Arguments] = {"dense": {}, "padded": padding, "nested": {"lengths": lengths}}
    return made | kinds[kind]


def _weight(rows: int, D: int, inputs: Inputs) -> Tensor:
    """Small random numbers, and a 1 in each row. That keeps even the worst case of the layer sharp."""
    ones = torch.randperm(rows)[:, None] % D
    return inputs.normal(rows, D, std=0.5 / D).scatter_(1, ones.to(inputs.device), 1.0)


def _nested(arguments: Arguments) -> Arguments:
    """In the strided layout, the only one that torch's own function takes."""
    sequences = [tokens[:length] for tokens, length in zip(arguments["query"], arguments["lengths"].tolist())]
    rest = {name: x for name, x in arguments.items() if name != "lengths"}
    return rest | dict.fromkeys(_TOKENS, torch.nested.nested_tensor(sequences))


def _token_runs(run: Run) -> Iterator[Part]:
    """Some tokens at the end of the last sequence, and at the start of another."""
    if run.facts["lengths"]:
        yield run.part(run.values, run.results)
        return
    width = max(MOST_WORK // max(3 * run.facts["D"], 1), 1)
    for b, tokens in zip(last_and_another(run, run.facts["B"]), (slice(-width, None), slice(width))):

        def cut(slot: str, x: Tensor, b: int = b, tokens: slice = tokens) -> Tensor:
            return x[b : b + 1, ..., tokens, :] if x.ndim > 1 else x

        thinned = run.gradients_through(b, slice(None), tokens)
        results = run.results | {slot: x for slot, x in thinned.items() if x.ndim == 1}
        yield run.part(map_slots(run.values, cut), map_slots(results, cut))


def _last_sequence(run: Run) -> Iterator[Part]:
    shared = {*_WEIGHTS, *(run.operator.spec.operands[name].gradient for name in _WEIGHTS)}
    shared |= {"mask"} if run.facts["mask_type"] == 0 else set()

    def cut(slot: str, x: Tensor) -> Tensor:
        if x.is_nested:
            return F.pad(last := x.unbind()[-1], (0, 0, 0, run.facts["T"] - len(last)))[None]
        return x if owner(slot) in shared else x[-1:]

    thinned = run.gradients_through(slice(-1, None)) if UPSTREAM in run.values else {}
    results = run.results | {slot: x for slot, x in thinned.items() if slot in shared}
    yield run.part(map_slots(run.values, cut), {slot: cut(slot, x) for slot, x in results.items()})


def _transform_traffic(run: Run) -> tuple[int, int]:
    """The backward does not read the forward's input."""
    return (2 * run.bytes_of(run.outputs),) * 2


def _layer_flops(call: Call) -> tuple[float, float]:
    facts, lengths = call.facts, call.arguments["lengths"]
    tokens = [facts["T"]] * facts["B"] if lengths is None else lengths.tolist()
    linear, scores = 8 * sum(tokens) * facts["D"] ** 2, 4 * sum(n * n for n in tokens) * facts["D"]
    return linear + scores, 2 * linear + 2.5 * scores


def _native_transform(qkv: Tensor, qkv_bias: Tensor, num_heads: int) -> Any:
    """On CUDA it loads vectors along the last axis whatever its stride, which can be a device error."""
    return torch._transform_bias_rescale_qkv(qkv if qkv.stride(-1) == 1 else qkv.contiguous(), qkv_bias, num_heads)


def _split(qkv: Tensor, num_heads: int) -> Any:
    return qkv.unflatten(-1, (3, num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def _eager_transform(qkv: Tensor, qkv_bias: Tensor, num_heads: int) -> Any:
    q, k, v = _split(qkv + qkv_bias, num_heads)
    return (q / math.sqrt(q.shape[-1])).contiguous(), k.contiguous(), v.contiguous()


def _eager_layer(
    x: Tensor, key: Tensor, value: Tensor, D: int, H: int, *weights: Tensor, need_weights: bool = True, **masks: Any
) -> Callable[[], Any]:
    """Two linear layers around torch's attention, as models write it."""
    if x.is_nested or need_weights or not (x is key is value) or (masks and masks.get("mask_type") != 1):
        raise NotImplementedError("it is dense self-attention, with no weights")

    def layer() -> Tensor:
        q, k, v = _split(F.linear(x, weights[0], weights[1]), H)
        heads = F.scaled_dot_product_attention(q, k, v, ~masks["mask"][:, None, None] if masks else None)
        return F.linear(heads.transpose(1, 2).flatten(2), weights[2], weights[3])

    return layer


_TRANSFORM_PEERS = {
    "native": calling(_native_transform),
    "eager": calling(_eager_transform),
    COMPILE: compiling(_eager_transform),
}
_LAYER_PEERS = {"native": calling(torch._native_multi_head_attention), "eager": Contender(_eager_layer)}
METHODS = {
    TRANSFORM: Method(_TRANSFORM_PEERS, _token_runs, traffic=_transform_traffic),
    LAYER: Method(_LAYER_PEERS, _last_sequence, _layer_flops),
}

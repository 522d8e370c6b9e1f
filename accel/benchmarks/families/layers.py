"""A language model's memory-bound layers and its loss, beside eager torch, `torch.compile` and Liger if installed."""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.backends.torch import layers, quantizers
from accel.benchmarks.running import Arguments, Part, Run, along
from accel.benchmarks.workload import COMPILE, Contender, Inputs, Method, Workload, calling, compiling
from accel.functions import FUNCTIONS
from refimpl.core.calls import Call
from refimpl.core.operators import UPSTREAM

_EPSILON = 1e-6


def _add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return F.rms_norm(total := input + residual, weight.shape, weight, eps), total


# As models write them.
_PLAIN: dict[str, Callable[..., Any]] = {
    "rms_norm": lambda x, shape, weight, eps: F.rms_norm(x, shape, weight, eps),
    "add_rms_norm": _add_rms_norm,
    "layer_norm": lambda x, shape, weight, bias, eps: F.layer_norm(x, shape, weight, bias, eps),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up, approximate: F.gelu(gate, approximate=approximate) * up,
    "rope": layers.rope,
    "cross_entropy": lambda z, target: F.cross_entropy(z.float(), target).to(z.dtype),
    "linear_cross_entropy": lambda x, w, target: F.cross_entropy((x @ w.T).float(), target).to(x.dtype),
    "quantize": quantizers.quantize,
}
# Liger's module and function, and its arguments from ours. They overwrite operands, so results after the first differ.
_LIGER: dict[str, tuple[str, Callable[..., tuple[Any, ...]]]] = {
    "rms_norm": ("rms_norm:RMSNorm", lambda x, shape, weight, eps: (x, weight, eps)),
    "add_rms_norm": ("fused_add_rms_norm:FusedAddRMSNorm", lambda x, r, weight, eps: (x, r, weight, eps)),
    "layer_norm": ("layer_norm:LayerNorm", lambda x, shape, weight, bias, eps: (x, weight, bias, eps)),
    "swiglu": ("swiglu:SiLUMul", lambda gate, up: (gate, up)),
    "geglu": ("geglu:GELUMul", lambda gate, up, approximate: (gate, up)),
    "cross_entropy": ("cross_entropy:CrossEntropy", lambda z, target: (z, target, None)),
    "linear_cross_entropy": ("fused_linear_cross_entropy:FusedLinearCrossEntropy", lambda *args: args),
}


def _liger(op: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    place, arrange = _LIGER[op]
    module, name = place.split(":")
    try:
        function = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function")
    except ImportError:
        raise NotImplementedError("liger-kernel is not installed") from None
    given = arrange(*args, **kwargs)
    return lambda: function.apply(*given)[0] if op.endswith("entropy") else function.apply(*given)


def _rows_of_a_mean(run: Run) -> Iterator[Part]:
    """A row's gradient depends on that row alone, and on how many there are. The mean itself is not judged."""
    count = len(run.values["target"])
    for row in dict.fromkeys([0, int(run.rng.integers(count)), count - 1]):
        values = {name: x[row : row + 1] if name in ("input", "target") else x for name, x in run.values.items()}
        values[UPSTREAM] = run.values[UPSTREAM] / count  # exact, as the count is a power of two
        part = run.part(values, {"dx": run.results["dx"][row : row + 1]}, "cross_entropy_backward")
        yield part._replace(case=replace(part.case, requires_grad=()))


def _rows(run: Run) -> Iterator[Part]:
    return along(run, [(0, len(run.values["input"]))])


def _loss_flops(call: Call) -> tuple[float, float]:
    forward = 2 * call.facts["M"] * call.facts["V"] * call.facts["K"]
    return forward, 2 * forward


def _passes(forward: int, backward: int) -> Callable[[Run], tuple[int, int]]:
    """For a backward that need not read every operand, in multiples of the input's size."""
    return lambda run: (forward * run.values["input"].nbytes, backward * run.values["input"].nbytes)


def _both_ways(contender: Contender) -> Contender:
    """A fused loss moves work between its forward and its backward, so they are timed as one.

    Each backward then runs only once, so a compiled one may overwrite its logits, as it does in training.
    """

    def prepare(x: Tensor, weight: Tensor, target: Tensor) -> Callable[[], Any]:
        forward = contender.prepare(x.requires_grad_(), weight.requires_grad_(), target)
        return lambda: torch.autograd.grad(forward(), (x, weight))

    return Contender(prepare)


def _method(op: str) -> Method:
    peers = {"eager": calling(_PLAIN[op]), COMPILE: compiling(_PLAIN[op])}
    peers |= {"liger": Contender(functools.partial(_liger, op))} if op in _LIGER else {}
    return Method(peers)


_WRITTEN = {op: _method(op) for op in _PLAIN}
_WRITTEN["cross_entropy"] = replace(_WRITTEN["cross_entropy"], sample=_rows_of_a_mean)
_WRITTEN["linear_cross_entropy"] = replace(_WRITTEN["linear_cross_entropy"], flops=_loss_flops)
_WRITTEN["add_rms_norm"] = replace(_WRITTEN["add_rms_norm"], traffic=_passes(4, 4))
_WRITTEN["rope"] = replace(_WRITTEN["rope"], traffic=_passes(2, 2))
_WRITTEN["quantize"] = replace(_WRITTEN["quantize"], sample=_rows)
METHODS: dict[str, Method] = {}  # a call of another form has torch's own function for its peer


def _norm(op: str, rows: int, width: int, inputs: Inputs) -> Arguments:
    made = {"input": inputs.normal(rows, width), "weight": inputs.normal(width), "eps": _EPSILON}
    made |= {"residual": inputs.normal(rows, width)} if op == "add_rms_norm" else {"normalized_shape": (width,)}
    return made | ({"bias": inputs.normal(width)} if op == "layer_norm" else {})


def _gated(op: str, rows: int, width: int, inputs: Inputs) -> Arguments:
    options = {"approximate": "tanh"} if op == "geglu" else {}
    return {"gate": inputs.normal(rows, width), "up": inputs.normal(rows, width), **options}


def _rope(op: str, rows: int, width: int, inputs: Inputs) -> Arguments:
    """Eight sequences, in heads of 128 as a projection leaves them."""
    x, g = (inputs.normal(8, width // 128, rows // 8, 128, layout="permuted") for _ in range(2))
    angles = inputs.normal(rows // 8, 64)
    return {"input": x, "cos": angles.cos(), "sin": angles.sin(), UPSTREAM: g}


def _loss(features: int, op: str, rows: int, classes: int, inputs: Inputs) -> Arguments:
    target = torch.randint(classes, (rows,), device=inputs.device)
    if not features:
        return {"input": inputs.normal(rows, classes), "target": target}
    weight = inputs.normal(classes, features, std=features**-0.5)
    return {"input": inputs.normal(rows, features), "linear_weight": weight, "target": target}


def _quantize(options: Arguments, op: str, rows: int, width: int, inputs: Inputs) -> Arguments:
    return {"input": inputs.normal(rows, width), **options}


def workloads(large: bool) -> Iterator[Workload]:
    def one(group: str, op: str, make: Any, sizes: tuple[int, int], leaves: str, more: str = "") -> Workload:
        rows, width = sizes if large else (sizes[0] // 128, max(sizes[1] // 32, 128))
        label, made = f"{op}-{rows}x{width}{more}", functools.partial(make, op, rows, width)
        dtypes = ("bfloat16" if large else "float32",)
        return Workload(group, label, op, made, _WRITTEN[op], dtypes, tuple(leaves.split()))

    norms = {"rms_norm": "input weight", "add_rms_norm": "input residual weight", "layer_norm": "input weight bias"}
    yield from (one("layers", op, _norm, (32768, 4096), leaves) for op, leaves in norms.items())
    yield from (one("layers", op, _gated, (8192, 14336), "gate up") for op in ("swiglu", "geglu"))
    yield one("layers", "rope", _rope, (32768, 4096), "input")
    yield one("layers", "cross_entropy", functools.partial(_loss, 0), (8192, 128256), "input")
    op, layer = "linear_cross_entropy", functools.partial(_loss, 4096 if large else 64)
    yield one("small-fused-loss", op, functools.partial(_loss, 128), (256, 4096), "input linear_weight")
    peers = {name: _both_ways(each) for name, each in _WRITTEN[op].peers.items()}
    method = Method(peers, None, lambda call: (sum(_loss_flops(call)), 0))
    whole = one("fused-loss", op, layer, (8192, 128256), "", "-both-ways")
    yield replace(whole, method=method, own=_both_ways(calling(FUNCTIONS[op])))
    for name, format, block in (("rows", "fp8_e4m3", -1), ("128", "fp8_e4m3", 128), ("mx", "mxfp8", None)):
        make = functools.partial(_quantize, {"format": format, "block": block})
        yield one("quantize", "quantize", make, (16384, 8192), "", f"-{name}")

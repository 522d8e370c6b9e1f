"""A few tokens through a square int4 layer, as in decoding. The built-in kernels and torch's are packed first."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from accel.backends import torch_int4
from accel.benchmarks.running import Arguments, Part, Run
from accel.benchmarks.workload import Contender, Inputs, Method, Workload
from accel.functions.int4 import pack_int4
from refimpl.core.calls import Call
from refimpl.ops.quantized import LARGEST_CODE

_ROWS, _COLUMNS = 16, 512  # in a slice. Even one row then has enough errors for the test of their spread


def _arguments(tokens: int, side: int, group_size: int, inputs: Inputs) -> Arguments:
    groups = side // group_size
    pairs = [inputs.uniform(groups, side, low=0.002, high=0.01), inputs.normal(groups, side, std=0.005)]
    return {
        "x": inputs.normal(tokens, side),
        "codes": torch.randint(LARGEST_CODE + 1, (side, side), dtype=torch.uint8, device=inputs.device),
        "group_size": group_size,
        "scales_and_zeros": torch.stack(pairs, -1),
    }


def _native(x: Tensor, codes: Tensor, group_size: int, scales_and_zeros: Tensor) -> Callable[[], Any]:
    return functools.partial(torch_int4.packed_layer(codes, group_size, scales_and_zeros), x)


def _packed(x: Tensor, *weights: Any, backend: str | None) -> Callable[[], Any]:
    return functools.partial(pack_int4(*weights, backend=backend), x)


def _corners(run: Run) -> Iterator[Part]:
    """The first block of the result, the last and one other."""
    values, spare = run.values, [max(run.facts[axis] - most, 0) for axis, most in (("M", _ROWS), ("N", _COLUMNS))]
    for m, n in dict.fromkeys(tuple(round(place * each) for each in spare) for place in (0, run.rng.random(), 1)):
        rows, columns = slice(m, m + _ROWS), slice(n, n + _COLUMNS)
        weights = {"codes": values["codes"][columns], "scales_and_zeros": values["scales_and_zeros"][:, columns]}
        yield run.part(values | weights | {"x": values["x"][rows]}, {"out": run.results["out"][rows, columns]})


def _flops(call: Call) -> tuple[float, float]:
    return 2 * call.facts["M"] * call.facts["N"] * call.facts["K"], 0


def _traffic(run: Run) -> tuple[int, int]:
    """With four bits to a code, however it is held."""
    others = {name: x for name, x in run.operands.arguments.items() if name != "codes"}
    return run.bytes_of(others, run.outputs) + run.facts["N"] * run.facts["K"] // 2, 0


METHODS = {"int4_matmul": Method({"native": Contender(_native)}, _corners, _flops, _traffic, _packed)}


def workloads(large: bool) -> Iterator[Workload]:
    side, dtypes = (8192, ("bfloat16",)) if large else (256, ("bfloat16", "float32"))
    for tokens, group_size in [(1, 128), (2, 128), (4, 128), (8, 128), (16, 128), (1, 32), (1, 64), (1, 256), (16, 32)]:
        make, label = functools.partial(_arguments, tokens, side, group_size), f"{tokens}x{side}x{side}-g{group_size}"
        yield Workload("int4", label, "int4_matmul", make, METHODS["int4_matmul"], dtypes)

"""A linear layer on many tokens and on few, and attention's scores with a bias."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from accel.benchmarks.running import Arguments, Part, Run
from accel.benchmarks.workload import Inputs, Method, Workload, torch_peers
from refimpl.core.calls import Call
from refimpl.core.operators import UPSTREAM

_STRIP = 16  # rows or columns


def _layer(tokens: int, width: int, inputs: Inputs) -> Arguments:
    weight = inputs.normal(width, width, std=width**-0.5, layout="transposed")
    return {"input": inputs.normal(width), "mat1": inputs.normal(tokens, width), "mat2": weight}


def _scores(heads: int, tokens: int, inputs: Inputs) -> Arguments:
    q, k = inputs.normal(heads, tokens, 64), inputs.normal(heads, 64, tokens, layout="transposed")
    return {"input": inputs.normal(heads, 1, tokens), "batch1": q, "batch2": k, "alpha": 0.125}


def _strips(run: Run) -> Iterator[Part]:
    """The last rows, whose dA they alone decide, and some columns, which decide their dB and perhaps their dC."""
    columns = run.facts["N"]
    start = int(run.rng.integers(max(columns - _STRIP, 0) + 1))
    yield _strip(run, -2, slice(-_STRIP, None), "mat1")
    yield _strip(run, -1, slice(start, start + _STRIP), "mat2")


def _strip(run: Run, dimension: int, span: slice, factor: str) -> Part:
    def cut(x: Tensor) -> Tensor:
        return x.movedim(dimension, 0)[span].movedim(0, dimension)

    c = run.values["input"]
    names = [factor, *["input"] * (c.ndim >= -dimension and c.shape[dimension] > 1)]
    slots = ["out", *(str(run.operator.spec.operands[name].gradient) for name in names)]
    values = {name: cut(x) if name in (*names, UPSTREAM) else x for name, x in run.values.items()}
    part = run.part(values, {slot: cut(x) for slot, x in run.results.items() if slot in slots})
    return part._replace(case=replace(part.case, requires_grad=tuple(n for n in run.operands.leaves if n in names)))


def _flops(call: Call) -> tuple[float, float]:
    forward = 2 * call.facts.get("B", 1) * call.facts["M"] * call.facts["N"] * call.facts["K"]
    return forward, 2 * forward


METHODS = {
    "addmm": Method(torch_peers("addmm", compiled=False), _strips, _flops),
    "baddbmm": Method(torch_peers("baddbmm", compiled=False), flops=_flops),
}


def workloads(large: bool) -> Iterator[Workload]:
    width, heads, tokens = (4096, 64, 1024) if large else (128, 4, 64)
    dtypes = ("bfloat16", "float32")
    for rows in (width, 16):
        make, leaves = functools.partial(_layer, rows, width), ("input", "mat1", "mat2")
        yield Workload("products", f"addmm-{rows}x{width}x{width}", "addmm", make, METHODS["addmm"], dtypes, leaves)
    make, label = functools.partial(_scores, heads, tokens), f"baddbmm-{heads}x{tokens}x{tokens}x64"
    yield Workload("products", label, "baddbmm", make, METHODS["baddbmm"], dtypes, ("batch1", "batch2"))

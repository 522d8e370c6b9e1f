"""Activations of a square matrix: dense, sliced from a wider one, and transposed."""

import functools
from collections.abc import Iterator

from accel.benchmarks.running import Arguments
from accel.benchmarks.workload import Inputs, Method, Workload, torch_peers

DTYPES = ("bfloat16", "float32")
GROUPS = {"dense": "dense", "sliced": "strided", "transposed": "strided"}  # by layout
VARIANTS: dict[str, tuple[str, Arguments]] = {
    "gelu": ("gelu", {}),
    "gelu_tanh": ("gelu", {"approximate": "tanh"}),
    "mish": ("mish", {}),
    "leaky_relu": ("leaky_relu", {}),
}
METHODS = {op: Method(torch_peers(op)) for op, _ in VARIANTS.values()}


def side_for(large: bool) -> int:
    return 8192 if large else 256


def arguments(side: int, layout: str, options: Arguments, inputs: Inputs) -> Arguments:
    return {"input": inputs.normal(side, side, std=2, layout=layout), **options}


def workloads(large: bool) -> Iterator[Workload]:
    for layout, group in GROUPS.items():
        for label, (op, options) in VARIANTS.items():
            if layout == "dense" or not options:
                make = functools.partial(arguments, side_for(large), layout, options)
                yield Workload(f"activations-{group}", f"{label}-{layout}", op, make, METHODS[op], DTYPES, ("input",))
